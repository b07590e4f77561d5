import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from monai_ext.errors import DataError
from monai_ext.io import read_volume, write_volume
from monai_ext.io.geometry import from_ras, to_ras
from monai_ext.io.volumes import read_grid

ARRAY = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
AFFINE = np.array([[0, -2, 0, 5], [0, 0, 3, 6], [-1, 0, 0, 7], [0, 0, 0, 1.0]])
VALID = nib.Nifti1Image(ARRAY, AFFINE).to_bytes()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nib.Nifti1Image, "a.nii.gz"),
        (nib.Nifti2Image, "a.nii"),
        (nib.Nifti1Pair, "a.hdr"),
        (nib.Nifti2Pair, "a.img.gz"),
    ],
)
@pytest.mark.parametrize("order", "<>")
def test_reads_and_writes_what_nibabel_does(tmp_path, kind, name, order):
    image = kind(ARRAY[..., None] / 7, AFFINE, kind.header_class(endianness=order), dtype=np.int16)
    nib.save(image, tmp_path / name)
    expected = nib.load(tmp_path / name).get_fdata()[..., 0]
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(path.name.upper()))
    volume = read_volume(tmp_path / name.upper())
    np.testing.assert_allclose(volume.array[0], expected, atol=1e-5)
    write_volume(tmp_path / "out.nii.gz", ARRAY, volume.grid)
    written = nib.load(tmp_path / "out.nii.gz")
    assert np.array_equal(written.dataobj, ARRAY) and np.array_equal(written.affine, AFFINE)


def test_reorientation_is_nibabels_and_reversible(tmp_path):
    (tmp_path / "a.nii").write_bytes(VALID)
    volume = read_volume(tmp_path / "a.nii")
    ras = to_ras(volume.array, volume.grid)
    assert np.array_equal(ras[0], nib.as_closest_canonical(nib.load(tmp_path / "a.nii")).dataobj)
    assert np.array_equal(from_ras(ras, volume.grid)[0], ARRAY)


def test_no_flipped_bit_passes_silently(tmp_path):
    zipped, path = gzip.compress(VALID), tmp_path / "a.nii.gz"
    for place in range(10, len(zipped)):
        path.write_bytes(zipped[:place] + bytes([zipped[place] ^ 4]) + zipped[place + 1 :])
        try:
            assert np.array_equal(read_volume(path).array[0], ARRAY)  # some bits are padding
        except DataError as error:
            assert "a.nii.gz" in str(error)


@pytest.mark.parametrize(("side", "message"), [(30000, "limit is"), (1000, "truncated")])
def test_an_absurd_size_takes_no_memory(tmp_path, side, message):
    header = nib.Nifti1Header(VALID[:348])
    header.set_data_shape((side,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + VALID[348:]))
    tracemalloc.start()
    with pytest.raises(DataError, match=message):
        read_volume(tmp_path / "a.nii.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26


@given(st.lists(st.tuples(st.integers(0, 351), st.integers(0, 255)), max_size=30), st.integers(0, 2 * len(VALID)))
def test_a_mutated_file_gives_a_volume_or_a_clear_error(tmp_path, changes, length):
    raw = bytearray(VALID)
    for place, byte in changes:
        raw[place] = byte
    (tmp_path / "a.nii").write_bytes(raw[:length])
    try:
        volume = read_volume(tmp_path / "a.nii")
    except DataError as error:
        assert "a.nii" in str(error)
    else:
        assert volume.array.shape[1:] == volume.grid.shape and np.isfinite(volume.grid.affine).all()


def edited(path, **fields):
    header = nib.Nifti1Header(VALID[:348])
    header.set_qform(AFFINE, "scanner")
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + VALID[348:])
    return path


@pytest.mark.parametrize(("qform", "sform"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("pixdim", [(1, -1, 2, 3), (-1, 1, 0, 3), (0, -1, -2, 0)])
def test_a_pixdim_is_repaired_as_nibabel_does(tmp_path, pixdim, qform, sform):
    path = edited(tmp_path / "a.nii", pixdim=[*pixdim, 1, 1, 1, 1], qform_code=qform, sform_code=sform)
    volume = read_volume(path)
    assert np.allclose(volume.grid.affine, nib.load(path).affine) and "no voxel size" in volume.grid.notes[0]


@pytest.mark.parametrize(
    ("fields", "note"),
    [({"qoffset_x": 50}, "qform that contradicts"), ({"pixdim": [1] * 8}, "pixdim 1 x 1 x 1, which contradicts")],
)
def test_fields_that_contradict_each_other_get_a_note(tmp_path, fields, note):
    grid = read_volume(edited(tmp_path / "a.nii", **fields)).grid
    assert np.allclose(grid.affine, AFFINE) and len(grid.notes) == 1 and note in grid.notes[0]


@given(st.tuples(*[st.floats(-3.2, 3.2)] * 3), st.sampled_from([1, -1]), st.sampled_from([(4, 5, 6), (512, 512, 1)]))
def test_ordinary_files_get_no_note(tmp_path, rotation, sign, shape):
    affine = nib.affines.from_matvec(Rotation.from_rotvec(rotation).as_matrix() * [0.4, 0.5, 5 * sign], [-90, 120, 800])
    image = nib.Nifti1Image(np.zeros(shape, np.uint8), affine)
    nib.save(image, tmp_path / "a.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "a.nii"), tmp_path / "b.nii")
    image.set_qform(affine, "scanner")
    nib.save(image, tmp_path / "c.nii")
    assert not any(read_grid(tmp_path / name).notes for name in ("a.nii", "b.nii", "c.nii"))


@pytest.mark.parametrize(
    ("fields", "digest"),
    [
        ({}, "4171377c2b4d525476d749e3"),
        ({"sform_code": 0}, "4171377c2b4d525476d749e3"),
        ({"sform_code": 0, "qform_code": 0}, "aa895b3d7bcb4e1249c18f2c"),
        ({"scl_slope": 0.5, "scl_inter": -3, "xyzt_units": 1}, "c293d7aee85c788d67aae18e"),
    ],
)
def test_digests_stay_as_plans_and_checkpoints_have_them(tmp_path, fields, digest):
    assert read_volume(edited(tmp_path / "a.nii", **fields)).digest == digest
