import io
import logging
import shutil
import warnings

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.fileset import FileSet

from monai_ext.errors import DataError
from monai_ext.io import read_volume, write_volume
from monai_ext.io.dicom import folders, headers
from monai_ext.io.label_files import list_labels, read_structures, write_labels
from monai_ext.io.volumes import is_volume, list_volumes, read_grid, volume_files
from tests.support import clinical
from tests.support.clinical import assert_same, write_series

ARRAY = np.random.RandomState(0).randint(-1000, 3000, (34, 36, 5)).astype(np.int16)
AFFINE = np.array([[-0.5, 0, 0, 10], [0, -0.75, 0, 20], [0, 0, 2, -30], [0, 0, 0, 1]])
SAGITTAL = AFFINE[[2, 0, 1, 3]]
SHARED = {name: uid.generate_uid() for name in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "données 1"


def assert_reads(path, array=ARRAY, affine=AFFINE, note=None):
    volume = read_volume(path)
    assert_same((volume.array[0], volume.grid.affine), (array, affine), rtol=1e-6)
    assert note in " ".join(volume.grid.notes) if note else not volume.grid.notes
    return volume


def add_series(folder, prefix, array=ARRAY, affine=AFFINE, **tags):
    """To a folder that has other files."""
    paths = write_series(folder / "new", array, affine, **tags)
    moved = [path.rename(folder / f"{prefix}{path.name}") for path in paths]
    (folder / "new").rmdir()
    return moved


def at_heights(*heights):
    return {"ImagePositionPatient": lambda level: [-10, -20, heights[level]]}


@pytest.mark.parametrize(("order", "signs"), clinical.AXIS_ORDERS[::5])
@pytest.mark.parametrize("write", [write_series, clinical.write_enhanced])
def test_any_axis_order(folder, order, signs, write):
    write(folder, *clinical.reordered(ARRAY[:4, :3], AFFINE, order, signs))
    assert_reads(folder, ARRAY[:4, :3])


def test_slices_that_are_encoded_differently(folder):
    """Runs of alike files share one parsed header, which must not reach the next run."""
    stored = np.random.RandomState(0).randint(0, 2**16, (10, 36, 34)).astype("<u2")
    kinds = [(16, 0), (16, 1), (12, 1), (12, 0), (8, 0)]
    expected = []
    for level, path in enumerate(write_series(folder, np.zeros((34, 36, 10), np.int16), AFFINE)):
        file, (bits, is_signed) = pydicom.dcmread(path), kinds[level // 2]
        file.BitsAllocated, file.BitsStored, file.HighBit = 8 if bits == 8 else 16, bits, bits - 1
        file.PixelRepresentation, file.RescaleSlope, file.RescaleIntercept = is_signed, 1, 0
        file.PixelData, file.ImageComments = stored[level].astype(f"<u{file.BitsAllocated // 8}").tobytes(), "x" * level
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if level % 3 else uid.ExplicitVRLittleEndian
        file.save_as(path, enforce_file_format=True)
        values = stored[level].astype(int) % 2**bits
        expected.append(values - is_signed * 2**bits * (values >= 2 ** (bits - 1)))
    assert_reads(folder, np.stack(expected).T)


@pytest.mark.parametrize("ending", ["", ".DCM", ".IMA", ".1.2.840"])
def test_slices_go_by_position_and_not_by_name_or_number(folder, ending):
    for path, name in zip(
        write_series(folder, ARRAY, AFFINE, InstanceNumber=lambda n: n * 3 % 5), "cébad", strict=True
    ):
        path.rename(folder / f"{name}{ending}")
    (folder / "README").write_text("no DICOM")
    (folder / "._a.dcm").write_text("from macOS")
    assert list_volumes(folder) == [folder] and is_volume(folder) and len(volume_files(folder)) == 5
    assert assert_reads(folder).digest == assert_reads(folder / f"é{ending}").digest


@pytest.mark.parametrize("implicit", [True, False])
def test_no_preamble(folder, implicit):
    folder.mkdir()
    for number, dataset in enumerate(clinical.slices(ARRAY, AFFINE)):
        del dataset.file_meta
        dataset.save_as(folder / f"I{number}", implicit_vr=implicit)
    assert_reads(folder)


@pytest.mark.parametrize("syntax", clinical.SYNTAXES)
@pytest.mark.parametrize(
    ("array", "bits"), [(ARRAY, 16), (ARRAY // 2, 12), (ARRAY.view(np.uint16), 16), (abs(ARRAY).view(np.uint16), 12)]
)
def test_each_compression_gives_the_same_volume(folder, syntax, array, bits):
    paths = write_series(folder, array, AFFINE, BitsStored=bits, HighBit=bits - 1)
    digest = read_volume(folder).digest
    for path in paths:
        clinical.recode(path, syntax)
    assert pydicom.dcmread(paths[0]).file_meta.TransferSyntaxUID == clinical.SYNTAXES[syntax]
    assert assert_reads(folder, array).digest == digest


@pytest.mark.parametrize("syntax", clinical.SYNTAXES)
def test_a_compressed_multi_frame_file(folder, syntax):
    clinical.recode(clinical.write_enhanced(folder / "a", ARRAY, AFFINE), syntax)
    assert_reads(folder)


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.MPEG2MPML])
def test_lossy_compression(folder, syntax):
    (path,), stream = write_series(folder, ARRAY[..., :1], AFFINE, BitsAllocated=8, BitsStored=8), io.BytesIO()
    Image.fromarray(ARRAY[..., 0].T.astype(np.uint8)).save(stream, "JPEG")
    dataset = pydicom.dcmread(path)
    dataset.update({"PixelRepresentation": 0, "PixelData": pydicom.encaps.encapsulate([stream.getvalue()])})
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    if syntax == uid.MPEG2MPML:
        with pytest.raises(DataError, match=r"MPEG2.*Export it plain"):
            read_volume(folder)
    else:
        assert_reads(folder, np.asarray(Image.open(stream)).T[..., None])


@pytest.mark.parametrize("write", [write_series, clinical.write_enhanced])
@pytest.mark.parametrize(
    ("stored", "slopes", "intercepts", "dtype"),
    [
        (abs(ARRAY).view(np.uint16), [1] * 5, [-1024] * 5, np.int16),
        (abs(ARRAY).view(np.uint16) + 32768, [1] * 5, [-32768] * 5, np.int16),
        (abs(ARRAY).view(np.uint16) + 40000, [1] * 5, [-1024] * 5, np.float32),
        (ARRAY, [1] * 5, [0, 0, 0, 31000, 0], np.float32),
        (ARRAY, [1, 2, 3, -4, 1], [0, 5, 0, 0, 0], np.int16),
        (ARRAY, [1, 1, 100, 1, 1], [0] * 5, np.float32),
        (ARRAY, [1, 0.25, 1e-3, 7.5, 1], [0, 0.5, 0, 0, -3], np.float32),
        (ARRAY.view(np.uint16), [1] * 5, [0, -1, 0, 0, 0], np.float32),
    ],
)
def test_each_slice_has_its_own_rescale(folder, write, stored, slopes, intercepts, dtype):
    write(folder, stored, AFFINE, RescaleSlope=slopes.__getitem__, RescaleIntercept=intercepts.__getitem__)
    assert assert_reads(folder, stored * np.array(slopes) + intercepts).array.dtype == dtype


OPTIONAL = ["RescaleSlope", "RescaleIntercept", "SliceThickness", "InstanceNumber", "ImageType", "Modality"]
OPTIONAL += ["PatientID", "PatientName", "SeriesNumber", "StudyDate", *SHARED]


@pytest.mark.parametrize("value", [None, ""])
def test_optional_tags_may_be_missing_or_empty(folder, tmp_path, value):
    write_series(folder, ARRAY, AFFINE, **dict.fromkeys(OPTIONAL, value))
    grid = assert_reads(folder).grid
    for name in ("a.seg.dcm", "a.rtstruct.dcm"):
        write_labels(tmp_path / name, (ARRAY > 2900).view(np.uint8), grid, {"a": 1})
        assert np.array_equal(read_structures(tmp_path / name, grid).items[0].mask(grid.shape), ARRAY > 2900)
    write_volume(tmp_path / "a.dicom", ARRAY, grid)
    assert_reads(tmp_path / "a.dicom")


@pytest.mark.parametrize("keyword", ["SliceThickness", "InstanceNumber", "AcquisitionNumber"])
def test_an_optional_number_may_be_nonsense(folder, keyword):
    for path in write_series(folder, ARRAY, AFFINE, **{keyword: "987654"}):
        path.write_bytes(path.read_bytes().replace(b"987654", b"n/a   "))
    assert_reads(folder)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (at_heights(0, 2, 4, 10, 12), r"2 to 6 mm apart, mostly 2. 2 slice\(s\) seem to be missing.* 0002.dcm"),
        (at_heights(0, 2, 4.7, 6.7, 8.7), "2 to 2.7 mm apart.*Slices are missing"),
        (at_heights(0, 2, 2, 4, 6), r"unequal numbers.*1 at 3 position\(s\), 2 at 1"),
        ({"ImagePositionPatient": lambda n: [5 * (n == 2), 0, n]}, "5 mm off to the side"),
        ({"ImagePositionPatient": None}, "has no ImagePositionPatient"),
        ({"PixelSpacing": [0, 1]}, "valid PixelSpacing"),
        ({"ImageOrientationPatient": [0] * 6}, "valid ImageOrientationPatient"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"SamplesPerPixel": 3}, "color"),
        ({"ModalityLUTSequence": [clinical.item(ModalityLUTType="HU")]}, "by a table"),
        ({"RescaleSlope": "nan"}, "RescaleSlope"),
    ],
)
def test_what_is_no_volume_is_refused_with_its_figures(folder, tags, message):
    write_series(folder, ARRAY, AFFINE, **tags)
    with pytest.raises(DataError, match=f"données 1.*{message}"):
        read_volume(folder)


