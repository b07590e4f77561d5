import contextlib
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from monai_ext.datasets import ClassFolders, MaskFolders
from monai_ext.errors import DataError
from monai_ext.io.raster import Encoded, count_frames, read_raster, write_raster
from tests.support.formats import damaged, encoded


@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(1, torch.uint8), (3, torch.uint8), (1, torch.uint16), (3, torch.uint16), (1, torch.float32)],
)
def test_bit_depth_survives_a_round_trip(tmp_path, channels, dtype):
    torch.manual_seed(0)
    values = torch.randint(256 if dtype == torch.uint8 else 65536, (channels, 5, 7)).float()
    path = write_raster(tmp_path / "a.b", values, dtype)
    ours, pillows = read_raster(path), np.atleast_3d(Image.open(path)).transpose(2, 0, 1)
    assert ours.dtype == dtype and torch.equal(ours.float(), values)
    assert np.array_equal(pillows, values // 256 if (channels, dtype) == (3, torch.uint16) else values)


def test_exif_palette_and_alpha(tmp_path):
    image, exif = Image.new("RGBA", (4, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0, 9))
    exif[274] = 6
    image.save(tmp_path / "turned.PNG", exif=exif)
    image.convert("RGB").convert("P").save(tmp_path / "palette.tif")
    assert read_raster(tmp_path / "turned.PNG").nonzero().tolist() == [[0, 0, 1]]
    assert read_raster(tmp_path / "palette.tif")[:, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint8), (1, np.uint16), (3, np.uint8), (4, np.uint8)])
def test_an_uncompressed_tiff_is_turned_upright(tmp_path, channels, dtype):
    values = np.arange(5 * 7 * channels, dtype=dtype).reshape(5, 7, channels)
    Image.fromarray(values.squeeze()).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert np.array_equal(read_raster(tmp_path / "a.tif", alpha=True), np.rot90(values, -1).transpose(2, 0, 1))


def tiff(*pages):
    """Each page is its side, which is also its value, and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for side, tags in pages:
            Image.new("L", (side, side), side).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    return file.getvalue()


def test_a_stack_is_read_only_by_the_page(tmp_path):
    (tmp_path / "images").mkdir()
    (path := tmp_path / "images" / "a.tif").write_bytes(tiff((8, {}), (9, {254: 2}), (2, {254: 1})))
    for source in (path, Encoded(path.read_bytes(), "a.tif")):
        assert [read_raster(source, page).max() for page in range(count_frames(path))] == [8, 9]
        with pytest.raises(DataError, match=r"a\.tif has 2 pages\. Save each"):
            read_raster(source)
    for reader in (MaskFolders, ClassFolders):
        with pytest.raises(DataError, match=r"a\.tif has 2 pages"):
            reader(tmp_path)[0]


@pytest.mark.parametrize("pages", [[(8, {}), (4, {254: 1}), (2, {255: 2})], [(2, {254: 1}), (8, {})]])
def test_reduced_copies_are_no_pages(pages):
    assert read_raster(Encoded(tiff(*pages), "a")).shape == (1, 8, 8)


@pytest.mark.parametrize("keep", [0, 20, 200])
def test_a_damaged_image_is_named(tmp_path, keep):
    path = write_raster(tmp_path / "a", torch.rand(3, 32, 32) * 255, torch.uint8)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"a\.png cannot be read"):
        read_raster(path)


@given(st.data(), st.sampled_from([{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}]))
def test_a_jpeg_in_memory_reads_as_its_file_does(tmp_path, data, options):
    whole = encoded(Image.fromarray(np.random.RandomState(0).randint(0, 256, (17, 24, 3), np.uint8)), "JPEG", **options)
    for content in (whole, data.draw(damaged(whole, [150, 600]))):
        (tmp_path / "a.jpg").write_bytes(content)
        with contextlib.suppress(DataError):
            from_file = read_raster(tmp_path / "a.jpg")
            assert torch.equal(read_raster(Encoded(content, "a")), from_file)
        with contextlib.suppress(DataError):
            assert len(read_raster(Encoded(content, "a"))) in (1, 3)
