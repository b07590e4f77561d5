"""Structures as clinics and their tools store them, and results as a planning system expects them."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from monai_ext.cli.converting import convert_volume
from monai_ext.errors import DataError
from monai_ext.io import read_structures, write_labels, write_structures
from monai_ext.io.geometry import Grid
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, numbered
from monai_ext.io.volumes import read_grid
from tests.support import clinical
from tests.support.clinical import item

SHAPE = (23, 21, 3)
AFFINE = np.array([[-0.4, 0.6, 0, 10], [-0.3, -0.8, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
GRID = Grid(SHAPE, 1, AFFINE)
LUNGS = np.zeros(SHAPE, np.uint8)
LUNGS[2:8, 2:8, 1] = 1
LUNGS[12:20, 2:8, 1] = 2
NAMES = {"right": 1, "left": 2}
DICOM = ("a.seg.dcm", "a.rtstruct.dcm")


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return clinical.write_series(tmp_path_factory.mktemp("ct"), LUNGS, AFFINE)[0].parent


def polygon(*points, level=1):
    return [[x, y, level] for x, y in points]


def square(low, high, level=1):
    """Around the pixels from `low` to `high`, which is left out."""
    return polygon(*np.subtract([(low, low), (high, low), (high, high), (low, high)], 0.5), level=level)


def sizes(path, only=None):
    return {one.name: one.size for one in read_structures(path, GRID, only=only).items}


def edit(path, change):
    dataset = pydicom.dcmread(path)
    change(dataset)
    dataset.save_as(path)
    return path


KEYHOLE = [*square(2, 12), square(2, 12)[0], square(5, 9)[0], *square(5, 9)[::-1]]
ARCH = polygon(*np.add([(0, 0), (9, 0), (9, 9), (6, 9), (6, 3), (3, 3), (3, 9), (0, 9)], 0.5))
BAR = polygon(*np.add([(1, 5), (8, 5), (8, 7), (1, 7)], 0.5))


@pytest.mark.parametrize(
    ("contours", "kind", "size"),
    [
        ([square(4, 14), square(9, 19)], "CLOSED_PLANAR", 175),
        ([square(4, 14), square(9, 19)], "CLOSEDPLANAR_XOR", 150),
        ([square(4, 14), square(4, 14)[::-1], square(4, 14)], "CLOSED_PLANAR", 100),
        ([square(4, 14), square(4.1, 14.1)], "CLOSED_PLANAR", 100),
        ([square(4, 14), square(6, 9)] * 2, "CLOSED_PLANAR", 91),
        ([square(4, 14), square(4, 7)], "CLOSED_PLANAR", 91),
        ([square(0, 14), square(2, 6), square(4, 8)], "CLOSED_PLANAR", 196 - 28),
        ([square(-9, 99), square(2, 6)], "CLOSED_PLANAR", 23 * 21 - 16),
        ([KEYHOLE], "CLOSED_PLANAR", 84),
        ([KEYHOLE, square(6, 8)], "CLOSED_PLANAR", 88),
        ([ARCH, BAR], "CLOSED_PLANAR", 63 + 6),
    ],
)
def test_only_a_contour_within_another_is_a_hole(tmp_path, contours, kind, size):
    assert sizes(clinical.write_rtstruct(tmp_path / "RS", {"a": contours}, AFFINE, kind)) == {"a": size}


def test_contours_through_pixel_centers_hold_those_pixels_if_they_were_traced(tmp_path):
    box = square(4.5, 9.5)
    hole = polygon((5, 6), (6, 5), (7, 6), (6, 7))
    contours = {"box": [box], "pierced": [box, hole, polygon((15, 15)), polygon((1, 1), (1, 3))]}
    path = clinical.write_rtstruct(tmp_path / "RS", contours, np.eye(4))
    grid = Grid(SHAPE, 1, np.eye(4))
    assert [one.size for one in read_structures(path, grid).items] == [25, 35 + 1 + 3]
    edit(path, lambda dataset: dataset.update({"ManufacturerModelName": "rt-utils"}))
    assert [one.size for one in read_structures(path, grid).items] == [36, 35 + 1 + 3]


def test_an_roi_with_no_contour_is_not_drawn(series, tmp_path):
    path = clinical.write_rtstruct(tmp_path / "RS", {"a": [square(1, 3)], "A": [], "b": [], "c": []}, AFFINE)
    edit(path, lambda dataset: dataset.ROIContourSequence.pop())
    for found in (named_structures(path), read_structures(path, GRID).items):
        assert {one.name: one.is_drawn for one in found} == {"a": True, "b": False, "c": False}
    convert_volume(path, tmp_path / "masks", series)
    assert [file.name for file in (tmp_path / "masks").iterdir()] == ["a.nii.gz"]


def slicer_file(path, *names, **fields):
    for number, name in enumerate(names):
        fields |= {f"Segment{number}_Name": name, f"Segment{number}_LabelValue": number + 1}
    return clinical.write_nrrd(path, LUNGS, AFFINE, **fields)


def test_a_structure_that_is_not_wanted_cannot_fail_or_give_a_note(series, tmp_path):
    contours = {"right": [square(2, 8)], "left": [square(2, 8, 1.4)], "far": [square(2, 8, 9)]}
    rtstruct = clinical.write_rtstruct(tmp_path / "RS", contours, AFFINE)
    seg = clinical.write_seg(tmp_path / "a.dcm", series, LUNGS, AFFINE, NAMES)
    edit(seg, lambda dataset: dataset.PerFrameFunctionalGroupsSequence[-1].pop("PlanePositionSequence"))
    slicer = slicer_file(tmp_path / "a.seg.nrrd", "right", "left", "lost", Segment2_Layer=7)
    clinical.write_nrrd(tmp_path / "masks" / "right.nrrd", np.uint8(LUNGS == 1), AFFINE)
    (tmp_path / "masks" / "left.nrrd").write_text("cut off")
    for path in (rtstruct, seg, slicer, tmp_path / "masks"):
        found, notes = read_structures(path, GRID, only=["Right"])
        assert {one.name: one.size for one in found if one.pieces} == {"right": 36} and not notes
        assert [one.name for one in found] == [one.name for one in named_structures(path)]
        with pytest.raises(DataError):
            read_structures(path, GRID)


def lungs(kind, folder, series):
    """Two structures that are both called Lung."""
    if kind == "slicer":
        return slicer_file(folder / "a.seg.nrrd", "Lung", "Lung")
    if kind == "folder":
        for name, value in NAMES.items():
            clinical.write_nrrd(folder / f"{name}.seg.nrrd", np.uint8(value == LUNGS), AFFINE, Segment0_Name="Lung")
        return folder
    if kind == "rtstruct":
        left = polygon((11.5, 1.5), (19.5, 1.5), (19.5, 7.5), (11.5, 7.5))
        path = clinical.write_rtstruct(folder / "RS", {"right": [square(2, 8)], "left": [left]}, AFFINE)
    else:
        path = clinical.write_seg(folder / "a.dcm", series, LUNGS, AFFINE, NAMES)
    dataset = pydicom.dcmread(path)
    dataset.PatientName = "Smith^Ann"
    for entry, side in zip(dataset.get("SegmentSequence") or dataset.StructureSetROISequence, NAMES, strict=True):
        if kind == "rtstruct":
            entry.update({"ROIName": "Lung", "ROIDescription": f"{side} lung"})
        elif kind == "description":
            entry.update({"SegmentLabel": "Lung", "SegmentDescription": f"{side} Smith"})
        else:
            entry.SegmentLabel = "Lung"
            entry.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [
                item(CodeMeaning=side)
            ]
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    ("kind", "right", "left"),
    [
        ("description", "Lung_right patient", "Lung_left patient"),
        ("code", "Lung_right", "Lung_left"),
        ("rtstruct", "Lung_right", "Lung_left"),
        ("folder", "Lung_right", "Lung_left"),
        ("slicer", "Lung_1", "Lung_2"),
    ],
)
def test_structures_of_one_name_stay_apart_unless_that_name_is_asked_for(series, tmp_path, kind, right, left):
    path = lungs(kind, tmp_path, series)
    assert sizes(path) == {right: 36, left: 48}
    assert sizes(path, only=[left]) == {right: 0, left: 48}
    joined = read_structures(path, GRID, only=["lung"]).items
    assert sorted((one.name, one.size) for one in joined) == [("Lung", 36), ("Lung", 48)]
    assert set(numbered([named_structures(path)])) == {right, left}
    assert numbered([named_structures(path), [Structure("Lung")]]) == {"Lung": 1}


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_binary_seg_in_rle(series, tmp_path, is_packed):
    path = clinical.compress_bits(clinical.write_seg(tmp_path / "a.dcm", series, LUNGS, AFFINE, NAMES), is_packed)
    np.testing.assert_equal([one.mask(SHAPE) for one in read_structures(path, GRID).items], [LUNGS == 1, LUNGS == 2])


@pytest.mark.parametrize("names", [[], ["lesion"]])
def test_slicers_empty_segmentation_lies_on_any_grid(tmp_path, names):
    fields = {"Segmentation_MasterRepresentation": "Binary labelmap"} | {
        f"Segment{n}_Name": x for n, x in enumerate(names)
    }
    path = clinical.write_nrrd(tmp_path / "a.seg.nrrd", np.zeros((1, 1, 1), np.uint8), np.eye(4), **fields)
    assert sizes(path) == dict.fromkeys(names, 0)
    assert [one.name for one in named_structures(path) if one.is_drawn] == names


def test_an_roi_has_the_type_that_its_name_suggests(series, tmp_path):
    types = {"PTV70": "PTV", "ctv_high": "CTV", "boostGTV": "GTV", "ITV": "CTV", "BODY": "EXTERNAL"}
    types |= dict.fromkeys(("Parotid_L", "Lungs-GTV", "RectVol", "Vertebral body"), "ORGAN")
    write_structures(path := tmp_path / "a.rtstruct.dcm", [Structure(name) for name in types], read_grid(series))
    found = [entry.RTROIInterpretedType for entry in pydicom.dcmread(path).RTROIObservationsSequence]
    assert found == list(types.values())


@pytest.mark.parametrize("name", DICOM)
def test_a_result_is_of_the_same_patient_to_an_archive(tmp_path, name):
    others = [item(PatientID="7", IssuerOfPatientID="Zürich")]
    tags = {"IssuerOfPatientID": "Köln", "PatientIdentityRemoved": "YES", "OtherPatientIDsSequence": others}
    source = clinical.write_series(tmp_path / "ct", LUNGS, AFFINE, SpecificCharacterSet="ISO_IR 100", **tags)[0]
    write_labels(tmp_path / name, LUNGS, read_grid(source), NAMES)
    written = pydicom.dcmread(tmp_path / name)
    assert {keyword: written.get(keyword) for keyword in tags} == tags and written.DeidentificationMethod


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("scan", ["CT_small.dcm", "MR_small.dcm", "enhanced MR"])
def test_dciodvfy_finds_no_error(tmp_path, scan):
    (folder := tmp_path / "scan").mkdir()
    if scan == "enhanced MR":
        path = clinical.write_enhanced(folder / "a.dcm", LUNGS, AFFINE, Modality="MR")
        edit(path, lambda dataset: dataset.update({"SOPClassUID": pydicom.uid.EnhancedMRImageStorage}))
    else:
        shutil.copy(get_testdata_file(scan, download=False), folder)
    structures = [Structure("Body", 5), Structure("PTV é", 70000), Structure("absent", 2)]
    structures[0].add(LUNGS[..., 1:2] == 0)
    structures[1].add(LUNGS[..., 1:2] < 2)
    for name in DICOM:
        write_structures(tmp_path / name, structures, read_grid(folder))
        said = subprocess.run(["dciodvfy", tmp_path / name], capture_output=True, text=True, errors="replace").stderr
        assert "Error" not in said and ("Segmentation" in said or "RTStructureSet" in said), said


def test_contours_in_two_planes_of_one_slice_make_no_hole(tmp_path):
    path = clinical.write_rtstruct(tmp_path / "rs.dcm", {"gland": [square(2, 12), square(3, 11, level=1.2)]}, AFFINE)
    with pytest.raises(DataError, match="gland has contours in two planes"):
        sizes(path)
    beside = {"lungs": [square(2, 5, level=0.9), square(8, 12, level=1.1)]}  # as on slices that are slightly tilted
    assert sizes(clinical.write_rtstruct(tmp_path / "beside.dcm", beside, AFFINE)) == {"lungs": 25}


def test_structures_in_two_frames_of_reference_are_not_put_on_one_image(tmp_path):
    def change(dataset):
        dataset.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID=uid) for uid in ("1.2.3", "1.2.4")]
        for entry, uid in zip(dataset.StructureSetROISequence, ("1.2.3", "1.2.4"), strict=True):
            entry.ReferencedFrameOfReferenceUID = uid
        dataset.ApprovalStatus = "REJECTED"

    contours = {"cord": [square(2, 5)], "GTV_MR": [square(8, 12)]}
    path = edit(clinical.write_rtstruct(tmp_path / "rs.dcm", contours, AFFINE), change)
    with pytest.raises(DataError, match="several frames of reference: cord; GTV_MR"):
        sizes(path)
    assert sizes(path, only=["cord"]) == {"cord": 9, "GTV_MR": 0}
    assert read_structures(path, GRID, only=["cord"]).notes == [f"{path} is marked as rejected."]
