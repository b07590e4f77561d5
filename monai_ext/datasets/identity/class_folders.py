"""A folder of images for each identity."""

from __future__ import annotations

import array
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.folders import side_of_folder
from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.identities import person_of
from monai_ext.cases.table import Case
from monai_ext.datasets.identity.identities import IdentityImages, JoinedIdentities
from monai_ext.datasets.identity.recordio import RecordIOImages, find_recordio
from monai_ext.errors import DataError
from monai_ext.io.raster import RASTER_SUFFIXES
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import MAX_DEPTH, existing_path, is_hidden


def _walk(folder: str, parts: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder's path from the root, and its images, in order as text. `os.scandir` keeps millions quick."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(
                (unicodedata.normalize("NFC", entry.name), entry.name, entry.is_dir())
                for entry in listing
                if not is_hidden(entry.name)
            )
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the path.") from error
    yield parts, [name for _, name, is_dir in entries if not is_dir and name.lower().endswith(RASTER_SUFFIXES)]
    for _, name, is_dir in entries:
        if is_dir and len(parts) < MAX_DEPTH:
            yield from _walk(os.path.join(folder, name), (*parts, name))


def _classes_of(root: Path, folders: Sequence[PathLike], depth: int | None) -> set[tuple[str, ...]]:
    ways = {(way(folder), way(root)) for folder in folders for way in (os.path.abspath, os.path.realpath)}
    return {Path(folder).relative_to(base).parts[:depth] for folder, base in ways if Path(folder).is_relative_to(base)}


def as_paths(name: str, roots: Any) -> list[Path]:
    """The existing paths in a setting that takes one or several."""
    listed = roots if isinstance(roots, list | tuple) else [roots]
    return [existing_path(name, root) for root in listed or [None]]


class _NamedClasses(IdentityImages):
    """Image files, whose `classes` have names and whose `labels` are known from the start."""

    classes: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def class_name(self, label: int) -> str:
        return self.classes[label]


class ClassFolders(_NamedClasses):
    """`root/<class>/<image>`. Classes are numbered in order as text, as torchvision does: 0, 1, 10, 2.

    Items have `image` (3, rows, columns), its class number as `label`, and `name`.

    Args:
        roots: one or several. The classes of each follow those of the one before, even where their names are alike.
        depth: the level of the folders that are classes, with all that is below them; 1 for `patient/study/image`.
            By default every folder that has images is a class, as for `alphabet/character/image`.
        without: folders to pass over, each with the whole class that it belongs to.
        flip: mirror left to right with a chance of one half.
        normalize: true gives float32 in -1..1, and false uint8.
        channel_order: "bgr" exchanges red and blue.
        allow_truncated: read a cut-off JPEG as far as it goes, and log it.

    Attributes:
        classes: their names.
        labels: the class of every image.
    """

    def __init__(
        self,
        roots: PathLike | Sequence[PathLike],
        depth: int | None = None,
        without: Sequence[PathLike] = (),
        *,
        flip: bool = False,
        normalize: bool = True,
        channel_order: str = "rgb",
        allow_truncated: bool = False,
    ) -> None:
        super().__init__(flip=flip, normalize=normalize, channel_order=channel_order, allow_truncated=allow_truncated)
        depth = None if settings.literal(depth) is None else settings.integer("depth", depth)
        self.classes = []
        self._folders: list[tuple[Path, str]] = []
        # One buffer for all names: a list of millions would be copied into every worker, bit by bit.
        self._names = bytearray()
        self._ends = array.array("q", [0])
        counts = []
        labels = []
        for root in as_paths("root", roots):
            first = len(self.classes)
            if root.is_file():
                raise DataError(f"{root} is a file, not a folder. For RecordIO files, use open_identities.")
            apart = _classes_of(root, without, depth)
            for parts, images in _walk(str(root), ()):
                if not images or not parts or any(parts[:n] in apart for n in range(1, len(parts) + 1)):
                    continue
                identity = "/".join(parts[:depth])
                if len(self.classes) == first or self.classes[-1] != identity:
                    self.classes.append(identity)
                self._folders.append((root, "/".join(parts)))
                counts.append(len(images))
                labels.append(len(self.classes) - 1)
                for name in images:
                    self._names += os.fsencode(name)
                    self._ends.append(len(self._names))
            if len(self.classes) == first:
                if any(root.joinpath(*parts).exists() for parts in apart - {()}):
                    raise DataError(f"The pairs name every identity in {root}. Pair only some, or leave pairs unset.")
                raise DataError(f"{root} has no folders with images. Give each identity a folder of its own there.")
        self._folder_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        self.labels = np.array(labels, np.int32)[self._folder_of]
        self.num_classes = len(self.classes)

    def name(self, index: int) -> str:
        file = os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))
        return f"{self._folders[self._folder_of[index]][1]}/{file}"

    def entry(self, index: int) -> tuple[Path, int]:
        return self._folders[self._folder_of[index]][0] / self.name(index), int(self.labels[index])

    def case(self, index: int) -> Case:
        """In one data set, one name is one person on every side."""
        root = self._folders[self._folder_of[index]][0]
        name = self.classes[self.labels[index]]
        home = root.parent if side_of_folder(root.name) else root
        return Case("", (root / name,), patient=f"{home}/{person_of(name)}")

    def contents(self) -> list[Any]:
        return [self._names, self.labels]


