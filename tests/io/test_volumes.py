"""A toy format, which is this module, works wherever volumes are read or written once it is listed."""

import hashlib
import sys

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cli import main
from monai_ext.io import volumes
from monai_ext.io.geometry import Grid, Volume

NAME = "Toy"
SUFFIXES = (".toy", ".toy.img")
AFFINE = np.array([[0, -2, 0, 5], [0, 0, 3, 6], [-1, 0, 0, 7], [0, 0, 0, 1.0]])
ARRAY = np.arange(960, dtype=np.int16).reshape(8, 10, 12)
GRID = Grid(ARRAY.shape, 1, AFFINE)


def volume_files(path):
    return [path]


def read_grid(path):
    return read_volume(path).grid


def read_volume(path):
    with np.load(path) as file:
        array, affine = file["array"], file["affine"]
    return Volume(array, Grid(array.shape[1:], len(array), affine), hashlib.sha256(path.read_bytes()).hexdigest())


def write_volume(path, array, like, voxel_map):
    path.parent.mkdir(exist_ok=True)
    affine = like.affine if voxel_map is None else like.affine @ voxel_map
    with open(path, "wb") as file:
        np.savez(file, array=array.reshape(-1, *array.shape[-3:]), affine=affine)


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_format", sys.modules[__name__])
    monkeypatch.setattr(volumes, "FORMATS", [*volumes.FORMATS, "toy_format"])


def test_files_are_listed_named_and_read_by_their_longest_ending(tmp_path):
    for name in ("a.TOY", "b.toy.img", "c.nii.gz"):
        volumes.write_volume(tmp_path / name, ARRAY, GRID)
    nib.save(nib.Nifti1Pair(ARRAY, AFFINE), tmp_path / "d.hdr")
    (tmp_path / "e.txt").touch()
    found = volumes.list_volumes(tmp_path)
    assert [volumes.stem(path) for path in found] == ["a", "b", "c", "d"]
    for path in found:
        assert np.array_equal(volumes.read_volume(path).array[0], ARRAY)
        assert volumes.read_grid(path).mismatch(GRID) is None
    (tmp_path / "d.hdr").unlink()
    assert volumes.list_volumes(tmp_path)[-1].name == "d.img"


def test_nifti_is_written_on_the_grid_of_another_format(tmp_path):
    halved = np.diag([2, 2, 2, 1.0])
    volumes.write_volume(tmp_path / "a.nii", ARRAY[::2, ::2, ::2], GRID, halved)
    written = nib.load(tmp_path / "a.nii")
    assert np.allclose(written.affine, AFFINE @ halved) and written.header.get_xyzt_units()[0] == "mm"


def test_the_commands_take_it(tmp_path, capsys):
    for number in range(5):
        volumes.write_volume(tmp_path / "images" / f"{number}.toy", ARRAY + number, GRID)
        volumes.write_volume(tmp_path / "labels" / f"{number}.nii", (ARRAY > 500).astype(np.uint8), GRID)
    assert main(["check", str(tmp_path)]) == 0 and "5 sound cases" in capsys.readouterr().out
    assert main(["degrade", str(tmp_path / "images" / "0.toy"), str(tmp_path / "out")]) == 0
    assert np.allclose(nib.load(tmp_path / "out" / "0.nii.gz").affine, AFFINE)
    (tmp_path / "dataset.json").write_text('{"file_ending": ".npy"}')
    assert main(["check", str(tmp_path)]) == 1 and "Toy (.toy, .toy.img)" in capsys.readouterr().err
