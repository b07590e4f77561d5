"""The attributes of one slice, as a classic single-frame image holds them, from a classic or multi-frame source."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from monai_ext.io.dicom.derived import decimals
from monai_ext.io.dicom.elements import first, frame_count, has_groups, library, optional_numbers, text

# What describes the source's own pixels, its place in a multi-frame file, or the file itself.
_LEFT_OUT = re.compile(
    "Pixel(Data|Padding|AspectRatio)|PixelValue|FunctionalGroups|^Dimension|NumberOfFrames|^Window|^VOILUT|^IconImage"
    "|^Overlay|^(In)?Concatenation|^ExtendedOffset|RealWorldValue|PresentationLUT|Palette|FrameIncrement|^Derivation"
    "|^SourceImage|^InstanceCreator|DigitalSignatures|^MACParameters|^PlanarConfiguration|^SpacingBetweenSlices"
)
_GROUPS_LEFT_OUT = (
    *("DerivationImageSequence", "ConversionSourceAttributesSequence", "FrameVOILUTSequence"),
    *("RealWorldValueMappingSequence", "RadiopharmaceuticalUsageSequence", "ContrastBolusUsageSequence"),
)
_NUCLEAR_GROUP = 0x0054  # it holds the vectors that index the frames of a SPECT
_KEPT_OF_MULTI_FRAME = (
    *("DiffusionBValue", "DiffusionGradientOrientation", "CTDIvol", "NominalPercentageOfCardiacPhase"),
    *("Units", "RadiopharmaceuticalInformationSequence"),
)
_CLASSIC_NAMES = {
    "EffectiveEchoTime": "EchoTime",
    "InversionTimes": "InversionTime",
    "TemporalPositionIndex": "TemporalPositionIdentifier",
    "NominalCardiacTriggerDelayTime": "TriggerTime",
    "FrameAcquisitionNumber": "AcquisitionNumber",
    "TransmitterFrequency": "ImagingFrequency",
    "XRayTubeCurrentInmA": "XRayTubeCurrent",
    "ExposureTimeInms": "ExposureTime",
    "ExposureInmAs": "Exposure",
}
_CLASSES = {"CT": "CTImageStorage", "MR": "MRImageStorage", "PT": "PositronEmissionTomographyImageStorage"}
CAPTURE = "SecondaryCaptureImageStorage"
# Elements that a class must have, if only empty.
_REQUIRED = {
    "CTImageStorage": ("PatientPosition", "KVP", "AcquisitionNumber"),
    "MRImageStorage": (
        *("PatientPosition", "ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength"),
    ),
    CAPTURE: ("PatientOrientation",),
}


def _is_multi_frame(source: Any) -> bool:
    return has_groups(source) or frame_count(source) > 1


def class_of(source: Any) -> str:
    """pydicom's name of the SOP class for slices that are made from this image.

    The class of PET requires facts that an enhanced file does not state, such as the time that decay is corrected to.
    """
    modality = text(source, "Modality")
    if modality == "PT" and _is_multi_frame(source):
        return CAPTURE
    return _CLASSES.get(modality, CAPTURE)


def _group_elements(source: Any, number: int) -> Iterator[Any]:
    """The elements in the shared functional groups, and then those in a frame's own."""
    own = source.get("PerFrameFunctionalGroupsSequence") or []
    for groups in (first(source, "SharedFunctionalGroupsSequence"), *own[number : number + 1]):
        for group in groups:
            if group.keyword == "ReferencedImageSequence":
                yield group
            elif group.VR == "SQ" and group.keyword and group.keyword not in _GROUPS_LEFT_OUT:
                yield from first(groups, group.keyword)
                yield from first(groups, group.keyword, "DiffusionGradientDirectionSequence")


