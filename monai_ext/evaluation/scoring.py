"""`monai-ext score`: all cases of two folders."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monai_ext.cases.problems import Problem
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.evaluation.image_cases import ImageScorer
from monai_ext.evaluation.label_cases import THRESHOLD_HINT, LabelScorer, Record
from monai_ext.evaluation.label_names import LabelNames
from monai_ext.evaluation.provenance import weights_of_predictions
from monai_ext.evaluation.results import frames_by_clip
from monai_ext.evaluation.sources import Pair, Sources
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.label_records import LESION_COUNTS, case_columns, overall_scores
from monai_ext.runtime import SOLO
from monai_ext.shared_work import map_shared

_MAX_UNMET_SHARE = 0.1
_MAX_STRAY_VALUES = 16  # more of them in the prediction for a plain mask are no labels

Cases = Mapping[str, Mapping[str, Record]]  # by case and label


@dataclass
class Scored:
    """The outcome of scoring some `sources`.

    Attributes:
        options: what the scores were computed with.
        failures: by name, why a case has no scores. With any, there are no `means`.
        cases: by name, the scores of the others.
        length_unit: of label maps, "mm", or "px" if none has a pixel size.
    """

    sources: Sources
    options: dict[str, Any]
    failures: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    cases: dict[str, dict[str, float]] = field(default_factory=dict)
    means: dict[str, float] = field(default_factory=dict)
    length_unit: str | None = None

    @property
    def missing(self) -> list[str]:
        """The names of the cases without a prediction."""
        return [pair.name for pair in self.sources.pairs if pair.pred is None]

    def rows(self) -> list[dict[str, Any]]:
        """The rows of `cases.csv`."""
        pairs = [pair for pair in self.sources.pairs if pair.name in self.cases or pair.name in self.failures]
        has_patients = any(pair.patient for pair in pairs)
        rows = []
        for pair in pairs:
            row = {"case": pair.name}
            if has_patients:
                row["patient"] = pair.patient
            if self.failures:
                row["failure"] = self.failures.get(pair.name, "")
            rows.append(row | self.cases.get(pair.name, {}))
        return rows

    def record(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        means = dict.fromkeys(self.means) if self.failures else self.means
        origin = {"predictions": str(self.sources.predictions), "truth": str(self.sources.truth)}
        files = (pair.pred for pair in self.sources.pairs if pair.pred)
        if weights := weights_of_predictions(self.sources.predictions, files):
            origin["weights"] = "; ".join(map(str, weights))
        unit = {"length_unit": self.length_unit} if self.length_unit else {}
        return {**means, **self.options, **unit, **origin, "missing": self.missing, "failures": self.failures}


def _measure(scored: Scored, scorer: Callable[[Pair], Any], missing: str) -> dict[str, Any]:
    """By case, the scores that the `scorer` gives beside its notes. The other cases go into the `failures`."""
    sources = scored.sources

    def attempt(pair: Pair) -> Any:
        if pair.pred is None and missing == "fail":
            return pair.fault or f"{sources.predictions} has no prediction for it."
        try:
            return pair.fault or scorer(pair)
        except DataError as error:
            return str(error)

    pairs = [pair for pair in sources.pairs if pair.pred or missing != "skip"]
    results = {}
    for pair, outcome in zip(pairs, map_shared(attempt, pairs, SOLO, "Scoring"), strict=True):
        if isinstance(outcome, str):
            scored.failures[pair.name] = outcome
        else:
            results[pair.name], notes = outcome
            sources.notes += [Problem(pair.name, text) for text in notes]
    return results


def _begin(sources: Sources, options: dict[str, Any], missing: str) -> Scored:
    scored = Scored(sources, options)
    if scored.missing and missing != "fail":
        how = "left out" if missing == "skip" else "scored as empty"
        count = f"{len(scored.missing)} of {len(sources.pairs)} cases"
        sources.note(f"{count} have no prediction, and are {how}, as --missing asks: {abbreviate(scored.missing)}.")
    return scored


def _having(cases: Cases, voxels: str) -> set[str]:
    """The labels that have any "predicted", "true" or "common" `voxels` in some case."""
    return {label for case in cases.values() for label, record in case.items() if getattr(record, voxels)}


def _values(unnamed: set[str]) -> list[int]:
    """The values of some labels that are called `label_<value>`, in order."""
    return sorted(int(label.removeprefix("label_")) for label in unnamed)


def _check_stray_values(sources: Sources, cases: Cases, named: Iterable[str]) -> None:
    """Predicted values that no truth has and nobody has named would each count as a label with a Dice of 0."""
    true = _having(cases, "true")
    known = true.union(named)
    strays = {name: own for name, case in cases.items() if (own := _having({name: case}, "predicted") - known)}
    if not strays:
        return
    worst = max(sources.pairs, key=lambda pair: len(strays.get(pair.name, ())))
    names = abbreviate(list(strays))
    fix = f"{THRESHOLD_HINT} If they are labels, give --labels."
    if len(true) == 1 and (count := len(strays[worst.name])) > _MAX_STRAY_VALUES:
        raise DataError(
            f"{worst.pred} has {count} values that no truth has, and {sources.truth} holds one label. So the "
            f"predictions for {names} seem to be probabilities, instance numbers or scans. {fix}"
        )
    values = abbreviate(list(map(str, _values(_having(cases, "predicted") - known))))
    sources.note(
        f"The means may mislead: the predictions for {names} have values that no truth has ({values}), and each "
        f"counts as a label with a Dice of 0. {fix}"
    )


def _check_assumed_values(assumption: str, cases: Cases) -> None:
    """If a name is linked to the wrong value, a true and a predicted label each meet their partner in no case.

    Among many labels, a few small ones may just be missed.
    """
    true = _having(cases, "true")
    met = _having(cases, "common")
    stray = _having(cases, "predicted") - met
    if stray and (not met or len(true - met) > _MAX_UNMET_SHARE * len(true)):
        labels = abbreviate(sorted(true - met or stray))
        raise DataError(f"Matched by value, no prediction overlaps {labels} in the truth. {assumption}")


def _scored_labels(sources: Sources, names: LabelNames, cases: Cases) -> list[str]:
    """The labels that get scores: all that are declared, or else those that occur."""
    if names.assumption:
        _check_assumed_values(names.assumption, cases)
    predicted = _having(cases, "predicted")
    true = _having(cases, "true")
    labels = list(names.members)
    if not names.is_declared:
        unnamed = [f"label_{value}" for value in _values((predicted | true) - set(labels))]
        labels = [name for name in labels if name in predicted | true] + unnamed
    if never := [name for name in labels if name in true - predicted]:
        sources.note(f"No prediction has {abbreviate(never)}. Check that both sides use the same values or names.")
    if not names.is_declared:
        _check_stray_values(sources, cases, names.members)
    return labels


def _check_drawn(sources: Sources, labels: Sequence[str], unknown: Mapping[str, Sequence[str]]) -> None:
    """Name the `labels` that are `unknown` in every case, and stop if all are."""
    never = [label for label in labels if all(label in own for own in unknown.values())]
    text = f"No case in {sources.truth} has {abbreviate(never)} drawn"
    if len(never) == len(labels):
        raise DataError(f"{text}, so nothing can be scored. Give --labels with the names that it has.")
    if never:
        sources.note(f"{text}, so that is not scored.")


def score_labels(sources: Sources, scorer: LabelScorer, missing: str) -> Scored:
    """Score label maps. A case without a prediction is to "fail", to count as "empty", or one to "skip"."""
    options: dict[str, Any] = {"surface_tolerance": scorer.tolerance, "lesion_iou": scorer.lesion_iou}
    if scorer.threshold is not None:
        options["threshold"] = scorer.threshold
    if scorer.names.missing_structures:
        options["missing_structures"] = scorer.names.missing_structures
    scored = _begin(sources, options, missing)
    cases = _measure(scored, scorer, missing)
    scored.labels = _scored_labels(sources, scorer.names, cases)
    if not scored.labels and not scored.failures:
        raise DataError(f"{sources.predictions} and {sources.truth} hold nothing but background. Check the paths.")
    unknown = {pair.name: pair.true_case.unknown for pair in sources.pairs if pair.name in cases}
    if not scored.failures:
        _check_drawn(sources, scored.labels, unknown)
    has_sizes = {record.has_pixel_size for case in cases.values() for record in case.values()}
    scored.length_unit = "px" if has_sizes == {False} else "mm"
    records = np.array([[case.get(label, Record()) for label in scored.labels] for case in cases.values()])
    records = records.reshape(len(cases), len(scored.labels), len(Record._fields))[..., :-1].swapaxes(1, 2)
    columns = case_columns(records, scored.labels)
    for number, name in enumerate(cases):
        scored.cases[name] = {key: values.item(number) for key, values in columns.items()}
        endings = [f"_{label}" for label in scored.labels if label in unknown[name]]
        if len(endings) == len(scored.labels):
            endings.append("")
        scored.cases[name] |= {count + ending: math.nan for count in LESION_COUNTS for ending in endings}
    scored.means = overall_scores(records, scored.labels)
    return scored


def score_images(sources: Sources, scorer: ImageScorer, missing: str) -> Scored:
    """Score images. The frames in a folder are averaged first, as those of a clip."""
    if missing == "empty":
        raise SettingError("--missing empty is for label maps. For images, add the predictions or use --missing skip.")
    scored = _begin(sources, vars(scorer).copy(), missing)
    scored.cases = _measure(scored, scorer, missing)
    for key in ("psnr", "ssim"):
        values = np.array([case[key] for case in scored.cases.values()])
        scored.means[key] = float(mean_of_known([values[own].mean() for own in frames_by_clip(scored.cases).values()]))
    return scored
