import gzip
import json

import nibabel as nib
import numpy as np

from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support.scans import rewrite


def test_a_sound_data_set_is_summarized(phantoms, capsys):
    assert main(["check", str(phantoms)]) == 0
    out = capsys.readouterr().out
    voxels = np.median([(nib.load(path).get_fdata() == 1).sum() for path in (phantoms / "labels").iterdir()])
    assert "median 16 x 16 x 12" in out and "median 8 x 8 x 8" in out
    assert ["liver", "1", "6", f"{voxels:,.0f}"] in [line.split() for line in out.splitlines()]


def test_all_problems_at_once(tmp_path, capsys):
    root = write_phantoms(tmp_path, 12, (16, 16, 12))
    images, labels = (sorted((root / kind).iterdir()) for kind in ("images", "labels"))
    labels[0].unlink()
    images[1].unlink()
    images[2].write_bytes(gzip.compress(images[2].read_bytes())[:-30])
    zipped = bytearray(gzip.compress(images[3].read_bytes(), compresslevel=0))
    zipped[2000] ^= 1
    images[3].write_bytes(zipped)
    rewrite(labels[4], lambda x: x[1:])
    rewrite(labels[5], affine=np.diag([-8.0, 8, 8, 1]))
    rewrite(images[6], lambda x: np.where(x == x.max(), np.nan, x))
    rewrite(labels[7], lambda x: x * 0.5)
    rewrite(labels[8], lambda x: np.where(x == 1, 77, x))
    rewrite(images[9], lambda x: np.stack([x, x], -1))
    (root / "split.json").write_text(json.dumps({"train": ["phantom_010", "ghost"], "val": ["phantom_010"]}))

    assert main(["check", str(root)]) == 1
    lines = capsys.readouterr().out.splitlines()
    expected = [
        (images[0], "has no label map"),
        (labels[1], "has no image"),
        (images[2], "truncated"),
        (images[3], "checksum"),
        (labels[4], "shape (15, 16, 12)"),
        (labels[5], "mm apart"),
        (images[6], "NaN"),
        (labels[7], "fractional"),
        (labels[8], "not declared: 77"),
        (images[9], "2 channels"),
        (root / "split.json", "both sides: phantom_010"),
        (root / "split.json", "lacks: ghost"),
    ]
    assert f"{len(expected)} problem(s):" in lines
    for path, words in expected:
        assert any(str(path) in line and words in line for line in lines), (path, words)


def test_a_wrong_folder_is_one_line(tmp_path, capsys):
    assert main(["check", str(tmp_path / "nowhere")]) == 1
    assert capsys.readouterr().err.count("\n") == 1
