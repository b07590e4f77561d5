"""Which structures of a file make up which scored label."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.cases.colors import split_colors
from monai_ext.cases.description import parse_labels, parse_regions
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.evaluation.provenance import weights_of_predictions
from monai_ext.evaluation.sources import Sources
from monai_ext.io import nifti
from monai_ext.io.label_files import named_structures
from monai_ext.io.structures import Structure, name_key, numbered, recognize
from monai_ext.models.plan import PLAN_FILE
from monai_ext.utils.files import read_json
from monai_ext.utils.paths import locate

WHITE = 255  # which many tools save a mask with
FOREGROUND = "foreground"


@dataclass
class LabelNames:
    """The labels that are scored.

    Attributes:
        members: name -> its values in a label map; several for a region.
        ignore: the true value of voxels that are not scored.
        is_declared: a setting or a file lists the labels. If not, they follow from the label files, and a value that
            has no name is scored as `label_<value>`.
        colors: for masks in color, the label that each color stands for.
        is_assumed: some files have only names and others only values, and the former's own numbers link the two.
    """

    members: dict[str, list[int]]
    ignore: int | None = None
    is_declared: bool = True
    colors: dict[str, str] = field(default_factory=dict)
    is_assumed: bool = False

    def __post_init__(self) -> None:
        self._by_key = {name_key(name): name for name in self.members}
        self._by_value = defaultdict(list)
        for name, values in self.members.items():
            for value in values:
                self._by_value[value].append(name)

    def _labels_of(self, item: Structure, by_value: bool) -> list[str]:
        if (name := self._by_key.get(name_key(item.name))) is not None:
            return self._by_value[self.members[name][0]] if len(self.members[name]) == 1 else [name]
        if item.value is None or not (by_value or item.name == f"label_{item.value}"):
            return []
        return self._by_value.get(item.value) or ([] if self.is_declared else [f"label_{item.value}"])

    def label_of_white(self, items: Sequence[Structure]) -> str | None:
        """The only label, if a label map has only `WHITE`, and that value means nothing else."""
        is_free = self.is_declared and WHITE not in (self.ignore, *self._by_value)
        is_mask = len(self.members) == 1 and [item.value for item in items] == [WHITE]
        return next(iter(self.members)) if is_free and is_mask else None

    def is_ignored(self, item: Structure, is_plain: bool) -> bool:
        return self.ignore is not None and (item.value == self.ignore if is_plain else name_key(item.name) == "ignore")

    def assign(self, items: Sequence[Structure], is_plain: bool) -> tuple[dict[str, list[Structure]], list[str]]:
        """A file's structures by their labels, and the names of those that belong to none.

        Names decide. Those of a plain label map's header may be spelled otherwise, if it is numbered as the labels are.
        """
        recognize(items, self.members)
        named = [(item, self._by_key.get(name_key(item.name))) for item in items]
        by_value = is_plain and all(name is None or item.value in self.members[name] for item, name in named)
        groups = defaultdict(list)
        unknown = []
        for item in items:
            for label in (labels := self._labels_of(item, by_value)):
                groups[label].append(item)
            if not labels and not self.is_ignored(item, is_plain) and name_key(item.name) != "background":
                unknown.append(item.name)
        return groups, unknown


def _declared(labels: Any, painted: Any = None) -> LabelNames:
    labels, colors = split_colors(labels)
    table, ignore = parse_labels(labels)
    regions = parse_regions(labels, painted)
    plain = {name: [value] for name, value in table.as_dict().items() if value}
    return LabelNames(regions.members if regions else plain, ignore, colors=colors)


def _from_file(path: Path) -> LabelNames | None:
    """Of a `dataset.json` or a `plan.json`; None if it lists no labels, or a plan's values are only bits."""
    content = read_json(path)
    if not isinstance(content, Mapping) or not content.get("labels"):
        return None
    try:
        if content.get("regions"):
            return LabelNames(content["regions"], content.get("ignore_label")) if content.get("painted") else None
        names = _declared(content["labels"], content.get("regions_class_order"))
    except SettingError as error:
        raise DataError(f"{path}: {error}") from error
    names.ignore = names.ignore or content.get("ignore_label")
    names.colors = content["colors"] if path.name == PLAN_FILE and "colors" in content else names.colors
    return names


