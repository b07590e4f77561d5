"""Series that take more than stacking: time points, inverted values, units, SPECT, radiographs and uneven slices."""

import contextlib
import importlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK
from nibabel.affines import from_matvec
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.scans import stated_units
from monai_ext.cases.table import Case
from monai_ext.cli import main
from monai_ext.errors import DataError
from monai_ext.io import read_volume, write_volume
from monai_ext.io.dicom.importing import library
from monai_ext.io.geometry import Grid
from monai_ext.io.label_files import label_ending, read_structures, write_labels
from monai_ext.io.planes import read_any
from monai_ext.io.volumes import read_grid
from tests.support import clinical
from tests.support.clinical import item, write_enhanced, write_series

AFFINE = np.diag([-1.0, -1.0, 2.0, 1.0])
ARRAY = np.random.RandomState(0).randint(0, 2000, (4, 6, 3)).astype(np.int16)
PET = {"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage}
HEAD = [0, 2, 4, 6, 8, 11.5, 16.5, 21.5, 26.5]  # thin slices, a seam, and thick ones


def write_times(folder, **by_time):
    """Three volumes of two slices that hold their time. Names and instance numbers are in no order of time."""
    times = [2, 0, 1, 1, 2, 0]
    tags = {key: lambda number, own=own: own[times[number]] for key, own in by_time.items()}
    tags["ImagePositionPatient"] = lambda number: [0, 0, number // 3]
    return write_series(folder, np.broadcast_to(times, (2, 2, 6)), AFFINE, **tags)


def write_enhanced_times(path, group, **by_time):
    """The same in one file, with the elements in a functional group."""
    times = [2, 0, 1, 1, 2, 0]
    array = np.broadcast_to(times, (2, 2, 6))
    dataset = pydicom.dcmread(write_enhanced(path, array, AFFINE, ImagePositionPatient=lambda n: [0, 0, n // 3]))
    dataset.update({"Modality": "MR", "SOPClassUID": uid.EnhancedMRImageStorage, "EchoPulseSequence": "GRADIENT"})
    for frame, time in zip(dataset.PerFrameFunctionalGroupsSequence, times, strict=True):
        setattr(frame, group, [item(**{key: own[time] for key, own in by_time.items()})])
    dataset.save_as(path)
    return path


def assert_in_order_of_time(path):
    assert read_volume(path).array[:, 0, 0].round(3).tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    "by_time",
    [
        {"AcquisitionTime": ["0959", "100000.25", "100000.5"], "AcquisitionNumber": [3, 2, 1]},
        {"AcquisitionTime": ["235900", "000100", "000300"]},
        {"AcquisitionTime": ["235900", "000100", "000300"], "AcquisitionDate": ["20201231"] * 3},
        {"AcquisitionTime": ["090000", "080000", "070000"], "AcquisitionDate": ["20201231", "20210101", "20210102"]},
        {"AcquisitionDateTime": ["20201025025900+0200", "20201025020100+0100", "20201025020200+0100"]},
        {"FrameReferenceTime": [900, 10000, 200000], "AcquisitionTime": ["120000"] * 3},
        {"FrameReferenceTime": [5, None, 1], "AcquisitionTime": ["1201", "1202", "1203"]},
        {"ImageIndex": [9, 10, 256]},
        {"ContentTime": ["1201", "1202", "1203"]},
        {"TriggerTime": [0, 40, 800], "CardiacNumberOfImages": [3] * 3, "AcquisitionTime": ["1203", "1201", "1202"]},
        {"TriggerTime": [302, 300, 301], "AcquisitionTime": ["1201", "1202", "1203"]},
        {"EchoTime": [5, 10, 20]},
    ],
    ids=" ".join,
)
def test_time_points_are_channels_in_order_of_time(tmp_path, by_time):
    write_times(tmp_path, **by_time)
    assert_in_order_of_time(tmp_path)


@pytest.mark.parametrize(
    ("group", "by_time"),
    [
        ("FrameContentSequence", {"TemporalPositionIndex": [1, 2, 256]}),
        ("FrameContentSequence", {"FrameAcquisitionDateTime": ["20201231235959", "20210101000000", "2021010101"]}),
        ("FrameContentSequence", {"DimensionIndexValues": [[1, 2], [1, 10], [2, 1]]}),
        ("TemporalPositionSequence", {"TemporalPositionTimeOffset": [0, 2.5, 10]}),
        ("CardiacSynchronizationSequence", {"NominalCardiacTriggerDelayTime": [0, 50, 100]}),
        ("UnassignedPerFrameConvertedAttributesSequence", {"FrameReferenceTime": [5, 10, 20]}),
        ("MREchoSequence", {"EffectiveEchoTime": [5, 10, 20]}),
    ],
)
def test_frames_of_an_enhanced_file_are_in_order_of_time_and_stay_so_when_written(tmp_path, group, by_time):
    path = write_enhanced_times(tmp_path / "scan/a.dcm", group, **by_time)
    assert_in_order_of_time(path)
    write_volume(tmp_path / "a.dicom", read_volume(path).array, read_grid(path))
    assert_in_order_of_time(tmp_path / "a.dicom")


@pytest.mark.parametrize(
    ("by_time", "message"),
    [
        ({"AcquisitionTime": ["1201", None, "1203"]}, "different orders, and 0002.dcm has no AcquisitionTime"),
        ({"InstanceNumber": [None] * 3}, "no time, echo or number says which"),
    ],
)
def test_an_order_that_is_in_doubt_is_refused(tmp_path, by_time, message):
    write_times(tmp_path, **by_time)
    with pytest.raises(DataError, match=message):
        read_grid(tmp_path)


@pytest.mark.parametrize(
    ("stored", "bits", "slope", "intercept", "expected"),
    [
        (ARRAY.view(np.uint16), 12, 1, 0, 4095 - ARRAY),
        (ARRAY.view(np.uint16), 16, 1, 0, 65535 - ARRAY.astype(int)),
        (ARRAY.view(np.uint16), 12, 0.5, -1024, (4095 - ARRAY) * 0.5 - 1024),
        (ARRAY - 1000, 16, 2, 10, (-1 - (ARRAY - 1000)) * 2 + 10),
    ],
)
def test_monochrome1_is_read_and_written_with_white_high(tmp_path, stored, bits, slope, intercept, expected):
    tags = {"BitsStored": bits, "HighBit": bits - 1, "RescaleSlope": slope, "RescaleIntercept": intercept}
    write_series(tmp_path / "a", stored, AFFINE, PhotometricInterpretation="MONOCHROME1", **tags)
    volume = read_volume(tmp_path / "a")
    assert np.array_equal(volume.array[0], expected)
    write_volume(tmp_path / "a.dicom", volume.array, volume.grid)
    np.testing.assert_allclose(clinical.load(tmp_path / "a.dicom")[0], expected, atol=0.6)


def test_inverted_slices_with_slopes_of_their_own_still_fit_together(tmp_path):
    stored = np.broadcast_to(np.uint16([400, 200, 100]), (2, 2, 3))
    write_series(tmp_path, stored, AFFINE, PhotometricInterpretation="MONOCHROME1", RescaleSlope=[1, 2, 4].__getitem__)
    assert np.ptp(read_volume(tmp_path).array) == 0


def test_activity_is_never_inverted(tmp_path):
    write_series(tmp_path, ARRAY, AFFINE, PhotometricInterpretation="MONOCHROME1", Units="BQML", **PET)
    assert np.array_equal(read_volume(tmp_path).array[0], ARRAY)


def test_a_series_in_two_units_is_refused(tmp_path):
    write_series(tmp_path, ARRAY, AFFINE, Units=["BQML", "CNTS", "BQML"].__getitem__, **PET)
    with pytest.raises(DataError, match=r"mixes images in Bq/ml \(0002.dcm\) and counts \(0001.dcm\)"):
        read_grid(tmp_path)


def test_cases_in_different_units_are_refused(tmp_path, capsys):
    scans = [tmp_path / "images" / name for name in "abc"]
    (tmp_path / "labels").mkdir()
    for number, (scan, unit) in enumerate(zip(scans, ("BQML", "GML", "BQML"), strict=True)):
        array = np.random.RandomState(number).randint(0, 2000, (8, 8, 4))
        write_series(scan, array, AFFINE, scan.name, Units=unit, **PET)
        write_volume(tmp_path / f"labels/{scan.name}.nii", np.uint8(array > 1000), read_grid(scan))
    assert main(["check", str(tmp_path)]) == 1
    assert f"{scans[1]} is in SUV, and 2 other scan(s) in Bq/ml" in capsys.readouterr().out
    assert main(["check", str(tmp_path), "--check_units", "false"]) == 0
    plan = SimpleNamespace(training_ranges=stated_units.training_units([Case("a", (scans[0],))]))
    assert stated_units.unknown_unit(plan, scans[2:]) is None
    assert "is in SUV, and the training data in Bq/ml" in stated_units.unknown_unit(plan, scans[1:2])
    pairs = [Case(low.name, (scans[0],), low_quality=low) for low in scans]
    assert [problem.case for problem in stated_units.mixed_pairs(pairs)] == ["b"]


def write_spect(path, array, kind="RECON TOMO", **tags):
    """One file of nuclear medicine, whose first slice is coronal and lies at 1, 2, 3."""
    (dataset,) = clinical.slices(array[..., :1], AFFINE, ImagePositionPatient=None, ImageOrientationPatient=None)
    detector = item(ImagePositionPatient=[1, 2, 3], ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    dataset.update({"Modality": "NM", "SOPClassUID": uid.NuclearMedicineImageStorage, "SpacingBetweenSlices": 4})
    dataset.update({"ImageType": ["ORIGINAL", "PRIMARY", kind, "EMISSION"], "DetectorInformationSequence": [detector]})
    dataset.update({"NumberOfFrames": array.shape[2], "PixelData": array.T.tobytes(), **tags})
    del dataset.RescaleSlope, dataset.RescaleIntercept
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("spacing", [4, -4])
def test_a_spect_is_placed_by_its_detector(tmp_path, spacing):
    path = write_spect(tmp_path / "a.dcm", ARRAY, SpacingBetweenSlices=spacing, SliceVector=[1, 2, 3])
    volume = read_volume(path)
    affine = clinical.LPS @ from_matvec([[1, 0, 0], [0, 0, spacing], [0, -1, 0]] * np.ones(3), [1, 2, 3])
    clinical.assert_same((volume.array[0], volume.grid.affine), (ARRAY, affine))
    write_volume(tmp_path / "a.dicom", volume.array, volume.grid)
    written = read_volume(tmp_path / "a.dicom")
    clinical.assert_same((written.array[0], written.grid.affine), (ARRAY, affine))


def test_a_gated_spect_in_its_unit(tmp_path):
    mapping = item(RealWorldValueSlope=0.5, MeasurementUnitsCodeSequence=[item(CodeValue="Bq/ml")])
    tags = {"SliceVector": [1, 2, 1, 2], "TimeSlotVector": [2, 2, 1, 1], "RealWorldValueMappingSequence": [mapping]}
    path = write_spect(tmp_path / "a.dcm", np.tile(np.int16([6, 8, 2, 4]), (2, 2, 1)), "RECON GATED TOMO", **tags)
    assert read_volume(path).array[:, 0, 0].tolist() == [[1, 2], [3, 4]] and stated_units.unit_of(path) == "Bq/ml"


@pytest.mark.parametrize(
    ("tags", "lack"), [({"kind": "TOMO"}, "ImagePositionPatient"), ({"SpacingBetweenSlices": None}, "SpacingBetween")]
)
def test_projections_and_slices_of_no_direction_are_no_volume(tmp_path, tags, lack):
    with pytest.raises(DataError, match=f"has no {lack}"):
        read_grid(write_spect(tmp_path / "a.dcm", ARRAY, **tags))


def write_radiographs(root, **tags):
    """A data set of four with PNG masks, where each patient has two in one series."""
    pixels = np.random.RandomState(0).randint(0, 4096, (12, 10, 4)).astype(np.uint16)
    shared = {"Modality": "DX", "SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "BitsStored": 12}
    shared |= dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    shared |= {"PatientID": lambda n: f"P{n // 2}", "SeriesInstanceUID": lambda n: f"2.25.{n // 2}", "HighBit": 11}
    paths = write_series(root / "images", pixels, AFFINE, **{**shared, "ImagerPixelSpacing": [0.2, 0.1], **tags})
    (root / "labels").mkdir()
    for path, own in zip(paths, pixels.T, strict=True):
        Image.fromarray(np.uint8(own > 3000)).save(root / f"labels/{path.stem}.png")
    return paths


@pytest.mark.parametrize("meaning", ["MONOCHROME1", "MONOCHROME2"])
def test_radiographs_are_2d_cases_of_their_patients(tmp_path, meaning):
    paths = write_radiographs(tmp_path, PhotometricInterpretation=meaning)
    table = read_labeled(tmp_path)
    assert [case.patient for case in table.labeled] == ["0000", "0000", "0002", "0002"] and not table.problems
    stored = pydicom.dcmread(paths[1]).pixel_array
    volume = read_any(paths[1])
    assert np.array_equal(volume.array[0, ..., 0].T, 4095 - stored if meaning == "MONOCHROME1" else stored)
    assert volume.grid.spacing == (1, 1, 1) and label_ending(paths[1], None) == ".png"
    assert read_grid(paths[1]).spacing[:2] == pytest.approx(SimpleITK.ReadImage(paths[1]).GetSpacing()[:2])


def test_a_damaged_radiograph_fails_only_its_case(tmp_path, capsys):
    write_radiographs(tmp_path)[0].write_bytes(b"")
    assert main(["check", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "3 sound cases" in said and "0000.dcm is truncated or damaged" in said


def test_a_data_set_of_no_usable_image_does_not_pass(tmp_path, capsys):
    write_radiographs(tmp_path, SamplesPerPixel=3)
    assert main(["check", str(tmp_path)])
    assert "0000.dcm is a color image" in "".join(capsys.readouterr())


def write_at(folder, heights, **tags):
    """Slices that hold ten times their height."""
    array = np.broadcast_to(np.multiply(heights, 10), (6, 6, len(heights)))
    return write_series(folder, array, AFFINE, ImagePositionPatient=lambda n: [0, 0, heights[n]], **tags)


@pytest.mark.parametrize(
    ("heights", "tags"),
    [
        (HEAD, {}),
        ([0, 5, 10, 15, 17, 19, 21, 26, 31], {}),
        ([0, 2.5, 5, 10, 15, 20], {}),
        ([0, 2.5, 5, 10, 15, 20], {"SliceThickness": None, "InstanceNumber": None}),
        ([0, 2.5, 5, 10, 15], {"SliceThickness": [2.5, 2.5, 2.5, 5, 5].__getitem__, "InstanceNumber": None}),
    ],
)
def test_several_spacings_give_an_even_volume_and_results_on_the_real_slices(tmp_path, heights, tags):
    paths = write_at(tmp_path / "ct", heights, **tags)
    volume = read_volume(tmp_path / "ct")
    levels = volume.grid.affine[2, 3] + volume.grid.affine[2, 2] * np.arange(volume.grid.shape[2])
    shown = volume.array[0, 0, 0] / 10
    assert sorted(set(shown)) == heights and levels[[0, -1]] == pytest.approx([0, heights[-1]])
    np.testing.assert_allclose(abs(shown - levels), abs(np.subtract.outer(levels, heights)).min(1), atol=0.01)
    write_volume(tmp_path / "a.dicom", volume.array, volume.grid)
    for source, path in zip(map(pydicom.dcmread, paths), sorted((tmp_path / "a.dicom").iterdir()), strict=True):
        written = pydicom.dcmread(path)
        assert written.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
        assert written.ImagePositionPatient == source.ImagePositionPatient and "SpacingBetweenSlices" not in written
        assert np.array_equal(written.pixel_array, source.pixel_array)


def squares_at(heights):
    """Contours around the pixels 1 to 3, in the voxel indices of `AFFINE`."""
    return {"a": [[[x, y, z / 2] for x, y in ((0.5, 0.5), (3.5, 0.5), (3.5, 3.5), (0.5, 3.5))] for z in heights]}


@pytest.mark.parametrize("name", ["a.rtstruct.dcm", "a.seg.dcm"])
def test_labels_on_several_spacings_follow_their_slices_and_go_back_onto_them(tmp_path, name):
    sources = [pydicom.dcmread(path) for path in write_at(tmp_path / "ct", HEAD)]
    drawn = HEAD[3:8]
    if name == "a.seg.dcm":
        masks = np.zeros((len(HEAD), 6, 6), np.uint8)
        masks[3:8, 1:4, 1:4] = 1
        tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
        segment = highdicom.seg.SegmentDescription(1, "a", tissue, tissue, "MANUAL")
        identity = ("2.25.1", 2, "2.25.2", 1, "tests", "tests", "1", "1")
        highdicom.seg.Segmentation(sources, masks, "BINARY", [segment], *identity).save_as(tmp_path / name)
    else:
        clinical.write_rtstruct(tmp_path / name, squares_at(drawn), AFFINE)
    volume = read_volume(tmp_path / "ct")
    expected = np.zeros(volume.grid.shape, np.uint8)
    expected[1:4, 1:4] = np.isin(volume.array[0, 0, 0] / 10, drawn)
    result = tmp_path / f"result_{name}"
    write_labels(result, expected, volume.grid, {"a": 1})
    for path in (tmp_path / name, result):
        (structure,), _ = read_structures(path, volume.grid)
        assert np.array_equal(structure.mask(volume.grid.shape), expected) and not structure.is_striped
    written = pydicom.dcmread(result)
    if name == "a.seg.dcm":
        frames = written.PerFrameFunctionalGroupsSequence
        heights = [frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames]
        images = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    else:
        contours = written.ROIContourSequence[0].ContourSequence
        heights = [contour.ContourData[2] for contour in contours]
        images = [contour.ContourImageSequence[0] for contour in contours]
    assert heights == drawn
    assert [image.ReferencedSOPInstanceUID for image in images] == [one.SOPInstanceUID for one in sources[3:8]]


def test_contours_of_several_spacings_are_refused_on_the_converted_image(tmp_path):
    path = clinical.write_rtstruct(tmp_path / "a.dcm", squares_at([0, 2, 4, 8, 12, 16]), AFFINE)
    with pytest.raises(DataError, match="skips slices of the image in a part of a"):
        read_structures(path, Grid((6, 6, 9), 1, AFFINE))


@pytest.mark.parametrize("numbers", [lambda level: level + 1, None])
@pytest.mark.parametrize(
    ("heights", "lost"),
    [
        (range(0, 24, 2), [3, 5]),
        (range(0, 24, 2), [6, 8, 10]),
        (range(0, 24, 2), [1]),
        ([0, 2, 4, 6, 8, 13, 18, 23, 28, 33], [3]),
        ([0, 2, 4, 6, 8, 13, 18, 23, 28, 33], [4]),
        ([0, 2, 4, 6, 8, 13, 18, 23, 28, 33], [7]),
    ],
)
def test_missing_slices_do_not_pass_for_another_spacing(tmp_path, heights, lost, numbers):
    paths = write_at(tmp_path, heights, InstanceNumber=numbers)
    for number in lost:
        paths[number].unlink()
    with pytest.raises(DataError, match="missing"):
        read_grid(tmp_path)


def test_each_derived_slice_has_the_attributes_of_its_own_frame(tmp_path):
    path = write_enhanced_times(tmp_path / "scan/a.dcm", "MREchoSequence", EffectiveEchoTime=[5, 10, 20])
    write_volume(tmp_path / "a.dicom", read_volume(path).array, read_grid(path))
    written = [pydicom.dcmread(path) for path in sorted((tmp_path / "a.dicom").iterdir())]
    assert [one.EchoTime for one in written] == [5, 5, 10, 10, 20, 20] and written[0].ScanningSequence == "GR"
    assert [one.SourceImageSequence[0].ReferencedFrameNumber for one in written] == [2, 6, 3, 4, 1, 5]


def test_a_finer_derived_series_refers_to_the_nearest_slices_of_its_own_echo(tmp_path):
    paths = write_times(tmp_path / "scan", EchoTime=[5, 10, 20])
    halved = from_matvec(np.diag([1, 1, 0.5]), [0, 0, -0.25])
    write_volume(tmp_path / "a.dicom", np.zeros((3, 2, 2, 4)), read_grid(tmp_path / "scan"), halved)
    written = [pydicom.dcmread(path) for path in sorted((tmp_path / "a.dicom").iterdir())]
    sources = [pydicom.dcmread(paths[number]) for number in np.repeat([1, 5, 2, 3, 0, 4], 2)]
    found = [(one.EchoTime, one.SourceImageSequence[0].ReferencedSOPInstanceUID) for one in written]
    assert found == [(one.EchoTime, one.SOPInstanceUID) for one in sources]
    assert [one.ImagePositionPatient[2] for one in written[:4]] == [-0.25, 0.25, 0.75, 1.25]


def copy_of(name):
    return lambda path: shutil.copy(get_testdata_file(name, download=False), path)


SOURCES = {
    "CT": copy_of("CT_small.dcm"),
    "MR": copy_of("MR_small.dcm"),
    "enhanced CT": lambda path: write_enhanced(path, ARRAY, AFFINE),
    "enhanced PET": lambda path: write_enhanced(path, ARRAY, AFFINE, Modality="PT"),
    "enhanced MR": lambda path: write_enhanced_times(path, "MREchoSequence", EffectiveEchoTime=[5, 10, 20]),
    "SPECT": lambda path: write_spect(path, ARRAY, SliceVector=[1, 2, 3], FrameIncrementPointer=0x00540080),
}


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("kind", SOURCES)
def test_a_derived_series_is_valid(tmp_path, kind):
    SOURCES[kind](tmp_path / "a.dcm")
    volume = read_volume(tmp_path / "a.dcm")
    write_volume(tmp_path / "a.dicom", volume.array / 3, volume.grid)
    said = subprocess.run(["dciodvfy", tmp_path / "a.dicom/00001.dcm"], capture_output=True, text=True, check=False)
    assert [line for line in said.stderr.splitlines() if line.startswith("Error")] == []


def test_a_folder_named_dl_does_not_stop_the_import(tmp_path, monkeypatch):
    def names():
        return [name for name in sys.modules if name.partition(".")[0] in ("pydicom", "gdcm", "dl")]

    (tmp_path / "dl").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for name in names():
        monkeypatch.delitem(sys.modules, name)
    try:
        with contextlib.suppress(AttributeError):  # as MONAI tries it first
            importlib.import_module("pydicom")
        fresh = library.__wrapped__()
        assert "gdcm" in fresh.pixels.get_decoder(uid.JPEGLosslessSV1).available_plugins and fresh.tag.Tag("Rows")
        assert list(importlib.import_module("dl").__path__) == [str(tmp_path / "dl")]
    finally:
        for name in names():
            del sys.modules[name]
