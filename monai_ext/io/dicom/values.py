"""What a file's stored values mean: their rescale, their unit, and which end is white."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from monai_ext.io.dicom.elements import first, frame_groups, numbers, optional_numbers, text

_EMISSION = ("PT", "NM")
_UNITS = {  # by the terms of classic PET, and by the UCUM codes of enhanced files
    **dict.fromkeys(("BQML", "Bq/ml"), "Bq/ml"),
    **dict.fromkeys(("CNTS", "{counts}"), "counts"),
    **dict.fromkeys(("CPS", "{counts}/s"), "counts/s"),
    **dict.fromkeys(("PROPCNTS", "{propcounts}"), "proportional counts"),
    **dict.fromkeys(("PROPCPS", "{propcounts}/s"), "proportional counts/s"),
    **dict.fromkeys(("GML", "g/ml", "{SUVbw}g/ml", "g/ml{SUVbw}"), "SUV"),
}


class Scale(NamedTuple):
    """From a frame's stored values to real ones.

    Attributes:
        unit: what a PET or SPECT says that they measure; else empty.
        inverted_range: if low values show as white, the ends of the real values that its bits allow; else empty.
    """

    slope: float
    intercept: float
    unit: str = ""
    inverted_range: tuple[float, ...] = ()


def _rescale(group: Any) -> tuple[float, float]:
    slope, intercept = ((numbers(group, keyword) or [0.0])[0] for keyword in ("RescaleSlope", "RescaleIntercept"))
    if not math.isfinite(slope + intercept):
        raise ValueError("its RescaleSlope or RescaleIntercept is not finite")
    return slope or 1.0, intercept


def _measured(dataset: Any, group: Any, mapping: Any) -> Scale:
    """Of a PET or SPECT frame. Without `Units`, a real-world `mapping` may give its unit and its slope."""
    slope, intercept = _rescale(group)
    converted = first(dataset, "SharedFunctionalGroupsSequence", "UnassignedSharedConvertedAttributesSequence")
    term = text(dataset, "Units") or text(converted, "Units")
    if not term and (slope, intercept) == (1, 0):
        slope = max(optional_numbers(mapping, "RealWorldValueSlope"), default=0.0) or 1.0
        intercept = max(optional_numbers(mapping, "RealWorldValueIntercept"), default=0.0)
    term = term or text(first(mapping, "MeasurementUnitsCodeSequence"), "CodeValue")
    if not term and text(group, "RescaleType") in (*_UNITS, *_UNITS.values()):
        term = text(group, "RescaleType")
    unit = _UNITS.get(term, term[:32])
    if unit == "SUV" and text(dataset, "SUVType") not in ("", "BW"):
        unit = f"SUV by {text(dataset, 'SUVType')[:16]}"
    return Scale(slope, intercept, "" if unit == "NONE" else unit)


def _with_white_low(scale: Scale, dataset: Any) -> Scale:
    if scale.unit:  # a measurement stays one, however it is shown
        return scale
    levels = 2 ** int(dataset.BitsStored)
    lowest = -levels // 2 if dataset.get("PixelRepresentation") else 0
    ends = tuple(end * scale.slope + scale.intercept for end in (lowest, lowest + levels - 1))
    return scale._replace(inverted_range=ends)


def scales_of(dataset: Any, count: int) -> tuple[Scale, ...]:
    """For each of a file's `count` frames."""
    groups = frame_groups(dataset, "PixelValueTransformationSequence", count)
    if text(dataset, "Modality") in _EMISSION:
        own = frame_groups(dataset, "RealWorldValueMappingSequence", count)
        mappings = [first(item, "RealWorldValueMappingSequence") if item is dataset else item for item in own]
        scales = [_measured(dataset, group, mapping) for group, mapping in zip(groups, mappings, strict=True)]
    else:
        scales = [Scale(*_rescale(group)) for group in groups]
    if text(dataset, "PhotometricInterpretation") == "MONOCHROME1":
        scales = [_with_white_low(scale, dataset) for scale in scales]
    return tuple(scales)
