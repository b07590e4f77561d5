"""What the names of a case's files say about its channels."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_ext.cases.groups import group_by
from monai_ext.cases.names import channel_files, missing_channel, shared_start, words
from monai_ext.cases.table import Table
from monai_ext.errors import abbreviate
from monai_ext.io.volumes import stem

_MOST_CHANNELS = 16
_USUAL_CHANNELS = 4
_COUNTED_THING = re.compile(
    r"(.*[ _-])?(case|scan|im[ag]?g?e?|vol(ume)?|patient|sub(ject)?|sample|phantom|frame|slice)"
)


def numbered_channel_sets(paths: Sequence[Path]) -> list[list[Path]]:
    """The files `x_0000`, `x_0001`, ... that seem to be the channels of one scan, and not scans that are counted."""
    sets = []
    for siblings in group_by(paths, lambda path: path.parent).values():
        numbered = {name: files for name, files in channel_files(siblings).items() if not missing_channel(files)}
        lengths = Counter(map(len, numbered.values()))
        for name, files in numbered.items():
            is_regular = lengths[len(files)] > 1 or name[-1].isdecimal()
            most = _MOST_CHANNELS if is_regular else _USUAL_CHANNELS
            if 1 < len(files) <= most and not _COUNTED_THING.fullmatch(name):
                sets.append(files)
    return sets


def _modalities(images: Sequence[Path]) -> tuple[str, ...]:
    """What tells a case's files apart: `t1` and `t2` of `a_t1.nii.gz` and `a_t2.nii.gz`."""
    if len(images) == 1:
        return ("",)
    names = [words(stem(path)) for path in images]
    shared = shared_start([name[:-1] for name in names])
    return tuple("_".join(name[shared:]) for name in names)


def _differences(names: Iterable[str]) -> tuple[str, ...]:
    """Each name without the words that all begin or end with."""
    rows = list(map(words, names))
    start = shared_start(rows)
    end = shared_start([row[start:][::-1] for row in rows])
    return tuple("_".join(row[start : len(row) - end]) for row in rows)


def _readings(images: Sequence[Path]) -> list[tuple[str, ...]]:
    """The channels' names as in `a_t1`, as in `t1_a`, and as in `t1/a`."""
    return [_modalities(images), _differences(map(stem, images)), _differences(path.parent.name for path in images)]


def _is_other_order(names: Sequence[str], wanted: Sequence[str]) -> bool:
    ours = list(map(words, names))
    theirs = list(map(words, wanted))
    return ours != theirs and sorted(ours) == sorted(theirs)


def in_other_order(images: Sequence[Path], channels: Sequence[str]) -> bool:
    """Whether the files are named after these channels, but not in their order."""
    return any(_is_other_order(names, channels) for names in _readings(images))


def listed_channels(table: Table, source: Path) -> list[str] | None:
    """The names that most listed cases' files give the channels, if any. Cases in another order become problems."""
    cases = [case for case in table.cases if len(case.images) > 1 and not case.fault]
    for found in zip(*(_readings(case.images) for case in cases), strict=True):
        orders = max(group_by(found, lambda names: tuple(sorted(names))).values(), key=len)
        usual = list(statistics.mode(orders))
        if 2 * len(orders) <= len(cases) or not all(usual) or len(set(usual)) < len(usual):
            continue
        wanted = usual
        whose = "its other cases have"
        if table.channels and any(_is_other_order(names, table.channels) for names in orders):
            wanted = table.channels
            whose = "it declares"
        for case, names in zip(cases, found, strict=True):
            if _is_other_order(names, wanted):
                text = f"{source} gives its files as {', '.join(names)}, where {whose} {', '.join(wanted)}."
                table.add_problem(f"{text} Put them in that order.", case.name)
        return None if all(map(str.isdecimal, usual)) else usual
    return None


def found_channels(table: Table) -> list[str] | None:
    """The names that most cases' files in folders give the channels, if any. Cases with other files become problems."""
    usual = statistics.mode(_modalities(case.images) for case in table.cases)
    for case in table.cases:
        if _modalities(case.images) != usual:
            theirs = ", ".join(usual) or "one image"
            listed = abbreviate([path.name for path in case.images], 8)
            text = f"{case.images[0].parent} has {listed}, where most cases have {theirs}. Add or remove files."
            table.add_problem(text, case.name)
    if len(usual) > 1 and not all(map(str.isdecimal, usual)):
        return list(usual)
    return ["CT"] if all(words(stem(path))[-1:] == ("ct",) for case in table.cases for path in case.images) else None
