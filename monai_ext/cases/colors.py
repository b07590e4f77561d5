"""The labels that the colors of masks stand for: as a `labels` entry names them, or as the masks have them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.color_masks import BLACK, NAMING_EXAMPLE, WHITE, Colors
from monai_ext.io.soft_edges import CLASS_NUMBERS

BACKGROUND = "background"
IGNORE = "ignore"

_COLOR = re.compile(r"(?:#|::|color_)([0-9a-f]{6})", re.IGNORECASE)  # MONAI's parser turns # into ::
_MOST_UNNAMED = 64


def _is_triple(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 3 and all(type(v) is int and 0 <= v < 256 for v in item)


def _is_no_region(item: Any) -> bool:
    """Whether a list can only be a color: it has a bright part, and a 0 or one number twice."""
    return _is_triple(item) and max(item) >= CLASS_NUMBERS and (0 in item or len(set(item)) < 3)


def _colors(item: Any, takes_triples: bool = False) -> list[str]:
    """The colors that one side of an entry gives, if any."""
    if isinstance(item, str):
        return [f"#{found[1].lower()}"] if (found := _COLOR.fullmatch(item.strip())) else []
    if _is_triple(item):
        return [f"#{bytes(item).hex()}"] if takes_triples else []
    if isinstance(item, list | tuple):
        return [color for part in item for color in _colors(part, takes_triples=True)]
    return []


def _role_or_name(name: str) -> str:
    name = name.strip()
    return name.lower() if name.lower() in (BACKGROUND, IGNORE) else name


def split_colors(labels: Any) -> tuple[Any, dict[str, str]]:
    """A `labels` entry with values in place of any colors, and the name for each color.

    Labels that are given by color get the values 1, 2, ... in their order. A name such as `#800000` or `color_800000`
    stands for its own color.
    """
    if not isinstance(labels, Mapping):
        return labels, {}
    takes_triples = any(map(_is_no_region, labels.values()))
    values = {BACKGROUND: 0}
    names: dict[str, str] = {}
    others = {}
    for key, item in labels.items():
        if colors := _colors(item, takes_triples):
            name = _role_or_name(str(key))
        elif isinstance(item, str) and not item.isdecimal() and (colors := _colors(key)):
            name = _role_or_name(item)
        else:
            others[key] = item
            continue
        values.setdefault(name, len(values))
        for color in colors:
            if names.setdefault(color, name) != name:
                raise SettingError(f"Labels {names[color]!r} and {name!r} share the color {color}. Change one.")
    if not names:
        return labels, {color: key if item else BACKGROUND for key, item in labels.items() for color in _colors(key)}
    if plain := [str(key) for key, item in others.items() if item != 0]:
        raise SettingError(f"Some labels have colors, and {abbreviate(plain)} not. Give each one, as in '#800000'.")
    return values, names


def _background(counts: Counter[str], source: object) -> str:
    """Black, or white if that is the most frequent color and there is no black."""
    is_mostly_white = counts.most_common(1)[0][0] == WHITE
    if is_mostly_white != (BLACK in counts):
        return WHITE if is_mostly_white else BLACK
    raise DataError(
        f"The masks in {source} have the colors {abbreviate([color for color, _ in counts.most_common()])}, and do not "
        f"say which is the background. Name each color, as in {NAMING_EXAMPLE}."
    )


def name_colors(masks: Iterable[Colors], source: object) -> dict[str, str]:
    """`BACKGROUND` or a name such as `color_800000` for each color of some masks, in order of color."""
    counts = Counter[str]()
    for mask in masks:
        counts.update(mask.counts)
    if len(counts) > _MOST_UNNAMED:
        raise DataError(
            f"The masks in {source} have {len(counts):,} colors, which may stand for objects and not for classes. Give "
            f"each class one color. If each color is a label, name them, as in {NAMING_EXAMPLE}."
        )
    return {color: f"color_{color[1:]}" for color in sorted(counts)} | {_background(counts, source): BACKGROUND}
