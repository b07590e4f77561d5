"""What `--labels`, a data set and a model each say that the values in label maps mean."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.colors import split_colors
from monai_ext.cases.description import parse_labels, parse_regions
from monai_ext.errors import DataError, SettingError
from monai_ext.evaluation.provenance import Model, weights_of_predictions
from monai_ext.evaluation.sources import Sources
from monai_ext.io.structures import name_key
from monai_ext.labels import LabelTable
from monai_ext.models.files import BEST_WEIGHTS
from monai_ext.models.nnunet_files import is_nnunet
from monai_ext.models.plan import PLAN_FILE
from monai_ext.regions import Regions
from monai_ext.utils.files import read_json
from monai_ext.utils.paths import locate


class Description(NamedTuple):
    """The labels that a `source` lists, with its value to `ignore` and any `regions` that are scored in their place.

    `colors` has the label for each color of its masks.
    """

    source: object
    table: LabelTable
    ignore: int | None = None
    regions: Regions | None = None
    is_plan: bool = False
    colors: Mapping[str, str] = {}

    @property
    def members(self) -> dict[str, list[int]]:
        """By name, the values of each label or region that is scored."""
        if self.regions is not None:
            return self.regions.members
        return {name: [value] for name, value in self.table.as_dict().items() if value}

    def values_by_key(self) -> dict[str, list[int]]:
        """The values for the `name_key` of every spelling and region."""
        spelled = {name: [value] for name, value in self.table.spellings.items()}
        return {name_key(name): sorted(values) for name, values in (spelled | self.members).items()}

    def unnamed_in(self, other: Description) -> dict[str, int]:
        """Those of its labels, with their values, for which the `other` has none of the spellings."""
        known = other.values_by_key()
        matched = {value for name, value in self.table.spellings.items() if name_key(name) in known}
        return {name: value for name, value in self.table.as_dict().items() if value not in matched}

    def moved_in(self, other: Description) -> list[str]:
        """Those of its names to which the `other` gives other values."""
        ours = self.values_by_key()
        theirs = other.values_by_key()
        moved = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        return [name for name in self.table.spellings | self.members if name_key(name) in moved]


def _declared(source: object, labels: Any, painted: Any = None) -> Description:
    labels, colors = split_colors(labels)
    return Description(source, *parse_labels(labels), parse_regions(labels, painted), colors=colors)


def _from_file(path: Path) -> Description | None:
    """Of a `dataset.json` or a `plan.json`; None if there is no such file, or it lists no labels."""
    content = read_json(path) if path.is_file() else None
    if not isinstance(content, Mapping) or not content.get("labels"):
        return None
    try:
        if path.name != PLAN_FILE and "network_name" not in content:
            found = _declared(path, content["labels"], content.get("regions_class_order"))
            return found._replace(ignore=found.ignore or content.get("ignore_label"))
        table = LabelTable({**content["labels"], **content.get("spellings", {})})
        regions = Regions(content["regions"], content["painted"]) if content.get("painted") else None
    except SettingError as error:
        raise DataError(f"{path}: {error}") from error
    return Description(
        path, table, content.get("ignore_label"), regions, is_plan=True, colors=content.get("colors", {})
    )


def given_description(labels: Any) -> Description | None:
    """Of `--labels`, which may be a JSON file."""
    if not isinstance(labels, Path):
        return _declared("--labels", labels) if labels else None
    try:
        return _from_file(labels) or _declared(labels, read_json(labels))
    except SettingError as error:
        raise DataError(f"{labels}: {error}") from error


def true_description(sources: Sources) -> Description | None:
    """That of the truth's data set, or of a `dataset.json` in or beside it. Joined data sets have none in common."""
    layout = sources.layout
    if layout and layout.labels:
        source = layout.description_file or layout.root
        return Description(
            source, layout.labels, layout.ignore_label, layout.regions, colors=layout.colors.get(None, {})
        )
    if layout and layout.own_labels:
        return None
    truth = sources.truth.absolute()
    paths = [locate(folder, "dataset.json") for folder in (truth, truth.parent) if folder.is_dir()]
    return next(filter(None, map(_from_file, paths)), None)


def predicting_model(sources: Sources) -> Model | None:
    """The model that made the predictions, if they lie where a run has left them."""
    folder = sources.predictions.absolute()
    if folder.name != "predictions":
        return None
    listed = weights_of_predictions(sources.predictions, (pair.pred for pair in sources.pairs if pair.pred))
    models = map(Model, [*listed, folder.with_name("models") / BEST_WEIGHTS])
    return next((model for model in models if model.plan or is_nnunet(model.weights)), None)


def predicted_description(sources: Sources, model: Model | None) -> Description | None:
    """That of the `dataset.json` which nnU-Net leaves with its predictions, or of the `model`'s own files."""
    paths = [locate(sources.predictions, "dataset.json")] if sources.predictions.is_dir() else []
    if model is not None:
        paths += [model.weights.with_name(PLAN_FILE), model.weights.parent.with_name("dataset.json")]
    return next(filter(None, map(_from_file, paths)), None)
