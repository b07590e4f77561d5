"""Which parquet files form which split, and which rows are held out, both as Hugging Face `datasets` has it."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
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
    """The split that a word stands for, such as `validation` for `val`."""
    return next((name for name, words in SPLIT_WORDS.items() if str(word).lower() in words), str(word))


def _bounded(word: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[-._ 0-9/])({word})($|[-._ 0-9/])", re.IGNORECASE)


def _tables(folder: Path, depth: int) -> Iterator[Path]:
    for entry in visible(folder):
        if not entry.is_dir():
            if entry.suffix.lower() == ".parquet":
                yield entry
        elif depth:
            yield from _tables(entry, depth - 1)


def _by_words(names: list[str], part: Callable[[str], str]) -> dict[str, list[str]]:
    """The `names` of each split that has one of its words in their `part`, the folders or the file."""
    splits = {}
    for split, words in SPLIT_WORDS.items():
        if found := [name for word in words for name in names if _bounded(word).search(part(name))]:
            splits[split] = list(dict.fromkeys(found))
    return splits


def find_splits(root: Path) -> dict[str, list[Path]]:
    """The files of each split, in row order. The first rule that matches any file decides for all.

    The rules: `data/<split>-00000-of-00002.parquet`; a word such as `valid` in a folder's name; in a file's name; else
    all is `train`.
    """
    if root.is_file():
        tables = {root.name: root}
    else:
        tables = {path.relative_to(root).as_posix(): path for path in _tables(root, _MAX_DEPTH)}
    names = sorted(tables)
    if not names:
        return {}
    splits: dict[str, list[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, names)):
        splits.setdefault(split_name(match[1]), []).append(match[0])
    splits = splits or _by_words(names, os.path.dirname) or _by_words(names, os.path.basename) or {"train": names}
    used = list(itertools.chain(*splits.values()))
    if unused := sorted(tables.keys() - used):
        job_logger.warning(
            "%s: no split has %s. Name files or folders train, validation or test.", root, abbreviate(unused)
        )
    if len(used) > len(set(used)):
        job_logger.warning("%s: %s is in two splits, by its name.", root, max(used, key=used.count))
    return {split: [tables[name] for name in own] for split, own in splits.items()}


def configurations(root: Path, files: Sequence[Path]) -> list[str]:
    """The folders that one split's `files` come from, as `datasets` keeps a data set's configurations.

    A split's own folder and those in it are not counted, so `en/train/part_0` belongs to `en`.
    """
    any_split = _bounded("|".join(itertools.chain(*SPLIT_WORDS.values())))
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
