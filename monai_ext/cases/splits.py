"""Which cases train and which validate."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.folders import SIDES
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import TEST, TRAIN, VALIDATION, Table
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.raster import is_raster
from monai_ext.seeding import derive_seed
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_json
from monai_ext.utils.paths import casefold, locate

FOLDS = 5
SPLIT_FILES = ("splits_final.json", "split.json")
_UNKNOWN = "Correct or remove them. Its test cases cannot be named, unless a manifest lists them otherwise."
_FORM = '{"train": [names], "val": [names]}, or a list of such folds'


class Split(NamedTuple):
    """The names of the cases on each side, in the table's order.

    Attributes:
        source: a few words on where the split comes from.
        test: the cases that a split file sets aside.
        folds: of a seeded split, the fold in which each case validates.
        groups: of a seeded split, the first case of those that are kept with each.
        is_stored: these are the cases that a run or model already has.
    """

    train: list[str]
    validation: list[str]
    source: str
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    test: Sequence[str] = ()
    folds: Mapping[str, int] = {}
    groups: Mapping[str, str] = {}
    is_stored: bool = False

    def noting(self, *notes: str) -> Split:
        return self._replace(notes=(*self.notes, *notes))


def fold_number(name: str, value: Any) -> Any:
    """Check the setting: a number from 0, or "all"."""
    if str(value).lower() == "all":
        return "all"
    if isinstance(value, str):
        raise SettingError(f"{name} must be a whole number of at least 0, or all; got {value!r}.")
    return settings.integer(name, value, 0)


def _written(entry: Any) -> str:
    """A split file's entry as a name or path. Its other keys may name a patient."""
    return str(entry.get("image", entry.get("name")) if isinstance(entry, Mapping) else entry)


def _resolve(written: str, known: Mapping[str, str]) -> str | None:
    """Match a name, file name or path to a case: with or without folders, endings and a channel number."""
    text = casefold(written.strip().replace("\\", "/"))
    for name in (text, text.rsplit("/", 1)[-1]):
        for _ in range(3):
            if found := known.get(name) or known.get(name.removesuffix("_0000")):
                return found
            name = name.rsplit(".", 1)[0]
    return None


def _spellings(names: Sequence[str]) -> dict[str, str]:
    """The cases by their names in lower case, and those of 2D images without their endings too."""
    stems = Counter(casefold(name).rpartition(".")[0] for name in names)
    known = {casefold(name).rpartition(".")[0]: name for name in names if is_raster(name)}
    return {stem: name for stem, name in known.items() if stems[stem] == 1} | {casefold(name): name for name in names}


def read_split(path: PathLike, number: int, names: Sequence[str]) -> Split:
    """Read fold `number` of a split file. Cases that it does not name are left out."""
    content = read_json(path)
    folds = content if isinstance(content, list) else [content]
    if number >= len(folds):
        raise SettingError(
            f"fold is {number}, but {path} holds {len(folds)}, counted from 0. For five folds, use --split_file seeded."
        )
    fold = folds[number] if isinstance(folds[number], dict) else {}
    keys = {key.strip().lower(): entries for key, entries in fold.items()}
    listed = {side: keys[word] for word, side in reversed(SIDES.items()) if word in keys}  # the shortest word wins
    listed.setdefault(TRAIN, [])
    if not isinstance(listed.get(TEST), list):
        listed[TEST] = []
    known = _spellings(names)
    sides = {}
    unknown = []
    for side in (TRAIN, VALIDATION, TEST):
        if not isinstance(listed.get(side), list):
            raise DataError(f"{path} must hold {_FORM}.")
        found = {written: _resolve(written, known) for written in map(_written, listed[side])}
        unknown += [written for written, name in found.items() if name is None and side != TEST]
        chosen = set(found.values())
        sides[side] = [name for name in names if name in chosen]
    problems = []
    if unknown:
        problems.append(Problem(None, f"{path} names cases that the data set lacks: {abbreviate(unknown)}. {_UNKNOWN}"))
    counts = Counter(itertools.chain(*sides.values()))
    if both := [name for name in names if counts[name] > 1]:
        text = f"{path} has cases on both sides: {abbreviate(both)}. Keep each in only one of train, val and test."
        problems.append(Problem(None, text))
    source = f"{path}, fold {number}" if isinstance(content, list) else str(path)
    return Split(sides[TRAIN], sides[VALIDATION], source, problems, test=sides[TEST])


def holding_out(names: Sequence[str], held_out: Collection[str], source: str) -> Split:
    """The split in which the `held_out` names validate, and all others train."""
    held_out = set(held_out)
    return Split([n for n in names if n not in held_out], [n for n in names if n in held_out], source)


def _fold_numbers(table: Table) -> list[int]:
    """The folds in which any of a table's cases validate, the lowest first."""
    return sorted({fold for fold in table.folds.values() if fold >= 0})


