"""What `score` is given: the true cases, each with its prediction or the reason why it has none."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_ext.cases.layouts.labeled import LabeledTable, read_labeled
from monai_ext.cases.layouts.tree import paired_folders_in
from monai_ext.cases.manifests import is_list
from monai_ext.cases.pairing import by_reference, dicom_labels
from monai_ext.cases.patients import patient_pseudonyms
from monai_ext.cases.problems import Problem, list_problems
from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.pairing import Item, image_items, label_items, pair_names
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.label_files import named_structures
from monai_ext.io.label_maps import as_whole_numbers
from monai_ext.io.planes import read_any, read_label_map
from monai_ext.io.volumes import stem
from monai_ext.utils.paths import casefold

LABELS = "labels"
IMAGES = "images"
_FEWEST_LEVELS = 16
_PROBED_FILES = 3


@dataclass
class Pair:
    """One case. `pred` is None if there is no prediction, and `fault` says why it cannot be scored otherwise."""

    name: str
    truth: Path
    pred: Path | None = None
    image: Path | None = None
    patient: str = ""
    fault: str = ""


@dataclass
class Sources:
    """The `pairs`, which hold LABELS or IMAGES, from two folders; and the data set that the truth is, if it is one."""

    predictions: Path
    truth: Path
    kind: str
    pairs: list[Pair] = field(default_factory=list)
    layout: LabeledTable | None = None
    notes: list[Problem] = field(default_factory=list)


def _is_an_image(path: Path) -> bool:
    """A label map holds whole numbers from 0, and most of its voxels equal the next."""
    if named_structures(path) is not None:
        return False
    try:
        values = as_whole_numbers(read_label_map(path), path).array[0].squeeze()
    except DataError:
        return read_any(path) is not None
    values = np.atleast_1d(values)
    changes = np.count_nonzero(values[1:] != values[:-1])
    return bool(2 * changes > np.count_nonzero(values)) and len(np.unique(values)) > _FEWEST_LEVELS


def _kind_of(truth: Path) -> str:
    for item in ([Item("", truth)] if truth.is_file() else image_items(truth, []))[:_PROBED_FILES]:
        with contextlib.suppress(DataError):  # reported when the case is scored
            if _is_an_image(item.path):
                return IMAGES
    return LABELS


def _check_kinds(sources: Sources) -> None:
    """Note if only one side holds images. Those may be predicted for labels, as probabilities are."""
    looks = []
    for pair in [pair for pair in sources.pairs if pair.pred][:_PROBED_FILES]:
        with contextlib.suppress(DataError):  # reported when the case is scored
            looks.append([_is_an_image(path) for path in (pair.pred, pair.truth) if path])
    are_predicted, are_true = (any(look[side] for look in looks) for side in range(2))
    if are_predicted != are_true and (are_true or sources.kind == IMAGES):
        maps, images = (sources.predictions, sources.truth) if are_true else (sources.truth, sources.predictions)
        text = (
            f"The scores may mean nothing: {maps} seems to hold label maps, and {images} does not. Check the two "
            "paths. The scans that label maps belong to go in --images."
        )
        sources.notes.append(Problem(None, text))


def _data_set(truth: Path, without: Path) -> LabeledTable | None:
    """A list, or a folder in which labels lie with their images."""
    if is_list(truth) or (truth.is_dir() and paired_folders_in(truth)):
        return read_labeled(truth)
    with contextlib.suppress(DataError):
        if truth.is_dir() and (layout := read_labeled(truth, without=[without])).labeled:
            return layout
    return None


def _pairs_of_layout(layout: LabeledTable) -> list[Pair]:
    if general := [problem for problem in layout.problems if not problem.case]:
        raise DataError(f"{layout.root} has {len(general)} problem(s):\n{list_problems(general)}")
    pairs = {case.name: Pair(case.name, Path(str(case.label)), image=case.images[0]) for case in layout.labeled}
    for name, text in layout.problems:
        pairs.setdefault(str(name), Pair(str(name), layout.root)).fault = text
    patients = patient_pseudonyms(layout.patients)
    return [replace(pair, patient=patients.get(name, "")) for name, pair in pairs.items()]


def _pairs_of_items(items: list[Item]) -> list[Pair]:
    groups = defaultdict[str, list[Item]](list)
    for item in items:
        groups[casefold(item.name)].append(item)
    return [
        Pair(*first, fault=f"{first.path} and {others[0].path} have the same name. Remove one." if others else "")
        for first, *others in groups.values()
    ]


def _add_images(sources: Sources, folder: Path | None) -> None:
    """From the given folder, or the one that lies beside the labels, as `imagesTs` does beside `labelsTs`."""
    truth = sources.truth.absolute()
    pairs = sources.pairs
    folder = folder or truth.parent / re.sub("^(labels|masks)", "images", truth.name)
    if folder == truth or not folder.exists():
        return
    if folder.is_file() or (len(pairs) == 1 and dicom.first_header(folder)):
        items = [Item(pair.name, folder) for pair in pairs[:1]]
    else:
        items = image_items(folder, [])
    found = pair_names([pair.name for pair in pairs], items).found
    headers = [header for home in {pair.truth.parent for pair in pairs} for header in dicom_labels(home)]
    referred = by_reference(headers, [item.path for item in items])
    for pair in pairs:
        pair.image = referred.get(pair.truth) or next((item.path for item in found[pair.name]), pair.image)


def _add_dicom_patients(pairs: list[Pair]) -> None:
    patients = {}
    for pair in pairs:
        labels = [header for header in dicom_labels(pair.truth.parent) if header.path == pair.truth]
        header = dicom.first_header(pair.image or pair.truth) or next(iter(labels), None)
        if header and header.patient:
            patients[pair.name] = header.patient
    pseudonyms = patient_pseudonyms(patients)
    for pair in pairs:
        pair.patient = pseudonyms.get(pair.name, "")


def _add_predictions(sources: Sources, items: list[Item]) -> None:
    found, loose, spare = pair_names([pair.name for pair in sources.pairs], items)
    if not any(found.values()):
        theirs, ours = (abbreviate([x.name for x in side], 3) or "nothing" for side in (items, sources.pairs))
        raise DataError(
            f"No prediction has the name of a true case: {sources.predictions} holds {theirs}, and {sources.truth} "
            f"holds {ours}. Check the two paths, or begin each prediction's name with its case's, and put a "
            "separator such as _ before the rest."
        )
    for pair in sources.pairs:
        paths = [item.path for item in found[pair.name]]
        pair.pred = next(iter(paths), None)
        if len(paths) > 1:
            pair.fault = f"{paths[0]} and {paths[1]} both fit it. Remove one."
    if guessed := [f"{found[name][0].path.name} for {name}" for name in loose if len(found[name]) == 1]:
        sources.notes.append(Problem(None, f"These are paired by how their names begin: {abbreviate(guessed)}."))
    if spare:
        names = abbreviate([item.name for item in spare])
        sources.notes.append(Problem(None, f"{len(spare)} prediction(s) have no truth, and are not scored: {names}."))


def find_sources(predictions: Path, truth: Path, kind: str | None = None, images: Path | None = None) -> Sources:
    """Pair two folders, or two files. The truth may be a data set, and the predictions a run's folder.

    Raises:
        DataError: when the truth has no case, or no name is on both sides.
    """
    if (predictions / "predictions.csv").is_file() and (predictions / "predictions").is_dir():
        predictions = predictions / "predictions"
    layout = None if kind == IMAGES else _data_set(truth, predictions)
    sources = Sources(predictions, truth, kind or (LABELS if layout else _kind_of(truth)), layout=layout)
    list_items = label_items if sources.kind == LABELS else image_items
    is_one_case = not layout and truth.is_file()
    if layout:
        sources.pairs = _pairs_of_layout(layout)
        sources.notes = layout.notes
    else:
        sources.pairs = _pairs_of_items([Item(stem(truth), truth)] if is_one_case else list_items(truth, sources.notes))
    if not sources.pairs:
        raise DataError(f"{truth} holds no label maps or images. Give the folder with a file or folder for each case.")
    if predictions.is_file():
        _add_predictions(sources, [Item(stem(truth if is_one_case else predictions), predictions)])
    else:
        _add_predictions(sources, list_items(predictions, sources.notes))
    if sources.kind == IMAGES or (kind and not layout):
        _check_kinds(sources)
    if sources.kind == LABELS and (images or not layout):
        _add_images(sources, images)
    if not layout:
        _add_dicom_patients(sources.pairs)
    return sources
