"""Sorting the DICOM files of a folder into series, in time that is linear in their number."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.errors import DataError, MissingExtraError, MonaiExtError, abbreviate
from monai_ext.io.dicom.headers import (
    DAMAGED,
    IMAGE,
    OTHER,
    RTSTRUCT,
    SEG,
    Header,
    cache_key,
    is_dicom,
    read_header,
    stamp_of,
)
from monai_ext.utils.caching import BoundedCache
from monai_ext.utils.paths import MAX_DEPTH, visible

_SAME_STEP = 1e-3  # of a pixel's size
_PART = "begins a part of the same series, in {} file(s), that has another size or orientation"
_BYTES_PER_FRAME = 2500
_CACHE_MB = 256
_scans = BoundedCache(_CACHE_MB)


class Series(NamedTuple):
    """The `files` of one series that have one size and orientation, and those of its `others` that are not images."""

    files: list[Header]
    others: list[Header]

    @property
    def frames(self) -> int:
        return sum(len(file.planes) for file in self.files)

    def describe(self) -> str:
        head = self.files[0]
        sides = f"{head.shape[0]} x {head.shape[1]} x {self.frames}"
        return f"{head.path} (series {head.series_number or 'without a number'}, {head.modality}, {sides})"


class Scan(NamedTuple):
    """A folder's series, its SEG and RTSTRUCT files, and each file's header and series by its name.

    `radiographs` has the names of those. In a folder of radiographs alone, a damaged file counts as one too.
    """

    series: list[Series]
    labels: list[Header]
    by_name: dict[str, tuple[Header, Series | None]]
    radiographs: set[str]


def _is_alike(one: Header, other: Header) -> bool:
    ours = one.planes[0].steps
    theirs = other.planes[0].steps
    limit = _SAME_STEP * max(map(abs, ours))
    return one.shape == other.shape and all(abs(a - b) <= limit for a, b in zip(ours, theirs, strict=True))


def _grouped(headers: Sequence[Header]) -> list[Series]:
    by_uid = defaultdict[tuple[str, str], list[list[Header]]](list)
    others = defaultdict[str, list[Header]](list)
    for header in headers:
        if header.kind == IMAGE:
            stacks = by_uid[header.series, header.patient]
            if (stack := next((stack for stack in stacks if _is_alike(stack[0], header)), None)) is None:
                stacks.append(stack := [])
            stack.append(header)
        elif header.kind in (OTHER, DAMAGED):
            others[header.series].append(header)
    unknown = [header for header in others.pop("", []) if header.kind == DAMAGED]
    found = []
    for (uid, _), stacks in by_uid.items():
        large = [stack for stack in stacks if len(stack) > 1 or len(stack[0].planes) > 1] or stacks
        reason = "has another size or orientation than the rest of its series"
        kept = {id(stack) for stack in large}
        strays = [stack[0]._replace(kind=OTHER, reason=reason) for stack in stacks if id(stack) not in kept]
        for stack in large:
            rest = [part for part in large if part is not stack]
            parts = [part[0]._replace(kind=OTHER, reason=_PART.format(len(part))) for part in rest]
            found.append(Series(stack, strays + parts + others[uid] + unknown[:1]))
    return found


def _scan(folder: Path) -> tuple[Scan, int]:
    headers = [read_header(path) for path in visible(folder) if is_dicom(path)]
    series = _grouped(headers)
    by_name: dict[str, tuple[Header, Series | None]] = {header.path.name: (header, None) for header in headers}
    for one in series:
        by_name |= {header.path.name: (header, None) for header in one.others}
    for one in series:
        by_name |= {header.path.name: (header, one) for header in one.files}
    labels = [header for header in headers if header.kind in (SEG, RTSTRUCT)]
    radiographs = {header.path.name for header in headers if header.is_radiograph}
    if radiographs and not series:
        radiographs |= {header.path.name for header in headers if header.kind == DAMAGED}
    size = _BYTES_PER_FRAME * (1 + sum(len(header.planes) or 1 for header in headers))
    found = Scan(series, labels, by_name, radiographs)
    return found, min(size, _CACHE_MB * 2**19)  # the largest folders need the cache most


def scan(folder: Path) -> Scan:
    """Remembered until a file is added to the folder or removed."""
    return _scans.get(cache_key(folder), lambda: _scan(folder))


def _folders_under(folder: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    yield folder
    for inner in filter(Path.is_dir, visible(folder)) if depth else ():
        yield from _folders_under(inner, depth - 1)


def _holds_dicom(folder: Path) -> bool:
    return any(map(is_dicom, visible(folder)))


def claims(path: Path) -> bool:
    """Whether it is a DICOM file, or a folder with any in it or in its subfolders."""
    return any(map(_holds_dicom, _folders_under(path))) if os.path.isdir(path) else is_dicom(path)


def _is_current(header: Header) -> bool:
    return header.stamp == stamp_of(header.path)


def header_of(path: Path) -> Header:
    """Of a file, which may be hidden or have changed since its folder was scanned."""
    header = scan(path.parent).by_name.get(path.name, (None,))[0]
    return header if header and _is_current(header) else read_header(path)


def is_radiograph(path: Path) -> bool:
    """Whether it is a DICOM file with one X-ray image that has no position. Without the extra, none is."""
    with contextlib.suppress(MissingExtraError):
        return is_dicom(path) and path.name in scan(path.parent).radiographs
    return False


def why_left_out(path: Path) -> str:
    """What a DICOM file is that was not taken as an image; empty for any other file."""
    if not is_dicom(path):
        return ""
    try:
        header = header_of(path)
    except MissingExtraError:
        return "is DICOM, which needs the dicom extra"
    if header.kind in (SEG, RTSTRUCT):
        return f"holds labels ({header.kind})"
    return header.reason.rstrip(".") or "is a DICOM image beside files that are taken in its place"


def _refusal(header: Header) -> DataError:
    if header.kind in (SEG, RTSTRUCT):
        return DataError(f"{header.path} holds labels ({header.kind}), which need the image that they were drawn on.")
    if header.kind == OTHER:
        return DataError(f"{header.path} {header.reason}. Give a series of slices.")
    return DataError(f"{header.path} {header.reason}")


def _find(path: Path) -> Series:
    if not path.is_dir():
        if not path.exists():
            raise DataError(f"{path} is missing. Check the path.")
        header, series = scan(path.parent).by_name.get(path.name) or (header_of(path), None)
        if series is None and header.kind != IMAGE:
            raise _refusal(header)
        return series or Series([header], [])
    headers: list[Header] = []
    if not (found := scan(path).series):
        headers = [entry[0] for folder in _folders_under(path) for entry in scan(folder).by_name.values()]
        found = _grouped(headers)
    if len(found) > 1:
        listed = abbreviate([series.describe() for series in found], 10)
        raise DataError(f"{path} holds {len(found)} DICOM series: {listed}. Give one of those files, for its series.")
    if not found:
        raise _refusal(headers[0]) if headers else DataError(f"{path} holds no DICOM files. Check the path.")
    return found[0]


def series_at(path: Path) -> Series:
    """The series that a file belongs to, or the only one in a folder or, failing that, in its subfolders."""
    try:
        series = _find(path)
        if all(map(_is_current, series.files + series.others)):
            return series
    except DataError:
        if path.is_file() and header_of(path).kind != IMAGE:  # whatever became of the other files
            raise _refusal(header_of(path)) from None
    for folder in _folders_under(path) if path.is_dir() else [path.parent]:
        if not all(_is_current(header) for header, _ in scan(folder).by_name.values()):
            _scans.discard(cache_key(folder))
    return _find(path)


def volume_files(path: Path) -> list[Path]:
    """The files of the series; of anything else, the path itself and what it holds."""
    try:
        return [header.path for header in series_at(path).files]
    except MonaiExtError:
        return [path, *(visible(path) if path.is_dir() else ())]


def list_volumes(folder: Path) -> list[Path]:
    """One path for each series. A damaged file that belongs to none is listed too, so that reading it says why."""
    try:
        found = scan(folder)
    except MissingExtraError:
        return [folder]
    if len(found.series) == 1 and len(found.series[0].files) > 1:
        paths = [folder]
    else:
        paths = [series.files[0].path for series in found.series]
    covered = {header.series for series in found.series for header in series.files[:1] + series.others}
    damaged = {header.series: header.path for header, _ in found.by_name.values() if header.kind == DAMAGED}
    return paths + [path for uid, path in damaged.items() if uid not in covered and path.name not in found.radiographs]


def first_header(path: Path) -> Header | None:
    """Of the series or the radiograph at `path`; None if it is neither."""
    if is_radiograph(path):
        return header_of(path)
    with contextlib.suppress(MonaiExtError):
        if os.path.isdir(path) or is_dicom(path):
            return series_at(path).files[0]
    return None


def joined(paths: Sequence[Path]) -> list[Path]:
    """Replace the parts of a series that is spread over several folders by the folder that holds them all."""
    parts = defaultdict[tuple[str, str], list[Path]](list)
    for path in paths:
        if (header := first_header(path)) and header.kind == IMAGE and header.series:
            parts[header.series, header.patient].append(path)
    wholes: dict[Path, Path] = {}
    for group in (group for group in parts.values() if len(group) > 1):
        files = [header for path in group for header in series_at(path).files]
        is_copy = len({header.instance for header in files}) < len(files)
        if is_copy or len(_grouped(files)) == len(group):
            continue
        whole = Path(os.path.commonpath(group))
        if first_header(whole) is None or len(series_at(whole).files) != len(files):
            raise DataError(
                f"One DICOM series is spread over {abbreviate(list(map(str, group)))}, among other series. Move its "
                "files into a folder of their own."
            )
        wholes |= dict.fromkeys(group, whole)
    return list(dict.fromkeys(wholes.get(path, path) for path in paths))