def _descriptions(sources: Sources) -> Iterator[tuple[Path, LabelNames]]:
    """What the truth says of its labels, and then what nnU-Net or a run has left with its predictions."""
    truth = sources.truth.absolute()
    predictions = sources.predictions.absolute()
    paths = [truth] if truth.suffix.lower() == ".json" else []
    paths += [locate(folder, "dataset.json") for folder in (truth, truth.parent, predictions) if folder.is_dir()]
    if predictions.name == "predictions":
        paths.append(predictions.with_name("models") / "plan.json")
    for path in filter(Path.is_file, paths):
        if names := _from_file(path):
            yield path, names


def _structures(path: Path) -> tuple[list[Structure], bool]:
    """The names in a file, without voxels, and whether it is a plain label map."""
    with contextlib.suppress(DataError):  # reported when the case is scored
        if (named := named_structures(path)) is not None:
            return named, False
        return [Structure(name, value) for value, name in nifti.label_names(path).items() if value], True
    return [], False


def _from_label_files(sources: Sources) -> LabelNames:
    pairs = [pair for pair in sources.pairs if not pair.fault]
    true = [_structures(p.truth) for p in pairs]
    predicted = [_structures(p.pred) for p in pairs if p.pred]
    files = next((side for side in (true, predicted) if any(items for items, _ in side)), [])
    values = dict(sorted(numbered([items for items, _ in files]).items(), key=lambda entry: entry[1]))
    by_key = {name_key(name): value for name, value in values.items()}
    is_numbered = all(by_key.get(name_key(item.name), item.value) == item.value for items, _ in files for item in items)
    members = {name: [value if is_numbered else -value] for name, value in values.items()}  # no map has values below 0
    if len(values) == 1:
        members = {name: sorted({1, value, WHITE}) for name, value in values.items()}
    has_unnamed = any(is_plain and not items for items, is_plain in (*true, *predicted))
    if values and has_unnamed:
        if len(values) > 1 and not is_numbered:
            raise DataError(
                f"Of {sources.predictions} and {sources.truth}, some files have only values and others only names, "
                f'such as {abbreviate(list(values), 3)}. Give each name its value, as in --labels "'
                f'{{{next(iter(values))!r}: 1}}".'
            )
        listed = abbreviate([f"{' or '.join(map(str, numbers))} is {name}" for name, numbers in members.items()])
        sources.note(f"In the label maps that have no names, {listed}. If that is wrong, give --labels.")
    return LabelNames(members, is_declared=False, is_assumed=has_unnamed and len(values) > 1)


def foreground_names(sources: Sources) -> LabelNames:
    """The one label that is scored with a threshold. A data set's ignore label still holds."""
    described = next((names for _, names in _descriptions(sources)), LabelNames({}))
    return LabelNames({FOREGROUND: [1]}, described.ignore, colors=described.colors)


def colors_of_model(sources: Sources) -> LabelNames | None:
    """The labels of the model that made the predictions, if it is known and was trained on masks in color."""
    weights = weights_of_predictions(sources.predictions, (pair.pred for pair in sources.pairs if pair.pred))
    folders = [sources.predictions.absolute().with_name("models")] if sources.predictions.name == "predictions" else []
    plans = (folder / PLAN_FILE for folder in (*(path.parent for path in weights), *folders))
    return next((names for plan in plans if plan.is_file() and (names := _from_file(plan)) and names.colors), None)


def find_label_names(sources: Sources, labels: Any = None) -> LabelNames:
    """From `labels`, which may be a JSON file; else a `dataset.json` or the run's plan; else the label files."""
    if isinstance(labels, Path):
        try:
            return _from_file(labels) or _declared(read_json(labels))
        except SettingError as error:
            raise DataError(f"{labels}: {error}") from error
    if labels:
        return _declared(labels)
    if not (found := list(_descriptions(sources))):
        return _from_label_files(sources)
    source, names = found[0]
    for path, others in found[1:]:
        if moved := [name for name, values in others.members.items() if names.members.get(name, values) != values]:
            raise DataError(
                f"{source} and {path} give different values to {abbreviate(moved)}. Convert the predictions to the "
                "truth's values, or give --labels with the values that both have."
            )
    return names