def _scanning_sequence(frame: Any) -> list[str]:
    """The classic terms for the pulse sequence that an enhanced MR describes; "research mode" if it does not."""
    terms = {"SPIN": ["SE"], "GRADIENT": ["GR"], "BOTH": ["SE", "EP"]}.get(text(frame, "EchoPulseSequence"), [])
    if text(frame, "InversionRecovery") == "YES":
        terms.append("IR")
    if text(frame, "EchoPlanarPulseSequence") == "YES" and "EP" not in terms:
        terms.append("EP")
    return terms or ["RM"]


def _as_classic(frame: Any) -> None:
    """Give the elements of a multi-frame file their classic names, and remove those that have none."""
    for keyword, classic in _CLASSIC_NAMES.items():
        if values := optional_numbers(frame, keyword):
            is_whole = library().datadict.dictionary_VR(classic) == "IS"
            setattr(frame, classic, round(values[0]) if is_whole else decimals(values)[0])
    moment = text(frame, "FrameAcquisitionDateTime") or text(frame, "FrameReferenceDateTime")
    if moment := moment or text(frame, "AcquisitionDateTime"):
        frame.AcquisitionDateTime = moment
        frame.AcquisitionDate = moment[:8]
        frame.AcquisitionTime = re.split("[+-]", moment[8:])[0]
    if laterality := text(frame, "FrameLaterality"):
        frame.ImageLaterality = laterality
        frame.pop("Laterality", None)
    if text(frame, "Modality") == "MR":
        frame.ScanningSequence = frame.get("ScanningSequence") or _scanning_sequence(frame)
        if text(frame, "TriggerTime"):
            frame.ScanOptions = frame.get("ScanOptions") or "CG"
    for element in list(frame):
        is_enhanced = element.tag.element >> 12 == 9 and element.tag.group in (0x0008, 0x0018, 0x0020, 0x0028)
        if (is_enhanced or element.tag.group == _NUCLEAR_GROUP) and element.keyword not in _KEPT_OF_MULTI_FRAME:
            del frame[element.tag]


def _complete(dataset: Any, class_name: str) -> None:
    """Add what the class requires and the source lacks, as far as that claims nothing."""
    required = ["Manufacturer", *_REQUIRED.get(class_name, ())]
    if not any(name in dataset for name in ("BodyPartExamined", "ImageLaterality", "AnatomicRegionSequence")):
        required.append("Laterality")
    if "IR" in text(dataset, "ScanningSequence"):
        required.append("InversionTime")
    for keyword in required:
        if keyword not in dataset:
            setattr(dataset, keyword, None)
    if class_name == "MRImageStorage":
        dataset.ScanningSequence = dataset.get("ScanningSequence") or "RM"
        dataset.SequenceVariant = dataset.get("SequenceVariant") or "NONE"
    if class_name == CAPTURE:
        dataset.Modality = dataset.get("Modality") or "OT"
        dataset.ConversionType = "WSD"


def _image_type(source: Any, class_name: str) -> list[str]:
    if class_name == _CLASSES["PT"]:
        return ["DERIVED", "PRIMARY"]  # the only second value that PET allows
    if class_name == _CLASSES["CT"]:
        return ["DERIVED", "SECONDARY", "AXIAL"]  # which stands for any cross-section
    own = text(source, "ImageType").split("\\")[2:3]
    return ["DERIVED", "SECONDARY", *(list(filter(None, own)) or ["OTHER"])]


def slice_attributes(source: Any, number: int) -> Any:
    """A new data set with the public elements that hold for one frame of `source`, whose text must be decoded."""
    dataset = library().Dataset()
    for element in (*source, *_group_elements(source, number)):
        if element.keyword and not _LEFT_OUT.search(element.keyword):
            dataset.add(copy.copy(element))
    if _is_multi_frame(source):
        dataset.ImageType = dataset.get("FrameType") or dataset.get("ImageType")
        _as_classic(dataset)
    class_name = class_of(source)
    dataset.ImageType = _image_type(dataset, class_name)
    _complete(dataset, class_name)
    return dataset
