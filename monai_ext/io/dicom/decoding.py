"""The stored values of a file's frames. Compressed ones are looked over first, since decoders trust them."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Jpeg2KImagePlugin

from monai_ext.errors import DataError, require
from monai_ext.io.dicom.headers import Header, frame_count, library, read_file

_MAX_FRAME_PIXELS = 8192**2
_FRAME_MARKERS = {0xFFC0, 0xFFC1, 0xFFC2, 0xFFC3, 0xFFF7}  # JPEG's and JPEG-LS's "start of frame"
_HEADER_MARKERS = {*_FRAME_MARKERS, 0xFFC4, 0xFFDB, 0xFFDD, *range(0xFFE0, 0xFFF0), 0xFFF8, 0xFFFE, 0xFFFF}
_SCAN_MARKER = 0xFFDA
_END_MARKER = b"\xff\xd9"


def _plugin(syntax: Any, bits: int) -> str:
    """Named, so that the values do not depend on which other decoders are installed."""
    uid = library().uid
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        require("gdcm", "Reading lossless JPEG in DICOM", "dicom")
        return "gdcm"
    if syntax == uid.JPEGExtended12Bit:
        return "pillow" if bits == 8 else "pylibjpeg"
    plugins = {"pyjpegls": uid.JPEGLSTransferSyntaxes, "pydicom": uid.RLETransferSyntaxes}
    plugins["pillow"] = (uid.JPEGBaseline8Bit, uid.JPEG2000Lossless, uid.JPEG2000)
    return next((name for name, syntaxes in plugins.items() if syntax in syntaxes), "")


def _jpeg_frame(stream: bytes) -> tuple[int, ...]:
    """Bits, rows, columns and samples. Pillow reads them only for 8 bits, and pydicom has no public way."""
    place = 2
    frames = []
    while (marker := int.from_bytes(stream[place : place + 2], "big")) in _HEADER_MARKERS:
        if marker in _FRAME_MARKERS:
            frames.append(struct.unpack_from(">BHHB", stream, place + 4))
        if stream.startswith(b"JFIF\0", place + 4) and stream[place + 9] != 1:
            break
        place += 1 if marker == 0xFFFF else 2 + int.from_bytes(stream[place + 2 : place + 4], "big")
    if marker != _SCAN_MARKER or len(frames) != 1:  # GDCM aborts on whatever libjpeg warns of in a header
        raise ValueError("its JPEG stream has no valid header")
    return frames[0]


def _check_streams(dataset: Any, syntax: Any) -> None:
    """Decoders take the memory that a stream asks for, fill in or stall on a short one, and GDCM aborts."""
    uid = library().uid
    shape = (dataset.Rows, dataset.Columns)
    if shape[0] * shape[1] > _MAX_FRAME_PIXELS:
        raise ValueError(f"it claims compressed frames of {shape[1]} x {shape[0]} pixels")
    is_2000 = syntax in uid.JPEG2000TransferSyntaxes
    if not (is_2000 or syntax in uid.JPEGTransferSyntaxes or syntax in uid.JPEGLSTransferSyntaxes):
        return
    for stream in library().encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset)):
        if _END_MARKER not in stream.rstrip(b"\0")[-16:]:
            raise EOFError("its JPEG stream ends early")
        if is_2000:
            is_right = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(stream)).size == shape[::-1]
        else:
            bits, *sides = _jpeg_frame(stream)
            is_right = sides == [*shape, dataset.get("SamplesPerPixel", 1)] and 2 <= bits <= dataset.BitsAllocated <= 16
        if not is_right:
            raise ValueError("its JPEG stream has another size than its header says")


def _bit_frames(dataset: Any) -> Iterator[np.ndarray]:
    """pydicom fails on some frames that begin within a byte, as they do if the sides are odd."""
    packed = np.frombuffer(dataset.PixelData, np.uint8)
    size = dataset.Rows * dataset.Columns
    if 8 * len(packed) < (needed := size * frame_count(dataset)):
        raise EOFError("its pixels end early")
    for start in range(0, needed, size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


class PixelReader:
    """Reads a series' files for their pixels.

    Parsing a header takes longer than reading a plain slice, so one data set serves all files that are encoded alike.
    """

    def __init__(self) -> None:
        self._encoding: str | None = None
        self._dataset: Any = None

    def __call__(self, header: Header) -> Any:
        """A data set with this file's pixels, valid until the next call. Its other elements may be another file's."""
        if header.plain is None or header.plain.encoding != self._encoding:
            self._dataset = read_file(header.path)
            self._encoding = header.plain and header.plain.encoding
        else:
            with open(header.path, "rb") as file:
                file.seek(header.plain.start)
                self._dataset.PixelData = file.read(header.plain.length)
        return self._dataset


def decoded_frames(dataset: Any, path: Path, as_rgb: bool = False) -> Iterator[np.ndarray]:
    """Each frame as it is stored, (rows, columns) or (rows, columns, 3). `as_rgb` converts YBR."""
    syntax = dataset.file_meta.TransferSyntaxUID
    pixels = library().pixels
    plugin = _plugin(syntax, dataset.get("BitsStored"))
    is_readable = False
    with contextlib.suppress(NotImplementedError):
        decoder = pixels.get_decoder(syntax)
        is_readable = plugin in decoder.available_plugins if plugin else decoder.is_available
    if not is_readable:
        raise DataError(f"{path} is compressed as {syntax.name}, which no installed package reads. Export it plain.")
    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise EOFError("its pixels end early")
    if syntax.is_encapsulated:
        _check_streams(dataset, syntax)
    elif dataset.BitsAllocated == 1 and syntax.is_little_endian:
        return _bit_frames(dataset)
    return pixels.iter_pixels(dataset, raw=not as_rgb, decoding_plugin=plugin)