def test_a_long_series_with_one_missing_slice_or_rounded_positions(folder):
    paths = write_series(folder, np.ones((2, 2, 60)), AFFINE, **at_heights(*(np.arange(60) * 0.625).round(2)))
    assert read_grid(folder).spacing[2] == pytest.approx(0.625, abs=1e-3) and not read_grid(folder).notes
    paths[30].unlink()
    with pytest.raises(DataError, match=r"1 slice\(s\) seem to be missing"):
        read_grid(folder)


def test_a_tilt_is_a_shear(folder):
    tilted = AFFINE.copy()
    tilted[1, 2] = 2 * np.tan(np.radians(20))
    write_series(folder, ARRAY, tilted)
    assert assert_reads(folder, affine=tilted, note="20 degrees of gantry tilt, with slices 2 mm").grid.is_sheared


def test_copies_are_read_once(folder):
    shutil.copy(write_series(folder, ARRAY, AFFINE)[2], folder / "0002 (1).dcm")
    assert_reads(folder, note="1 file(s) twice")


@pytest.mark.parametrize("keyword", ["EchoNumbers", "TemporalPositionIdentifier", "AcquisitionNumber"])
def test_several_volumes_are_channels(folder, keyword):
    for prefix, number in zip("abc", (10, 1, 2), strict=True):
        add_series(folder, prefix, ARRAY + number, **SHARED, **{keyword: number})
    volume = assert_reads(folder, ARRAY + 1, note="3 volumes of 5")
    assert np.array_equal(volume.array, [ARRAY + 1, ARRAY + 2, ARRAY + 10])


