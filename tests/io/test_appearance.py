"""Against pypng, which reads and writes PNG files without Pillow."""

import itertools
import struct

import numpy as np
import png
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from monai_ext.io.appearance import ColorSpace, has_transparency, read_color_space, read_whole
from monai_ext.io.strips import write_strips

RGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def by_pypng(path):
    columns, rows, lines, info = png.Reader(bytes=path.read_bytes()).asDirect()
    return np.array(list(lines)).reshape(rows, columns, -1).transpose(2, 0, 1), 2 ** info["bitdepth"] - 1


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        *((count, {"alpha": True, "bitdepth": depth}) for count in (2, 4) for depth in (8, 16)),
        (2, {"alpha": True, "bitdepth": 16, "interlace": True}),
        *((1, {"transparent": 1, "bitdepth": depth}) for depth in (1, 2, 4, 8, 16)),
        *((3, {"transparent": (1, 1, 1), "bitdepth": depth}) for depth in (8, 16)),
        (1, {"greyscale": False, "bitdepth": 2, "palette": [(9, 8, 7, 0), (1, 2, 3, 99), (4, 5, 6), (7, 7, 7)]}),
        (1, {"greyscale": False, "bitdepth": 1, "palette": [(9, 8, 7, 0), (1, 2, 3)]}),
    ],
)
def test_every_kind_of_transparency_in_a_png(tmp_path, channels, options):
    values = np.random.RandomState(0).randint(2 ** options["bitdepth"], size=(5, 7 * channels))
    values[0, :3] = 1
    with open(path := tmp_path / "a.png", "wb") as file:
        png.Writer(7, 5, **{"greyscale": channels < 3, **options}).write(file, values.tolist())
    (colors, alpha, _), (expected, peak) = read_whole(path), by_pypng(path)
    assert alpha.dtype == colors.dtype and has_transparency(path)
    np.testing.assert_allclose(np.concatenate([colors, alpha]) / np.iinfo(colors.dtype).max, expected / peak)


def test_a_deep_tiff_with_alpha_and_a_turned_webp(tmp_path):
    values = np.random.RandomState(0).randint(1, 2**16, (5, 7, 4), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["unassalpha"], iccprofile=RGB_PROFILE)
    assert np.array_equal(np.concatenate(read_whole(tmp_path / "a.tif")[:2]), values.transpose(2, 0, 1))
    assert read_color_space(tmp_path / "a.tif", 4).profile == RGB_PROFILE
    (exif := Image.Exif())[274], values = 6, (values >> 8).astype(np.uint8)
    Image.fromarray(values).save(tmp_path / "a.webp", exif=exif, lossless=True, exact=True)
    assert np.array_equal(np.concatenate(read_whole(tmp_path / "a.webp")[:2]), np.rot90(values, -1).transpose(2, 0, 1))


def gray_inks_profile():
    """An ICC profile by which any ink but black prints a neutral gray of the lightness 50."""
    corners = [[0 if k else 128 if any(inks) else 255, 128, 128] for *inks, k in itertools.product((0, 1), repeat=4)]
    table = b"mft1\0\0\0\0\4\3\2\0" + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += bytes(range(256)) * 4 + np.uint8(corners).tobytes() + bytes(range(256)) * 3
    header = struct.pack(">I4x4s12s12x4s88x", 144 + len(table), b"\2\x10\0\0", b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4s2I", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize(
    ("profile", "color", "note"),
    [(gray_inks_profile(), [119] * 3, "by its color profile"), (None, [0, 255, 255], "by a rough formula")],
    ids=["with a profile", "without"],
)
def test_cmyk_is_converted_with_a_warning(tmp_path, profile, color, note):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    whole = read_whole(tmp_path / "a.jpg")
    assert whole.colors[:, 0, 0].tolist() == pytest.approx(color, abs=2) and whole.alpha is None
    assert note in whole.notes[0] and read_color_space(tmp_path / "a.jpg", 3) == ColorSpace()


def test_what_cannot_be_kept_is_mentioned(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.jpg", icc_profile=RGB_PROFILE)
    Image.new("L", (8, 8)).save(tmp_path / "b.png", save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    assert "color profile for other channels" in read_whole(tmp_path / "a.jpg").notes[0]
    assert "only the first frame" in read_whole(tmp_path / "b.png").notes[0]


@given(st.integers(1, 4), st.sampled_from([np.uint8, np.uint16]), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_strips_make_one_png(tmp_path, channels, dtype, heights):
    values = np.random.RandomState(0).randint(np.iinfo(dtype).max + 1, size=(channels, sum(heights), 5), dtype=dtype)
    space = ColorSpace(RGB_PROFILE if channels > 2 else None, ((b"gAMA", struct.pack(">I", 55555)),))
    path = write_strips(tmp_path / "a", np.split(values, np.cumsum(heights)[:-1], 1), sum(heights), space)
    assert np.array_equal(by_pypng(path)[0], values) and read_color_space(path, channels) == space
    with Image.open(path) as image:
        assert (image.info.get("icc_profile"), image.info["gamma"]) == (space.profile, 0.55555)


def test_strips_of_floats_make_one_tiff(tmp_path):
    values = np.random.RandomState(0).randn(1, 7, 5).astype(np.float32)
    with Image.open(write_strips(tmp_path / "a", np.split(values, [2, 6], 1), 7, ColorSpace())) as image:
        assert np.array_equal(image, values[0])
