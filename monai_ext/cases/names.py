"""What the names of files say, and the names that cases get."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from monai_ext.cases.groups import group_by
from monai_ext.cases.table import Case, Table
from monai_ext.io.volumes import own_ending, stem
from monai_ext.utils.paths import casefold, safe_name

_CHANNEL = re.compile(r"(.+)_(\d{4})$")
_MAX_NAME = 200
_LABEL_WORDS = r"seg|segs|segm|segmentations?|labels?|labelmap|masks?|gt|truth|annotations?|structures|rtstruct"
_IMAGE_WORDS = r"img|image|imaging|vol|volume|scan"
_ROLE = re.compile(rf"(?<![^\W_])({_LABEL_WORDS}|{_IMAGE_WORDS})(?![^\W\d_])[\s._-]*", re.IGNORECASE)
_LABEL = re.compile(rf"(?<![^\W_])({_LABEL_WORDS})(?![^\W\d_])", re.IGNORECASE)
_NO_TWIN = re.compile(r"\.(seg|rtstruct)\.|\.(png|jpe?g|bmp)$", re.IGNORECASE)  # labels and previews
CLEAN = "clean"
LOW = "low-quality"
_QUALITY_WORDS = {
    CLEAN: re.compile(r"(hr|hq|gt|clean|sharp|highres)(mod\d+|x\d+)?"),
    LOW: re.compile(r"(lr|lq|noisy|degraded|blur|blurry|blurred|lowres)(bic|bicubic|blur)?(x?\d{1,2})?"),
}
_TWO_WORDS = re.compile(r"(high|low)[ _-]?(?:resolution|res|quality)(?![a-z])")
SCALE_ENDING = re.compile(r"[ _-]?x([1-9])(?:[md]|w\d)?$")  # DIV2K's 0001x4, 0001x4m and 0001x4w1


def words(name: str) -> tuple[str, ...]:
    """The parts of a name between spaces, dots, dashes and underscores, in lower case."""
    return tuple(re.findall(r"[^\s._-]+", casefold(name)))


def shared_start(rows: Iterable[Sequence[str]]) -> int:
    """The number of words or folders that all rows begin with."""
    columns = list(zip(*rows, strict=False))
    return next((place for place, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def folded_stem(path: Path) -> str:
    """A file's name without its ending, in the form in which names are matched."""
    return casefold(stem(path))


def is_label_name(path: Path) -> bool:
    """Whether a word of the name says so, as in `a_seg.nii.gz`, `a.seg.nrrd` or `segmentations`."""
    return bool(_LABEL.search(path.name))


def without_role(name: str) -> str:
    """A name without the words that mark an image or its labels, such as `img` and `seg`."""
    return _ROLE.sub("", name).strip(" ._-")


def own_words(name: str) -> tuple[str, ...]:
    """The `words` that an image and its labels share."""
    return words(without_role(name))


def quality_words(name: str) -> tuple[str, ...]:
    """`words`, where `High Res` and `low_quality` count as one word."""
    return words(_TWO_WORDS.sub(r"\1res", casefold(name)))


def quality_of(word: str) -> str:
    """CLEAN for a word such as `hr` or `gt`, LOW for one such as `lr` or `noisy`, and else empty."""
    return next((quality for quality, pattern in _QUALITY_WORDS.items() if pattern.fullmatch(word)), "")


def marks_labels(name: str) -> bool:
    """Whether the name of a file or folder among clean images says that it holds labels. There `gt` does not."""
    return is_label_name(Path(name)) and not any(map(quality_of, words(name)))


def without_quality(name: str) -> str:
    """A name in lower case, without words such as `_HR` and `_LR`."""
    return "_".join(word for word in quality_words(name) if not quality_of(word))


def without_scale(name: str) -> str:
    """`without_quality`, and also without an ending such as `x4`."""
    return SCALE_ENDING.sub("", without_quality(name))


def split_channel(name: str) -> tuple[str, int] | None:
    """Take `case_0001` apart into the case and the channel's number."""
    match = _CHANNEL.match(name)
    return (match[1], int(match[2])) if match else None