class ListedIdentities(_NamedClasses):
    """A manifest's images and folders of images. Rows with one `identity`, or else one patient, are a class."""

    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        groups = group_by(cases, lambda case: case.identity or case.patient or (case.name,))
        self._rows = list(groups.values())
        self.classes = [own[0].name for own in self._rows]
        listed = {case.images[0] for case in cases}
        images = [[path for case in own for path in _images_at(case.images[0], listed)] for own in self._rows]
        self._paths = [path for own in images for path in own]
        self.labels = np.repeat(np.arange(len(images), dtype=np.int32), list(map(len, images)))
        self.num_classes = len(images)

    def name(self, index: int) -> str:
        return f"{self.classes[self.labels[index]]}/{self._paths[index].name}"

    def entry(self, index: int) -> tuple[Path, int]:
        return self._paths[index], int(self.labels[index])

    def case(self, index: int) -> Case:
        rows = self._rows[self.labels[index]]
        images = tuple(row.images[0] for row in rows)
        return rows[0]._replace(images=images, label=None, patient=rows[0].patient or rows[0].identity)

    def contents(self) -> list[Any]:
        return [os.fsencode("\0".join(map(self.name, range(len(self))))), self.labels]


def _images_at(path: Path, listed: set[Path]) -> list[Path]:
    """The file, or the images in and below the folder, apart from the folders that are `listed` themselves."""
    if path.is_file():
        return [path]
    images = []
    for parts, names in _walk(str(path), ()):
        if listed.isdisjoint(path.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
            images += [path.joinpath(*parts, name) for name in names]
    if not images:
        raise DataError(f"{path} holds no images. Remove its row from the manifest.")
    return images


def open_identities(
    paths: PathLike | Sequence[PathLike],
    depth: int | None = None,
    without: Sequence[PathLike] = (),
    *,
    flip: bool = False,
    normalize: bool = True,
    channel_order: str = "rgb",
    allow_truncated: bool = False,
) -> JoinedIdentities:
    """Join RecordIO files and class folders into one data set, with each one's classes after those before it.

    Args:
        paths: one or several; each a `.rec` file, a folder with one, or a root of class folders.
        depth: in class folders, the level of those that are classes; by default, any that has images.
        without: class folders to pass over.
        flip: mirror left to right with a chance of one half.
        normalize: true gives float32 in -1..1, and false uint8.
        channel_order: "bgr" exchanges red and blue.
        allow_truncated: read a cut-off JPEG as far as it goes, and log it.
    """
    parts = [
        RecordIOImages(path) if find_recordio(path) else ClassFolders(path, depth, without)
        for path in as_paths("dataset_dir", paths)
    ]
    return JoinedIdentities(
        parts, flip=flip, normalize=normalize, channel_order=channel_order, allow_truncated=allow_truncated
    )
