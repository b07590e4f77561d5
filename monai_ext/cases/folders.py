"""Searching a folder, and the folder names that say what they hold."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from monai_ext.cases.names import quality_of, quality_words, words
from monai_ext.cases.problems import mention_unread
from monai_ext.cases.table import TEST, TRAIN, VALIDATION
from monai_ext.errors import DataError
from monai_ext.io.volumes import volume_files
from monai_ext.utils.paths import MAX_DEPTH, casefold, locate, visible

CLEAN_FOLDERS = ("clean", "hr", "gt", "hq", "target", "targets", "train_sharp")
LOW_FOLDERS = ("low_quality", "degraded", "lr", "lq", "input", "inputs", "noisy")
SIDES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_SIDE = "|".join(SIDES)
_CONTENTS = r"data ?set|data|set|cases|images|imgs|scans|volumes|clips|videos|frames|split"
_SIDE_FOLDER = re.compile(rf"(.* )?({_SIDE}) ?(?:{_CONTENTS}|(?:19|20)\d\d)")
_NNUNET_SIDES = {"imagests": TEST, "imagesval": VALIDATION}
_CONTENT_FOLDER = re.compile(rf"({_CONTENTS}|files|records|raw|anat|dicom|nifti|sequences|images(tr|ts|val))")

logger = logging.getLogger(__name__)


def side_of_folder(name: str) -> str:
    """The side that a name such as `val`, `Test set`, `BraTS_ValidationData` or `test_sharp` gives; else empty."""
    parts = words(re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name))
    marked = next((place for place, word in enumerate(parts) if quality_of(word)), None)
    if marked is not None:
        parts = (*parts[:marked], "set")
    match = _SIDE_FOLDER.fullmatch(" ".join(parts))
    if match is None:
        return SIDES.get(casefold(name)) or _NNUNET_SIDES.get(casefold(name), "")
    sides = {SIDES[word] for word in (*(match[1] or "").split(), match[2]) if word in SIDES}
    return sides.pop() if len(sides) == 1 else ""


def side_of_path(folders: Sequence[str]) -> str:
    """The side that some nested folders give. A test folder anywhere counts; else the innermost, as in `train/val`."""
    sides = [side for side in map(side_of_folder, folders) if side]
    if TEST in sides:
        return TEST
    return sides[-1] if sides else ""


def _side_words(name: str) -> set[str]:
    """The sides that the words of a name give, as in `TestA`, `external_test`, `val2` and `holdout`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).casefold().replace("holdout", "test")
    return {SIDES[word] for word in words(spaced) if word in SIDES}


def sides_beside_training(paths: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """By case, the side that a part of its path gives where a sibling of that part is named for training.

    A word such as `test` may be part of any name. Beside `train` it is meant. Of a file's name, the first word counts.
    """
    said: dict[tuple[str, ...], set[str]] = {}
    for parts in paths.values():
        for depth in range(1, len(parts) + 1):
            if (path := tuple(parts[:depth])) not in said:
                name = re.split(r"[\s._-]", path[-1])[0] if depth == len(parts) else path[-1]
                said[path] = _side_words(name)
    divided = {path[:-1] for path, sides in said.items() if sides == {TRAIN}}
    found = {}
    for name, parts in paths.items():
        own = [said[tuple(parts[: depth + 1])] for depth in range(len(parts)) if tuple(parts[:depth]) in divided]
        for side in (VALIDATION, TEST):
            if {side} in own:
                found[name] = side
    return found


def side_folders(root: Path) -> dict[str, Path]:
    """By side, in the order train, validation, test, the first folder in `root` that is named after it."""
    found: dict[str, Path] = {}
    for entry in visible(root) if root.is_dir() else ():
        if entry.is_dir():
            found.setdefault(side_of_folder(entry.name), entry)
    return {side: found[side] for side in (TRAIN, VALIDATION, TEST) if side in found}


def is_layout_folder(name: str) -> bool:
    """Whether a folder is named after its side or what it holds, as `train`, `images` and `HR` are."""
    is_marked = casefold(name) in CLEAN_FOLDERS + LOW_FOLDERS or any(map(quality_of, quality_words(name)))
    return is_marked or bool(side_of_folder(name) or _CONTENT_FOLDER.fullmatch(casefold(name)))


def paired_folders(root: Path, low: Path | None) -> tuple[Path, Path | None]:
    """The folder of a data set's clean data, and that of its low-quality data: `low`, or one that is named so."""
    clean = first_folder(root, CLEAN_FOLDERS)
    if low is not None:
        return clean or root, low
    for inner in visible(root) if clean is None and root.is_dir() else ():
        if first_folder(inner, CLEAN_FOLDERS) and first_folder(inner, LOW_FOLDERS):
            raise DataError(
                f"{root} has pairs in its subfolders, such as {inner}. Give one of them as dataset_dir: the training "
                "pairs to train.json, and any others to evaluate.json."
            )
    low = clean and first_folder(root, LOW_FOLDERS)
    if clean and not low:
        logger.info("Degrading the clean data in %s. For pairs, give low_quality_dir.", clean)
    return clean or root, low


def find_files(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path | None] = (), quiet: bool = False
) -> list[Path]:
    """`root` if it is a file; else what `list_folder` finds under it. Unless `quiet`, it mentions other files."""
    skipped = {folder.resolve() for folder in without if folder is not None}
    unread = []

    def search(folder: Path, depth: int) -> list[Path]:
        found = list_folder(folder)
        taken = {file for path in found for file in (path, *volume_files(path))}
        for entry in visible(folder):
            if entry in taken or (entry.is_dir() and entry.resolve() in skipped):
                continue
            if entry.is_dir() and depth:
                found += search(entry, depth - 1)
            else:
                unread.append(entry)
        return found

    files = [root] if root.is_file() else search(root, MAX_DEPTH)
    mention_unread(() if quiet else unread)
    return files


def first_folder(root: Path, names: Sequence[str]) -> Path | None:
    """The first of these subfolders, in any case, that exists and is not empty."""
    folders = [locate(root, name) for name in names] if root.is_dir() else []
    return next((folder for folder in folders if folder.is_dir() and visible(folder)), None)
