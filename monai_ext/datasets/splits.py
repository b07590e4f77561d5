"""Which cases train and which validate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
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
_OWN_FILES = ("splits_final.json", "split.json")
_FORM = '{"train": [names], "val": [names]}, or a list of such folds'


class Split(NamedTuple):
    """Case names in data set order, a few words on where the split comes from, and what is wrong with it."""

    train: list[str]
    validation: list[str]
    source: str
    problems: tuple[str, ...] = ()


def _resolve(entry: Any, known: Mapping[str, str]) -> str | None:
    """Match a name, file name or path to a case: with or without folders, endings and a channel number."""
    if isinstance(entry, Mapping):
        entry = entry.get("image", entry.get("name"))
    text = casefold(str(entry).strip().replace("\\", "/"))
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
    if unknown := [str(entry) for side in listed for entry in side or () if _resolve(entry, known) is None]:
        problems.append(f"{path} names cases that the data set lacks: {abbreviate(unknown)}. Correct or remove them.")
    if both := [name for name in names if name in train and name in validation]:
        problems.append(f"{path} has cases on both sides: {abbreviate(both)}. Keep each on one side.")
    source = f"{path}, fold {number}" if isinstance(content, list) else str(path)
    return Split([n for n in names if n in train], [n for n in names if n in validation], source, tuple(problems))


def seeded_split(names: Sequence[str], number: int, seed: int) -> Split:
    """Hold out every fifth case of a seeded order; the five folds together cover all cases."""
    number = settings.integer("fold", number, 0)
    if number >= FOLDS:
        raise SettingError(f"fold is {number}, but without a split_file there are the folds 0 to {FOLDS - 1}.")
    held_out = set(sorted(names, key=lambda name: derive_seed(seed, "split", casefold(name)))[number::FOLDS])
    source = f"seed {seed}, fold {number} of {FOLDS}"
    return Split([n for n in names if n not in held_out], [n for n in names if n in held_out], source)


def choose_split(
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    number: int | None,
    seed: int,
    own: Sequence[str] = (),
) -> Split:
    """Use `split_file`, which may be "seeded"; else the data set's `own` cases or split file; else a seeded split."""
    number = settings.integer("fold", settings.literal(number) or 0, 0)
    if split_file == "seeded":
        return seeded_split(names, number, seed)
    if settings.literal(split_file) not in (None, ""):
        path = Path(str(split_file)).expanduser()
        return read_split(path if path.exists() or not (root / path).exists() else root / path, number, names)
    if own:
        if number:
            raise SettingError(f"fold is {number}, but the data set has one split of its own. Add --split_file seeded.")
        held_out = set(own)
        return Split([n for n in names if n not in held_out], [n for n in names if n in held_out], "the data set's own")
    for name in _OWN_FILES:
        if (path := locate(root, name)).is_file():
            return read_split(path, number, names)
    return seeded_split(names, number, seed)


def recall_split(
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    number: int | None,
    seed: int,
    trained: Sequence[str],
    validated: Sequence[str],
) -> Split:
    """The cases to evaluate a model on, as a split with no training side.

    A given `split_file` or fold decides; the file "all" means every case.
    Else they are the cases that the model was `validated` on or, if the data set has none of those, all that it was not
    `trained` on.
    """
    seen, held_out = {casefold(name) for name in trained}, {casefold(name) for name in validated}
    if split_file == "all":
        split = Split([], list(names), "all")
    elif settings.literal(split_file) or settings.literal(number) is not None:
        split = choose_split(root, names, split_file, number, seed)._replace(train=[])
    elif known := [name for name in names if casefold(name) in held_out]:
        split = Split([], known, "those that the model was validated on")
    else:
        split = Split(
            [], [name for name in names if casefold(name) not in seen], "all that the model was not trained on"
        )
    is_recalled = not settings.literal(split_file) and settings.literal(number) is None
    if is_recalled and len(split.validation) < len(names) and {casefold(name) for name in names} != seen | held_out:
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
