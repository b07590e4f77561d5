"""Which cases train and which validate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.raster import is_raster
from monai_ext.seeding import derive_seed
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_json
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold, locate

FOLDS = 5
SPLIT_FILES = ("splits_final.json", "split.json")
_FORM = '{"train": [names], "val": [names]}, or a list of such folds'


class Split(NamedTuple):
    """Case names in data set order, a few words on where the split comes from, what is wrong with it or odd."""

    train: list[str]
    validation: list[str]
    source: str
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> Split:
        return self._replace(notes=(*self.notes, *notes))


class Grouping(NamedTuple):
    """What a data set says of its cases, by name: the fold in which each validates, and what a patient's share."""

    folds: Mapping[str, int] = {}
    patients: Mapping[str, str] = {}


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


def _resolve(entry: Any, known: Mapping[str, str]) -> str | None:
    """Match a name, file name or path to a case: with or without folders, endings and a channel number."""
    text = casefold(_written(entry).strip().replace("\\", "/"))
    for name in (text, text.rsplit("/", 1)[-1]):
        for _ in range(3):
            if found := known.get(name) or known.get(name.removesuffix("_0000")):
                return found
            name = name.rsplit(".", 1)[0]
    return None


def read_split(path: PathLike, number: int, names: Sequence[str]) -> Split:
    """Read fold `number` of a split file. Cases that it does not name are left out."""
    content = read_json(path)
    folds = content if isinstance(content, list) else [content]
    if number >= len(folds):
        raise SettingError(
            f"fold is {number}, but {path} holds {len(folds)}, counted from 0. For five folds, use --split_file seeded."
        )
    sides = (
        {key.strip().lower(): value for key, value in folds[number].items()} if isinstance(folds[number], dict) else {}
    )
    listed = sides.get("train", sides.get("training", [])), sides.get("val", sides.get("validation"))
    if not all(isinstance(side, list) for side in listed):
        raise DataError(f"{path} must hold {_FORM}.")
    stems = Counter(casefold(name).rpartition(".")[0] for name in names)
    known = {stem: name for name in names if stems[stem := casefold(name).rpartition(".")[0]] == 1 and is_raster(name)}
    known, problems = known | {casefold(name): name for name in names}, []
    train, validation = ({_resolve(entry, known) for entry in side or ()} - {None} for side in listed)
    if unknown := [_written(entry) for side in listed for entry in side or () if _resolve(entry, known) is None]:
        problems.append(f"{path} names cases that the data set lacks: {abbreviate(unknown)}. Correct or remove them.")
    if both := [name for name in names if name in train and name in validation]:
        problems.append(f"{path} has cases on both sides: {abbreviate(both)}. Keep each on one side.")
    source = f"{path}, fold {number}" if isinstance(content, list) else str(path)
    return Split([n for n in names if n in train], [n for n in names if n in validation], source, tuple(problems))


def _holding_out(names: Sequence[str], held_out: Collection[str], source: str) -> Split:
    held_out = set(held_out)
    return Split([n for n in names if n not in held_out], [n for n in names if n in held_out], source)


def seeded_split(names: Sequence[str], number: int, seed: int, patients: Mapping[str, str] | None = None) -> Split:
    """Hold out every fifth patient, or case, of a seeded order; the five folds together cover all cases."""
    number = settings.integer("fold", number, 0)
    if number >= FOLDS:
        raise SettingError(f"fold is {number}, but without a split_file there are the folds 0 to {FOLDS - 1}.")
    groups: dict[object, list[str]] = {}
    for name in sorted(names, key=lambda name: derive_seed(seed, "split", casefold(name))):
        groups.setdefault((patients or {}).get(name) or (name,), []).append(name)
    source = f"seed {seed}, fold {number} of {FOLDS}"
    if len(groups) < len(names):
        source += f", {len(groups)} patients"
    return _holding_out(names, [name for group in list(groups.values())[number::FOLDS] for name in group], source)


def _listed_fold(root: Path, names: Sequence[str], number: int | None, folds: Mapping[str, int]) -> Split:
    numbers = sorted({fold for fold in folds.values() if fold >= 0})
    if (number := numbers[0] if number is None else number) not in numbers:
        raise SettingError(f"fold is {number}, but {root} has the folds {abbreviate(list(map(str, numbers)), 10)}.")
    split = _holding_out(names, [name for name in names if folds.get(name) == number], f"the data set's fold {number}")
    if always := [name for name in names if name not in folds]:
        return split.noting(f"These have no fold, and train in each: {abbreviate(always)}.")
    return split


