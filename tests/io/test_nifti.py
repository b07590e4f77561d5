import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.errors import DataError
from monai_ext.io import read_volume, write_volume
from monai_ext.io.geometry import from_ras, to_ras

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
