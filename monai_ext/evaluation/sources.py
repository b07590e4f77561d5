"""What `score` is given: the true cases, each with its prediction or the reason why it has none."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.labeled import LabeledTable, read_labeled
from monai_ext.cases.layouts.tree import paired_folders_in
from monai_ext.cases.manifests import is_list
from monai_ext.cases.pairing import by_reference, dicom_labels, series_of
from monai_ext.cases.patients import patient_pseudonyms
from monai_ext.cases.problems import Problem, list_problems
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.pairing import Item, image_items, label_items, pair_names, unread
from monai_ext.io.color_masks import is_color_mask
from monai_ext.io.dicom import folders as dicom
from monai_ext.io.dicom.headers import Header
from monai_ext.io.label_files import named_structures
from monai_ext.io.label_maps import as_whole_numbers
from monai_ext.io.planes import is_plane, read_any, read_label_map
from monai_ext.io.soft_edges import levels_of
from monai_ext.io.volumes import stem
from monai_ext.utils.paths import casefold
from monai_ext.workflow.saved_outputs import read_rows

LABELS = "labels"
IMAGES = "images"
_FEWEST_LEVELS = 16
_PROBED_FILES = 3
_AS_STORED = Case("", ())


@dataclass
class Pair:
    """One case. `pred` is None if there is no prediction, and `fault` says why it cannot be scored otherwise.

    `true_case` and `predicted_case` have the coding and the values of each side's file, and the former its unknown
    labels.
    """

    name: str
    truth: Path
    pred: Path | None = None
    image: Path | None = None
    patient: str = ""
    fault: str = ""
    true_case: Case = _AS_STORED
    predicted_case: Case = _AS_STORED


@dataclass
class Sources:
    """The `pairs` from two folders, which hold LABELS or IMAGES, and `notes` on what is odd about them.

    If the truth is a data set, `layout` is its table.
    """

    predictions: Path
    truth: Path
    kind: str
    pairs: list[Pair] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    layout: LabeledTable | None = None

    def note(self, text: str) -> None:
        """Add a note that is of no single case."""
        self.notes.append(Problem(None, text))


def _is_an_image(path: Path) -> bool:
    """A label map holds whole numbers from 0, and most of its voxels equal the next."""
    if named_structures(path) is not None:
        return False
    try:
        values = as_whole_numbers(read_label_map(path), path).array[0].squeeze()
    except DataError:
        return read_any(path) is not None and not (is_plane(path) and is_color_mask(path))
    values = np.atleast_1d(values)
    changes = np.count_nonzero(values[1:] != values[:-1])
    is_varied = 2 * changes > np.count_nonzero(values) and len(np.unique(values)) > _FEWEST_LEVELS
    return bool(is_varied) and not levels_of(values).is_soft


def _are_images(paths: Iterable[Path]) -> bool:
    """Whether any of the first few files is an image, and no label map."""
    for path in itertools.islice(paths, _PROBED_FILES):
        with contextlib.suppress(DataError):  # reported when the case is scored
            if _is_an_image(path):
                return True
    return False


def _check_kinds(sources: Sources) -> None:
    """Note if only one side holds images. Those may be predicted for labels, as probabilities are."""
    are_predicted = _are_images(pair.pred for pair in sources.pairs if pair.pred)
    are_true = _are_images(pair.truth for pair in sources.pairs if pair.pred)
    if are_predicted != are_true and (are_true or sources.kind == IMAGES):
        maps, images = (sources.predictions, sources.truth) if are_true else (sources.truth, sources.predictions)
        sources.note(
            f"The scores may mean nothing: {maps} seems to hold label maps, and {images} does not. Check the two "
            "paths. The scans that label maps belong to go in --images."
        )


def _items(sources: Sources, path: Path) -> list[Item]:
    """The cases in a folder, or the one that a file is."""
    if path.is_file():
        return [Item(stem(path), path)]
    items = label_items(path) if sources.kind == LABELS else image_items(path)
    if names := unread(path, items):
        sources.note(f"{path} has entries that are not read: {abbreviate(names)}.")
    return items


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
    return list(pairs.values())


def _pairs_of_items(items: list[Item]) -> list[Pair]:
    pairs: dict[str, Pair] = {}
    for name, path in items:
        pair = pairs.setdefault(casefold(name), Pair(name, path))
        if pair.truth != path:
            pair.fault = f"{pair.truth} and {path} have the same name. Remove one."
    return list(pairs.values())


def _labels_beside(paths: Iterable[Path]) -> list[Header]:
    """The SEG and RTSTRUCT files in the folders of these paths."""
    return [header for home in {path.parent for path in paths} for header in dicom_labels(home)]


def _add_images(sources: Sources, folder: Path | None) -> None:
    """From the given folder, or the one that lies beside the labels, as `imagesTs` does beside `labelsTs`."""
    truth = sources.truth.absolute()
    pairs = sources.pairs
    folder = folder or truth.parent / re.sub("^(labels|masks)", "images", truth.name)
    if folder == truth or not folder.exists():
        return
    if folder.is_file() or (len(pairs) == 1 and dicom.first_header(folder)):
        items = [Item(pairs[0].name, folder)]
    else:
        items = image_items(folder)
    found, _ = pair_names([pair.name for pair in pairs], items)
    headers = _labels_beside(pair.truth for pair in pairs)
    referred = by_reference(headers, [item.path for item in items])
    for pair in pairs:
        pair.image = referred.get(pair.truth) or next((item.path for item in found.get(pair.name, ())), pair.image)


def _dicom_patients(pairs: list[Pair]) -> dict[str, str]:
    """By case, the patient whom its image or its truth names."""
    patients = {}
    for pair in pairs:
        labels = (header for header in dicom_labels(pair.truth.parent) if header.path == pair.truth)
        header = dicom.first_header(pair.image or pair.truth) or next(labels, None)
        if header and header.patient:
            patients[pair.name] = header.patient
    return patients


def _referred_series(paths: Iterable[Path]) -> dict[Path, str]:
    """For the SEG and RTSTRUCT files in the folders of these paths, the UID of the series that each names."""
    return {header.path: header.series for header in _labels_beside(paths) if header.series}


def _predicted_series(sources: Sources, items: list[Item]) -> dict[Path, str]:
    """By prediction, the DICOM series that it was made on, where it or its run's table says so."""
    series = _referred_series(item.path for item in items)
    table = sources.predictions.parent / "predictions.csv"
    for row in read_rows(table) if table.is_file() else ():
        for name in row["output"].split("; "):
            path = sources.predictions / name.split("/")[0]
            if name and path not in series and (uid := series_of(Path(row["input"]))):
                series[path] = uid
    return series


