"""An embedding data set as a table of cases, with a row for each identity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.finishing import finish
from monai_ext.cases.layouts.identities import are_named_identities, identity_depth, identity_sides
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.table import TEST, TRAIN, VALIDATION, Table
from monai_ext.datasets.identity.class_folders import ClassFolders, ListedIdentities, open_identities
from monai_ext.datasets.identity.identities import JoinedIdentities
from monai_ext.errors import DataError
from monai_ext.utils.paths import casefold


@dataclass
class IdentityTable(Table):
    """The rows, with the images behind them.

    Attributes:
        sources: by side, its images.
        places: by case, its side and its class there.
        members: by case, the numbers of its images on that side.
        marks: by case, the name of its first image, by which a plan knows it.
    """

    sources: dict[str, JoinedIdentities] = field(default_factory=dict)
    places: dict[str, tuple[str, int]] = field(default_factory=dict)
    members: dict[str, np.ndarray] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)


def _folder_names(source: JoinedIdentities) -> list[str]:
    return [name for part in source.parts if isinstance(part, ClassFolders) for name in part.classes]


def open_sides(
    roots: Sequence[Path], depth: int | None, without: Sequence[Path], reads_names: bool, **options: Any
) -> dict[str, JoinedIdentities]:
    """By side, the images of a manifest, or of folders and RecordIO files.

    Args:
        roots: the data set.
        depth: of the identities' folders.
        without: folders that hold none.
        reads_names: take sides and the depth from the names of all folders, and not only from `train` and what is
            beside it, as runs that were stored without `trained_digests` did.
        options: for `JoinedIdentities`.
    """
    if is_list(roots[0]):
        if len(roots) > 1:
            raise DataError(f"{roots[0]} is a manifest, which cannot be joined with other data. List all cases in it.")
        cases = read_list(roots[0]).cases
        sides = {side: [case for case in cases if (case.split or TRAIN) == side] for side in (TRAIN, VALIDATION, TEST)}
        return {side: JoinedIdentities([ListedIdentities(rows)], **options) for side, rows in sides.items() if rows}
    divided = []
    for root in roots:
        own = identity_sides(root)
        divided.append(own if reads_names or casefold(own[TRAIN].name) == "train" else {TRAIN: root})
    held_out = [folder for own in divided for side, folder in own.items() if side != TRAIN]
    sources = {}
    for side in (TRAIN, VALIDATION, TEST):
        if not (folders := [own[side] for own in divided if side in own]):
            continue
        skipped = [*without, *held_out] if side == TRAIN else []
        sources[side] = open_identities(folders, depth, skipped, **options)
        names = _folder_names(sources[side])
        if depth is None and reads_names and names and (named := identity_depth(names)):
            sources[side] = open_identities(folders, named, skipped, **options)
    return sources


def identity_table(root: Path, sources: dict[str, JoinedIdentities]) -> IdentityTable:
    """The table of what `open_sides` gives. Of a RecordIO file, this reads the header of every record."""
    table = IdentityTable(root, sources=sources, splits_by_place=True, is_listed=is_list(root))
    table.lists_patients = table.is_listed and read_list(root).lists_patients
    for side, source in sources.items():
        prefix = "" if side == TRAIN else f"{side}/"
        order = np.argsort(source.labels, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(source.labels[order])) + 1):
            first = int(members[0])
            label = int(source.labels[first])
            name = prefix + source.class_name(label)
            case = source.case(first)
            identity = f"I{len(table.cases) + 1}"
            table.cases.append(case._replace(name=name, identity=identity, split="" if side == TRAIN else side))
            table.places[name] = side, label
            table.members[name] = members
            table.marks[name] = prefix + source.name(first)
    table.folders_are_classes = are_named_identities([name for own in sources.values() for name in _folder_names(own)])
    finish(table)
    return table
