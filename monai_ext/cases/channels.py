"""What the names of a case's files say about its channels."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_ext.cases.names import channel_files, missing_channel, words
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Table
from monai_ext.io.volumes import stem

_MOST_CHANNELS = 16
_USUAL_CHANNELS = 4
_COUNTED_THING = re.compile(
    r"(.*[ _-])?(case|scan|im[ag]?g?e?|vol(ume)?|patient|sub(ject)?|sample|phantom|frame|slice)"
)


def numbered_channel_sets(paths: Sequence[Path]) -> list[list[Path]]:
    """The files `x_0000`, `x_0001`, ... that seem to be the channels of one scan, and not scans that are counted."""
    by_folder = defaultdict[Path, list[Path]](list)
    for path in paths:
        by_folder[path.parent].append(path)
    sets = []
    for siblings in by_folder.values():
        numbered = {name: files for name, files in channel_files(siblings).items() if not missing_channel(files)}
        lengths = Counter(map(len, numbered.values()))
        for name, files in numbered.items():
            is_regular = lengths[len(files)] > 1 or name[-1].isdecimal()
            most = _MOST_CHANNELS if is_regular else _USUAL_CHANNELS
            if 1 < len(files) <= most and not _COUNTED_THING.fullmatch(name):
                sets.append(files)
    return sets


def modalities(images: Sequence[Path]) -> tuple[str, ...]:
    """What tells a case's files apart: `t1` and `t2` of `a_t1.nii.gz` and `a_t2.nii.gz`."""
    names = [words(stem(path)) for path in images]
    if len(names) == 1:
        return ("",)
    last = max(0, min(map(len, names)) - 1)
    shared = next((place for place in range(last) if len({name[place] for name in names}) > 1), last)
    return tuple("_".join(name[shared:]) for name in names)


def _shared_start(rows: Sequence[Sequence[str]]) -> int:
    """The number of words that all rows begin with."""
    shortest = min(map(len, rows))
    return next((place for place in range(shortest) if len({row[place] for row in rows}) > 1), shortest)


def _differences(names: Sequence[str]) -> tuple[str, ...]:
    """Each name without the words that all begin or end with."""
    rows = [words(name) for name in names]
    start = _shared_start(rows)
    end = _shared_start([row[start:][::-1] for row in rows])
    return tuple("_".join(row[start : len(row) - end]) for row in rows)


def _readings(images: Sequence[Path]) -> list[tuple[str, ...]]:
    """The channels' names as in `a_t1`, as in `t1_a`, and as in `t1/a`."""
    stems = [stem(path) for path in images]
    folders = [path.parent.name for path in images]
    return [modalities(images), _differences(stems), _differences(folders)]


def _is_other_order(names: Sequence[str], wanted: Sequence[str]) -> bool:
    ours = [words(name) for name in names]
    theirs = [words(name) for name in wanted]
    return ours != theirs and sorted(ours) == sorted(theirs)


def in_other_order(images: Sequence[Path], channels: Sequence[str]) -> bool:
    """Whether the files are named after these channels, but not in their order."""
    return any(_is_other_order(names, channels) for names in _readings(images))


def listed_channels(listing: Table, source: Path, declared: Sequence[str] | None) -> list[str] | None:
    """The names that most cases' files give the channels, if any. Cases in another order become problems."""
    entries = [entry for entry in listing.cases if len(entry.images) > 1 and not entry.fault]
    for found in zip(*(_readings(entry.images) for entry in entries), strict=True):
        common, count = Counter(tuple(sorted(names)) for names in found).most_common(1)[0]
        if 2 * count <= len(entries) or not all(common) or len(set(common)) < len(common):
            continue
        orders = Counter(names for names in found if tuple(sorted(names)) == common)
        usual = list(orders.most_common(1)[0][0])
        wanted = usual
        whose = "its other cases have"
        if declared and any(_is_other_order(names, declared) for names in orders):
            wanted = list(declared)
            whose = "it declares"
        for entry, names in zip(entries, found, strict=True):
            if _is_other_order(names, wanted):
                text = f"{source} gives its files as {', '.join(names)}, where {whose} {', '.join(wanted)}."
                listing.problems.append(Problem(entry.name, f"{text} Put them in that order."))
        return None if all(map(str.isdecimal, usual)) else usual
    return None
