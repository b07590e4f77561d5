"""Telling whether the files that an evaluation reads have changed, without reading them."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import io
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.utils.files import read_json, read_text
from monai_ext.utils.paths import MAX_DEPTH, is_hidden, locate

_LISTS = (".json", ".csv", ".tsv", ".txt")
_LIST_DEPTH = 1  # deeper files of those kinds describe single scans
_MOST_FILES = 200_000  # more take longer to list than their validation cases take to score
_PARQUET = ".parquet"  # its cells may name files anywhere


class _UnknownFilesError(Exception):
    """The files cannot be listed, or not at a fair cost."""


def _texts(value: Any) -> Iterator[str]:
    """All strings in some JSON data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _cells(path: Path) -> set[str]:
    """The strings in a list of cases or pairs, however its cells are separated."""
    if path.suffix.lower() == ".json":
        return set(_texts(read_json(path)))
    text = read_text(path)
    separator = max(",;\t|", key=text.count)
    if separator not in text:
        return {*text.split(), *text.splitlines()}
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return {part for row in rows for cell in row for part in (cell, *cell.split(";"))}


class _Listing:
    """The size and times of files, by their paths. The `excluded` folders are not entered."""

    def __init__(self, excluded: Collection[Path]) -> None:
        self.files: dict[str, tuple[int, int, int]] = {}
        self._excluded = {os.path.abspath(folder) for folder in excluded}
        self._entered: set[tuple[str, int]] = set()

    def _add_file(self, path: Path) -> None:
        if path.suffix.lower() == _PARQUET or len(self.files) >= _MOST_FILES:
            raise _UnknownFilesError
        status = path.stat()
        self.files[os.path.abspath(path)] = status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def add_folder(self, folder: Path, depth: int, list_depth: int = -1) -> None:
        """Add the files down to `depth` subfolders, and what the lists among those down to `list_depth` name."""
        if (key := (os.path.abspath(folder), depth)) in self._entered:
            return
        self._entered.add(key)
        for path in sorted(folder.iterdir()):
            if is_hidden(path.name) or os.path.abspath(path) in self._excluded:
                continue
            if path.is_dir() and depth:
                self.add_folder(path, depth - 1, list_depth - 1)
            elif path.is_file():
                self._add_file(path)
                if list_depth >= 0 and path.suffix.lower() in _LISTS:
                    self._add_listed(path)

    def _add_listed(self, path: Path) -> int:
        """Add what a list names, with the files beside each, which may hold its voxels. Return how much it names."""
        count = 0
        for cell in sorted(_cells(path)):
            if not cell.strip("./\\ ") or "\0" in cell:
                continue
            target = locate(path.parent, os.path.expanduser(cell.strip()))
            if os.path.isdir(target):
                self.add_folder(target, MAX_DEPTH)
            elif os.path.isfile(target) or (target.parent != path.parent and os.path.isdir(target.parent)):
                self.add_folder(target.parent, 0)
            else:
                continue
            count += 1
        return count

    def add(self, path: Path, holds_data: bool) -> None:
        """Add the file or folder in a setting. A list that `holds_data` must lead to some."""
        if path.is_dir():
            self.add_folder(path, MAX_DEPTH + 1, _LIST_DEPTH)
        elif path.suffix.lower() in _LISTS:
            self._add_file(path)
            if not self._add_listed(path) and holds_data:
                raise _UnknownFilesError
        else:
            self.add_folder(path.parent, 0)


def data_stamp(settings: Mapping[str, Any], excluded: Collection[Path]) -> str | None:
    """A digest that changes with any file that the `settings` lead to; None if those files cannot be told.

    Args:
        settings: of an evaluation. Each text in them that names a file or folder is followed.
        excluded: folders that the evaluation writes to, and that may lie among the data.
    """
    listing = _Listing(excluded)
    with contextlib.suppress(_UnknownFilesError, DataError, OSError, csv.Error):
        for name, value in settings.items():
            for text in filter(None, _texts(value)):
                if os.path.exists(path := os.path.expanduser(text)):
                    listing.add(Path(path), holds_data=name == "pairs" or name.endswith("_dir"))
        return hashlib.sha256(ascii(sorted(listing.files.items())).encode()).hexdigest()
    return None
