"""What one DICOM file says of itself, read without its pixels."""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.errors import DataError
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.elements import (
    UNDEFINED_LENGTH,
    first,
    frame_count,
    frame_groups,
    is_cut,
    library,
    numbers,
    optional_numbers,
    tag_of,
    text,
)
from monai_ext.io.dicom.ordering import Marks, marks_of
from monai_ext.io.dicom.values import Scale, scales_of
from monai_ext.io.geometry import check_sides
from monai_ext.io.raster import RASTER_SUFFIXES
from monai_ext.io.streams import inflated_size

SUFFIXES = (".dcm", ".seg.dcm", ".rtstruct.dcm", ".dicom", ".ima")
IMAGE = "image"
SEG = "SEG"
RTSTRUCT = "RTSTRUCT"
OTHER = "other"
DAMAGED = "damaged"
DEFLATED = "1.2.840.10008.1.2.1.99"  # the transfer syntax

_NEVER = (*RASTER_SUFFIXES, ".nii", ".gz", ".nrrd", ".mha", ".raw", ".json", ".csv", ".txt", ".npy", ".parquet")
_LABEL_CLASSES = {
    "1.2.840.10008.5.1.4.1.1.66.4": SEG,
    "1.2.840.10008.5.1.4.1.1.66.7": SEG,
    "1.2.840.10008.5.1.4.1.1.481.3": RTSTRUCT,
}
_PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_SLICE_CLASSES = ("CT Image Storage", "MR Image Storage", "Positron Emission Tomography Image Storage")
_RADIOGRAPHY = ("CR", "DX", "MG", "IO", "PX", "RG", "XA", "RF")
_RADIOGRAPH_CLASSES = ("Radiography", "X-Ray Image")  # in their names
_CONTOURS_TAG = 0x30060039
_MAX_HEADER_BYTES = 2**26


class Plane(NamedTuple):
    """Where a frame lies, in DICOM's axes and mm.

    Attributes:
        position: of its first pixel.
        steps: six numbers, from one column to the next and from one row to the next.
        thickness: what the header says of the distance between slices; 0 if nothing.
    """

    position: tuple[float, ...]
    steps: tuple[float, ...]
    thickness: float

    def affine(self) -> np.ndarray:
        """From (column, row, slice) to DICOM's axes."""
        across, down = np.reshape(self.steps, (2, 3))
        normal = np.cross(across, down)
        affine = np.eye(4)
        affine[:3] = np.column_stack([across, down, normal / np.linalg.norm(normal), self.position])
        affine[:3, 2] *= self.thickness or 1
        return affine


class Pixels(NamedTuple):
    """Where a file's pixels lie and how they are encoded, so that they can be decoded without its header.

    Parsing a header again would take longer than reading a plain slice.

    Attributes:
        length: in bytes from `offset`. That of compressed pixels is undefined, and reaches beyond the file's end.
        syntax: the UID of the transfer syntax.
        options: for pydicom's decoders, such as `rows` and `bits_stored`.
    """

    offset: int
    length: int
    syntax: Any
    options: dict[str, Any]


class FileStart(NamedTuple):
    """A data set up to its pixels or contours, and the tag, type, offset and length of any `pixel_element`."""

    dataset: Any
    pixel_element: tuple[int, str | None, int, int] | None

    def pixels(self) -> Pixels:
        """A file that names no transfer syntax is taken to be in the default one, unless it shows another."""
        if self.pixel_element is None:
            raise EOFError("it ends before its pixels")
        pydicom = library()
        tag, vr, offset, length = self.pixel_element
        is_implicit = self.dataset.original_encoding[0]
        usual = pydicom.uid.ImplicitVRLittleEndian if is_implicit else pydicom.uid.ExplicitVRLittleEndian
        options = pydicom.pixels.as_pixel_options(self.dataset, pixel_keyword=_PIXEL_KEYWORDS[tag], pixel_vr=vr)
        return Pixels(offset, length, self.dataset.file_meta.get("TransferSyntaxUID", usual), options)


class Header(NamedTuple):
    """One file.

    Attributes:
        kind: IMAGE, SEG, RTSTRUCT, OTHER or DAMAGED.
        reason: why a file that is OTHER or DAMAGED is no part of a volume.
        series: the UID; for labels, that of the series which they refer to.
        patient: a digest of the id.
        shape: columns and rows.
        planes: for each frame; `scales` has the meaning of their values, and `marks` their times and numbers.
        is_radiograph: it is OTHER, being no part of a volume, but can be read as a 2D image.
        has_value_table: it maps its values by a ModalityLUTSequence, and not by a slope.
    """

    path: Path
    stamp: tuple[int, ...]
    kind: str
    reason: str = ""
    series: str = ""
    instance: str = ""
    frame_of_reference: str = ""
    patient: str = ""
    modality: str = ""
    series_number: str = ""
    shape: tuple[int, int] = (0, 0)
    planes: tuple[Plane, ...] = ()
    scales: tuple[Scale, ...] = ()
    marks: tuple[Marks, ...] = ()
    is_radiograph: bool = False
    has_value_table: bool = False
    pixels: Pixels | None = None


