from pathlib import Path

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from skimage.draw import polygon2mask

from monai_ext.errors import DataError
from monai_ext.io import read_volume
from monai_ext.io.contours import fill_odd
from monai_ext.io.geometry import Grid, Volume
from monai_ext.io.label_files import label_ending, named_structures, read_structures, write_labels
from monai_ext.io.label_maps import as_whole_numbers, on_grid
from monai_ext.io.structures import Structure, numbered, paint, turned
from monai_ext.io.volumes import read_grid
from tests.support import clinical
from tests.support.clinical import AXIS_ORDERS, reordered

SHAPE = (7, 6, 5)
LABELS = np.random.RandomState(0).randint(0, 3, SHAPE).astype(np.uint8)
AFFINE = np.array([[-0.4, 0.6, 0, 10], [-0.3, -0.8, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
GRID = Grid(SHAPE, 1, AFFINE)
NAMES = {"liver": 1, "tumor": 2}


def moved(*voxels):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), voxels)


def masks(path, grid=GRID):
    return {item.name: item.mask(grid.shape) for item in read_structures(path, grid).items}


def assert_holds(path, label_map=LABELS, names=NAMES):
    np.testing.assert_equal(masks(path), {name: label_map == value for name, value in names.items()})


def placed(array, affine, **fields):
    return on_grid(Volume.of(array[None], Grid(array.shape, 1, affine, **fields)), Path("a.nii"), GRID, "ct")


def square(low, high, level):
    return [[low, low, level], [high, low, level], [high, high, level], [low, high, level]]


@pytest.fixture
def series(tmp_path):
    return clinical.write_series(tmp_path / "ct", LABELS, AFFINE)[0].parent


def test_all_48_axis_orders():
    for order in AXIS_ORDERS:
        volume = placed(*reordered(LABELS, AFFINE, *order))
        assert np.array_equal(volume.array[0], LABELS) and np.allclose(volume.grid.affine, AFFINE)


@given(st.sampled_from(AXIS_ORDERS), st.tuples(*[st.integers(-9, 9)] * 3), st.tuples(*[st.integers(1, 3)] * 3))
def test_a_part_in_any_axis_order_finds_its_place(order, start, sides):
    part = np.arange(np.prod(sides)).reshape(sides)
    array, found = turned(*reordered(part, moved(*start), *order), GRID)
    assert np.array_equal(array, part) and tuple(found) == start


@pytest.mark.parametrize(
    ("array", "affine", "advice"),
    [
        (LABELS, moved(0.5, 0, 0), "copy the image's header"),
        (LABELS, moved(0, 0, 1), "copy the image's header"),
        (LABELS, AFFINE * [1, 1, 2, 1], "copy the image's header"),
        (LABELS[1:], AFFINE, "Resample it onto"),
    ],
)
def test_another_grid_is_refused(array, affine, advice):
    with pytest.raises(DataError, match=f"a.nii is not on the grid of ct.*{advice}"):
        placed(array, affine)


def test_a_label_map_without_a_place_takes_the_images():
    lost = nib.affines.from_matvec(AFFINE[:3, :3])
    for volume, note in ((placed(LABELS, lost), "origin"), (placed(LABELS, np.eye(4), is_placed=False), "where it")):
        assert np.array_equal(volume.array[0], LABELS) and note in volume.grid.notes[0]


@pytest.mark.parametrize(("dtype", "top"), [("u1", 2), ("u1", 7), ("u1", 24), ("i2", 4), ("i2", 117), ("i2", 2035)])
def test_labels_that_nibabel_scaled_are_whole_numbers(tmp_path, dtype, top):
    label_map = np.arange(top + 1.0).reshape(-1, 1, 1)
    nib.save(nib.Nifti1Image(label_map, AFFINE, dtype=dtype), tmp_path / "a.nii")
    assert nib.load(tmp_path / "a.nii").dataobj.slope != 1
    assert np.array_equal(as_whole_numbers(read_volume(tmp_path / "a.nii"), tmp_path).array[0], label_map)


@pytest.mark.parametrize(
    ("value", "message"), [(0.5, "fractional"), (-1, "from -1"), (np.nan, "NaN"), (1e9, "labels go")]
)
def test_what_is_no_label(value, message):
    with pytest.raises(DataError, match=message):
        as_whole_numbers(Volume.of(np.where(LABELS == 1, value, LABELS / 1)[None], GRID), Path("a.nii"))


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(3, 12), min_size=1, max_size=3))
def test_polygons_are_filled_as_scikit_image_does(seed, counts):
    rng = np.random.RandomState(seed)
    polygons = [rng.uniform(-5, 20, (count, 2)) for count in counts]
    assert np.array_equal(fill_odd(polygons, (15, 12)), sum(polygon2mask((15, 12), one) * 1 for one in polygons) % 2)


@settings(max_examples=20)
@given(arrays(np.uint8, SHAPE, elements=st.integers(0, 2)), st.sampled_from(AXIS_ORDERS))
def test_any_label_map_survives_rtstruct_and_seg(series, label_map, order):
    array, affine = reordered(label_map, AFFINE, *order)
    for name in ("a.rtstruct.dcm", "a.seg.dcm"):
        write_labels(series.parent / name, label_map, read_grid(series), NAMES)
        found = masks(series.parent / name, Grid(array.shape, 1, affine))
        np.testing.assert_equal(found, {name: array == value for name, value in NAMES.items()})


