"""The words of a structure's name, and the side of the body that they give."""

from __future__ import annotations

import re
from collections.abc import Iterable

LEFT = "<left>"
RIGHT = "<right>"

_SIDES = {
    **dict.fromkeys(("left", "lft", "lt", "l", "links", "gauche"), LEFT),
    **dict.fromkeys(("right", "rgt", "rt", "r", "rechts", "droit", "droite"), RIGHT),
}
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_GLUED_SIDE = re.compile(r"(?<![a-z])(left|right)(?=[a-z]{3})|(?<=[a-z]{3})(left|right)(?![a-z])")
_WORD = re.compile(r"(?<![a-z])l\d+|[^\W\d_]+|\d+|\+")  # L1 is a vertebra


def words_of(name: str) -> list[str]:
    """The words, numbers and plus signs of a name, in lower case. A word for a side becomes `LEFT` or `RIGHT`."""
    spaced = _GLUED_SIDE.sub(r" \g<0> ", _CAPITAL.sub(" ", name).casefold())
    return [_SIDES.get(word, word) for word in _WORD.findall(spaced)]


def has_side(name: str) -> bool:
    """Whether a name says left or right, as `Parotid_L`, `Rt Lung` and `leftKidney` do."""
    return not {LEFT, RIGHT}.isdisjoint(words_of(name))


def sided_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """The names that differ only in their side, as `Lt Parotid` and `parotid_r` do, each pair with the left first."""
    by_words = {tuple(sorted(words_of(name))): name for name in names}
    pairs = []
    for words, name in by_words.items():
        mirrored = tuple(sorted(RIGHT if word == LEFT else word for word in words))
        if LEFT in words and mirrored in by_words:
            pairs.append((name, by_words[mirrored]))
    return pairs
