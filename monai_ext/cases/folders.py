"""Searching a folder, and the folder names that say what they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from monai_ext.cases.problems import mention_unread
from monai_ext.io.volumes import volume_files
from monai_ext.utils.paths import MAX_DEPTH, locate, visible

CLEAN_FOLDERS = ("clean", "hr", "gt", "hq", "target", "targets", "train_sharp")
LOW_FOLDERS = ("low_quality", "degraded", "lr", "lq", "input", "inputs", "noisy")
VALIDATION_FOLDERS = ("val", "valid", "validation")


def find_files(
    root: Path, list_folder: Callable[[Path], list[Path]], without: Sequence[Path | None] = (), quiet: bool = False
) -> list[Path]:
    """`root` if it is a file; else what `list_folder` finds under it. Unless `quiet`, it mentions other files."""
    skipped, unread = {folder.resolve() for folder in without if folder is not None}, []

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
