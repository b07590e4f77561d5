"""Finding files by names as people write them."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from pathlib import Path

from monai_ext.errors import DataError, SettingError
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike

MAX_DEPTH = 8  # of the folders that are searched under a data set's own; links could otherwise lead on for ever


def casefold(name: str) -> str:
    """The form in which names are matched: neither case nor the way accents are composed counts."""
    return unicodedata.normalize("NFC", name).casefold()


def safe_name(name: object) -> str:
    """`name` as the name of one visible file, whatever folders it spells."""
    return re.sub(r"[/\\\0]|^\.", "_", str(name))


def existing_path(name: str, value: PathLike | None) -> Path:
    """Check the path in a setting such as `dataset_dir`."""
    if settings.literal(value) in (None, ""):
        raise SettingError(f"{name} is not set. Add --{name} PATH to the command.")
    path = Path(str(value)).expanduser()
    if not path.exists():
        raise DataError(f"{name} is {path}, which does not exist. Check the path.")
    return path


def is_hidden(name: str) -> bool:
    """Dot files, such as the `._` companions that macOS adds, and the folder of them in its archives."""
    return name.startswith(".") or name == "__MACOSX"


def visible(folder: Path) -> list[Path]:
    """List a folder in a fixed order, without what `is_hidden`."""
    try:
        entries = [entry for entry in folder.iterdir() if not is_hidden(entry.name)]
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the path.") from error
    return sorted(entries, key=lambda entry: (casefold(entry.name), entry.name))


@functools.lru_cache(16)
def _names_by_casefold(folder: Path, modified: int) -> dict[str, list[str]]:
    """A folder's listing, kept until it is `modified`, since a list may name thousands of files in another case."""
    listing: dict[str, list[str]] = {}
    for entry in visible(folder):
        listing.setdefault(casefold(entry.name), []).append(entry.name)
    return listing


def locate(root: Path, relative: str) -> Path:
    """Resolve a path written on any system against `root`: either slash, any case. It need not exist."""
    written = root / relative.strip().replace("\\", "/")
    if os.path.exists(written) or written.parent == written:
        return written
    parent = locate(written.parent, "")
    if not os.path.isdir(parent):
        return written
    matches = _names_by_casefold(parent.absolute(), parent.stat().st_mtime_ns).get(casefold(written.name), [])
    return parent / matches[0] if len(matches) == 1 else written
