"""The order of the images that lie at one position: by time, then by echo, then by number."""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.io.dicom.elements import frame_groups, has_groups, library, tag_of, text

Marks = Mapping[str, str]  # keyword -> text, of the elements that tell a frame from others at its position
Column = list[tuple[float, ...]]  # a value for each frame; empty where it has none

_CLOCK = "AcquisitionTime"
_PHASE = "cardiac phase"
# Each decides only where those before it are equal.
_TIMES = (
    "TemporalPositionIdentifier",
    "TemporalPositionIndex",
    "TemporalPositionTimeOffset",
    "RRIntervalVector",
    "TimeSlotVector",
    "NominalPercentageOfRespiratoryPhase",
    "NominalPercentageOfCardiacPhase",
    _PHASE,
    "FrameReferenceTime",
    _CLOCK,
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
)
_NUMBERS = (
    "EchoNumbers",
    "EchoTime",
    "EffectiveEchoTime",
    "ImageIndex",
    "AcquisitionNumber",
    "FrameAcquisitionNumber",
    "DimensionIndexValues",
    "ContentTime",
    "InstanceNumber",
    "ConcatenationFrameOffsetNumber",
)
_OF_A_FILE = (
    *("TemporalPositionIdentifier", "TemporalPositionIndex", "NominalPercentageOfCardiacPhase", "FrameReferenceTime"),
    *("AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime", "ContentDate", "ContentTime"),
    *("TriggerTime", "CardiacNumberOfImages", "EchoNumbers", "EchoTime"),
    *("ImageIndex", "AcquisitionNumber", "InstanceNumber", "ConcatenationFrameOffsetNumber"),
)
_OF_A_GROUP = {
    "FrameContentSequence": (
        *("TemporalPositionIndex", "FrameReferenceDateTime", "FrameAcquisitionDateTime"),
        *("FrameAcquisitionNumber", "DimensionIndexValues"),
    ),
    "TemporalPositionSequence": ("TemporalPositionTimeOffset",),
    "CardiacSynchronizationSequence": ("NominalPercentageOfCardiacPhase", "NominalCardiacTriggerDelayTime"),
    "RespiratorySynchronizationSequence": ("NominalPercentageOfRespiratoryPhase",),
    "MREchoSequence": ("EffectiveEchoTime",),
    "UnassignedPerFrameConvertedAttributesSequence": _OF_A_FILE,
}
_VECTORS = ("RRIntervalVector", "TimeSlotVector")  # of nuclear medicine, with a value for each frame
_DAY = 86_400
_OVERNIGHT = 18 * 3600  # times of one day that are further apart lie on both sides of midnight


def _stated(dataset: Any, keywords: Sequence[str]) -> dict[str, str]:
    return {name: value for name in keywords if tag_of(name) in dataset and (value := text(dataset, name))}


def marks_of(dataset: Any, count: int) -> tuple[Marks, ...]:
    """For each of a file's `count` frames, what `in_order` sorts it by. Most series never need it parsed."""
    shared = _stated(dataset, _OF_A_FILE)
    frames = [dict(shared) for _ in range(count)]
    if has_groups(dataset):
        for group, keywords in _OF_A_GROUP.items():
            for marks, item in zip(frames, frame_groups(dataset, group, count), strict=True):
                marks.update(_stated(item, keywords))
    for keyword, vector in _stated(dataset, _VECTORS).items():
        for marks, value in zip(frames, vector.split("\\"), strict=False):
            marks[keyword] = value
    return tuple(frames)


def numbers_in(marks: Marks, keyword: str) -> tuple[float, ...]:
    """The values of one of a frame's marks; none if it is missing or nonsense."""
    with contextlib.suppress(KeyError, ValueError):
        return tuple(filter(math.isfinite, map(float, marks[keyword].split("\\"))))
    return ()


@functools.lru_cache(1024)
def _seconds(date_time: str) -> float | None:
    """Since 1970, of a DICOM date and time; None if it has no time."""
    if not date_time[8:10].isdecimal():
        return None
    with contextlib.suppress(ValueError):
        moment = library().valuerep.DT(date_time)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return None


