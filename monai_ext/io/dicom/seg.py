"""Reading DICOM Segmentation objects of any writer, frame by frame, by position."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from monai_ext.errors import DataError
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.acquired import SliceMap
from monai_ext.io.dicom.decoding import decoded_frames, read_frames
from monai_ext.io.dicom.derived import MAKER
from monai_ext.io.dicom.elements import first, frame_count, frame_groups, items_in, library, text
from monai_ext.io.dicom.headers import Pixels, Plane, planes_of, read_start
from monai_ext.io.dicom.privacy import hide_patient, without_patient
from monai_ext.io.dicom.references import check_references
from monai_ext.io.geometry import Grid, check_sides
from monai_ext.io.structures import Structure, Structures, add_placed, is_wanted, tell_apart
from monai_ext.utils.files import read_at

VALUE_PREFIX = ", label value "  # in the description of a segment that we wrote, between its name and its value
_RLE_HEADER_BYTES = 64
_MAX_RLE_RATIO = 64
_TYPE = "SegmentedPropertyTypeCodeSequence"
_REGION = "AnatomicRegionSequence"
_CODES = [
    (_TYPE, "SegmentedPropertyTypeModifierCodeSequence"),
    (_REGION, "AnatomicRegionModifierSequence"),
    (_TYPE,),
    (_REGION,),
]


def _value(item: Any, dataset: Any) -> int:
    """A segment's label value: the one that we wrote into its description, or else its number."""
    _, prefix, value = text(item, "SegmentDescription").rpartition(VALUE_PREFIX)
    if prefix and value.isdecimal() and text(dataset, "Manufacturer") == MAKER:
        return int(value)
    return int(item.SegmentNumber)


def _details(items: Sequence[Any], dataset: Any) -> Iterator[list[str]]:
    """For each kind of thing that the file says of its segments besides their labels, a text for each segment."""
    if text(dataset, "Manufacturer") != MAKER:
        yield without_patient([str(item.get("SegmentDescription") or "") for item in items], dataset)
    for keywords in _CODES:
        yield [str(first(item, *keywords).get("CodeMeaning") or "") for item in items]


def _segments(dataset: Any) -> dict[int, Structure]:
    """By number, without a label map's background."""
    background = (0, dataset.get("PixelPaddingValue")) if text(dataset, "SegmentationType") == "LABELMAP" else ()
    items = [item for item in dataset.SegmentSequence if int(item.SegmentNumber) not in background]
    found = {}
    for item in items:
        number = int(item.SegmentNumber)
        if number in found:
            raise ValueError(f"two of its segments have the number {number}")
        name = item.get("SegmentLabel") or first(item, _TYPE).get("CodeMeaning")
        found[number] = Structure(str(name or f"segment_{number}").strip(), _value(item, dataset))
    hide_patient(list(found.values()), dataset)
    tell_apart(list(found.values()), _details(items, dataset))
    return found


def names(path: Path) -> list[Structure]:
    """The segments, without their voxels."""
    with blaming(path):
        return list(_segments(read_start(path).dataset).values())


def _run_lengths(runs: bytes, size: int) -> np.ndarray | None:
    """The first `size` bytes that RLE's runs stand for; None if there are fewer."""
    if size <= _MAX_RLE_RATIO * len(runs):
        with contextlib.suppress(ValueError):
            return np.asarray(Image.frombytes("L", (size, 1), runs, "packbits", "L"))[0]
    return None


