"""Finding the cases in a folder, and each one's file in another, by names as people and tools write them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.cases.names import is_label_name, words
from monai_ext.cases.pairing import dicom_labels
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.formats import files_of, list_images
from monai_ext.io.planes import is_plane, list_scans
from monai_ext.io.volumes import has_volume_ending, stem
from monai_ext.utils.paths import MAX_DEPTH, casefold, safe_name, visible

_ROLES = re.compile(
    r"(?<![^\W_])(seg|segs|segm|segmentations?|labels?|labelmap|masks?|gt|truth|annotations?|structures|rtstruct|img|"
    r"image|imaging|vol|volume|scan|pred|predicted|predictions?|out|output|trans)(?![^\W\d_])"
)
_NOT_DATA = re.compile(r"\.(json|txt|[ct]sv|md|ya?ml|html|pdf|log|pkl|npz|db|ini)$|^(licen[cs]e|readme)$", re.I)
_FIRST_CHANNEL = "0000"
_SCALE = re.compile(r"(?=x\d\d?(?!\d))", re.I)  # where DIV2K's `0001x4` lacks a separator

Key = tuple[str, ...]


class Item(NamedTuple):
    """A case's name, and its file or its folder of masks."""

    name: str
    path: Path


def _key(name: str) -> Key:
    """The words of a name, without those that say what the file is."""
    return words(_ROLES.sub(" ", casefold(safe_name(name))))


def _is_named_as(path: Path, folder: Path) -> bool:
    """Whether a file's name says no more than its folder's, apart from what the file is."""
    return _key(stem(path)) in ((), _key(folder.name))


def _label_files(folder: Path) -> list[Path]:
    """A PNG beside volumes is a preview. A TIFF may be a stack that is too damaged to be seen as one."""
    files = [*list_scans(folder), *(path for path in visible(folder) if is_plane(path) and has_volume_ending(path))]
    return [path for path in dict.fromkeys(files) if path != folder] + [head.path for head in dicom_labels(folder)]


def _labels_of_case(folder: Path) -> Path | None:
    """The labels in a case's folder: its one label file, its inner folder of masks, or itself as a folder of masks."""
    files = _label_files(folder)
    named = [path for path in files if is_label_name(path) and _is_named_as(path, folder)]
    named += [path for path in visible(folder) if path.is_dir() and is_label_name(path) and _label_files(path)]
    if len(named) == 1:
        return named[0]
    if len(files) == 1 and (is_plane(files[0]) or _is_named_as(files[0], folder)):
        return files[0]
    return folder if files else None


def unread(folder: Path, items: Sequence[Item]) -> list[str]:
    """The names of a folder's entries that may be data, and belong to none of the `items`."""
    used = {file for item in items for file in (*item.path.parents, item.path, *files_of(item.path))}
    return [path.name for path in visible(folder) if path not in used and not _NOT_DATA.search(path.name)]


def label_items(folder: Path) -> list[Item]:
    """A folder's label files, and the labels in each of its folders under that folder's name."""
    files = [Item(stem(path), path) for path in _label_files(folder)]
    return files + [Item(own.name, path) for own in visible(folder) if own.is_dir() and (path := _labels_of_case(own))]


def image_items(folder: Path, parts: tuple[str, ...] = ()) -> list[Item]:
    """All images and volumes under a folder, whose own name has these `parts`. Frames are named `<clip>/<frame>`."""
    files = list_images(folder) or list_scans(folder)
    if parts and len(files) == 1 and (files[0] == folder or _is_named_as(files[0], folder)):
        return [Item("/".join(parts), files[0])]
    items = [Item("/".join([*parts, stem(path)]), path) for path in files]
    for inner in visible(folder):
        if len(parts) < MAX_DEPTH and inner.is_dir() and not (files == [folder] and dicom.claims(inner)):
            items += image_items(inner, (*parts, inner.name))
    return items


def _beginning(name: str, keys: Container[Key]) -> Key:
    """The longest of the `keys` that a name begins with. Empty if a number follows, as that of a time point does."""
    splits = _key(name), _key(_SCALE.sub(" ", name))
    cuts = [(own[:end], own[end]) for own in splits for end in range(1, len(own)) if own[:end] in keys]
    start, word = max(cuts, key=lambda cut: len("".join(cut[0])), default=((), ""))
    return () if word.isdecimal() and word != _FIRST_CHANNEL else start


def pair_names(names: Sequence[str], items: Sequence[Item]) -> tuple[dict[str, list[Item]], list[str]]:
    """Give each item to the case of its name. Words such as `seg` and `pred` do not count, nor does `_0000`.

    A case that gets none takes those whose name begins with its own and goes on with a word, as `a_x4` does for `a`.
    Only a scale needs no separator before it, as in `0001x4`.

    Returns:
        The items of each case that has any, and the cases whose items only begin with their name.
    """
    exact = {casefold(safe_name(name)): name for name in names}
    owners: dict[Key, str | None] = {}  # None for a key that several cases have
    for name in names:
        key = _key(name)
        owners[key] = None if key in owners else name
    found = defaultdict(list)
    longer = defaultdict(list)
    for item in items:
        key = _key(item.name)
        channel_free = key[:-1] if key[-1:] == (_FIRST_CHANNEL,) and key not in owners else key
        if owner := exact.get(casefold(safe_name(item.name))) or owners.get(channel_free):
            found[owner].append(item)
        elif key not in owners and (start := _beginning(item.name, owners)) and (owner := owners[start]):
            longer[owner].append(item)
    return longer | found, [name for name in longer if name not in found]
