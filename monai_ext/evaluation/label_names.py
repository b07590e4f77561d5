"""Which structures of a file make up which scored label."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.sources import Pair, Sources
from monai_ext.io import nifti
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, by_name_key, name_key, numbered, recognize

WHITE = 255  # which many tools save a mask with
FOREGROUND = "foreground"


@dataclass
class LabelNames:
    """The labels that are scored.

    Attributes:
        members: name -> its values in a label map; several for a region.
        ignore: the true value of voxels that are not scored.
        spellings: name -> value, with the labels' further names.
        is_declared: a setting or a file lists the labels. If not, they follow from the label files, and a value that
            has no name is scored as `label_<value>`.
        assumption: what links the two sides' values if nothing states it, and what to do if that is wrong.
        missing_structures: the setting that says what it means that a true file lacks a label.
    """

    members: dict[str, list[int]]
    ignore: int | None = None
    spellings: Mapping[str, int] = field(default_factory=dict)
    is_declared: bool = True
    assumption: str = ""
    missing_structures: Any = None

    def __post_init__(self) -> None:
        self._by_key = {name_key(name): name for name in self.members}
        self._by_value = defaultdict(list)
        for name, values in self.members.items():
            for value in values:
                self._by_value[value].append(name)
        for spelling, value in self.spellings.items():
            for name in (name for name in self._by_value.get(value, ()) if self.members[name] == [value]):
                self._by_key.setdefault(name_key(spelling), name)

    def _labels_of(self, item: Structure, by_value: bool) -> list[str]:
        if (name := self._by_key.get(name_key(item.name))) is not None:
            return self._by_value[self.members[name][0]] if len(self.members[name]) == 1 else [name]
        if item.value is None or not (by_value or item.name == f"label_{item.value}"):
            return []
        return self._by_value.get(item.value) or ([] if self.is_declared else [f"label_{item.value}"])

    def label_of_white(self, items: Sequence[Structure]) -> str | None:
        """The only label, if a label map has only `WHITE`, and that value means nothing else."""
        is_free = self.is_declared and WHITE not in (self.ignore, *self._by_value)
        is_mask = len(self.members) == 1 and [item.value for item in items] == [WHITE]
        return next(iter(self.members)) if is_free and is_mask else None

    def is_ignored(self, item: Structure, is_plain: bool, case: Case) -> bool:
        """Whether a structure of the `case` marks voxels that are not scored."""
        if self.ignore is None:
            return False
        if not is_plain:
            return name_key(item.name) == "ignore"
        return dict(case.recoding).get(item.value or 0, None if case.recoding else item.value) == self.ignore

    def assign(
        self, items: Sequence[Structure], is_plain: bool, case: Case
    ) -> tuple[dict[str, list[Structure]], list[str]]:
        """A file's structures by their labels, and the names of those that nothing accounts for.

        The values that the `case` gives them decide, and else their names. Those of a plain label map's header may be
        spelled otherwise, if it is numbered as the labels are.
        """
        recognize(items, [*self.members, *self.spellings, *dict(case.structures)])
        named = [(item, self._by_key.get(name_key(item.name))) for item in items]
        by_value = is_plain and all(name is None or item.value in self.members[name] for item, name in named)
        values = {name_key(name): value for name, value in case.structures}
        recoding = dict(case.recoding)
        groups = defaultdict(list)
        others = []
        for item in items:
            value = recoding.get(item.value or 0) if is_plain else values.get(name_key(item.name))
            labels = self._by_value.get(value or 0, [])
            if value is None and not (is_plain and recoding):
                labels = self._labels_of(item, by_value)
            for label in labels:
                groups[label].append(item)
            is_meant = self.is_ignored(item, is_plain, case) or name_key(item.name) == "background"
            if value is None and item.is_drawn and not labels and not is_meant:
                others.append(item.name)
        return groups, others

    def needed_in(self, path: Path | None, case: Case) -> list[str]:
        """The names of the structures in a file that are scored or ignored, so that no other needs to be read."""
        items, is_plain = listed_structures(path) if path else ([], True)
        groups, _ = self.assign(items, is_plain, case)
        names = [item.name for group in groups.values() for item in group]
        names += [f"label_{value}" for value in self._by_value]  # a SEG may hold more than it lists
        return names if self.ignore is None else [*names, "ignore"]


def listed_structures(path: Path) -> tuple[list[Structure], bool]:
    """The drawn structures in a file, without voxels, and whether it is a plain label map."""
    with contextlib.suppress(DataError):  # reported when the case is scored
        if (named := named_structures(path)) is not None:
            return [item for item in named if item.is_drawn], False
        return [Structure(name, value) for value, name in nifti.label_names(path).items() if value], True
    return [], False


def names_of_files(sources: Sources, pairs: Sequence[Pair]) -> LabelNames:
    """The labels where nothing lists them: the names in the true files, or else those in the predictions."""
    true = [listed_structures(pair.truth) for pair in pairs]
    predicted = [listed_structures(pair.pred) for pair in pairs if pair.pred]
    files = next((side for side in (true, predicted) if any(items for items, _ in side)), [])
    values = dict(sorted(numbered([items for items, _ in files]).items(), key=lambda entry: entry[1]))
    by_key = by_name_key(values)
    is_numbered = all(by_key.get(name_key(item.name), item.value) == item.value for items, _ in files for item in items)
    members = {name: [value if is_numbered else -value] for name, value in values.items()}  # no map has values below 0
    if len(values) == 1:
        members = {name: sorted({1, value, WHITE}) for name, value in values.items()}
    has_unnamed = any(is_plain and not items for items, is_plain in (*true, *predicted))
    assumption = ""
    if values and has_unnamed:
        if len(values) > 1:
            assumption = (
                f"Of {sources.predictions} and {sources.truth}, some files have only values and others only names, "
                f'such as {abbreviate(list(values), 3)}. Give each name its value, as in --labels "'
                f'{{{next(iter(values))!r}: 1}}".'
            )
            if not is_numbered:
                raise DataError(assumption)
        listed = abbreviate([f"{' or '.join(map(str, numbers))} is {name}" for name, numbers in members.items()])
        sources.note(f"In the label maps that have no names, {listed}. If that is wrong, give --labels.")
    return LabelNames(members, is_declared=False, assumption=assumption)