def channel_files(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The numbered channel files among `paths`, in order, by their case's name in lower case."""
    groups = defaultdict(list)
    for path in sorted(paths, key=folded_stem):
        if parts := split_channel(stem(path)):
            groups[casefold(parts[0])].append(path)
    return groups


def missing_channel(files: Sequence[Path]) -> str | None:
    """Say so if numbered channel files have a gap."""
    for number, path in enumerate(files):
        name, found = split_channel(stem(path)) or ("", number)
        if found != number:
            return f"{path} has no partner {name}_{number:04d}. Add that channel's file."
    return None


def without_twins(paths: Sequence[Path], table: Table) -> list[Path]:
    """Leave out, with a note, what has a NIfTI file of its name beside it, as after a conversion in place."""
    niftis = {path for path in paths if stem(path) != path.name and own_ending(path) == ".nii.gz"}
    twins = {(path.parent, folded_stem(path)): path for path in sorted(niftis)}
    kept = []
    for path in paths:
        if path in niftis or _NO_TWIN.search(path.name) or not (twin := twins.get((path.parent, folded_stem(path)))):
            kept.append(path)
        else:
            table.add_note(f"{path} is left out, since {twin.name} has its name.", stem(twin))
    return kept


def _namesakes(cases: Sequence[Case]) -> list[list[int]]:
    """For each name that repeats, the places of the cases that have it."""
    groups = group_by(range(len(cases)), lambda number: casefold(cases[number].name))
    return [numbers for numbers in groups.values() if len(numbers) > 1]


def with_distinct_names(entries: Sequence[Case]) -> list[Case]:
    """Where names repeat, add as much as is needed of what differs in the images' paths.

    If all have one name, as with a folder for each case, that name is dropped.
    """
    named = list(entries)
    for numbers in _namesakes(entries):
        paths = [Path(os.path.abspath(entries[number].images[0])) for number in numbers]
        if len(set(paths)) == 1:  # one case that is listed twice
            continue
        parts = [(*path.parent.parts, stem(path)) for path in paths]
        shared = set.intersection(*map(set, parts))
        own = [[part for part in row if part not in shared] or list(row[-2:]) for row in parts]
        are_files = all(stem(path) != path.name for path in paths)
        choices = [[path.parent.name for path in paths]] if are_files else []
        choices += [["_".join(row[:depth]) for row in own] for depth in range(1, max(map(len, own)) + 1)]
        marks = next((marks for marks in choices if len(set(map(casefold, marks))) == len(marks)), choices[-1])
        for number, mark in zip(numbers, marks, strict=True):
            name = mark if len(numbers) == len(entries) else f"{entries[number].name}_{mark}"
            named[number] = entries[number]._replace(name=name[:_MAX_NAME])
    return named


def _named_by_path(cases: Sequence[Case]) -> list[Case]:
    """Where a file's name and its folder's both repeat, add the parts of the path that differ."""
    named = list(cases)
    for numbers in _namesakes(cases):
        paths = [cases[number].images[0] for number in numbers]
        if len({path.parts[-2:] for path in paths}) == len(paths):
            continue
        shared = set.intersection(*(set(path.parent.parts) for path in paths))
        for number, path in zip(numbers, paths, strict=True):
            own = [part for part in path.parent.parts if part not in shared]
            named[number] = cases[number]._replace(name=safe_name("_".join([cases[number].name, *own]))[:_MAX_NAME])
    return named


def with_unique_names(cases: Sequence[Case], by_path: bool = True) -> list[Case]:
    """Where names repeat, add what differs of the path, and failing that a number.

    Without `by_path`, only the nearest folder and the ending count.
    """
    named = _named_by_path(cases) if by_path else list(cases)
    choices: list[Callable[[int], str]] = [
        lambda number: cases[number].images[0].parent.name,
        lambda number: "_".join(cases[number].images[0].name.split(".")[1:]),
    ]
    while groups := _namesakes(named):
        mark = choices.pop(0) if choices else str
        for numbers in groups:
            if len(set(map(mark, numbers))) > 1:
                for number in numbers:
                    named[number] = named[number]._replace(name=safe_name(f"{named[number].name}_{mark(number)}"))
    return named
