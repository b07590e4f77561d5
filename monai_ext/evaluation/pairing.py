"""Finding the cases in a folder, and each one's file in another, by names as people and tools write them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.cases.names import is_label_name, words
from monai_ext.cases.pairing import dicom_labels
from monai_ext.cases.problems import Problem
from monai_ext.errors import abbreviate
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


class Pairing(NamedTuple):
    """By the name of a case, the items that fit it. `loose` are the cases whose item only begins with their name."""

    found: dict[str, list[Item]]
    loose: list[str]
    spare: list[Item]


def _key(name: str) -> Key:
    """The words of a name, without those that say what the file is."""
    return words(_ROLES.sub(" ", casefold(safe_name(name))))


def _label_files(folder: Path) -> list[Path]:
    """A PNG beside volumes is a preview. A TIFF may be a stack that is too damaged to be seen as one."""
    files = [*list_scans(folder), *(path for path in visible(folder) if is_plane(path) and has_volume_ending(path))]
    return [path for path in dict.fromkeys(files) if path != folder] + [head.path for head in dicom_labels(folder)]


def _labels_of_case(folder: Path) -> Path | None:
    """The labels in a case's folder: its one label file, its inner folder of masks, or itself as a folder of masks."""
    files = _label_files(folder)
    own = _key(folder.name)
    named = [path for path in files if is_label_name(path) and _key(stem(path)) in ((), own)]
    named += [path for path in visible(folder) if path.is_dir() and is_label_name(path) and _label_files(path)]
    if len(named) == 1:
        return named[0]
    if len(files) == 1 and (is_plane(files[0]) or _key(stem(files[0])) in ((), own)):
        return files[0]
    return folder if files else None


def _unread(folder: Path, items: Sequence[Item]) -> Iterator[Problem]:
    used = {file for item in items for file in (*item.path.parents, item.path, *files_of(item.path))}
    if names := [path.name for path in visible(folder) if path not in used and not _NOT_DATA.search(path.name)]:
        yield Problem(None, f"{folder} has entries that are not read: {abbreviate(names)}.")


def label_items(folder: Path, notes: list[Problem]) -> list[Item]:
    """A folder's label files, and the labels in each of its folders under that folder's name."""
    items = [Item(stem(path), path) for path in _label_files(folder)]
    items += [
        Item(inner.name, path) for inner in visible(folder) if inner.is_dir() and (path := _labels_of_case(inner))
    ]
    notes += _unread(folder, items)
    return items


def _images_under(folder: Path, prefix: str, depth: int) -> Iterator[Item]:
    files = list_images(folder)
    if prefix and len(files) == 1 and (files[0] == folder or _key(stem(files[0])) in ((), _key(folder.name))):
        yield Item(prefix.removesuffix("/"), files[0])
        return
    yield from (Item(prefix + stem(path), path) for path in files)
    for inner in visible(folder) if depth else ():
        if inner.is_dir() and not (files == [folder] and dicom.claims(inner)):
            yield from _images_under(inner, f"{prefix}{inner.name}/", depth - 1)


def image_items(folder: Path, notes: list[Problem]) -> list[Item]:
    """All images and volumes under a folder. Those in its folders are named `<clip>/<frame>`."""
    items = list(_images_under(folder, "", MAX_DEPTH))
    notes += _unread(folder, items)
    return items


def pair_names(names: Sequence[str], items: Sequence[Item]) -> Pairing:
    """Give each item to the case of its name. Words such as `seg` and `pred` do not count, nor does `_0000`.

    A case that gets none takes those whose name begins with its own and goes on with a word, as `a_x4` does for `a`.
    Only a scale needs no separator before it, as in `0001x4`.
    """
    exact = {casefold(safe_name(name)): name for name in names}
    by_key = defaultdict[Key, list[str]](list)
    for name in names:
        by_key[_key(name)].append(name)
    owners = {key: group[0] for key, group in by_key.items() if len(group) == 1}
    pairing = Pairing({name: [] for name in names}, [], [])
    longer = defaultdict[str, list[Item]](list)
    for item in items:
        key = _key(item.name)
        channel_free = key[:-1] if key[-1:] == (_FIRST_CHANNEL,) and key not in by_key else key
        splits = key, _key(_SCALE.sub(" ", item.name))
        cuts = [(own[:end], own[end]) for own in splits for end in range(1, len(own)) if own[:end] in by_key]
        start, word = max(cuts, key=lambda cut: len("".join(cut[0])), default=((), ""))
        if owner := exact.get(casefold(safe_name(item.name))) or owners.get(channel_free):
            pairing.found[owner].append(item)
        elif start and start in owners and key not in by_key and not _is_a_number(word):
            longer[owners[start]].append(item)
        else:
            pairing.spare.append(item)
    for name, group in longer.items():
        if pairing.found[name]:
            pairing.spare.extend(group)
        else:
            pairing.found[name] = group
            pairing.loose.append(name)
    return pairing


def _is_a_number(word: str) -> bool:
    """Such as a time point's, which makes it another case."""
    return word.isdecimal() and word != _FIRST_CHANNEL
