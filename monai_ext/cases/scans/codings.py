"""How the masks of a data set store their labels, which no single file shows: in colors, or as white on black."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.colors import BACKGROUND, IGNORE, name_colors
from monai_ext.cases.problems import read_each
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.arrays import save_note
from monai_ext.io.color_masks import BLACK, NAMING_EXAMPLE, Colors, Palette, colors_in, palette_in
from monai_ext.io.formats import file_stamp
from monai_ext.io.label_files import named_structures
from monai_ext.io.planes import Coding, is_plane, read_label_map
from monai_ext.io.soft_edges import FEWEST_BLENDS, Levels, levels_of
from monai_ext.runtime import SOLO, World
from monai_ext.utils.files import read_json

_WHITE = 255
_VERSION = 1


@dataclass
class Codings:
    """How some label files are read. The fields up to `colors` say what is known, and `choose` fills in the rest.

    Attributes:
        source: what messages call the files.
        labels: name -> value, without the background. Empty if the files decide.
        ignore: the value of unannotated pixels.
        colors: color -> a label's name, `BACKGROUND` or `IGNORE`.
        of_file: the coding of each file that is not read as it is stored.
        faults: by file, why it cannot be read.
        notes: on what was chosen.
    """

    source: object
    labels: dict[str, int]
    ignore: int | None
    colors: dict[str, str]
    of_file: dict[Path, Coding] = field(default_factory=dict)
    faults: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def choose(
        self, truths: Sequence[Path], predictions: Sequence[Path], cache_dir: Path | None = None, world: World = SOLO
    ) -> None:
        """Read the files, and choose their codings. The `predictions` may hold values where the `truths` have colors.

        Raises:
            DataError: when colors have no names, and the masks do not show which are labels.
        """
        paths = [path for path in (*truths, *predictions) if len(self.labels) < 2 or is_plane(path)]
        levels = _survey(_levels_in, Levels, paths, cache_dir, world)
        colored = {path for path in paths if path not in levels and is_plane(path)}
        if colored or self.colors:
            masks = _survey(colors_in, Colors, list(filter(is_plane, paths)), cache_dir, world)
            self._choose_colors(masks, colored, set(truths))
        elif not self.labels:
            self._refuse_mixed_palettes(_survey(palette_in, Palette, list(filter(is_plane, truths)), cache_dir, world))
        gray = {path: own for path, own in levels.items() if path not in self.of_file and path not in self.faults}
        true = {path: gray[path] for path in truths if path in gray}
        if not (self._choose_white(gray) or self._choose_white(true)):
            self._refuse_blended(true)

    def _choose_colors(self, masks: Mapping[Path, Colors], colored: Collection[Path], truths: Collection[Path]) -> None:
        """Beside `colored` files, a truth in gray or with a palette goes by its colors too."""
        chosen = {path: mask for path, mask in masks.items() if path in colored}
        true = {path: mask for path, mask in masks.items() if path in truths}
        if chosen:
            chosen |= {path: mask for path, mask in true.items() if not mask.is_numbers}
        if chosen and not self.colors:
            self._name_colors(chosen, colored)
            self._refuse_numbers(true)
        values = {**self.labels, BACKGROUND: 0, IGNORE: self.ignore}
        known = {color: value for color, name in self.colors.items() if (value := values.get(name)) is not None}
        if not known:
            return
        known.setdefault(BLACK, 0)
        for path, mask in masks.items():
            if path in chosen or (not mask.is_numbers and mask.counts.keys() <= known.keys()):
                self.of_file[path] = Coding(colors=tuple(known.items()))

    def _refuse_mixed_palettes(self, palettes: Mapping[Path, Palette]) -> None:
        """An adaptive palette numbers each file's colors in an order of its own, so its indices are no labels."""
        first: dict[str, str] = {}
        for path, (colors, most) in palettes.items():
            odd = [index for index, color in colors.items() if first.setdefault(index, color) != color]
            if most != "0" and colors[most] == BLACK and colors.get("0", BLACK) != BLACK:
                odd.append(most)
            if odd:
                self.faults[path] = (
                    f"{path} has a palette in which {odd[0]} is {colors[odd[0]]}, so its numbers may not be the "
                    f"labels'. If the colors count, name each, as in {NAMING_EXAMPLE}. If the numbers do, name those, "
                    "as in --labels \"{'tumor': 1}\"."
                )

    def _refuse_numbers(self, masks: Mapping[Path, Colors]) -> None:
        """Nothing says which number is which of several colors that have no names."""
        if not self.colors or len(self.labels) < 2:
            return
        for path, mask in masks.items():
            if mask.is_numbers and list(mask.counts) != [BLACK]:
                self.faults[path] = (
                    f"{path} has numbers, and other masks have colors. Name each color, in the order of its number, as "
                    f"in {NAMING_EXAMPLE}."
                )

    def _name_colors(self, masks: Mapping[Path, Colors], colored: Collection[Path]) -> None:
        """Make a label of each color, or take the only color for the only label."""
        flat = {color for mask in masks.values() for color in mask.flat}
        blends = {color for mask in masks.values() for color in mask.blends} - flat
        for path, mask in masks.items():
            if len(blends) >= FEWEST_BLENDS and (own := sorted(blends.intersection(mask.counts))):
                self.faults[path] = (
                    f"{path} has blended edges, with colors such as {abbreviate(own, 3)}. Save it without "
                    "antialiasing, and resize it by nearest neighbor. If those are labels, name each color, as in "
                    f"{NAMING_EXAMPLE}."
                )
        sound = [mask for path, mask in masks.items() if path not in self.faults]
        colors = name_colors(sound, self.source) if sound else {}
        names = [name for name in colors.values() if name != BACKGROUND]
        if not self.labels:
            self.labels = {name: value for value, name in enumerate(names, 1)}
            self.colors = colors
        elif len(names) == len(self.labels) == 1:
            self.colors = {color: name if name == BACKGROUND else min(self.labels) for color, name in colors.items()}
        else:
            for path in colored:
                self.faults.setdefault(
                    path,
                    f"{path} is in color, and the labels {abbreviate(list(self.labels))} have only values. Give each "
                    f"its color, as in {NAMING_EXAMPLE}. The masks have {abbreviate(list(colors))}.",
                )

    def _choose_white(self, levels: Mapping[Path, Levels]) -> bool:
        """If all files are masks of one label, give that one value whether it is 1, 255 or soft. Say if they are."""
        held = [set(own.values) for own in levels.values()]
        is_soft = any(own.is_soft for own in levels.values()) and all(own.is_one_mask for own in levels.values())
        is_hard = all(values <= {0, 1} or values <= {0, _WHITE} for values in held)
        # A map that is 255 all over may be unannotated.
        is_hard = is_hard and ({_WHITE} not in held or {0, _WHITE} in held)
        if len(self.labels) > 1 or self.ignore in (1, _WHITE) or not (is_soft or is_hard):
            return False
        highest = {max(values) for values in held}
        value = min(self.labels.values(), default=1 if 1 in highest else _WHITE)
        if 1 in highest and value not in (1, _WHITE):
            return False
        changed = [path for path, own in levels.items() if not set(own.values) <= {0, value}]
        self.of_file |= dict.fromkeys(changed, Coding(white=value))
        if changed:
            how = "have soft edges, and what is over half of white" if is_soft else f"hold 1 or {_WHITE}, and either"
            self.notes.append(f"The masks in {self.source} {how} counts as the one label, with the value {value}.")
        return True

    def _refuse_blended(self, levels: Mapping[Path, Levels]) -> None:
        declared = {0, self.ignore, *self.labels.values()}
        for path, own in levels.items():
            if own.is_blended and not declared.issuperset(own.values):
                self.faults[path] = (
                    f"{path} has soft edges, with {len(own.values):,} values, and the masks are not all of one label "
                    "in white. Save it without antialiasing, and resize it by nearest neighbor. If each value is a "
                    "label, name them with --labels."
                )


def _levels_in(path: Path) -> Levels | None:
    """None unless it is a plain label map of finite values."""
    if named_structures(path) is not None:
        return None
    array = read_label_map(path).array
    return levels_of(array[0]) if len(array) == 1 and np.isfinite(array).all() else None


def _survey(
    look: Callable[[Path], Any], kind: Any, paths: Sequence[Path], cache_dir: Path | None, world: World
) -> dict[Path, Any]:
    """What `look` finds in each file, as a `kind` of named tuple, remembered in the cache."""

    def remembered(path: Path) -> Any:
        if cache_dir is None:
            return look(path)
        note = cache_dir / f"{file_stamp([path], kind.__name__, _VERSION)}.json"
        with contextlib.suppress(DataError, TypeError):
            return kind(*read_json(note))
        if found := look(path):
            save_note(note, found)
        return found

    return read_each(remembered, paths, world, "Reading masks")