def test_contours_within_contours_are_holes(tmp_path):
    ring = np.zeros(SHAPE)
    ring[:5, :5, 1], ring[1:4, 1:4, 1], ring[2, 2, 1] = 1, 0, 1
    contours = {"ring": [square(-0.5, 4.5, 1), square(0.5, 3.5, 1.1), square(1.5, 2.5, 1)]}
    assert_holds(clinical.write_rtstruct(tmp_path / "RS", contours, AFFINE), ring, {"ring": 1})


@pytest.mark.parametrize(
    ("levels", "kind", "message"),
    [
        ((4, 5), "CLOSED_PLANAR", "1 slice(s) beyond"),
        ((0, 2, 4), "CLOSEDPLANAR_XOR", "slices that are no neighbors"),
        ((1,), "OPEN_PLANAR", "no closed contours for a"),
        ((1.5,), "CLOSED_PLANAR", "Error: 0.5 of a slice off"),
        ((9,), "CLOSED_PLANAR", "Error: no contour inside"),
    ],
)
def test_odd_contours_are_named(tmp_path, levels, kind, message):
    path = clinical.write_rtstruct(tmp_path / "RS", {"a": [square(0.5, 3.5, z) for z in levels]}, AFFINE, kind)
    if message.startswith("Error"):
        with pytest.raises(DataError, match=f"RS.*{message[7:]}"):
            masks(path)
    else:
        assert message in read_structures(path, GRID).notes[0]


@pytest.mark.parametrize("order", AXIS_ORDERS[::7])
def test_a_seg_in_any_axis_order(series, order):
    path = clinical.write_seg(series / "SEG", series, *reordered(LABELS, AFFINE, *order), NAMES)
    assert_holds(path)
    assert [(item.name, item.value) for item in named_structures(path)] == list(NAMES.items())


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [("FRACTIONAL", "rle"), ("LABELMAP", "implicit"), ("LABELMAP", "jpeg_ls"), ("BINARY", "deflated")],
)
def test_each_kind_of_seg(series, tmp_path, kind, syntax):
    described = highdicom.seg.segread(clinical.write_seg(tmp_path / "a.dcm", series, LABELS, AFFINE, NAMES))
    pixels = np.eye(3)[LABELS.T][..., 1:] * 0.3 + 0.3 if kind == "FRACTIONAL" else LABELS.T
    sources, numbers = [pydicom.dcmread(path) for path in sorted(series.iterdir())], ("1.2", 1, "1.3", 1, *"abcd")
    options = {} if syntax == "deflated" else {"transfer_syntax_uid": clinical.SYNTAXES[syntax]}
    seg = highdicom.seg.Segmentation(sources, pixels, kind, described.SegmentSequence, *numbers, **options)
    seg.file_meta.TransferSyntaxUID = clinical.SYNTAXES[syntax]
    seg.save_as(tmp_path / "b.dcm")
    assert_holds(tmp_path / "b.dcm")


@pytest.mark.parametrize(("affine", "message"), [(moved(0, 0, 0.5), "do not fall on"), (moved(0, 0, 2), "outside")])
def test_a_seg_of_another_image_is_refused(series, tmp_path, affine, message):
    with pytest.raises(DataError, match=f"a.dcm.*{message}"):
        masks(clinical.write_seg(tmp_path / "a.dcm", series, LABELS, affine, NAMES))


@pytest.mark.parametrize(("levels", "is_striped"), [((0, 1, 3, 6, 9), True), ((0, 1, 2, 3, 9), False)])
def test_contours_that_were_mostly_not_interpolated_are_known(tmp_path, levels, is_striped):
    path = clinical.write_rtstruct(tmp_path / "RS", {"a": [square(0.5, 3.5, z) for z in levels]}, AFFINE)
    assert read_structures(path, Grid((6, 6, 10), 1, AFFINE)).items[0].is_striped == is_striped


@pytest.mark.parametrize("name", ["a.seg.dcm", "a.rtstruct.dcm"])
def test_labels_need_the_series_or_its_frame_of_reference(series, tmp_path, name):
    write_labels(path := tmp_path / name, LABELS, read_grid(series), NAMES)
    source = pydicom.dcmread(series / "0000.dcm")

    def other(folder, **tags):
        return read_grid(clinical.write_series(tmp_path / folder, LABELS, AFFINE, **tags)[0])

    assert not read_structures(path, other("same", SeriesInstanceUID=source.SeriesInstanceUID)).notes
    frame = {"FrameOfReferenceUID": source.FrameOfReferenceUID}
    assert "another series of the same frame" in read_structures(path, other("phase", **frame)).notes[0]
    with pytest.raises(DataError, match="another patient"):
        read_structures(path, other("stranger", PatientID="P2", **frame))
    assert "placed as it is" in read_structures(path, other("bare", FrameOfReferenceUID=None)).notes[0]
    later = other("later")
    assert not read_structures(path, later, only=["spleen"]).notes
    with pytest.raises(DataError, match="another series and frame of reference"):
        read_structures(path, later)


