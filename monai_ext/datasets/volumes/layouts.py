"""Finding the cases of a segmentation data set: Decathlon, nnU-Net v2, or `images/` and `labels/`."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.datasets.cases import Case, Problem
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.volumes import describe_formats, is_volume, list_volumes, stem
from monai_ext.labels import LabelTable
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_json
from monai_ext.utils.paths import casefold, existing_path, locate, visible

_CHANNEL = re.compile(r"(.+)_(\d{4})$")
_FOLDERS = (("imagesTr", "labelsTr"), ("images", "labels"))


@dataclass
class Layout:
    """What a data set's folder says, before any volume is read. `labels` and `channels` are None if it is silent."""

    root: Path
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    labels: LabelTable | None = None
    ignore_label: int | None = None
    channels: list[str] | None = None
    validation: list[str] = field(default_factory=list)


def _unknown_format(finding: str) -> DataError:
    return DataError(f"{finding}. Only {describe_formats()} can be read: convert the files.")


def split_channel(name: str) -> tuple[str, int] | None:
    """Take `case_0001` apart into the case and the channel's number."""
    match = _CHANNEL.match(name)
    return (match[1], int(match[2])) if match else None


def parse_labels(labels: Any) -> tuple[LabelTable, int | None]:
    """Read a `labels` entry, in either direction, into the table and nnU-Net's ignore value."""
    ignore = None
    if isinstance(labels, Mapping):
        if regions := [str(name) for name, value in labels.items() if isinstance(value, list) and len(value) > 1]:
            raise SettingError(
                f"{abbreviate(regions)}: nnU-Net regions (labels made of several values) are not supported. "
                "Give each value a name of its own, in dataset.json or with --labels."
            )
        ignored = {key: item for key, item in labels.items() if "ignore" in (str(key).lower(), str(item).lower())}
        if ignored:
            LabelTable(labels)  # the ignore value must not be a label's
            ignore = LabelTable(ignored).values[-1]
            labels = {key: item for key, item in labels.items() if key not in ignored}
    return LabelTable(labels), ignore


def _channel_names(entry: Any, source: Path) -> list[str] | None:
    if entry is None or isinstance(entry, str | list):
        return [entry] if isinstance(entry, str) else (entry and [str(name) for name in entry]) or None
    if not isinstance(entry, Mapping) or not entry or not all(key.strip().isdecimal() for key in entry):
        raise DataError(f'{source}: channels must map numbers to names, as in {{"0": "CT"}}; got {entry!r}.')
    return [str(entry[key]) for key in sorted(entry, key=int)]


def _by_name(paths: Sequence[Path], layout: Layout) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (first := found.setdefault(casefold(stem(path)), path)) != path:
            layout.problems.append(Problem(stem(first), f"{first} and {path} have the same name. Remove one."))
    return found


