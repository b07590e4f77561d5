"""Searching a folder, and the folder names that say what they hold."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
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

Skipped = Collection[Path | None]  # folders that a search passes over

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
    sides = ["", *filter(None, map(side_of_folder, folders))]
    return TEST if TEST in sides else sides[-1]


def _side_words(name: str) -> set[str]:
    """The sides that the words of a name give, as in `TestA`, `external_test`, `val2` and `holdout`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).casefold().replace("holdout", "test")
    return {SIDES[word] for word in words(spaced) if word in SIDES}


def sides_beside_training(paths: Collection[Path]) -> dict[Path, str]:
    """By relative path, the side that a part of it gives where a sibling of that part is named for training.

    A word such as `test` may be part of any name. Beside `train` it is meant. Of a file's name, the first word counts.
    """
    said = {path: _side_words(re.split(r"[\s._-]", path.name)[0]) for path in paths}
    for home in {path.parent for path in paths}:
        said |= {folder: _side_words(folder.name) for folder in (home, *home.parents)}
    divided = {path.parent for path, sides in said.items() if sides == {TRAIN}}
    found: dict[Path, str] = {}
    for side in (VALIDATION, TEST):
        if named := {path for path, sides in said.items() if sides == {side} and path.parent in divided}:
            found |= {path: side for path in paths if named.intersection((path, *path.parents))}
    return found


def subfolders(root: Path) -> list[Path]:
    """The visible folders in `root`; none if it is no folder."""
    return [entry for entry in visible(root) if entry.is_dir()] if root.is_dir() else []


def side_folders(root: Path) -> dict[str, Path]:
    """By side, in the order train, validation, test, the first folder in `root` that is named after it."""
    found = {side_of_folder(folder.name): folder for folder in reversed(subfolders(root))}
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
    for inner in subfolders(root) if clean is None else ():
        if first_folder(inner, CLEAN_FOLDERS) and first_folder(inner, LOW_FOLDERS):
            raise DataError(
                f"{root} has pairs in its subfolders, such as {inner}. Give one of them as dataset_dir: the training "
                "pairs to train.json, and any others to evaluate.json."
            )
    low = clean and first_folder(root, LOW_FOLDERS)
    if clean and not low:
        logger.info("Degrading the clean data in %s. For pairs, give low_quality_dir.", clean)
    return clean or root, low


def walk(root: Path, without: Skipped) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder under `root`, before those in it, and its subfolders. What is taken off that list is not entered."""
    skipped = {folder.resolve() for folder in without if folder}
    pending = [root]
    while pending:
        folder = pending.pop()
        inner = [entry for entry in subfolders(folder) if entry.resolve() not in skipped]
        if len(folder.parts) - len(root.parts) == MAX_DEPTH:
            mention_unread(inner)
            inner = []
        yield folder, inner
        pending += reversed(inner)


def find_files(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Skipped = (), quiet: bool = False
) -> list[Path]:
    """`root` if it is a file; else what `list_folder` finds under it. Unless `quiet`, it mentions other files."""
    if root.is_file():
        return [root]
    folders = dict(walk(root, without))
    files = [path for folder in folders for path in list_folder(folder)]
    if not quiet:
        read = {file for path in files for file in (path, *volume_files(path))}
        entries = (entry for folder in folders for entry in visible(folder))
        mention_unread(entry for entry in entries if entry not in read and not entry.is_dir())
    return files


def first_folder(root: Path, names: Sequence[str]) -> Path | None:
    """The first of these subfolders, in any case, that exists and is not empty."""
    folders = [locate(root, name) for name in names] if root.is_dir() else []
    return next((folder for folder in folders if folder.is_dir() and visible(folder)), None)
