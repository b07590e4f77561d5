"""Splitting the cases of a task of one's own, which knows them only by their names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.copies import Fingerprint, fingerprint_of
from monai_ext.cases.finishing import finish
from monai_ext.cases.folders import side_of_path
from monai_ext.cases.history import namesakes, pixel_digest
from monai_ext.cases.selection import Selection, announce_split
from monai_ext.cases.splits import Split
from monai_ext.cases.table import Case, Table
from monai_ext.io.formats import read_image
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import is_volume
from monai_ext.utils.files import PathLike
from monai_ext.workflow.run import Run

__all__ = ["announce_split", "namesakes", "pixel_digest", "split_for"]


def _file_fingerprint(case: Case) -> Fingerprint:
    return fingerprint_of(read_image(case.images[0]).values.numpy()) if case.images else Fingerprint()


def split_for(
    run: Run,
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    fold: int | str | None,
    plan: Any = None,
    new: Collection[str] = (),
) -> Split:
    """`Selection` for a task whose cases are plain names. Those that are paths of images under `root` are read.

    Args:
        run: the bundle's run.
        root: the data set's folder.
        names: of all its cases. Folders in them, such as `val` and `test`, give their sides.
        split_file: the setting.
        fold: the setting.
        plan: the model's, if it has the names of its `train_cases` and `validation_cases`.
        new: the `namesakes`.
    """
    table = Table(root, folders_are_classes=True)
    for name in names:
        path = root / name
        is_image = (is_raster(path) or is_volume(path)) and path.exists()
        table.cases.append(Case(name, (path,) if is_image else (), split=side_of_path(Path(name).parts[:-1])))
    finish(table)
    selection = Selection(run, table, plan, _file_fingerprint)
    selection.new = set(new)
    return selection.accept(selection.split(split_file, fold), unit="")
