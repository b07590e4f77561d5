"""MXNet's RecordIO files of images, as InsightFace and `im2rec` write them."""

from __future__ import annotations

import functools
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.datasets.identity.identities import IdentityImages
from monai_ext.errors import DataError
from monai_ext.io.raster import Encoded
from monai_ext.utils.files import PathLike, read_at, read_text
from monai_ext.utils.paths import existing_path, locate, visible

MAX_RECORD_BYTES = 2**28
MAX_CLASSES = 2**24  # float32 labels are exact no further
_MAGIC = b"\x0a\x23\xd7\xce"
_HEADER = struct.Struct("<If16xf")  # with the 4 bytes that follow it
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_FIRST_READ = 2**14  # bytes, which hold a whole record of a face
_SMALL = 128  # bytes; a record that is larger has a body, and is not opened to find out
_AGAIN = "The file is cut short or damaged: fetch it again."


def read_record(path: Path, offset: int, name: object) -> tuple[bytes, int]:
    """The payload of the record at `offset`, and where the next begins."""
    pieces: list[bytes] = []
    total = 0
    while True:
        block = read_at(path, offset, _FIRST_READ)
        kind, length = divmod(int.from_bytes(block[4:8], "little"), 2**29)
        if len(block) < 8 or block[:4] != _MAGIC or kind not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
            raise DataError(f"{name}: no record starts at byte {offset:,}. {_AGAIN} Or the .idx is another file's.")
        if (total := total + length + 4) > MAX_RECORD_BYTES:
            raise DataError(f"{name} claims more than the limit of {MAX_RECORD_BYTES >> 20} MB. {_AGAIN}")
        piece = block[8 : 8 + length] if len(block) >= 8 + length else read_at(path, offset + 8, length)
        if len(piece) < length:
            raise DataError(f"{name} has {len(piece):,} of its {length:,} bytes. {_AGAIN}")
        pieces.append(piece)
        offset += 8 + length + -length % 4
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(pieces), offset  # the writer cuts a payload wherever it holds the magic


def walk_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """The offset and payload of each record, in file order. This needs no index."""
    offset = 0
    size = path.stat().st_size
    while offset < size:
        payload, end = read_record(path, offset, path)
        yield offset, payload
        offset = end


def _read_header(payload: bytes) -> tuple[float, int]:
    """A record's first label, and where its body starts. Several labels follow the header, and one stands in it."""
    count, only, first = _HEADER.unpack_from(payload.ljust(_HEADER.size))
    return first if count else only, _HEADER.size + 4 * (count - 1)


def _read_index(path: Path) -> np.ndarray:
    """(records, 2): keys and offsets."""
    is_plain = re.fullmatch(rb"[\d\s]*", read_at(path, 0, 64))  # else it may have a byte-order mark
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about an empty file
            table = np.loadtxt(path if is_plain else read_text(path).splitlines(), np.uint64, comments=None, ndmin=2)
    except (ValueError, OverflowError) as error:
        raise DataError(f"{path} is no index: {error} Restore it; or remove it, and the .rec is scanned.") from error
    if table.shape[1] != 2:
        raise DataError(f"{path} must have a key and an offset on each line. Restore it, or remove it.")
    return table


def find_recordio(path: Path) -> Path | None:
    """`path` if it is a `.rec` file; else the folder's `train.rec`, or its only one."""
    files = [p for p in (visible(path) if path.is_dir() else [path]) if p.suffix.lower() == ".rec" and p.is_file()]
    files = [p for p in files if p.stem.lower() == "train"] or files
    if len(files) > 1:
        raise DataError(f"{path} holds several .rec files, and no train.rec. Give the path of one, or a list of them.")
    return files[0] if files else None


