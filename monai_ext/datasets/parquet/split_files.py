"""Which parquet files form which split, and which rows are held out, both as Hugging Face `datasets` has it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monai_ext.errors import SettingError, abbreviate
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import visible

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_MAX_DEPTH = 4


def split_name(word: str) -> str:
    """`validation` for `val`, and so on."""
    return next((name for name, words in SPLIT_WORDS.items() if str(word).lower() in words), str(word))


def _bounded(word: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[-._ 0-9/])({word})($|[-._ 0-9/])", re.IGNORECASE)


def _tables(folder: Path, depth: int) -> list[Path]:
    entries = visible(folder)
    inner = [table for entry in entries if depth and entry.is_dir() for table in _tables(entry, depth - 1)]
    return inner + [entry for entry in entries if entry.suffix.lower() == ".parquet" and not entry.is_dir()]


def find_splits(root: Path) -> dict[str, list[Path]]:
    """The files of each split, in row order. The first rule that matches any file decides for all.

    The rules: `data/<split>-00000-of-00002.parquet`; a word such as `valid` in a folder's name; in a file's name; else
    all is `train`.
    """
    tables = (
        {root.name: root} if root.is_file() else {p.relative_to(root).as_posix(): p for p in _tables(root, _MAX_DEPTH)}
    )
    splits: dict[str, list[str]] = {}
    for name in sorted(tables):
        if match := _SHARD.fullmatch(name):
            splits.setdefault(split_name(match[1]), []).append(name)
    for part in (0, 2):  # of rpartition: the folders, and the file
        for split, words in SPLIT_WORDS.items() if not splits else ():
            bounded = map(_bounded, words)
            if names := [
                name for word in bounded for name in sorted(tables) if word.search(name.rpartition("/")[part])
            ]:
                splits[split] = list(dict.fromkeys(names))
    splits = splits or ({"train": sorted(tables)} if tables else {})
    used = [name for names in splits.values() for name in names]
    if unused := sorted(set(tables) - set(used)):
        job_logger.warning(
            "%s: no split has %s. Name files or folders train, validation or test.", root, abbreviate(unused)
        )
    if len(used) > len(set(used)):
        job_logger.warning("%s: %s is in two splits, by its name.", root, max(used, key=used.count))
    return {split: [tables[name] for name in names] for split, names in splits.items()}


def configurations(root: Path, files: Sequence[Path]) -> list[str]:
    """The folders that one split's `files` come from, as `datasets` keeps a data set's configurations.

    A split's own folder and those in it are not counted, so `en/train/part_0` belongs to `en`.
    """
    any_split = _bounded("|".join(word for words in SPLIT_WORDS.values() for word in words))
    folders = (file.parent.relative_to(root).parts for file in files if file != root)
    outer = (itertools.takewhile(lambda part: not any_split.search(part), parts) for parts in folders)
    return sorted({"/".join(parts) or "." for parts in outer})


def split_indices(n: int, size: float, seed: int) -> tuple[list[int], list[int]]:
    """(train, held out): the rows that `datasets`' `train_test_split` picks from `n`, in its order.

    Args:
        n: the number of rows.
        size: an int counts held-out rows. A float is their share, rounded up; 1.0 holds out all.
        seed: of the shuffle.
    """
    is_share = isinstance(size, float | np.floating)
    if not (0 < size <= 1 if is_share else isinstance(size, int | np.integer) and size is not True and 0 < size <= n):
        raise SettingError(f"The held-out size must be a count from 1 to {n}, or a share up to 1.0; got {size!r}.")
    count = math.ceil(size * n) if is_share else int(size)
    order = np.random.default_rng(settings.integer("seed", seed, 0)).permutation(n).tolist()
    return order[count:], order[:count]