def test_a_cropped_slicer_file_in_another_axis_order(tmp_path):
    fields = {f"Segment{v - 1}_{key}": x for n, v in NAMES.items() for key, x in (("Name", n), ("LabelValue", v))}
    part, expected = reordered(LABELS[2:5, 1:, 3:], moved(2, 1, 3), *AXIS_ORDERS[29]), np.zeros(SHAPE)
    expected[2:5, 1:, 3:] = LABELS[2:5, 1:, 3:]
    assert_holds(clinical.write_nrrd(tmp_path / "A.SEG.NRRD", *part, **fields), expected)


def test_an_old_slicer_file_has_a_layer_for_each_segment(tmp_path):
    fields = {"kinds": ["list", *["domain"] * 3], "Segment0_Name": "liver", "Segment1_Name": "tumor"}
    fields["space directions"] = np.vstack([[np.nan] * 3, (clinical.LPS @ AFFINE)[:3, :3].T])
    path = clinical.write_nrrd(tmp_path / "a.seg.nrrd", np.uint8([LABELS > 0, LABELS > 1]), AFFINE, **fields)
    np.testing.assert_equal(masks(path), {"liver": LABELS > 0, "tumor": LABELS > 1})


def test_a_folder_of_masks_in_any_formats(tmp_path):
    folder = tmp_path / "case 1" / "masks"
    clinical.write_mha(folder / "case 1_liver.mhd", *reordered(np.uint8(LABELS == 1) * 255, AFFINE, *AXIS_ORDERS[9]))
    nib.save(nib.Nifti1Image(np.float32(LABELS == 2), AFFINE), folder / "tumor.nii.gz")
    clinical.write_nrrd(folder / "spleen.nrrd", LABELS * 0, AFFINE)
    assert_holds(folder, names={**NAMES, "spleen": 9})
    clinical.write_nrrd(folder / "all.nrrd", LABELS, AFFINE)
    with pytest.raises(DataError, match=r"all\.nrrd has several values"):
        masks(folder)


def test_the_smaller_structure_wins():
    tumor, liver = Structure("Tumor"), Structure("liver")
    tumor.add(LABELS > 1)
    liver.add(LABELS > 0)
    assert numbered([[tumor, liver]]) == {"liver": 1, "Tumor": 2}
    label_map, overlaps = paint([tumor, liver], NAMES, SHAPE)
    assert np.array_equal(label_map, LABELS) and overlaps == f"Tumor over liver in {(LABELS > 1).sum()} voxels"


def test_results_go_back_in_the_form_of_their_input(series, tmp_path):
    page = Image.new("L", (4, 4))
    page.save(tmp_path / "stack.tiff", save_all=True, append_images=[page] * 3), page.save(tmp_path / "one.tiff")
    images = [series, *map(Path, ("a.hdr", "a.NHDR", "a.mhd")), tmp_path / "stack.tiff", tmp_path / "one.tiff"]
    assert [label_ending(path, None) for path in images] == [".seg.dcm", ".nii.gz", ".nrrd", ".mha", ".tif", ".png"]
    with pytest.raises(DataError, match="no DICOM series"):
        label_ending(images[1], "rtstruct")


def test_labels_of_another_patient_and_series_are_refused(series, tmp_path):
    path = clinical.write_seg(tmp_path / "a.dcm", series, LABELS, AFFINE, NAMES)
    other = clinical.write_series(tmp_path / "other", LABELS, AFFINE, "P2")[0]
    with pytest.raises(DataError, match="another patient"):
        read_structures(path, read_grid(other))


def test_the_names_of_structures_hold_no_patient(tmp_path):
    clinical.write_series(tmp_path / "ct", LABELS, AFFINE, "4711", PatientName="Müller^Ann^L")
    grid, names = read_grid(tmp_path / "ct"), {"GTV_MÜLLER_Ann": 1, "4711 Annulus_L": 2}
    for ending in ("seg.dcm", "rtstruct.dcm"):
        write_labels(path := tmp_path / f"a.{ending}", np.zeros(SHAPE, np.uint8), grid, names)
        structures, notes = read_structures(path, grid)
        assert [item.name for item in structures] == ["GTV_patient", "patient Annulus_L"]
    assert "has no contours" in notes[0]


def test_open_contours_beside_closed_ones_are_refused(tmp_path):
    squares = [[(1, 1, level), (4, 1, level), (4, 4, level), (1, 4, level)] for level in (1, 2)]
    dataset = pydicom.dcmread(clinical.write_rtstruct(tmp_path / "RS", {"a": squares}, AFFINE))
    dataset.ROIContourSequence[0].ContourSequence[1].ContourGeometricType = "OPEN_PLANAR"
    dataset.save_as(tmp_path / "RS")
    assert not read_structures(tmp_path / "RS", GRID, only=["b"]).notes
    with pytest.raises(DataError, match="open contours of a"):
        read_structures(tmp_path / "RS", GRID)