def _pair_by_series(sources: Sources, items: list[Item], by_name: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """Correct the pairing `by_name`: a prediction belongs to the one case whose series it was made on."""
    of_truths = _referred_series(pair.truth for pair in sources.pairs)
    owners = group_by(sources.pairs, lambda pair: (pair.image and series_of(pair.image)) or of_truths.get(pair.truth))
    if not any(owners):
        return by_name
    series = _predicted_series(sources, items)
    referred = {}
    for uid, own in group_by(items, lambda item: series.get(item.path)).items():
        if uid and len(own) == len(owners.get(uid, ())) == 1:
            referred[owners[uid][0].name] = own[0]
    found = {name: [item] for name, item in referred.items()}
    for name, own in by_name.items():
        for item in own:
            is_of_other_series = name in referred and item.path in series
            if not is_of_other_series and item not in referred.values():
                found.setdefault(name, []).append(item)
    return found


def _add_predictions(sources: Sources, items: list[Item]) -> None:
    by_name, loose = pair_names([pair.name for pair in sources.pairs], items)
    found = _pair_by_series(sources, items, by_name)
    if not found:
        theirs, ours = (abbreviate([x.name for x in side], 3) or "nothing" for side in (items, sources.pairs))
        raise DataError(
            f"No prediction has the name of a true case: {sources.predictions} holds {theirs}, and {sources.truth} "
            f"holds {ours}. Check the two paths, or begin each prediction's name with its case's, and put a "
            "separator such as _ before the rest."
        )
    for pair in sources.pairs:
        if own := found.get(pair.name):
            pair.pred = own[0].path
            if len(own) > 1:
                pair.fault = f"{pair.pred} and {own[1].path} both fit it. Remove one."
    if guessed := [f"{found[name][0].path.name} for {name}" for name in loose if found.get(name) == by_name[name][:1]]:
        sources.note(f"These are paired by how their names begin: {abbreviate(guessed)}.")
    taken = set().union(*found.values())
    if spare := [item.name for item in items if item not in taken]:
        sources.note(f"{len(spare)} prediction(s) have no truth, and are not scored: {abbreviate(spare)}.")


def find_sources(predictions: Path, truth: Path, kind: str | None = None, images: Path | None = None) -> Sources:
    """Pair two folders, or two files. The truth may be a data set, and the predictions a run's folder.

    Raises:
        DataError: when the truth has no case, or no name is on both sides.
    """
    if (predictions / "predictions.csv").is_file() and (predictions / "predictions").is_dir():
        predictions = predictions / "predictions"
    layout = None if kind == IMAGES else _data_set(truth, predictions)
    sources = Sources(predictions, truth, kind or LABELS, layout=layout)
    if layout:
        sources.pairs = _pairs_of_layout(layout)
        sources.notes = layout.notes
    else:
        if not kind and _are_images([truth] if truth.is_file() else (item.path for item in image_items(truth))):
            sources.kind = IMAGES
        sources.pairs = _pairs_of_items(_items(sources, truth))
    if not sources.pairs:
        raise DataError(f"{truth} holds no label maps or images. Give the folder with a file or folder for each case.")
    is_one_case = not layout and truth.is_file() and predictions.is_file()
    _add_predictions(sources, [Item(stem(truth), predictions)] if is_one_case else _items(sources, predictions))
    if sources.kind == IMAGES or (kind and not layout):
        _check_kinds(sources)
    if sources.kind == LABELS and (images or not layout):
        _add_images(sources, images)
    pseudonyms = patient_pseudonyms(layout.patients if layout else _dicom_patients(sources.pairs))
    for pair in sources.pairs:
        pair.patient = pseudonyms.get(pair.name, "")
    return sources