class RecordIOImages(IdentityImages):
    """The images of a RecordIO file in order of key, each with the class in its own header.

    Items have `image` (3, rows, columns), its class number as `label`, and `name`.

    Records with no body are InsightFace's bookkeeping, and are left out. Opening reads the `.idx` into arrays and
    touches only those records; without an `.idx` the whole file is scanned. Reads are positional, and safe in workers.

    Args:
        path: the `.rec` file, or its folder.
        flip: mirror left to right with a chance of one half.
        normalize: true gives float32 in -1..1, and false uint8.
        channel_order: "bgr" exchanges red and blue.
        allow_truncated: read a cut-off JPEG as far as it goes, and log it.

    Attributes:
        keys: of the images.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        flip: bool = False,
        normalize: bool = True,
        channel_order: str = "rgb",
        allow_truncated: bool = False,
    ) -> None:
        super().__init__(flip=flip, normalize=normalize, channel_order=channel_order, allow_truncated=allow_truncated)
        given = existing_path("path", path)
        self.path = find_recordio(given) or given
        if not self.path.is_file():
            raise DataError(f"{given} holds no .rec file. Give the path of one.")
        size = self.path.stat().st_size
        index = locate(self.path.parent, f"{self.path.stem}.idx")
        if index.is_file():
            keys, offsets = _read_index(index).T
        else:
            offsets = np.fromiter((offset for offset, _ in walk_records(self.path)), np.uint64)
            keys = np.arange(len(offsets), dtype=np.uint64)
        if len(beyond := np.flatnonzero(offsets >= size)):
            key = keys[beyond[0]]
            offset = offsets[beyond[0]]
            raise DataError(f"{index} puts record {key} at byte {offset:,}, but {self.path} has {size:,}. {_AGAIN}")
        by_key = np.argsort(keys, kind="stable")
        self.keys = keys[by_key]
        self._offsets = offsets[by_key]
        if len(twice := self.keys[1:][np.diff(self.keys) == 0]):
            raise DataError(f"{index} lists record {twice[0]} twice. Restore it, or remove it.")
        by_offset = np.argsort(self._offsets, kind="stable")
        is_image = np.zeros(len(keys), bool)  # the file's last record is always read, which shows a cut
        is_image[by_offset[:-1]] = np.diff(self._offsets[by_offset]) > _SMALL
        is_image[:1] = False
        is_image[-1:] = False
        for number in np.flatnonzero(~is_image).tolist():
            is_image[number] = bool(self.image(number).data)
        self.keys = self.keys[is_image]
        self._offsets = self._offsets[is_image]
        if not len(self):
            raise DataError(f"{self.path} holds no images. Check the path.")
        self._stated = self._stated_classes()

    def _stated_classes(self) -> int | None:
        path = locate(self.path.parent, "property")
        if not path.is_file():
            return None
        match = re.match(r"\s*([0-9]{1,8})\s*([,;]|$)", read_text(path))
        if not match or not 0 < int(match[1]) <= MAX_CLASSES:
            raise DataError(f"{path} must begin with classes,height,width. Correct it, or remove it.")
        return int(match[1])

    def _read(self, number: int) -> tuple[float, Encoded]:
        name = f"{self.path}, record {self.keys[number]}"
        payload, _ = read_record(self.path, int(self._offsets[number]), name)
        label, start = _read_header(payload)
        if start > len(payload):
            raise DataError(f"{name} is too short for an image record's header. Is this a RecordIO file of images?")
        return label, Encoded(payload[start:], name)

    def _class_of(self, label: float, number: int) -> int:
        if not (0 <= label < (self._stated or MAX_CLASSES) and label.is_integer()):
            limit = f"the {self._stated} classes of its property file" if self._stated else f"{MAX_CLASSES:,}"
            raise DataError(
                f"{self.path}, record {self.keys[number]} has the class {label:g}, which is no whole number from 0 "
                f"and below {limit}. Correct whichever is wrong."
            )
        return int(label)

    def __len__(self) -> int:
        return len(self.keys)

    def entry(self, index: int) -> tuple[Encoded, int]:
        label, image = self._read(index)
        return image, self._class_of(label, index)

    def image(self, index: int) -> Encoded:
        """Whatever its label, which in an unlabeled file is no class."""
        return self._read(index)[1]

    def name(self, index: int) -> str:
        return str(self.keys[index])

    def _label(self, number: int) -> int:
        block = read_at(self.path, int(self._offsets[number]), 36)
        if len(block) < 36 or block[:4] != _MAGIC or block[7] >> 5 != _WHOLE:
            return self.entry(number)[1]
        return self._class_of(_read_header(block[8:])[0], number)

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        """Every image's class. The first use reads the header of every record."""
        return np.fromiter(map(self._label, range(len(self))), np.int32, len(self))

    @functools.cached_property
    def num_classes(self) -> int:  # type: ignore[override]
        """The largest class plus one, from the `property` file if there is one."""
        return self._stated or int(self.labels.max()) + 1

    def contents(self) -> list[Any]:
        return [self.keys, self._offsets]
