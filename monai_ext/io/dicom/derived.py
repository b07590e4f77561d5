"""New DICOM objects in the study of a source series."""

from __future__ import annotations

import contextlib
import copy
import datetime
from collections.abc import Iterator, MutableSequence, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext import __version__
from monai_ext.errors import DataError
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.headers import Frame, library, read_start, text
from monai_ext.io.geometry import Grid
from monai_ext.io.structures import one_line
from monai_ext.utils.files import atomic_write

MAKER = "monai_ext"
SEGMENTED = f"Segmented by {MAKER}, not for diagnosis"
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


def _in_study(source: Any) -> Any:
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


def _series_number(source: Any) -> int:
    """One that viewers list after the scanner's."""
    number = text(source, "SeriesNumber")
    return 1000 + (int(number) % 10**6 if number.isdecimal() else 0)


def new_instance(source: Any, sop_class: str, description: str) -> Any:
    """The data set of the first instance of a new series, in the study of `source`."""
    pydicom = library()
    dataset = _in_study(source)
    now = datetime.datetime.now()
    dataset.update(
        item_of(
            SOPClassUID=sop_class,
            SOPInstanceUID=pydicom.uid.generate_uid(),
            SeriesInstanceUID=pydicom.uid.generate_uid(),
            SeriesNumber=_series_number(source),
            SeriesDescription=description,
            InstanceNumber=1,
            SoftwareVersions=__version__,
            InstanceCreationDate=f"{now:%Y%m%d}",
            InstanceCreationTime=f"{now:%H%M%S}",
        )
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian  # which has room for long contours
    return dataset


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