def _listed_fold(table: Table, names: Sequence[str], number: int | None) -> Split:
    folds = table.folds
    numbers = _fold_numbers(table)
    if number is None:
        number = numbers[0]
    if number not in numbers:
        listed = abbreviate(list(map(str, numbers)), 10)
        raise SettingError(f"fold is {number}, but {table.root} has the folds {listed}.")
    split = holding_out(names, [name for name in names if folds.get(name) == number], f"the data set's fold {number}")
    if always := [name for name in names if name not in folds]:
        return split.noting(f"These have no fold, and train in each: {abbreviate(always)}.")
    return split


def _split_beside(names: Sequence[str], listed: Table, fold: int | None) -> Split | None:
    """The split of a list in the data's folder, if it has this fold."""
    if fold is None and listed.validation:
        return holding_out(names, listed.validation, str(listed.root))
    wanted = _fold_numbers(listed)[:1] if fold is None else [fold]
    held_out = [name for name, number in listed.folds.items() if number in wanted]
    return holding_out(names, held_out, str(listed.root)) if held_out else None


def given_split(table: Table, split_file: PathLike | None, fold: int | None) -> Split | None:
    """That of the `split_file`, or else the data set's validation cases, split file or folds; else None."""
    names = table.usable
    if split_file == "seeded":
        return None
    if split_file:
        path = Path(str(split_file)).expanduser()
        beside = (table.root.parent if table.root.is_file() else table.root) / path
        return read_split(path if path.exists() or not beside.exists() else beside, fold or 0, names)
    own = table.validation
    folds = table.folds
    only_validating = set(own) - set(folds)
    in_folds = [name for name in names if name not in only_validating]
    numbers = {folds.get(name, -1) for name in in_folds}
    has_folds = len(numbers) > 1 and max(numbers) >= 0
    if own and not (has_folds and fold is not None):
        if fold:
            raise SettingError(f"fold is {fold}, but the data set has one split of its own. Add --split_file seeded.")
        split = holding_out(names, own, "the data set's own")
    elif files := [file for name in SPLIT_FILES if (file := locate(table.root, name)).is_file()]:
        split = read_split(files[0], fold or 0, names)
    elif has_folds:
        split = _listed_fold(table, in_folds, fold)
        return split.noting("With a fold, the data set's validation list is not used.") if own else split
    else:
        return _split_beside(names, table.list_beside, fold) if table.list_beside else None
    return split.noting(f"The folds in {table.root} are not used. The split is: {split.source}.") if folds else split


def seeded_split(
    table: Table, fold: int | None, seed: int, groups: Mapping[str, str] | None = None, trained: Collection[str] = ()
) -> Split:
    """Hold out every fifth group of a seeded order. The five folds together cover all but the test cases.

    Args:
        table: the data set.
        fold: which of the five; by default 0.
        seed: of the order.
        groups: by case, something that it shares with the cases that must stay on its side.
        trained: cases that the initial weights have learned. Unless a fold is given, others validate in their place.
    """
    number = fold or 0
    if number >= FOLDS:
        raise SettingError(f"fold is {number}, but without a split_file there are the folds 0 to {FOLDS - 1}.")
    names = table.usable
    groups = {name: (groups or {}).get(name, name) for name in names}
    keys = {name: str(place) if table.splits_by_place else casefold(name) for place, name in enumerate(names)}
    shuffled = sorted(names, key=lambda name: derive_seed(seed, "split", keys[name]))
    origins = {case.name: str(case.description) for case in table.cases}
    shuffled.sort(key=origins.__getitem__)  # so that each of several data sets is spread over the folds
    order = list(dict.fromkeys(groups[name] for name in shuffled))
    source = f"seed {seed}, fold {number} of {FOLDS}"
    if len(order) < len(names):
        source += f", {len(order)} groups of patients or copies"
    held_out = order[number::FOLDS]
    learned = {groups[name] for name in trained if name in groups}
    unlearned = [group for group in dict.fromkeys([*held_out, *order]) if group not in learned]
    if fold is None and unlearned and not learned.isdisjoint(held_out):
        held_out = unlearned[: len(held_out)]
        source = f"seed {seed}, of what init_weights has not learned"
    places = {group: place % FOLDS for place, group in enumerate(order)}
    chosen = set(held_out)
    split = holding_out(names, [name for name in names if groups[name] in chosen], source)
    if table.lists_patients and (unknown := [case.name for case in table.cases if not (case.patient or case.split)]):
        text = f"{table.root} gives no patient for {abbreviate(unknown)}, so a seeded split may part a patient's cases."
        split = split._replace(problems=[Problem(None, f"{text} Fill in each row; merged cells are saved only once.")])
    return split._replace(folds={name: places[groups[name]] for name in names}, groups=groups)