def _channel_files(paths: Sequence[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in sorted(paths, key=lambda path: casefold(stem(path))):
        if parts := split_channel(stem(path)):
            groups[casefold(parts[0])].append(path)
    return groups


def missing_channel(files: Sequence[Path]) -> str | None:
    """Say so if numbered channel files have a gap."""
    for number, path in enumerate(files):
        name, found = split_channel(stem(path)) or ("", number)
        if found != number:
            return f"{path} has no partner {name}_{number:04d}. Add that channel's file."
    return None


def _add_numbered(layout: Layout, name: str, files: list[Path], label: Path) -> None:
    layout.cases.append(Case(name, tuple(files), label))
    if text := missing_channel(files):
        layout.problems.append(Problem(name, text))


def _match_folders(layout: Layout) -> None:
    pairs = [(locate(layout.root, images), locate(layout.root, labels)) for images, labels in _FOLDERS]
    image_dir, label_dir = next((pair for pair in pairs if pair[0].is_dir()), (None, None))
    if image_dir is None or label_dir is None:
        held = abbreviate([entry.name for entry in visible(layout.root)]) or "nothing"
        raise DataError(
            f"{layout.root} is no data set: it holds {held}. "
            "Give the folder that holds imagesTr/ and labelsTr/, or images/ and labels/."
        )
    if not label_dir.is_dir():
        raise DataError(
            f"{label_dir} is missing. Training needs a label map there for each image, under the same name."
        )
    images, labels = (_by_name(list_volumes(folder), layout) for folder in (image_dir, label_dir))
    if not images:
        raise _unknown_format(f"{image_dir} holds {abbreviate([p.name for p in visible(image_dir)], 3) or 'nothing'}")
    numbered = _channel_files([path for name, path in images.items() if name not in labels])
    for name, label in labels.items():
        if name in images:
            layout.cases.append(Case(stem(images[name]), (images[name],), label))
        elif name in numbered:
            _add_numbered(layout, stem(label), numbered[name], label)
        else:
            text = f"{label} has no image of the same name in {image_dir}. Add it, or remove the label map."
            layout.problems.append(Problem(stem(label), text))
    used = {path for case in layout.cases for path in case.images}
    suffixed = any(stem(case.images[0]) != case.name for case in layout.cases)
    for path in (path for path in images.values() if path not in used):
        name = parts[0] if suffixed and (parts := split_channel(stem(path))) else stem(path)
        text = f"{path} has no label map {name} in {label_dir}. Add it, or remove the image."
        layout.problems.append(Problem(name, text))


def _listed_cases(description: Mapping[str, Any], source: Path) -> list[tuple[str, list[str], str, bool]]:
    """Name, images, label and whether it is for validation, from Decathlon's lists or nnU-Net's `dataset`."""
    entries: list[tuple[str | None, Any, bool]] = []
    if isinstance(description.get("dataset"), Mapping):
        entries += [(name, entry, False) for name, entry in description["dataset"].items()]
    for key in ("training", "validation"):
        if isinstance(description.get(key), list):
            entries += [(None, entry, key == "validation") for entry in description[key]]
    listed = []
    for name, entry, held_out in entries:
        entry = entry if isinstance(entry, Mapping) else {"image": entry}
        images, label = entry.get("images", entry.get("image")), entry.get("label")
        images = images if isinstance(images, list) else [images]
        if not images or not all(isinstance(path, str) and path and "\0" not in path for path in (*images, label)):
            raise DataError(f'{source}: each case needs the paths "image" and "label", got {entry!r}.')
        listed.append((name or stem(images[0] if len(images) == 1 else str(label)), images, str(label), held_out))
    if len({casefold(case[0]) for case in listed}) == 1 < len(listed):  # a folder per case, with the same file names
        return [(Path(images[0].replace("\\", "/")).parent.name, images, *rest) for _, images, *rest in listed]  # type: ignore[misc]
    return listed


def _follow_list(layout: Layout, listed: list[tuple[str, list[str], str, bool]], source: Path) -> None:
    numbered: dict[Path, dict[str, list[Path]]] = {}
    names: set[str] = set()
    for name, written, label_text, held_out in listed:
        *images, label = (locate(layout.root, os.path.expandvars(path)) for path in (*written, label_text))
        if other := next((path for path in (*images, label) if not is_volume(path)), None):
            raise _unknown_format(f"{source} lists {other.name}")
        if casefold(name) in names:
            layout.problems.append(Problem(None, f"{source} lists the case {name} twice. Remove or rename one."))
            continue
        names.add(casefold(name))
        if held_out:
            layout.validation.append(name)
        folder = images[0].parent
        if not images[0].exists() and folder.is_dir():  # nnU-Net v1 lists names without their channel numbers
            if folder not in numbered:
                numbered[folder] = _channel_files(list_volumes(folder))
            if files := numbered[folder].get(casefold(stem(images[0]))):
                _add_numbered(layout, name, files, label)
                continue
        if missing := [path for path in (*images, label) if not path.exists()]:
            layout.problems += [
                Problem(name, f"{p} is missing. Add it, or take it out of {source.name}.") for p in missing
            ]
        else:
            layout.cases.append(Case(name, tuple(images), label))


def read_layout(folder: PathLike | None, labels: Any = None) -> Layout:
    """List a data set's cases, in order of name, and note the ones that lack a partner.

    Args:
        folder: the data set.
        labels: replaces the `labels` of its dataset.json.

    Raises:
        DataError: when the folder or its dataset.json cannot be understood at all.
    """
    layout = Layout(existing_path("dataset_dir", folder))
    source = locate(layout.root, "dataset.json")
    description = read_json(source) if source.is_file() else {}
    if not isinstance(description, Mapping):
        raise DataError(f'{source} must hold a JSON object with a "labels" entry.')
    description = {key.strip().lower(): value for key, value in description.items()}
    if settings.literal(labels) is not None:
        layout.labels, layout.ignore_label = parse_labels(labels)
    elif "labels" in description:
        try:
            layout.labels, layout.ignore_label = parse_labels(description["labels"])
        except SettingError as error:
            raise DataError(f"{source}: {error}") from error
    layout.channels = _channel_names(description.get("channel_names", description.get("modality")), source)
    if not is_volume(ending := str(description.get("file_ending", ".nii"))) and not is_volume(f".{ending}"):
        raise _unknown_format(f"{source} gives the file_ending {ending}")
    if listed := _listed_cases(description, source):
        _follow_list(layout, listed, source)
    else:
        _match_folders(layout)
    layout.cases.sort(key=lambda case: casefold(case.name))
    return layout
