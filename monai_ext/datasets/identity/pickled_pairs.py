"""InsightFace's `.bin` files of verification pairs. They are pickles, and are read without running their code."""

from __future__ import annotations

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError
from monai_ext.utils.files import read_at

MAX_BYTES = 2**32
_OPCODES = frozenset(
    """PROTO FRAME STOP MARK GLOBAL STACK_GLOBAL REDUCE BUILD READONLY_BUFFER MEMOIZE PUT BINPUT LONG_BINPUT GET BINGET
    LONG_BINGET NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 STRING BINSTRING SHORT_BINSTRING BINBYTES
    SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 EMPTY_LIST LIST APPEND APPENDS
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3""".split()  # noqa: SIM905
)


class _Type:
    """Stands in for a NumPy type of one byte."""

    def __init__(self, code: Any, *_: Any) -> None:
        if code not in ("u1", "b1", b"u1", b"b1"):
            raise pickle.UnpicklingError("it has an array that holds neither bytes nor flags")

    def __setstate__(self, _: Any) -> None:
        pass


class _Array:
    """Stands in for an array of bytes or flags, whose shape does not matter."""

    data: Any = None

    def __setstate__(self, state: Any) -> None:
        self.data = state[-1]


class _Unpickler(pickle.Unpickler):
    """Answers the names that real files ask for with stand-ins. NumPy's own would also build arrays of objects."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        self._room = len(content)

    def _encode(self, text: str, codec: Any) -> bytes:
        self._room -= len(text)
        if codec != "latin1" or self._room < 0:
            raise pickle.UnpicklingError("it encodes text in a way that no writer of pairs does")
        return text.encode("latin1")

    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {  # new functions each time, since a pickle can set attributes on what it is given
            "_codecs.encode": lambda text, codec: self._encode(text, codec),
            "numpy.dtype": lambda *arguments: _Type(*arguments),
            "numpy.ndarray": lambda: None,
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda _, raw: raw != b"\0",
            "numpy.core.numeric._frombuffer": lambda buffer, *_: buffer,
        }
        if (found := stand_ins.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))) is None:
            raise pickle.UnpicklingError(f"it asks for {module[:60]}.{name[:60]}, which pairs have no use for")
        return found


def _load(content: bytes) -> Any:
    """The scan comes first, since Python's unpickler takes whatever memory a length or a memo index asks for."""
    for count, (opcode, argument, position) in enumerate(pickletools.genops(content)):
        if opcode.name not in _OPCODES or (opcode.name.endswith("PUT") and argument > count):  # type: ignore[operator]
            raise pickle.UnpicklingError(f"it has the instruction {opcode.name} at byte {position}")
    return _Unpickler(content).load()


def _raw(value: Any) -> bytes | bytearray | memoryview | None:
    value = value.data if isinstance(value, _Array) else value
    return value if isinstance(value, bytes | bytearray | memoryview) else None


def read_pickled_pairs(path: Path) -> tuple[list[Any], np.ndarray]:
    """The encoded images, two for each pair, and the pairs' flags."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_BYTES >> 30} GB for a file of pairs. Use a pair list.")
    content = read_at(path, 0, size)
    try:
        stored_images, stored_flags = _load(content)
        images = list(map(_raw, stored_images))
        flags = list(_raw(stored_flags) or stored_flags)
    except Exception as error:  # a damaged pickle raises nearly anything
        raise DataError(f"{path} is no file of pairs, or is damaged: {str(error)[:200]}. Fetch it again.") from error
    if None in images:
        raise DataError(f"{path}, image {images.index(None)} is not an encoded file. Fetch the pairs again.")
    if wrong := [number for number, flag in enumerate(flags) if flag not in (0, 1)]:
        raise DataError(f"{path}, pair {wrong[0]} has a flag that is neither true nor false. Fetch the pairs again.")
    return images, np.array(flags, bool)
