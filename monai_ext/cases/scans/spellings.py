"""Finding the names that are probably spellings of one structure."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from monai_ext.cases.scans.sides import LEFT, RIGHT, words_of

_FILLERS = {"bone", "gland", "glnd"}
_SAME_WORDS = {"nrv": "nerve", "oesophagus": "esophagus", "submand": "submandibular", "tumour": "tumor"}
_SAME_NAMES = {"cord": ["spinal", "cord"], "external": ["body"]}
_FEWEST_LETTERS = 6  # shorter words that differ in one letter are other words, as ileum and ilium are


class _Parts(NamedTuple):
    """A name's `marks`, which are its sides, numbers and plus signs, and its other `words`."""

    marks: list[str]
    words: list[str]


def _parts(name: str) -> _Parts:
    every = words_of(name)
    sides = [side for side in (LEFT, RIGHT) if side in every]
    numbers = [word.lstrip("0") for word in every if not word.isalpha() and word not in sides]
    words = [_SAME_WORDS.get(word, word) for word in every if word.isalpha()]
    words = [word for word in words if word not in _FILLERS] or words
    return _Parts(sides + numbers, _SAME_NAMES.get("".join(words), words))


def _is_typo(one: str, other: str) -> bool:
    """Whether two unequal words differ by one letter more, one other letter, or two neighbors exchanged."""
    start = 0
    while one[: start + 1] == other[: start + 1]:
        start += 1
    if not start or max(len(one), len(other)) < _FEWEST_LETTERS or "tv" in one or "tv" in other:  # as in boostctv
        return False
    short, long = sorted((one[start:], other[start:]), key=len)
    if long in ("l", "r") or {short[:1], long[:1]} == {"l", "r"}:  # a side, as in parotidl
        return False
    return long[1:] in (short, short[1:]) or long[1::-1] + long[2:] == short


def _are_alike(one: _Parts, other: _Parts) -> bool:
    if one.marks != other.marks:
        return False
    if "".join(one.words) == "".join(other.words) or sorted(one.words) == sorted(other.words):
        return True
    if len(one.words) != len(other.words):
        return False
    differing = [pair for pair in zip(one.words, other.words, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_typo(*differing[0])


def likely_spellings(cases_of: Mapping[str, Collection[str]]) -> list[list[str]]:
    """The groups of names that are probably one structure, such as `Parotid_L` and `Lt Parotid`.

    The names of a group have the same side and numbers, and at most half of a name's cases have another of them too.

    Args:
        cases_of: for each name, the cases that have it drawn.

    Returns:
        Groups of two or more names, each with its most frequent name first.
    """
    parts = {name: _parts(name) for name in cases_of}
    groups: list[list[str]] = []
    for name in sorted(cases_of, key=lambda name: (-len(cases_of[name]), name)):
        cases = set(cases_of[name])
        for group in groups:
            is_alike = any(_are_alike(parts[name], parts[other]) for other in group)
            if is_alike and all(2 * len(cases.intersection(cases_of[other])) <= len(cases) for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return [group for group in groups if len(group) > 1]
