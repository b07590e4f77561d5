"""New DICOM objects in the study of a source series, and a derived series of images."""

from __future__ import annotations

import contextlib
import copy
import datetime
import re
from collections.abc import Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from monai_ext import __version__
from monai_ext.errors import DataError, SettingError
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.headers import library, read_start, text
from monai_ext.io.dicom.series import Frame
from monai_ext.io.geometry import LPS, Grid
from monai_ext.io.structures import one_line
from monai_ext.utils.files import atomic_folder, atomic_write

MAKER = "monai_ext"
SEGMENTED = f"Segmented by {MAKER}, not for diagnosis"
_PROCESSED = f"Processed by {MAKER}, not for diagnosis"
_IDENTITY = (  # copied where the source has them
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "TypeOfPatientID", "OtherPatientIDsSequence"),
    *("OtherPatientNames", "PatientBirthTime", "QualityControlSubject"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
    *("PatientSpeciesDescription", "PatientSpeciesCodeSequence", "PatientBreedDescription", "PatientBreedCodeSequence"),
    *("BreedRegistrationSequence", "PatientSexNeutered"),
    *("ResponsiblePerson", "ResponsiblePersonRole", "ResponsibleOrganization"),
    *("ClinicalTrialSponsorName", "ClinicalTrialProtocolID", "ClinicalTrialProtocolName", "ClinicalTrialSiteID"),
    *("ClinicalTrialSiteName", "ClinicalTrialSubjectID", "ClinicalTrialSubjectReadingID"),
    *("ClinicalTrialTimePointID", "ClinicalTrialTimePointDescription"),
    *("StudyDescription", "IssuerOfAccessionNumberSequence", "LongitudinalTemporalInformationModified"),
)
_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_UIDS = ("StudyInstanceUID", "FrameOfReferenceUID")
_OWN_TO_A_SLICE = re.compile(
    "Pixel(Data|Padding)|PixelValue|FunctionalGroups|^Dimension|NumberOfFrames|^Window|^VOILUT|^IconImage|^Overlay"
    "|SliceLocation|^Concatenation|^ExtendedOffset|RealWorldValue"
)
_CLASSIC = {"CT": "CTImageStorage", "MR": "MRImageStorage", "PT": "PositronEmissionTomographyImageStorage"}


def own_ending(path: Path) -> str:
    return ".dicom"


def source_frames(like: Grid, path: Path) -> list[Frame]:
    """The slices of the first volume of the series that has this grid."""
    if not isinstance(like.header, list):
        raise DataError(f"{path} would be DICOM, which needs a DICOM series to refer to. Choose another format.")
    return like.header[0]


def decimals(values: Sequence[float] | np.ndarray) -> list[str]:
    """In the 16 characters that a decimal string may have."""
    return [f"{value:.9g}" for value in values]


def long_string(name: str) -> str:
    """A name in the 64 characters that DICOM gives it, where a backslash would part two values."""
    return one_line(name).replace("\\", "/")[:64]


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """For all that copies a source's values, which pydicom would quote in its warnings if they are malformed."""
    with library().config.disable_value_validation():
        yield


def item_of(**elements: Any) -> Any:
    """A data set with these elements, such as an item of a sequence."""
    dataset = library().Dataset()
    dataset.update(elements)
    return dataset


def in_study(source: Any) -> Any:
    """A data set with the patient, study and frame of reference of `source`, left empty where that has none."""
    dataset = item_of(SpecificCharacterSet="ISO_IR 192")
    for keyword in _STUDY:
        value = source.get(keyword) or ""
        setattr(dataset, keyword, list(map(str, value)) if isinstance(value, MutableSequence) else str(value))
    for keyword in _IDENTITY:
        with contextlib.suppress(KeyError, ValueError):  # absent, or no number where one belongs
            dataset.add(copy.deepcopy(source[keyword]))
    has_method = dataset.get("DeidentificationMethod") or dataset.get("DeidentificationMethodCodeSequence")
    if text(dataset, "PatientIdentityRemoved") == "YES" and not has_method:
        dataset.DeidentificationMethod = "As in the source images"  # which the standard then requires
    dataset.walk(lambda *_: None)  # which decodes the text in sequences, by the source's character set
    for keyword in _UIDS:
        setattr(dataset, keyword, text(source, keyword) or library().uid.generate_uid())
    return dataset


def series_number(source: Any) -> int:
    """One that viewers list after the scanner's."""
    number = text(source, "SeriesNumber")
    return 1000 + (int(number) % 10**6 if number.isdecimal() else 0)


