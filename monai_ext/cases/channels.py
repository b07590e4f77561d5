"""What the names of a listed case's files say about its channels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from monai_ext.cases.names import Listing
from monai_ext.cases.pairing import modalities, words
from monai_ext.cases.problems import Problem
from monai_ext.io.volumes import stem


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
    stems, folders = [stem(path) for path in images], [path.parent.name for path in images]
    return [modalities(images), _differences(stems), _differences(folders)]


def _is_other_order(names: Sequence[str], wanted: Sequence[str]) -> bool:
    ours, theirs = [words(name) for name in names], [words(name) for name in wanted]
    return ours != theirs and sorted(ours) == sorted(theirs)


def in_other_order(images: Sequence[Path], channels: Sequence[str]) -> bool:
    """Whether the files are named after these channels, but not in their order."""
    return any(_is_other_order(names, channels) for names in _readings(images))


def listed_channels(listing: Listing, source: Path, declared: Sequence[str] | None) -> list[str] | None:
    """The names that most cases' files give the channels, if any. Cases in another order become problems."""
    entries = [entry for entry in listing.entries if len(entry.images) > 1 and not entry.fault]
    for found in zip(*(_readings(entry.images) for entry in entries), strict=True):
        common, count = Counter(tuple(sorted(names)) for names in found).most_common(1)[0]
        if 2 * count <= len(entries) or not all(common) or len(set(common)) < len(common):
            continue
        orders = Counter(names for names in found if tuple(sorted(names)) == common)
        usual = list(orders.most_common(1)[0][0])
        wanted, whose = usual, "its other cases have"
        if declared and any(_is_other_order(names, declared) for names in orders):
            wanted, whose = list(declared), "it declares"
        for entry, names in zip(entries, found, strict=True):
            if _is_other_order(names, wanted):
                text = f"{source} gives its files as {', '.join(names)}, where {whose} {', '.join(wanted)}."
                listing.problems.append(Problem(entry.name, f"{text} Put them in that order."))
        return None if all(map(str.isdecimal, usual)) else usual
    return None
