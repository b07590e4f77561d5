"""Random masks with holes, islands and overlaps, through each label format and back."""

import highdicom
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.draw import polygon2mask

from monai_ext.cli.converting import convert_volume
from monai_ext.errors import SettingError
from monai_ext.io import read_structures, write_labels, write_structures
from monai_ext.io.contours import fill_nested, outlines
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure
from monai_ext.io.volumes import read_grid
from monai_ext.labels import MAX_LABEL_VALUE
from tests.support import clinical

SHAPE = (13, 11, 3)
AFFINE = np.array([[-0.4, 0.6, 0, 10], [-0.3, -0.8, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
NAMES = ("liver", "PTV 70", "Body", "absent")
ONE_FILE = ("rtstruct.dcm", "seg.dcm", "seg.nrrd")
SEEDS = st.integers(0, 2**32 - 1)
VALUES = st.lists(st.integers(1, 300) | st.integers(1, MAX_LABEL_VALUE), min_size=4, max_size=4, unique=True)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return clinical.write_series(tmp_path_factory.mktemp("ct"), np.zeros(SHAPE), AFFINE)[0].parent


@pytest.fixture(scope="module")
def grid(series):
    return read_grid(series)


def random_masks(seed):
    """Specks, a sieve, rings within rings, and nothing."""
    rng = np.random.RandomState(seed)
    offsets = np.moveaxis(np.indices(SHAPE)[:2], 0, -1) - rng.randint(3, 8, 2)
    rings = np.abs(offsets).max(-1) // rng.randint(1, 3, SHAPE[2]) % 2 == 0
    return [rng.rand(*SHAPE) < rng.rand() / 2, rng.rand(*SHAPE) < 0.8, rings, np.zeros(SHAPE, bool)]


def structures_of(masks, values):
    structures = [Structure(name, value) for name, value in zip(NAMES, values, strict=False)]
    for structure, mask in zip(structures, masks, strict=True):
        structure.add(mask[:8])
        structure.add(mask[8:], (8, 0, 0))
    return structures


def contents(path, grid):
    found, _ = read_structures(path, grid)
    assert all(item.is_drawn for item in found)
    return {item.name: (item.value, item.mask(grid.shape)) for item in found}


@settings(max_examples=40, derandomize=True)
@given(SEEDS)
def test_each_island_is_one_contour_that_any_reader_fills_alike(seed):
    for mask in (whole[..., 0] for whole in random_masks(seed)[:3] if whole[..., 0].any()):
        contours = list(outlines(mask))
        assert np.array_equal(sum(polygon2mask(mask.shape, points) * 1 for points in contours), mask)
        assert np.array_equal(fill_nested(contours, mask.shape), mask)
        assert ndimage.label(mask, np.ones((3, 3)))[1] <= len(contours) <= ndimage.label(mask)[1]


@pytest.mark.parametrize("ending", ONE_FILE)
@settings(max_examples=6, derandomize=True)
@given(seed=SEEDS, values=VALUES)
def test_overlapping_structures_survive_one_file(grid, tmp_path, ending, seed, values):
    masks = random_masks(seed)
    write_structures(path := tmp_path / f"a.{ending}", structures_of(masks, values), grid)
    np.testing.assert_equal(contents(path, grid), dict(zip(NAMES, zip(values, masks, strict=True), strict=True)))
    assert [item.value for item in named_structures(path)] == values


@pytest.mark.parametrize("ending", [*ONE_FILE, "nrrd", "nii.gz", "mha"])
@settings(max_examples=3, derandomize=True)
@given(seed=SEEDS, values=VALUES)
def test_a_label_map_survives(grid, tmp_path, ending, seed, values):
    label_map = np.select(random_masks(seed), values).astype(np.uint32)
    write_labels(path := tmp_path / f"a.{ending}", label_map, grid, dict(zip(NAMES, values, strict=True)))
    assert np.array_equal(sum(value * mask.astype(int) for value, mask in contents(path, grid).values()), label_map)


@settings(max_examples=2, derandomize=True)
@given(seed=SEEDS)
def test_overlaps_survive_a_chain_of_conversions(series, grid, tmp_path_factory, seed):
    folder = tmp_path_factory.mktemp("chain")
    masks = random_masks(seed)
    (source := folder / "given").mkdir()
    for name, mask in zip("abcd", masks, strict=True):
        nib.save(nib.Nifti1Image(np.uint8(mask), AFFINE), source / f"{name}.nii")
    for name in (*(f"x.{ending}" for ending in ONE_FILE), "masks"):
        convert_volume(source, folder / name, series)
        source = folder / name
        np.testing.assert_equal([mask for _, mask in contents(source, grid).values()], masks)


def test_other_readers_see_the_overlaps(grid, tmp_path):
    masks = random_masks(0)
    masks[1] = ~masks[0]
    structures = structures_of(masks, (5, 300, 2, 9))
    write_structures(tmp_path / "a.seg.nrrd", structures, grid)
    layers, header = nrrd.read(str(tmp_path / "a.seg.nrrd"))
    assert np.array_equal(layers, [5 * masks[0] + 300 * masks[1], 2 * masks[2]])
    assert [header[f"Segment{number}_Layer"] for number in range(4)] == ["0", "0", "1", "0"]
    write_structures(tmp_path / "a.seg.dcm", structures, grid)
    seg = highdicom.seg.segread(tmp_path / "a.seg.dcm")
    slices = [frame.file.instance for frame in grid.header[0]]
    assert np.array_equal(seg.get_pixels_by_source_instance(slices).T, masks)
    assert list(seg.segment_numbers) == [1, 2, 3, 4] and seg.SegmentsOverlap == "YES"
    write_structures(tmp_path / "a.seg.dcm", structures[:2], grid)
    assert pydicom.dcmread(tmp_path / "a.seg.dcm").SegmentsOverlap == "NO"


def test_values_are_made_up_only_where_needed_and_what_is_not_drawn_is_left_out(grid, tmp_path):
    structures = [Structure("a"), Structure("b", 4), Structure("c", 4), Structure("d", 2, is_drawn=False)]
    write_structures(path := tmp_path / "a.rtstruct.dcm", structures, grid)
    assert {name: value for name, (value, _) in contents(path, grid).items()} == {"a": 5, "b": 4, "c": 6}
    for name, given_structures in (("a.nii.gz", structures), ("b.seg.dcm", structures[3:])):
        with pytest.raises(SettingError, match=name):
            write_structures(tmp_path / name, given_structures, grid)