class Frame(NamedTuple):
    """A slice: its file, and its number there from 0."""

    file: Header
    number: int

    @property
    def plane(self) -> Plane:
        return self.file.planes[self.number]

    @property
    def marks(self) -> Marks:
        return self.file.marks[self.number]


def is_dicom(path: Path) -> bool:
    """By its ending, its preamble or, in old files that have none, its first tag."""
    name = path.name.lower()
    if name.endswith(_NEVER) or not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        start = file.read(132)
        if start[128:] == b"DICM" or start[:4] in (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0"):
            return True
    return name.endswith(SUFFIXES)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes when the file does."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def cache_key(path: Path) -> tuple[object, ...]:
    """For what is remembered of a file or folder. It changes with that, and with the working directory."""
    return path, os.path.abspath(path), stamp_of(path)


def _plane(place: Any, direction: Any, measures: Any) -> Plane:
    """From the data sets that hold a frame's position, its orientation and its pixel size."""
    position = _required(place, "ImagePositionPatient", 3)
    cosines = _required(direction, "ImageOrientationPatient", 6)
    row = cosines[:3]
    column = cosines[3:]
    down, across = _required(measures, "PixelSpacing", 2)
    if min(down, across) <= 0:
        raise LookupError("valid PixelSpacing")
    if abs(np.dot(row, column)) > 0.1 or not all(0.9 < np.dot(axis, axis) < 1.1 for axis in (row, column)):
        raise LookupError("valid ImageOrientationPatient")
    stated = optional_numbers(measures, "SpacingBetweenSlices") + optional_numbers(measures, "SliceThickness")
    steps = (*(across * part for part in row), *(down * part for part in column))
    return Plane(tuple(position), steps, next((abs(side) for side in stated if side), 0.0))


def _spect_planes(dataset: Any, count: int) -> list[Plane]:
    """A reconstructed SPECT places only its first slice. The others follow along the normal, by a signed spacing."""
    detector = first(dataset, "DetectorInformationSequence")
    place = detector if text(detector, "ImagePositionPatient") else dataset
    direction = detector if text(detector, "ImageOrientationPatient") else dataset
    plane = _plane(place, direction, dataset)
    (spacing,) = _required(dataset, "SpacingBetweenSlices", 1)
    if not spacing:
        raise LookupError("valid SpacingBetweenSlices")
    slices = numbers(dataset, "SliceVector")
    if not slices and numbers(dataset, "NumberOfSlices") in ([], [count]):
        slices = list(range(1, count + 1))
    if len(slices) != count:
        raise LookupError("SliceVector for each frame")
    step = plane._replace(thickness=spacing).affine()[:3, 2]
    return [plane._replace(position=tuple((plane.position + (number - 1) * step).tolist())) for number in slices]


def planes_of(dataset: Any) -> list[Plane]:
    """Raises `LookupError` with the keyword of what a frame lacks."""
    count = frame_count(dataset)
    if count > 1 and tag_of("PerFrameFunctionalGroupsSequence") not in dataset:
        if text(dataset, "Modality") == "NM" and "\\RECON" in text(dataset, "ImageType").upper():
            return _spect_planes(dataset, count)
        raise LookupError("ImagePositionPatient for each frame")
    keywords = ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")
    return list(map(_plane, *(frame_groups(dataset, name, count) for name in keywords)))


def _radiograph_plane(dataset: Any) -> Plane:
    """Its columns run left and its rows back, as those of any 2D image. A pixel of no stated size has 1 mm."""
    stated = (optional_numbers(dataset, keyword) for keyword in ("PixelSpacing", "ImagerPixelSpacing"))
    down, across = next((sides for sides in stated if len(sides) == 2 and min(sides) > 0), (1.0, 1.0))
    return Plane((0, 0, 0), (across, 0, 0, 0, down, 0), 1)


def _required(dataset: Any, keyword: str, count: int) -> list[float]:
    values = numbers(dataset, keyword)
    if len(values) != count or not all(abs(value) < 1e9 for value in values):
        raise LookupError(keyword)
    return values


def _stop_at(end: int) -> Callable[..., bool]:
    """For pydicom: read up to a tag, or to zeros, which fill a file that was not written to its end."""
    return lambda tag, vr, length: not 0 < int(tag) < end


def read_file(path: Path) -> Any:
    """The whole data set, with its pixels or contours."""
    with open(path, "rb") as file:
        return library().filereader.read_partial(file, _stop_at(max(_PIXEL_KEYWORDS) + 1), force=True)


def _pixel_bytes(dataset: Any, path: Path) -> int:
    """What the header says that they take, unpacked."""
    sides = [int(dataset.Columns), int(dataset.Rows), frame_count(dataset)]
    check_sides(path, sides[:2] if "SegmentSequence" in dataset else sides)
    return math.prod(sides) * dataset.BitsAllocated // 8


def _check_deflated(path: Path) -> None:
    """pydicom unpacks such a file whole, however large that is."""
    reader = library().filereader
    meta = reader.read_file_meta_info(path)
    with open(path, "rb") as file:
        start = file.seek(144 + meta.FileMetaInformationGroupLength)
        limit = _MAX_HEADER_BYTES
        head = io.BytesIO(zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(limit), limit))
        dataset = reader.read_dataset(head, False, True, stop_when=_stop_at(min(_PIXEL_KEYWORDS)))
        if "Rows" in dataset:
            limit += _pixel_bytes(dataset, path)
        file.seek(start)
        if inflated_size(file, limit, is_raw=True) > limit:
            raise ValueError("it unpacks to far more than its header describes")


