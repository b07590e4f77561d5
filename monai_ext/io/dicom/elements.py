"""Taking values from a pydicom data set, quickly and without quoting them in a warning."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, MutableSequence
from typing import Any

from monai_ext.io.dicom.importing import library

UNDEFINED_LENGTH = 0xFFFFFFFF
_BINARY_NUMBERS = ("US", "UL", "FL", "FD")


@functools.cache
def tag_of(keyword: str) -> Any:
    return library().tag.Tag(keyword)


@functools.cache
def _is_binary(keyword: str) -> bool:
    return library().datadict.dictionary_VR(keyword) in _BINARY_NUMBERS


def text(dataset: Any, keyword: str) -> str:
    """An element's text as it is stored; empty if there is none. pydicom's conversion may quote it in a warning."""
    element = dataset.get(tag_of(keyword)) if _is_binary(keyword) else dataset.get_item(tag_of(keyword))
    value = getattr(element, "value", None)
    if isinstance(value, MutableSequence):
        return "\\".join(map(str, value))
    if isinstance(value, bytes):
        return value.decode("latin-1").strip("\0 ")
    return "" if value is None else str(value)


def numbers(dataset: Any, keyword: str) -> list[float]:
    """The values of an element that holds numbers."""
    return [float(part) for part in text(dataset, keyword).split("\\") if part.strip()]


def optional_numbers(dataset: Any, keyword: str) -> list[float]:
    """The `numbers` of an element that is not needed; none if they are nonsense."""
    with contextlib.suppress(ValueError):
        return [value for value in numbers(dataset, keyword) if math.isfinite(value)]
    return []


def is_cut(dataset: Any, tag: Any) -> bool:
    """Whether the file ends within this element, which pydicom does not notice."""
    element = dataset.get_item(tag, keep_deferred=True)
    return element.is_raw and len(element.value or b"") < element.length < UNDEFINED_LENGTH


def first(dataset: Any, *keywords: str) -> Any:
    """The first item of nested sequences; an empty data set if one is missing."""
    for keyword in keywords:
        dataset = (dataset.get(keyword) or [library().Dataset()])[0]
    return dataset


def items_in(datasets: Iterable[Any], keyword: str) -> list[Any]:
    """The items of a sequence, from all of the data sets that have it."""
    return [item for dataset in datasets for item in dataset.get(keyword) or ()]


def has_groups(dataset: Any) -> bool:
    """Whether it is an enhanced file, which describes its frames in functional groups."""
    return tag_of("SharedFunctionalGroupsSequence") in dataset or tag_of("PerFrameFunctionalGroupsSequence") in dataset


def frame_groups(dataset: Any, keyword: str, count: int) -> list[Any]:
    """For each frame, the data set that holds a functional group's elements: its own, the shared one or the file."""
    if not has_groups(dataset):
        return [dataset] * count  # a classic file, in which looking for sequences would slow the scan of a folder
    shared = first(dataset, "SharedFunctionalGroupsSequence", keyword) or dataset
    frames = dataset.get("PerFrameFunctionalGroupsSequence")
    if frames and len(frames) != count:
        raise ValueError(f"it describes {len(frames)} of {count} frames")
    return [first(frame, keyword) or shared for frame in frames] if frames else [shared] * count


def frame_count(dataset: Any) -> int:
    return int(max(numbers(dataset, "NumberOfFrames"), default=0)) or 1
