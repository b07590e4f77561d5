import gzip
import json

import nibabel as nib
import numpy as np

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.scans.reading import read_label
from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import write_phantoms
from monai_ext.io.volumes import read_grid
from tests.support import clinical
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
        (images[3], "CRC check failed"),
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


def check(root, capsys, *flags):
    code = main(["check", str(root), *flags])
    return code, capsys.readouterr().out


def files_of(root):
    return (sorted((root / kind).iterdir()) for kind in ("images", "labels"))


def test_what_is_harmless_gives_the_same_labels(phantoms, capsys):
    def label_maps():
        return [read_label(case, read_grid(case.images[0])).array for case in read_labeled(phantoms).cases]

    before, (_, labels) = label_maps(), files_of(phantoms)
    for path, order in zip(labels[:3], clinical.AXIS_ORDERS[5::19], strict=True):
        array, affine = clinical.reordered(*clinical.load(path), *order)
        nib.save(nib.Nifti1Image(array.copy(), affine), path)
    rewrite(labels[3], lambda x: x + np.float32(1e-4) * (x % 2 - 0.5))
    image = nib.load(labels[4], mmap=False)
    nib.save(nib.Nifti1Image(image.get_fdata(), image.affine, dtype=np.int16), labels[4])
    (phantoms / "dataset.json").write_text('{"labels": {}, "modality": {"image": "MRI"}}')
    code, out = check(phantoms, capsys)
    assert code == 0 and "Note" not in out and "channels: MRI" in out
    assert all(np.array_equal(*pair) for pair in zip(before, label_maps(), strict=True))


def test_a_lost_origin_is_noted_and_a_lost_header_is_not_to_be_resampled(phantoms, capsys):
    images, labels = files_of(phantoms)
    placed = np.diag([8.0, 8, 8, 1]) + np.eye(4, k=3) * 500
    for image, label, affine in zip(images, labels, (np.diag([8.0, 8, 8, 1]), np.eye(4)), strict=False):
        rewrite(image, affine=placed)
        rewrite(label, affine=affine)
    code, out = check(phantoms, capsys)
    assert code == 1 and f"{labels[0]} has lost its origin" in out and "1 problem(s)" in out
    assert f"{labels[1]} is not on the grid" in out and "copy the image's header" in out


def test_cases_far_from_the_rest_are_named(tmp_path, capsys):
    images, labels = files_of(write_phantoms(tmp_path, 12, (16, 16, 12)))
    for number, side in ((0, 0.008), (1, 50)):
        for path in (images[number], labels[number]):
            rewrite(path, affine=np.diag([side] * 3 + [1.0]))
    for path in (images[2], labels[2]):
        rewrite(path, lambda x: x[6:10, 6:10, 4:7])
    rewrite(images[3], lambda x: (x / np.ptp(x)).astype(np.float32))
    rewrite(images[4], lambda x: x + np.float32(1024))
    image = nib.load(images[5], mmap=False)
    image.header.set_qform(image.affine + np.eye(4, k=3) * 40, 1)
    nib.save(image, images[5])
    code, out = check(tmp_path, capsys)
    named = {number: [line for line in out.splitlines() if str(path) in line] for number, path in enumerate(images)}
    for number, words in enumerate(["meters", "voxels of 50", "covers 32", "intensities", "intensities", "qform"]):
        assert words in named.pop(number)[0], out
    assert code == 1 and "3 problem(s)" in out and not any(named.values())


def test_a_repeated_problem_is_one_line(tmp_path, capsys):
    _, labels = files_of(write_phantoms(tmp_path, 30, (8, 8, 8)))
    for number, path in enumerate(labels):
        rewrite(path, lambda x: np.full_like(x, 50 + number))  # noqa: B023
    out = check(tmp_path, capsys)[1]
    assert out.count("not declared") == 1 and "Likewise 29 more: phantom_001," in out and "30 problem(s)" in out
    assert check(tmp_path, capsys, "--all")[1].count("not declared") == 30


def test_structures_get_values_by_name_and_are_counted_as_drawn(tmp_path, capsys):
    organ, tumor = np.zeros((2, 8, 8, 8), np.uint8)
    organ[1:7, 1:7, 1:7], tumor[2:4, 2:4, 2:4] = 1, 255
    for case, masks in {"a": {"Left Kidney": organ, "cyst": tumor}, "b": {"b_left_kidney": organ}}.items():
        (tmp_path / case / "masks").mkdir(parents=True)
        for name, array in {"../ct": organ * 9, **masks}.items():
            nib.save(nib.Nifti1Image(array, np.eye(4)), tmp_path / case / "masks" / f"{name}.nii.gz")
    code, out = check(tmp_path, capsys, "--missing-structures", "{'cyst': 'absent'}")
    rows = [line.split() for line in out.splitlines()]
    assert code == 0 and ["cyst", "1", "1", "8"] in rows and ["Left", "Kidney", "2", "2", "216"] in rows
    out = check(tmp_path, capsys, "--labels", "{'left-kidney': 7}")[1]
    assert ["left-kidney", "7", "2", "216"] in map(str.split, out.splitlines()) and "not among the labels: cyst" in out
    code, out = check(tmp_path, capsys, "--labels", "{'liver': 1}")
    assert code == 1 and "none of the labels" in out


def write(root, arrays):
    for name, array in arrays.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(array, np.eye(4)), root / name)


SCAN, MASK = np.arange(512, dtype=np.int16).reshape(8, 8, 8), np.pad(np.ones((4, 4, 4), np.uint8), 2)


def test_a_mask_is_a_channel_only_if_a_list_says_so(tmp_path, capsys):
    write(tmp_path, {"a/ct.nii": SCAN, "a/liver.nii": MASK, "a/seg.nii": MASK})
    code, out = check(tmp_path, capsys)
    assert code == 1 and "liver.nii would be an input channel" in out
    (tmp_path / "a.csv").write_text("image,image2,label\na/ct.nii,a/liver.nii,a/seg.nii")
    assert check(tmp_path / "a.csv", capsys)[0] == 0


def test_labels_that_are_absent_or_stored_in_two_ways_get_notes(tmp_path, capsys):
    masks = {f"{name}.nii": MASK for name in ("a/masks/GTV", "a/masks/PTV", "b/masks/lung")}
    write(tmp_path / "named", {"a/ct.nii": SCAN, "b/ct.nii": SCAN + 1, **masks})
    code, out = check(tmp_path / "named", capsys, "--labels", "{'GTV': 1, 'CTV': 2}", "--missing_structures", "absent")
    assert code == 1 and "has a voxel of CTV" in out and "has CTV drawn" in out
    write(tmp_path / "maps", {"a.nii": SCAN, "a_seg.nii": MASK, "b.nii": SCAN + 1, "b_seg.nii": MASK * 255})
    assert "hold 1 or 255" in check(tmp_path / "maps", capsys)[1]
    assert "dataset.json" not in check(tmp_path / "maps", capsys, "--labels", "{'x': 1}")[1]


def test_convert_prints_the_values_that_a_seg_keeps(tmp_path, capsys):
    clinical.write_series(tmp_path / "ct", SCAN, np.eye(4))
    write(tmp_path, {"a.nii": MASK * 7})
    assert main(["convert", str(tmp_path / "a.nii"), str(tmp_path / "a.seg.dcm"), f"--reference={tmp_path}/ct"]) == 0
    assert "  7: label_7" in capsys.readouterr().out
