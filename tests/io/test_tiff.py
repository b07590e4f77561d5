import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.errors import DataError
from monai_ext.io import read_volume
from monai_ext.io.volumes import is_volume, list_volumes, volume_files

STACK = np.random.RandomState(0).randint(0, 60000, (5, 18, 20)).astype(np.uint16)
CHANNELS = np.stack([STACK, STACK // 2])
COLORS = np.stack([STACK, STACK // 2, STACK // 3], -1).astype(np.uint8)
OME = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm"}
IMAGEJ = {"imagej": True, "resolution": (0.002, 0.004)}
SPACING = (0.5, 0.25, 2)


def assert_reads(path, expected, spacing=None):
    """`expected` is (channels, pages, rows, columns)."""
    volume = read_volume(path)
    assert is_volume(path) and np.array_equal(volume.array, expected.transpose(0, 3, 2, 1))
    assert np.allclose(volume.grid.spacing, spacing or 1) and bool(volume.grid.notes) == (spacing is None)


@pytest.mark.parametrize(
    ("stored", "options", "expected", "spacing"),
    [
        (STACK, {}, STACK[None], None),
        (STACK, {"metadata": None, "byteorder": ">", "bigtiff": True}, STACK[None], None),
        (STACK / 7, {"compression": "zlib", "tile": (16, 16)}, STACK[None] / 7, None),
        (STACK > 30000, {}, STACK[None] > 30000, None),
        (STACK, {**IMAGEJ, "metadata": {"axes": "ZYX", "spacing": 2000, "unit": "um"}}, STACK[None], SPACING),
        (STACK, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}, STACK[None], None),
        (CHANNELS.swapaxes(0, 1), {"imagej": True, "metadata": {"axes": "ZCYX"}}, CHANNELS, None),
        (STACK, {"ome": True, "metadata": {"axes": "ZYX", **OME}}, STACK[None], SPACING),
        (CHANNELS, {"ome": True, "metadata": {"axes": "CZYX", **OME}}, CHANNELS, SPACING),
        (COLORS, {"photometric": "rgb"}, np.moveaxis(COLORS, 3, 0), None),
        (COLORS, {"ome": True, "metadata": {"axes": "ZYXS", **OME}}, np.moveaxis(COLORS, 3, 0), SPACING),
    ],
)
def test_stacks_by_tifffile(tmp_path, stored, options, expected, spacing):
    tifffile.imwrite(tmp_path / "é A.TIFF", stored, **options)
    assert_reads(tmp_path / "é A.TIFF", expected, spacing)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits", "tiff_adobe_deflate"])
@pytest.mark.parametrize("stack", [STACK, STACK.astype(np.float32), STACK * 0, COLORS])
def test_stacks_by_pillow(tmp_path, stack, compression):
    first, *others = map(Image.fromarray, stack)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others, compression=compression)
    assert_reads(tmp_path / "a.tif", np.moveaxis(stack.reshape(*STACK.shape, -1), 3, 0))


def test_pages_that_are_called_channels_get_a_note(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True)
    volume = read_volume(tmp_path / "a.tif")
    assert np.array_equal(volume.array[..., 0], STACK.swapaxes(1, 2)) and "pages channels" in volume.grid.notes[1]


def test_a_stack_written_page_by_page(tmp_path):
    for page in STACK:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    assert_reads(tmp_path / "a.tif", STACK[None])
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 1:], append=True)
    with pytest.raises(DataError, match="different sizes"):
        read_volume(tmp_path / "a.tif")


def test_nnunet_keeps_the_spacing_beside_it(tmp_path):
    tifffile.imwrite(path := tmp_path / "cell_01_0000.tif", STACK)
    (note := tmp_path / "cell_01.json").write_text('{"spacing": [2, 0.25, 0.5]}')
    assert_reads(path, STACK[None], SPACING)
    assert volume_files(path) == [path, note] and list_volumes(tmp_path) == [path]
    for wrong in ("[1, 2]", '["a", 1, 1]', "[0, 1, 1]", "[-1, 1, 1]", "[[1], 2, 3]"):
        note.write_text(f'{{"spacing": {wrong}}}')
        with pytest.raises(DataError, match=r"cell_01\.json must give"):
            read_volume(path)


@pytest.mark.parametrize("page", [STACK[0], COLORS[0]])
def test_a_single_page_is_no_volume_even_with_a_thumbnail(tmp_path, page):
    Image.fromarray(page).save(tmp_path / "a.tif")
    with tifffile.TiffWriter(tmp_path / "b.tif") as tiff:
        tiff.write(page)
        tiff.write(page[::2, ::2], subfiletype=1)
    assert not is_volume(tmp_path / "a.tif") and not list_volumes(tmp_path)


@pytest.mark.parametrize(
    ("units", "spacing"),
    [
        ({"unit": "nm", "zunit": "um"}, (2e-6, 4e-6, 3e-3)),
        ({"unit": "microns", "yunit": "mm"}, (2e-3, 4, 3e-3)),
        ({"unit": "\\u00C5", "zunit": "\\u00B5m"}, (2e-7, 4e-7, 3e-3)),
        ({"unit": "um", "zunit": "pixel"}, (1, 1, 1)),
    ],
)
def test_each_axis_has_its_own_unit_in_imagej(tmp_path, units, spacing):
    metadata = {"axes": "ZYX", "spacing": 3, **units}
    tifffile.imwrite(
        tmp_path / "a.tif", np.zeros((6, 8, 8), "u1"), imagej=True, resolution=(0.5, 0.25), metadata=metadata
    )
    assert read_volume(tmp_path / "a.tif").grid.spacing == pytest.approx(spacing)