def _rle_bits(stream: bytes, rows: int, columns: int) -> np.ndarray:
    """A binary frame in RLE, which pydicom does not decode. Writers give a pixel either a bit or a byte."""
    runs = stream[_RLE_HEADER_BYTES:]
    size = rows * columns
    if (unpacked := _run_lengths(runs, size)) is not None:
        return unpacked.reshape(rows, columns)
    packed_size = -(-size // 8)
    packed = _run_lengths(runs, packed_size)
    if packed is None or _run_lengths(runs, packed_size + 2) is not None:  # one more may be padding
        raise ValueError("its RLE stream has another size than its header says")
    return np.unpackbits(packed, count=size, bitorder="little").reshape(rows, columns)


def _frames(path: Path, pixels: Pixels, chosen: Sequence[bool]) -> Iterator[np.ndarray]:
    """The chosen frames, each (rows, columns). Other compressed ones are not decoded."""
    if not pixels.syntax.is_encapsulated:
        yield from itertools.compress(read_frames(path, pixels), chosen)
        return
    pydicom = library()
    options: dict[str, Any] = {**pixels.options, "number_of_frames": 1, "extended_offsets": None}
    data = read_at(path, pixels.offset, pixels.length)
    for stream in itertools.compress(pydicom.encaps.generate_frames(data, number_of_frames=len(chosen)), chosen):
        if pixels.syntax == pydicom.uid.RLELossless and options["bits_allocated"] == 1:
            yield _rle_bits(stream, options["rows"], options["columns"])
        else:
            yield from decoded_frames(pydicom.encaps.encapsulate([stream]), pixels._replace(options=options), path)


def _planes(dataset: Any, chosen: Sequence[bool], path: Path) -> list[Plane]:
    """Where the chosen frames lie. The others are taken out of the data set, since they need have no place."""
    if groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        dataset.PerFrameFunctionalGroupsSequence = list(itertools.compress(groups, chosen))
        dataset.NumberOfFrames = sum(chosen)
    try:
        return planes_of(dataset)
    except LookupError as error:
        raise DataError(f"{path} has no {error.args[0]}, or is cut off. Export it again.") from error


def _owners(dataset: Any) -> list[int]:
    """For each frame, the number of its segment; 0 in a label map, whose frames hold all."""
    count = frame_count(dataset)
    if count > 1 and "PerFrameFunctionalGroupsSequence" not in dataset:
        raise EOFError("it does not say where its frames lie")
    groups = frame_groups(dataset, "SegmentIdentificationSequence", count)
    if text(dataset, "SegmentationType") == "LABELMAP":
        return [0] * len(groups)
    return [int(group.ReferencedSegmentNumber) for group in groups]


def _referenced_uids(dataset: Any) -> set[str]:
    """Of the series and images that the file refers to."""
    series = dataset.get("ReferencedSeriesSequence") or []
    images = items_in(series, "ReferencedInstanceSequence")
    uids = {text(one, "SeriesInstanceUID") for one in series}
    return uids | {text(image, "ReferencedSOPInstanceUID") for image in images}


def read_structures(path: Path, grid: Grid, only: Collection[str] | None) -> Structures:
    """Binary, fractional or label map. Frames may be left out, and lie in any order. It skips those not of `only`."""
    with blaming(path):
        start = read_start(path)
        dataset = start.dataset
        check_sides(path, [dataset.Columns, dataset.Rows])
        segments = _segments(dataset)
        pixels = start.pixels()
        unwanted = {number for number, segment in segments.items() if not is_wanted(segment, only)}
        if only is not None and len(unwanted) == len(segments):
            return Structures(list(segments.values()), [])
        notes = check_references(path, text(dataset, "FrameOfReferenceUID"), _referenced_uids(dataset), grid)
        kind = text(dataset, "SegmentationType")
        least = 1.0
        if kind == "FRACTIONAL":
            least = int(dataset.get("MaximumFractionalValue") or 255) / 2
            notes.append(f"{path} holds fractions. Voxels of one half or more count as inside.")
        owners = _owners(dataset)
        chosen = [owner not in unwanted for owner in owners]
        planes = _planes(dataset, chosen, path) if any(chosen) else []
        frames = _frames(path, pixels, chosen)
        slice_map = SliceMap(grid)
        for plane, owner, frame in zip(planes, itertools.compress(owners, chosen), frames, strict=True):
            values = frame.T[..., None]
            affine = slice_map.frame_affine(plane.affine())
            if kind != "LABELMAP":
                add_placed(segments[owner], values >= least, affine, grid, path)
                continue
            for number in set(np.unique(frame).tolist()) - {0, dataset.get("PixelPaddingValue")}:
                segment = segments.setdefault(number, Structure(f"segment_{number}", number))
                if is_wanted(segment, only):
                    add_placed(segment, values == number, affine, grid, path)
    return Structures(list(segments.values()), notes)