def as_new(dataset: Any, source: Any, sop_class: str, description: str) -> None:
    """Make it the first instance of a new series."""
    pydicom = library()
    now = datetime.datetime.now()
    dataset.update(
        item_of(
            SOPClassUID=sop_class,
            SOPInstanceUID=pydicom.uid.generate_uid(),
            SeriesInstanceUID=pydicom.uid.generate_uid(),
            SeriesNumber=series_number(source),
            SeriesDescription=description,
            InstanceNumber=1,
            SoftwareVersions=__version__,
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
        )
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian  # which has room for long contours


def reference_to(frame: Frame, source: Any) -> Any:
    """An item that names a slice."""
    item = item_of(ReferencedSOPClassUID=text(source, "SOPClassUID"), ReferencedSOPInstanceUID=frame.file.instance)
    if len(frame.file.planes) > 1:
        item.ReferencedFrameNumber = frame.number + 1
    return item


def save(dataset: Any, path: Path, durable: bool = True) -> None:
    with atomic_write(path, durable=durable) as file:
        dataset.save_as(file, enforce_file_format=True)


def read_source(path: Path) -> Any:
    """The data set of an image, without its pixels."""
    with blaming(path):
        return read_start(path).dataset


def _template(source: Any, frame: Frame) -> Any:
    """What all slices share: the source's public elements, as those of a classic single-frame image."""
    pydicom = library()
    dataset = in_study(source)
    source.decode()
    for element in source:
        if element.keyword and element.tag not in dataset and not _OWN_TO_A_SLICE.search(element.keyword):
            dataset.add(copy.deepcopy(element))
    kind = getattr(pydicom.uid, _CLASSIC.get(frame.file.modality, "SecondaryCaptureImageStorage"))
    as_new(dataset, source, kind, _PROCESSED)
    dataset.ImageType = ["DERIVED", "SECONDARY", *text(source, "ImageType").split("\\")[2:3]]
    dataset.SourceImageSequence = [reference_to(frame, source)]
    dataset.update({"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15})
    return dataset


def _in_16_bits(array: np.ndarray) -> tuple[type, float]:
    """The type to store, and the slope: 1 for whole numbers that fit."""
    low = float(array.min())
    high = float(array.max())
    kind = np.int16 if low < 0 else np.uint16
    peak = np.iinfo(kind).max
    fits = array.dtype.kind != "f" and high <= peak and low >= -32768
    return kind, 1.0 if fits else float(decimals([max(-low, high) / (peak - 1) or 1])[0])


def _write_slices(folder: Path, array: np.ndarray, affine: np.ndarray, frame: Frame) -> None:
    dataset = _template(read_source(frame.file.path), frame)
    spacing = voxel_sizes(affine)
    kind, slope = _in_16_bits(array)
    dataset.Columns, dataset.Rows = array.shape[1:3]
    dataset.PixelRepresentation = int(kind is np.int16)
    dataset.RescaleSlope, dataset.RescaleIntercept = decimals([slope, 0])
    dataset.ImageOrientationPatient = decimals((affine[:3, :2] / spacing[:2]).T.ravel())
    dataset.PixelSpacing = decimals(spacing[1::-1])
    apart = abs(np.linalg.det(affine[:3, :3])) / spacing[0] / spacing[1]
    dataset.SliceThickness, dataset.SpacingBetweenSlices = decimals([apart, apart])
    for number, (channel, level) in enumerate(np.ndindex(len(array), array.shape[3]), 1):
        dataset.SOPInstanceUID = library().uid.generate_uid()
        dataset.InstanceNumber = number
        dataset.ImagePositionPatient = decimals((affine @ [0, 0, level, 1])[:3])
        dataset.PixelData = np.rint(array[channel, :, :, level].T / slope).astype(kind).tobytes()
        save(dataset, folder / f"{number:05d}.dcm", durable=False)


def _is_earlier_result(path: Path) -> bool:
    """Whether it is a folder of nothing but slices from `write_volume`. Scanners number their files in that way too."""
    entries = list(path.iterdir()) if path.is_dir() else []
    if not entries or not all(re.fullmatch(r"\d{5,}\.dcm", entry.name) for entry in entries):
        return False
    return text(read_source(entries[0]), "SeriesDescription") == _PROCESSED


@unvalidated()
def write_volume(path: Path, array: np.ndarray, like: Grid, voxel_map: np.ndarray) -> None:
    """Write a folder of 16-bit slices, as a new series in the study of `like`. It replaces only such a folder."""
    frame = source_frames(like, path)[0]
    if path.suffix.lower() != ".dicom":
        raise SettingError(
            f"{path} would be a folder of slices. End it in .dicom or, to convert labels, add --reference IMAGE."
        )
    with atomic_folder(path, replace=_is_earlier_result(path)) as folder:
        _write_slices(folder, array, LPS @ like.affine @ voxel_map, frame)