def _by_source(
    root: Path, names: Sequence[str], split_file: Any, number: int | None, seed: int, own: Sequence[str], said: Grouping
) -> Split:
    if split_file == "seeded":
        return seeded_split(names, number or 0, seed, said.patients)
    if settings.literal(split_file) not in (None, ""):
        path = Path(str(split_file)).expanduser()
        beside = (root.parent if root.is_file() else root) / path
        return read_split(path if path.exists() or not beside.exists() else beside, number or 0, names)
    only_validating = set(own) - set(said.folds)
    in_folds = [name for name in names if name not in only_validating]
    numbers = {said.folds.get(name, -1) for name in in_folds}
    has_folds = len(numbers) > 1 and max(numbers) >= 0
    if own and not (has_folds and number is not None):
        if number:
            raise SettingError(f"fold is {number}, but the data set has one split of its own. Add --split_file seeded.")
        split = _holding_out(names, own, "the data set's own")
    elif files := [file for name in SPLIT_FILES if (file := locate(root, name)).is_file()]:
        split = read_split(files[0], number or 0, names)
    elif has_folds:
        split = _listed_fold(root, in_folds, number, said.folds)
        return split.noting("With a fold, the data set's validation list is not used.") if own else split
    else:
        split = seeded_split(names, number or 0, seed, said.patients)
    return split.noting(f"The folds in {root} are not used. The split is: {split.source}.") if said.folds else split


def shared_patients(one: Sequence[str], other: Sequence[str], patients: Mapping[str, str]) -> str:
    """The cases of `other` whose patient is in `one` too, for a message; empty if there are none."""
    known = {patients[name]: name for name in one if name in patients}
    return abbreviate([f"{name} with {known[patients[name]]}" for name in other if patients.get(name) in known])


def patient_pseudonyms(patients: Mapping[str, str]) -> dict[str, str]:
    """By case, the name of its patient's first case, which is the same in every fold and gives no id away.

    Empty if all cases have one patient, as after some anonymizers.
    """
    firsts = {patients[name]: name for name in sorted(patients, key=casefold, reverse=True)}
    return {name: firsts[patient] for name, patient in patients.items()} if len(firsts) > 1 else {}


def choose_split(
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    number: int | str | None,
    seed: int,
    own: Sequence[str] = (),
    grouping: Grouping | None = None,
) -> Split:
    """Use `split_file`, which may be "seeded"; else the data set's `own` cases, split file or folds; else a seeded one.

    With the fold "all" every case trains, and a seeded fifth is also watched as if it validated.
    """
    fold = None if settings.literal(number) in (None, "") else fold_number("fold", number)
    grouping, notes = grouping or Grouping(), []
    if fold == "all":
        if settings.literal(split_file) not in (None, "", "seeded"):
            raise SettingError("fold all trains on every case, so it takes no split_file. Leave one of them out.")
        note = "With fold all, the validation cases are trained on too. Their scores say nothing of new data."
        return Split(list(names), seeded_split(names, 0, seed).validation, "fold all", notes=(note,))
    if len(names) > 1 and len({grouping.patients.get(name, (name,)) for name in names}) == 1:
        grouping = grouping._replace(patients={})
        notes.append("All cases have one patient id, as after some anonymizers, so each counts as a patient.")
    split = _by_source(root, names, split_file, fold, seed, own, grouping)
    if shared := shared_patients(split.train, split.validation, grouping.patients):
        text = f"The split ({split.source}) has one patient on both sides: {shared}."
        if root.is_file():
            split = split._replace(problems=(*split.problems, f"{text} Correct it, or the list's patient entries."))
        else:
            notes.append(f"{text} The scores will be optimistic; --split_file seeded keeps patients apart.")
    return split.noting(*notes)


def recall_split(
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    number: int | str | None,
    seed: int,
    trained: Sequence[str],
    validated: Sequence[str],
    grouping: Grouping | None = None,
) -> Split:
    """The cases to evaluate a model on, as a split with no training side.

    A given `split_file` or fold decides; "all" as either means every case.
    Else they are the cases that the model was `validated` on or, if the data set has none of those, all that it was not
    `trained` on.
    """
    seen, held_out = {casefold(name) for name in trained}, {casefold(name) for name in validated}
    if "all" in (split_file, number):
        split = Split([], list(names), "all")
    elif settings.literal(split_file) or settings.literal(number) is not None:
        split = choose_split(root, names, split_file, number, seed, (), grouping)._replace(train=[])
    elif known := [name for name in names if casefold(name) in held_out]:
        split = Split([], known, "those that the model was validated on")
    else:
        split = Split(
            [], [name for name in names if casefold(name) not in seen], "all that the model was not trained on"
        )
    is_recalled = not settings.literal(split_file) and settings.literal(number) is None
    known_names = seen | held_out
    unknown = [name for name in names if casefold(name) not in known_names]
    has_all_known = known_names <= {casefold(name) for name in names}
    if is_recalled and has_all_known and held_out and unknown:
        job_logger.warning(
            "The model's own validation cases are scored, and not those that it has never seen: %s. To score these, "
            "list them in a split_file. --split_file all adds the cases with the names of its training cases too.",
            abbreviate(unknown),
        )
    elif is_recalled and len(split.validation) < len(names) and (unknown or not has_all_known):
        job_logger.warning(
            "Going by their names, only %d of the %d cases in %s are scored. If they are all new to the model, add "
            "--split_file all.",
            len(split.validation),
            len(names),
            root,
        )
    if leaked := [name for name in split.validation if casefold(name) in seen]:
        job_logger.warning(
            "The model was trained on cases named %s, so the scores may be optimistic.", abbreviate(leaked)
        )
    return split
