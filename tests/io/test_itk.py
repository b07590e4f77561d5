import os

import nrrd
import numpy as np
import pytest
import SimpleITK

from monai_ext.errors import DataError
from monai_ext.io import read_volume
from monai_ext.io.volumes import list_volumes, volume_files
from tests.support.clinical import LPS, write_mha, write_nrrd

ARRAY = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
AFFINE = np.array([[0, -2, 0, 5], [0, 0, 3, 6], [-1, 0, 0, 7], [0, 0, 0, 1.0]])
DIRECTIONS = (LPS @ AFFINE)[:3, :3].T


def assert_reads(path, array=ARRAY, affine=AFFINE):
    volume = read_volume(path)
    assert np.array_equal(volume.array, array.reshape(-1, *ARRAY.shape)) and not volume.grid.notes
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-6)


@pytest.mark.parametrize(
    ("write", "name", "fields"),
    [
        *[(write_nrrd, name, {"encoding": how}) for name in ("a.nrrd", "a.nhdr") for how in ("raw", "gzip", "ascii")],
        (write_nrrd, "a.nrrd", {"space": "RAS", "space directions": AFFINE[:3, :3].T, "space origin": AFFINE[:3, 3]}),
        (write_nrrd, "a.nrrd", {"kinds": None, "data file": None, "note": "sizes: 1 = 2"}),
        *[(write_mha, name, {"CompressedData": how}) for name in ("a.mha", "a.mhd") for how in (False, True)],
    ],
)
def test_each_way_of_storing(tmp_path, write, name, fields):
    path = write(tmp_path / "new" / name, ARRAY, AFFINE, **fields)
    folder = path.parent.rename(tmp_path / "données 1")
    path = (folder / name).rename(folder / f"É {name.upper()}")
    assert_reads(path)
    assert list_volumes(folder) == [path] and set(volume_files(path)) == set(folder.iterdir())


def test_big_endian(tmp_path):
    assert_reads(write_nrrd(tmp_path / "a.nrrd", ARRAY.astype(">i2"), AFFINE))


def test_the_digest_is_of_the_contents_and_not_of_the_format(tmp_path):
    paths = write_nrrd(tmp_path / "a.nrrd", ARRAY, AFFINE), write_mha(tmp_path / "a.mha", ARRAY, AFFINE)
    assert len({read_volume(path).digest for path in (*paths, write_mha(tmp_path / "b.mha", -ARRAY, AFFINE))}) == 2


@pytest.mark.parametrize(("unit", "factor"), [("mm", 1), ("um", 1e-3), ("m", 1e3)])
def test_units(tmp_path, unit, factor):
    path = write_nrrd(tmp_path / "a.nrrd", ARRAY, AFFINE, **{"space units": [unit] * 3})
    assert_reads(path, affine=np.diag([factor] * 3 + [1]) @ AFFINE)


@pytest.mark.parametrize("axis", [0, 3])
@pytest.mark.parametrize("kind", ["list", "vector", "RGB-color"])
def test_a_fourth_axis_is_the_channels(tmp_path, axis, kind):
    array = np.uint8([ARRAY, ARRAY + 1, ARRAY + 2])
    fields = {"kinds": ["domain"] * 3, "space directions": np.insert(DIRECTIONS, axis, np.nan, 0)}
    fields["kinds"].insert(axis, kind)
    assert_reads(write_nrrd(tmp_path / "a.nrrd", np.moveaxis(array, 0, axis), AFFINE, **fields), array)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize("join", [SimpleITK.JoinSeries, SimpleITK.Compose])
def test_itks_own_4d_and_vector_images(tmp_path, name, join):
    image = SimpleITK.ReadImage(write_mha(tmp_path / "b.mha", ARRAY, AFFINE))
    SimpleITK.WriteImage(join([image, image + 1]), tmp_path / name)
    assert_reads(tmp_path / name, np.stack([ARRAY, ARRAY + 1]))


@pytest.mark.parametrize(("fields", "spacing"), [({}, (1, 1, 1)), ({"spacings": [1, 2, 3]}, (1, 2, 3))])
def test_no_place(tmp_path, fields, spacing):
    nrrd.write(str(tmp_path / "a.nrrd"), ARRAY, dict(fields))
    grid = read_volume(tmp_path / "a.nrrd").grid
    assert grid.spacing == spacing and not grid.is_placed and bool(grid.notes) != bool(fields)


def test_what_cannot_be_read_is_named(tmp_path):
    volume_files(write_mha(tmp_path / "a.mhd", ARRAY, AFFINE))[1].unlink()
    write_nrrd(tmp_path / "b.nrrd", ARRAY, AFFINE, encoding="bzip2")
    write_nrrd(tmp_path / "c.nrrd", ARRAY, AFFINE * [1, 0, 1, 1])
    (tmp_path / "d.mha").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "f.mhd").write_text("NDims = 3\nDimSize = 4 5 3\nElementType = MET_UCHAR\nElementDataFile = LIST\n")
    messages = {"a.mhd": "missing", "b.nrrd": "bzip2", "c.nrrd": "", "d.mha": "is not", "e.nrrd": "No such file"}
    for name, message in {**messages, "f.mhd": "list of files"}.items():
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            read_volume(tmp_path / name)


def test_a_name_that_is_not_utf_8_does_not_abort(tmp_path):
    try:
        path = write_nrrd(tmp_path / os.fsdecode(b"\xe9.nrrd"), ARRAY, AFFINE)
    except (OSError, UnicodeError):
        pytest.skip("this file system has no such names")
    with pytest.raises(DataError, match="Rename"):
        read_volume(path)
