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
from monai_ext.io.dicom.headers import DEFLATED, Pixels, library, read_file
from monai_ext.utils.files import read_at

MAX_FRAME_PIXELS = 8192**2
_FRAME_MARKERS = {0xFFC0, 0xFFC1, 0xFFC2, 0xFFC3, 0xFFF7}  # JPEG's and JPEG-LS's "start of frame"
_HEADER_MARKERS = {*_FRAME_MARKERS, 0xFFC4, 0xFFDB, 0xFFDD, *range(0xFFE0, 0xFFF0), 0xFFF8, 0xFFFE, 0xFFFF}
_SCAN_MARKER = 0xFFDA
_END_MARKER = b"\xff\xd9"


def _plugin(syntax: Any, bits: int | None) -> str:
    """Named, so that the values do not depend on which other decoders are installed."""
    uid = library().uid
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        require("gdcm", "Reading lossless JPEG in DICOM", "dicom")
        return "gdcm"
    if syntax == uid.JPEGExtended12Bit:
        return "pillow" if bits == 8 else "pylibjpeg"
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEG2000Lossless, uid.JPEG2000):
        return "pillow"
    if syntax in uid.JPEGLSTransferSyntaxes:
        return "pyjpegls"
    return "pydicom" if syntax == uid.RLELossless else ""


def _jpeg_frame(stream: bytes) -> tuple[int, ...]:
    """The bits, rows, columns and samples that a JPEG or JPEG-LS stream states.

    docs/formats.md promises lossless JPEG, JPEG-LS and 12 bits, and that a damaged file is refused. Pillow parses
    neither JPEG-LS nor more than 8 bits, and pydicom has no public parser.
    """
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


def _check_streams(data: bytes, syntax: Any, options: dict[str, Any]) -> None:
    """Decoders take the memory that a stream asks for, fill in or stall on a short one, and GDCM aborts."""
    uid = library().uid
    shape = (options["rows"], options["columns"])
    if shape[0] * shape[1] > MAX_FRAME_PIXELS:
        raise ValueError(f"it claims compressed frames of {shape[1]} x {shape[0]} pixels")
    is_2000 = syntax in uid.JPEG2000TransferSyntaxes
    if not (is_2000 or syntax in uid.JPEGTransferSyntaxes or syntax in uid.JPEGLSTransferSyntaxes):
        return
    for stream in library().encaps.generate_frames(data, number_of_frames=options["number_of_frames"]):
        if _END_MARKER not in stream.rstrip(b"\0")[-16:]:
            raise EOFError("its JPEG stream ends early")
        if is_2000:
            is_right = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(stream)).size == shape[::-1]
        else:
            bits, *sides = _jpeg_frame(stream)
            is_right = sides == [*shape, options["samples_per_pixel"]] and 2 <= bits <= options["bits_allocated"] <= 16
        if not is_right:
            raise ValueError("its JPEG stream has another size than its header says")


def _bit_frames(data: bytes, rows: int, columns: int, count: int) -> Iterator[np.ndarray]:
    """pydicom fails on some frames that begin within a byte, as they do if the sides are odd."""
    packed = np.frombuffer(data, np.uint8)
    size = rows * columns
    if 8 * len(packed) < size * count:
        raise EOFError("its pixels end early")
    for start in range(0, size * count, size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(rows, columns)


def decoded_frames(data: bytes, pixels: Pixels, path: Path, as_rgb: bool = False) -> Iterator[np.ndarray]:
    """Each frame in `data` as it is stored, (rows, columns) or (rows, columns, 3). `as_rgb` converts YBR."""
    _, _, syntax, options = pixels
    plugin = _plugin(syntax, options.get("bits_stored"))
    is_readable = False
    with contextlib.suppress(NotImplementedError):
        decoder = library().pixels.get_decoder(syntax)
        is_readable = plugin in decoder.available_plugins if plugin else decoder.is_available
    if not is_readable:
        raise DataError(f"{path} is compressed as {syntax.name}, which no installed package reads. Export it plain.")
    if syntax.is_encapsulated:
        _check_streams(data, syntax, options)
    elif options["bits_allocated"] == 1 and syntax.is_little_endian:
        return _bit_frames(data, options["rows"], options["columns"], options["number_of_frames"])
    return (frame for frame, _ in decoder.iter_array(data, raw=not as_rgb, decoding_plugin=plugin, **options))


def read_frames(path: Path, pixels: Pixels) -> Iterator[np.ndarray]:
    """The `decoded_frames` of a whole file."""
    if pixels.syntax == DEFLATED:
        data = read_file(path).get(pixels.options["pixel_keyword"])
    else:
        data = read_at(path, pixels.offset, pixels.length)
    return decoded_frames(data, pixels, path)
