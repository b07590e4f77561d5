"""Reading text as people save it, and writing files so that a crash never leaves half of one."""

from __future__ import annotations

import codecs
import contextlib
import csv
import errno
import io
import json
import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from bs4.dammit import UnicodeDammit

from monai_ext.errors import DataError, SettingError, WriteError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20
_ABANDONED_SECONDS = 3600
_CONTENTS = "contents"  # in a partial folder: what is being written,
_LOCK = "lock"  # the file that its writer holds,
_MOVES = "moves.json"  # and the entries that it has begun to move into place
_READ_BYTES = 2**24  # at a time, so that memory follows the file and not the size that was asked for


def _partial_prefix(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


def partial_path(path: Path) -> Path:
    """A new, hidden name beside `path`, for what will replace it."""
    return path.with_name(f"{_partial_prefix(path)}{uuid.uuid4().hex[:12]}.partial")


@contextlib.contextmanager
def atomic_write(path: PathLike, *, keep_as: PathLike | None = None, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a binary file that takes the place of `path` only once it is complete.

    Args:
        path: the file to write; missing folders are made.
        keep_as: where to move the present file just before it is replaced.
        durable: wait until the bytes are on the disk, so that they also survive a power cut.

    Raises:
        WriteError: when the disk is full or the folder is not writable.
    """
    path = Path(path)
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "w+b") as file:  # writers of TIFF read back what they have written
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            os.replace(path, keep_as)
        os.replace(partial, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def try_lock(descriptor: int) -> bool:
    """Lock an open file. False if another process holds it.

    Raises:
        OSError: when the system or the file system has no locks.
    """
    try:
        import fcntl

        # Unlike flock's, this lock is not inherited by loader workers, which outlive a killed job for a moment.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError as error:
        raise OSError("this system has no fcntl locks") from error
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _is_in_use(partial: Path) -> bool:
    """Whether another process is still writing this partial folder."""
    try:
        with open(partial / _LOCK, "r+b") as lock:
            return not try_lock(lock.fileno())
    except OSError:
        return False


def _stamp(entry: Path) -> int:
    """A number that changes when a file, or any file under a folder, is added, removed or written to."""
    stamp = 0
    for file in entry.rglob("*") if entry.is_dir() else [entry]:
        if file.is_file():
            status = file.stat()
            stamp ^= zlib.crc32(ascii((str(file.relative_to(entry)), status.st_size, status.st_mtime_ns)).encode())
    return stamp


def _move_entries(partial: Path) -> None:
    """Move the contents up into the folder that holds `partial`, with a record by which `_discard` can undo that."""
    entries = list((partial / _CONTENTS).iterdir())
    write_text(partial / _MOVES, json.dumps({entry.name: _stamp(entry) for entry in entries}))
    for entry in entries:
        entry.rename(partial.parent / entry.name)
    (partial / _MOVES).unlink()


def _discard(partial: Path) -> None:
    """Delete a partial file or folder, and what it has moved into place, unless somebody has worked on that since."""
    if not partial.is_dir():
        return partial.unlink(missing_ok=True)
    if (partial / _MOVES).is_file():
        stamps = read_json(partial / _MOVES)
        moved = [entry for entry in partial.parent.iterdir() if entry != partial]
        if all(stamps.get(entry.name) == _stamp(entry) for entry in moved):
            for entry in moved:
                entry.rename(partial / _CONTENTS / entry.name)
    shutil.rmtree(partial)


@contextlib.contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only once it is complete.

    `path` must be new or empty, but for what a killed writer of it has left, which is removed. With `replace` it
    must exist instead, and is deleted once the new folder takes its place.
    """
    absolute = Path(os.path.abspath(path))
    targets = [absolute, absolute / _CONTENTS]
    remove_partial_versions(targets)
    if any(map(_is_in_use, _partial_versions(targets))):
        raise SettingError(f"Another process is writing {path}. Wait for it, or choose another folder.")
    # An empty folder is filled and not replaced, since it may be a mount or somebody's working directory.
    is_filled = path.exists() and not replace
    if is_filled and (not path.is_dir() or any(path.iterdir())):
        raise SettingError(f"{path} exists and is not an empty folder. Choose another.")
    partial = partial_path(path / _CONTENTS if is_filled else path)
    try:
        (partial / _CONTENTS).mkdir(parents=True)
        with open(partial / _LOCK, "wb") as lock:
            with contextlib.suppress(OSError):  # not every file system has locks
                try_lock(lock.fileno())
            yield partial / _CONTENTS
            if replace:
                path.rename(partial / "replaced")
            if is_filled:
                _move_entries(partial)
            else:
                (partial / _CONTENTS).rename(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            _discard(partial)


def write_error(path: PathLike, error: OSError) -> WriteError:
    """Describe a failed write."""
    for part in (Path(path), *Path(path).parents):
        if os.path.islink(part) and not os.path.exists(part):
            return WriteError(f"Cannot write {path}: {part} is a link to nothing. Fix it, or choose another folder.")
    return WriteError(
        f"Cannot write {path}: {error.strerror or error}. Files written earlier are whole. "
        "Free some space or make the folder writable, then run the same command again."
    )


def remove_partial_files(folder: Path, *, exclusive: bool) -> None:
    """Delete what killed writers left in `folder`. Unless it is `exclusive`ly ours, recent files are spared."""
    for partial in folder.glob(".*.partial"):
        with contextlib.suppress(OSError):
            if exclusive or time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _partial_versions(paths: Iterable[Path]) -> Iterator[Path]:
    ours = {(path.parent, _partial_prefix(path)) for path in paths}
    for folder in {folder for folder, _ in ours}:
        for partial in folder.glob(".*-*.partial"):
            if (folder, partial.name.partition("-")[0] + "-") in ours:
                yield partial


def remove_partial_versions(paths: Iterable[Path]) -> None:
    """Delete what killed writers of these files or folders left, and spare the work of other jobs beside them."""
    for partial in list(_partial_versions(paths)):
        if not _is_in_use(partial):
            with contextlib.suppress(OSError):
                _discard(partial)


def write_text(path: PathLike, text: str, *, durable: bool = True) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path, durable=durable) as file:
        file.write(text.encode("utf-8", errors="backslashreplace"))


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_strict(value), indent=2, ensure_ascii=False, default=str) + "\n"


def write_json(path: PathLike, value: Any, *, durable: bool = True) -> None:
    """Write strict JSON atomically: NaN and infinity become null."""
    write_text(path, json_text(value), durable=durable)


def csv_line(cells: Sequence[Any]) -> str:
    """Format one CSV row. NaN is left empty; text that a spreadsheet would run as a formula gets a leading `'`."""
    line = io.StringIO()
    safe = [f"'{c}" if isinstance(c, str) and c.startswith(tuple("=+-@\t\r")) else c for c in cells]
    csv.writer(line).writerow("" if cell != cell else cell for cell in safe)
    return line.getvalue().removesuffix("\r\n") + "\n"


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows under a header made of all their keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return csv_line(columns) + "".join(csv_line([row.get(key) for key in columns]) for row in rows)


def write_csv(path: PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `csv_text` atomically."""
    write_text(path, csv_text(rows))


def read_text(path: PathLike) -> str:
    """Read text as Excel and Notepad save it: UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark."""
    raw = read_at(path, 0, MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB for a text file. Check the path.")
    if raw in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # Notepad's empty file, which UnicodeDammit takes for text
        return ""
    # Unless it is told the encodings, it asks any statistical detector that is installed, which misreads short files.
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text or (text and decoded.contains_replacement_characters):
        raise DataError(
            f"{path} is not text in UTF-8, in Windows-1252, or in UTF-16 or UTF-32 with a byte-order mark. Save it as "
            'UTF-8; Excel calls that "CSV UTF-8".'
        )
    return text


def read_json(path: PathLike) -> Any:
    """Read a JSON file in any encoding that `read_text` knows. A key that stands twice is an error."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise DataError(f"{path} gives the key {key!r} two different values. Remove one.")
            found[key] = value
        return found

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except DataError:
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Correct it there.") from error


def read_at(path: PathLike, offset: int, size: int) -> bytes:
    """Up to `size` bytes from `offset`. No file stays open, so this is safe in threads and forked workers."""
    try:
        with open(path, "rb", buffering=0) as file:
            if offset:  # a pipe cannot seek
                file.seek(offset)
            parts = []
            while size > 0 and (part := file.read(min(_READ_BYTES, size))):
                parts.append(part)
                size -= len(part)
            return b"".join(parts)
    except (OSError, OverflowError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from error