def read_start(path: Path) -> FileStart:
    """Read a file up to its pixels or contours."""
    element = None

    def is_bulk(tag: int, vr: str | None, length: int) -> bool:
        nonlocal element
        if (number := int(tag)) in _PIXEL_KEYWORDS:
            element = number, vr, file.tell(), length
        return element is not None or number in (0, _CONTOURS_TAG)

    with open(path, "rb") as file:
        if DEFLATED.encode() in file.peek(1024)[:1024]:
            _check_deflated(path)
        dataset = library().filereader.read_partial(file, is_bulk, force=True)
    if element is None and len(dataset) and is_cut(dataset, last := max(dataset.keys())):
        del dataset[last]  # half a UID would pass for that of another series
    if not len(dataset):
        raise EOFError("it ends in its header")
    return FileStart(dataset, element)


def _as_labels(header: Header, dataset: Any) -> Header:
    if header.kind == SEG:
        return header._replace(series=text(first(dataset, "ReferencedSeriesSequence"), "SeriesInstanceUID"))
    reference = first(dataset, "ReferencedFrameOfReferenceSequence")
    series = first(reference, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    frame = text(reference, "FrameOfReferenceUID") or header.frame_of_reference
    return header._replace(series=text(series, "SeriesInstanceUID"), frame_of_reference=frame)


def _as_image(header: Header, dataset: Any, pixels: Pixels, class_name: str) -> Header:
    kinds = text(dataset, "ImageType").upper()
    if dataset.get("SamplesPerPixel", 1) != 1:
        return header._replace(kind=OTHER, reason="is a color image")
    if "MOSAIC" in kinds:
        return header._replace(kind=OTHER, reason="is a Siemens mosaic, which dcm2niix can convert")
    if "LOCALIZER" in kinds:
        return header._replace(kind=OTHER, reason="is a localizer")
    needed = _pixel_bytes(dataset, header.path)
    if pixels.length != UNDEFINED_LENGTH:
        length = pixels.length if pixels.syntax == DEFLATED else min(pixels.length, header.stamp[0] - pixels.offset)
        if length < needed:
            raise EOFError(f"it has {length:,} of {needed:,} bytes of pixels")
    try:
        planes = tuple(planes_of(dataset))
    except LookupError as error:
        if class_name in _SLICE_CLASSES and kinds.startswith("ORIGINAL"):
            reason = f"has no {error.args[0]}, which a slice needs, so it must be exported again."
            return header._replace(kind=DAMAGED, reason=reason)
        is_x_ray = header.modality in _RADIOGRAPHY or any(words in class_name for words in _RADIOGRAPH_CLASSES)
        if not is_x_ray or frame_count(dataset) > 1:
            return header._replace(kind=OTHER, reason=f"has no {error.args[0]}, and so no place in a volume")
        header = header._replace(kind=OTHER, reason="is a radiograph, with no place in a volume", is_radiograph=True)
        planes = (_radiograph_plane(dataset),)
    return header._replace(
        shape=(int(dataset.Columns), int(dataset.Rows)),
        planes=planes,
        scales=scales_of(dataset, len(planes)),
        marks=marks_of(dataset, len(planes)),
        has_value_table=tag_of("ModalityLUTSequence") in dataset,
        pixels=pixels,
    )


def read_header(path: Path) -> Header:
    """Never raises for the file's faults, which make it DAMAGED."""
    header = Header(path, stamp_of(path), IMAGE)
    try:
        with blaming(path):
            start = read_start(path)
            dataset = start.dataset
            kind = text(dataset, "SOPClassUID") or text(dataset.file_meta, "MediaStorageSOPClassUID")
            patient = text(dataset, "PatientID") or text(dataset, "PatientName")
            header = header._replace(
                series=text(dataset, "SeriesInstanceUID"),
                instance=text(dataset, "SOPInstanceUID"),
                frame_of_reference=text(dataset, "FrameOfReferenceUID"),
                patient=patient and hashlib.sha256(patient.encode()).hexdigest()[:16],
                modality=text(dataset, "Modality")[:16],
                series_number=text(dataset, "SeriesNumber")[:12],
            )
            if kind in _LABEL_CLASSES:
                return _as_labels(header._replace(kind=_LABEL_CLASSES[kind]), dataset)
            name, role = library().uid.UID_dictionary.get(kind, ("", ""))[:2]
            if role == "SOP Class" and "Image" not in name and "Parametric Map" not in name:
                return header._replace(kind=OTHER, reason=f"holds no image but a {name.removesuffix(' Storage')}")
            return _as_image(header, dataset, start.pixels(), name)
    except DataError as error:
        return header._replace(kind=DAMAGED, reason=str(error).removeprefix(f"{path} "))