def _clock(frames: Sequence[Marks], prefix: str) -> Column:
    """The seconds by the elements `<prefix>Date` and `<prefix>Time`, or by fuller ones for the acquisition."""
    has_dates = all(len(marks.get(f"{prefix}Date", "")) == 8 for marks in frames)
    dates = [marks[f"{prefix}Date"] if has_dates else "19700101" for marks in frames]
    times = [marks.get(f"{prefix}Time", "").replace(":", "") for marks in frames]
    readings = [[_seconds(date + time) for date, time in zip(dates, times, strict=True)]]
    if prefix == "Acquisition":
        for keyword in ("AcquisitionDateTime", "FrameAcquisitionDateTime", "FrameReferenceDateTime"):
            readings.insert(0, [_seconds(marks.get(keyword, "")) for marks in frames])
    seconds = max(readings, key=lambda own: (None not in own and len(set(own)) > 1, len(set(own) - {None})))
    known = sorted({value for value in seconds if value is not None})
    if known and known[0] // _DAY == known[-1] // _DAY:  # some scanners keep the date on which the scan began
        for earlier, later in itertools.pairwise(known):
            if later - earlier > _OVERNIGHT:
                seconds = [value + _DAY if value is not None and value < later else value for value in seconds]
    return [() if value is None else (value,) for value in seconds]


def _column(frames: Sequence[Marks], key: str) -> Column:
    if key in (_CLOCK, "ContentTime"):
        return _clock(frames, key.removesuffix("Time"))
    if key == _PHASE:  # a cine is gathered over many heartbeats, so the clock does not order it
        is_cine = all(numbers_in(marks, "CardiacNumberOfImages") > (1,) for marks in frames)
        return [numbers_in(marks, "TriggerTime") if is_cine else () for marks in frames]
    return [numbers_in(marks, key) for marks in frames]


def _parts_volumes(column: Column, places: Sequence[Sequence[int]]) -> bool:
    """Whether, in the order of these values, each volume ends before the next begins."""
    volumes = zip(*(sorted(column[number] for number in place) for place in places), strict=True)
    return all(max(one) <= min(following) for one, following in itertools.pairwise(volumes))


def _is_ascending(values: Column) -> bool:
    known = list(filter(None, values))
    return known == sorted(known)


def in_order(
    frames: Sequence[Marks], files: Sequence[Path], places: Sequence[Sequence[int]], path: Path
) -> list[list[int]]:
    """Sort the frames at each position. Only elements that all frames have count.

    Args:
        frames: the marks of all frames of a series.
        files: the file of each frame. Frames of one file keep their order if nothing else decides.
        places: for each position, the numbers of the frames there.
        path: what messages call the series.

    Raises:
        DataError: when nothing orders two files, or the times that only some have contradict the order of the numbers.
    """
    columns = {key: _column(frames, key) for key in (*_TIMES, *_NUMBERS)}
    if not _parts_volumes(columns["ContentTime"], places):  # then it only says when each image was computed
        del columns["ContentTime"]
    whole = {key: column for key, column in columns.items() if all(column)}
    keys = [[column[number] for column in whole.values()] for number in range(len(frames))]
    ordered = [sorted(place, key=keys.__getitem__) for place in places]
    for place in ordered:
        for one, other in itertools.pairwise(place):
            if keys[one] == keys[other] and files[one] != files[other]:
                raise DataError(
                    f"{files[one]} and {files[other].name} lie at one position, and no time, echo or number says which "
                    "comes first. Put each volume into a folder and a series of its own, or remove one."
                )
        if any(len({whole[key][number] for number in place}) > 1 for key in _TIMES if key in whole):
            continue
        for key in _TIMES:
            if not _is_ascending([columns[key][number] for number in place]):
                lacking = files[columns[key].index(())]
                raise DataError(
                    f"{path} has volumes whose {key} and numbers give different orders, and {lacking.name} has no "
                    f"{key}. Export the series again, with the times of all its images."
                )
    return ordered