@pytest.mark.parametrize(
    ("tags", "note"), [({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"), ({}, "another size")]
)
def test_a_localizer_within_the_series_is_left_out(folder, tags, note):
    write_series(folder, ARRAY, AFFINE, **SHARED)
    add_series(folder, "0", ARRAY[..., :1], SAGITTAL, **SHARED, **tags)
    assert_reads(folder, note=note)


def test_each_part_of_a_series_whose_pixels_change_names_the_other(folder):
    paths = write_series(folder, ARRAY, AFFINE, PixelSpacing=lambda level: [0.75, 0.5] if level < 3 else [1, 1])
    assert list_volumes(folder) == [paths[0], paths[3]]
    assert "in 2 file(s), that has another size" in read_grid(paths[0]).notes[0]
    assert "in 3 file(s), that has another size" in read_grid(paths[3]).notes[0]


@pytest.mark.parametrize("lacking", [2, 5])
def test_slices_without_a_pixel_size_are_listed_and_refused(folder, lacking):
    write_series(folder, ARRAY, AFFINE, PixelSpacing=lambda level: None if level < lacking else [0.75, 0.5])
    (path,) = list_volumes(folder)
    with pytest.raises(DataError, match="has no PixelSpacing"):
        read_grid(path)


def test_a_mixed_export(folder):
    first = write_series(folder, ARRAY, AFFINE)
    seg = clinical.write_seg(folder / "SEG1", folder, ARRAY > 2900, AFFINE, {"a": 1})
    second = add_series(folder, "b", ARRAY + 1, SAGITTAL, patient="P2", SeriesNumber=7, Modality="MR")
    add_series(folder, "scout", ARRAY[..., :2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    report = clinical.item(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID=uid.generate_uid(), Modality="SR")
    report.save_as(folder / "report.dcm", implicit_vr=True, enforce_file_format=True)
    assert list_volumes(folder) == [first[0], second[0]] and list_labels(folder)[2:] == [seg]
    assert volume_files(second[3]) == second
    assert_reads(first[4])
    assert_reads(second[2], ARRAY + 1, SAGITTAL)
    refusals = {"": r"2 DICOM series.*series 7, MR, 34 x 36 x 5", "SEG1": "holds labels", "report.dcm": "Basic Text SR"}
    for name, message in refusals.items():
        with pytest.raises(DataError, match=message):
            read_volume(folder / name)


def test_a_disc_with_a_dicomdir(folder):
    disc = FileSet()
    for dataset in clinical.slices(ARRAY, AFFINE):
        disc.add(dataset)
    disc.write(folder)
    assert is_volume(folder) and not list_volumes(folder)
    assert_reads(folder)


def test_a_series_spread_over_folders(folder):
    for path, part in zip(write_series(folder / "ct", ARRAY, AFFINE), "ababa", strict=True):
        (folder / "ct" / part).mkdir(exist_ok=True)
        path.rename(folder / "ct" / part / path.name)
    parts, other = [folder / "ct/a", folder / "ct/b"], write_series(folder / "mr", ARRAY, AFFINE)[0].parent
    copy = shutil.copytree(other, folder / "copy")
    assert folders.joined([*parts, other, copy]) == [folder / "ct", other, copy]
    assert_reads(folder / "ct")
    other.rename(folder / "ct/c")
    with pytest.raises(DataError, match="spread over"):
        folders.joined(parts)


def test_files_that_change_after_a_scan(folder):
    paths = write_series(folder, ARRAY, AFFINE)
    assert_reads(folder)
    write_series(folder, ARRAY + 1, SAGITTAL)
    assert_reads(paths[1], ARRAY + 1, SAGITTAL)
    content = paths[4].read_bytes()
    for path in (folder, paths[0], paths[4]):
        paths[4].write_bytes(content[:-9])
        with pytest.raises(DataError, match=r"0004\.dcm is truncated or damaged"):
            read_volume(path)
        paths[4].write_bytes(content)
        assert_reads(path, ARRAY + 1, SAGITTAL)
    paths[4].unlink()
    assert_reads(folder, ARRAY[..., :4] + 1, SAGITTAL)


def test_each_header_is_read_once_and_each_file_looked_at_a_few_times(folder, monkeypatch):
    for number in range(12):
        paths = add_series(folder, f"{number}_", ARRAY[:2, :2, :3])
        clinical.write_rtstruct(folder / f"rs{number}", {"a": []}, AFFINE)
    calls = {"read_header": [], "stamp_of": []}
    for name, seen in calls.items():
        real = getattr(headers, name)
        monkeypatch.setattr(folders, name, lambda path, seen=seen, real=real: seen.append(path) or real(path))
    for path in list_labels(folder):
        volume_files(path)
    assert len(calls["read_header"]) == 48 and calls["stamp_of"].count(paths[1]) == 1


@pytest.mark.parametrize(
    "tags",
    [
        {"PatientName": "Secrét^Zoë", "PatientID": "SECRET1", "SpecificCharacterSet": "ISO_IR 100"},
        {
            "PatientName": "Secret^山田",
            "PatientID": "SECRET" * 20,
            "PatientBirthDate": "secret",
            "PatientSex": "secret",
        },
        {"PatientName": "Secret" * 20, "PatientID": "SECRET\\2", "StudyID": "secret" * 9, "StudyTime": "secret"},
        {"PatientName": "Secret\\Secret^a^b^c^d^e^f", "OtherPatientIDs": "secret" * 20, "PatientAge": "secret"},
        {"PatientName": "Secret", "StudyInstanceUID": "1.2.secret", "SeriesInstanceUID": "1.secret"},
        {"PatientName": "Secret", "SOPInstanceUID": lambda level: f"secret.{level}"},
    ],
)
def test_patients_are_kept_in_dicom_results_and_told_nowhere(folder, tmp_path, caplog, capfd, tags):
    with pydicom.config.disable_value_validation():
        paths = write_series(folder, ARRAY, AFFINE, **tags)
    caplog.clear()
    with caplog.at_level(logging.DEBUG), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grid = read_volume(folder).grid
        results = [tmp_path / name for name in ("a.seg.dcm", "a.rtstruct.dcm", "a.nrrd", "a.nii", "a.mha", "a.tif")]
        for path in results:
            write_labels(path, (ARRAY > 2900).view(np.uint8), grid, {"a": 1})
        notes = [read_structures(path, grid).notes for path in results[:2]]
        write_volume(tmp_path / "a.dicom", ARRAY, grid)
        notes += read_volume(tmp_path / "a.dicom").grid.notes
        add_series(folder, "b", patient="SECRET2")
        with pytest.raises(DataError) as error:
            read_volume(folder)
    told = [caplog.text, capfd.readouterr(), [str(one.message) for one in caught], grid.notes, notes, error.value]
    assert "secr" not in str(told).lower()
    assert not any(b"secr" in path.read_bytes().lower() for path in results[2:])
    with pydicom.config.disable_value_validation():
        for path in (*results[:2], tmp_path / "a.dicom/00001.dcm"):
            source, written = pydicom.dcmread(paths[0]), pydicom.dcmread(path)
            for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
                assert written[keyword].value == source[keyword].value
