"""`monai-ext score`: all cases of two folders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monai_ext.cases.problems import Problem
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.evaluation.image_cases import ImageScorer
from monai_ext.evaluation.label_cases import COUNTS, THRESHOLD_HINT, LabelScorer, Record, flattened, scores_by_label
from monai_ext.evaluation.label_names import WHITE
from monai_ext.evaluation.provenance import weights_of_predictions
from monai_ext.evaluation.results import clip_means
from monai_ext.evaluation.sources import Pair, Sources
from monai_ext.metrics.base import mean_of_known
from monai_ext.runtime import SOLO
from monai_ext.utils.work import map_shared

_MAX_UNMET_SHARE = 0.1
_MAX_STRAY_VALUES = 16  # more of them in the prediction for a plain mask are no labels


@dataclass
class Scored:
    """The outcome.

    Attributes:
        options: what the scores were computed with.
        missing: the names of the cases without a prediction.
        failures: by name, why a case has no scores. With any, there are no `means`.
        cases: by name, the scores of the others.
        length_unit: of label maps, "mm", or "px" if none has a pixel size.
    """

    sources: Sources
    options: dict[str, Any]
    missing: list[str]
    failures: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    cases: dict[str, dict[str, float]] = field(default_factory=dict)
    means: dict[str, float] = field(default_factory=dict)
    length_unit: str | None = None

    def note(self, text: str) -> None:
        self.sources.notes.append(Problem(None, text))

    def rows(self) -> list[dict[str, Any]]:
        """Those of `cases.csv`."""
        pairs = [pair for pair in self.sources.pairs if pair.name in self.cases or pair.name in self.failures]
        has_patients = any(pair.patient for pair in pairs)
        return [
            {"case": pair.name}
            | ({"patient": pair.patient} if has_patients else {})
            | ({"failure": self.failures.get(pair.name, "")} if self.failures else {})
            | self.cases.get(pair.name, {})
            for pair in pairs
        ]

    def record(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        means = dict.fromkeys(self.means) if self.failures else self.means
        origin = {"predictions": str(self.sources.predictions), "truth": str(self.sources.truth)}
        files = (pair.pred for pair in self.sources.pairs if pair.pred)
        if weights := weights_of_predictions(self.sources.predictions, files):
            origin["weights"] = "; ".join(map(str, weights))
        unit = {"length_unit": self.length_unit} if self.length_unit else {}
        return {**means, **self.options, **unit, **origin, "missing": self.missing, "failures": self.failures}


def _measure(scored: Scored, scorer: Callable[[Pair], tuple[Any, list[str]]], missing: str) -> dict[str, Any]:
    """What the scorer gives for each case. The others go into the `failures`."""

    def attempt(pair: Pair) -> tuple[Any, list[str]] | str:
        if pair.pred is None and missing == "fail" and not pair.fault:
            return f"{scored.sources.predictions} has no prediction for it."
        try:
            return pair.fault or scorer(pair)
        except DataError as error:
            return str(error)

    pairs = [pair for pair in scored.sources.pairs if pair.pred or missing != "skip"]
    results = {}
    for pair, outcome in zip(pairs, map_shared(attempt, pairs, SOLO, "Scoring"), strict=True):
        if isinstance(outcome, str):
            scored.failures[pair.name] = outcome
        else:
            results[pair.name] = outcome[0]
            scored.sources.notes += [Problem(pair.name, text) for text in outcome[1]]
    return results


def _begin(sources: Sources, options: dict[str, Any], missing: str) -> Scored:
    scored = Scored(sources, options, [pair.name for pair in sources.pairs if pair.pred is None])
    if scored.missing and missing != "fail":
        how = "left out" if missing == "skip" else "scored as empty"
        count = f"{len(scored.missing)} of {len(sources.pairs)} cases"
        scored.note(f"{count} have no prediction, and are {how}, as --missing asks: {abbreviate(scored.missing)}.")
    return scored


def _occurring(cases: Mapping[str, Mapping[str, Record]]) -> tuple[set[str], set[str]]:
    """The labels that are predicted anywhere, and those that are true anywhere."""
    records = [item for case in cases.values() for item in case.items()]
    return {name for name, record in records if record.predicted}, {name for name, record in records if record.true}


def _check_stray_values(scored: Scored, cases: Mapping[str, Mapping[str, Record]], named: Sequence[str]) -> None:
    """Predicted values that no truth has and nobody has named would each count as a label with a Dice of 0."""
    true = _occurring(cases)[1]
    known = true.union(named)
    strays = {
        name: [
            label.removeprefix("label_") for label, record in case.items() if record.predicted and label not in known
        ]
        for name, case in cases.items()
    }
    if not (pairs := [pair for pair in scored.sources.pairs if strays.get(pair.name)]):
        return
    worst = max(pairs, key=lambda pair: len(strays[pair.name]))
    names = abbreviate([pair.name for pair in pairs])
    fix = f"{THRESHOLD_HINT} If they are labels, give --labels."
    if len(true) == 1 and (count := len(strays[worst.name])) > _MAX_STRAY_VALUES:
        raise DataError(
            f"{worst.pred} has {count} values that no truth has, and {scored.sources.truth} holds one label. So the "
            f"predictions for {names} seem to be probabilities, instance numbers or scans. {fix}"
        )
    values = abbreviate(sorted({value for own in strays.values() for value in own}, key=int))
    scored.note(
        f"The means may mislead: the predictions for {names} have values that no truth has ({values}), and each "
        f"counts as a label with a Dice of 0. {fix}"
    )


def _check_assumed_values(scored: Scored, cases: Mapping[str, Mapping[str, Record]]) -> None:
    """If a name is linked to the wrong value, a true and a predicted label each meet their partner in no case.

    Among many labels, a few small ones may just be missed.
    """
    predicted, true = _occurring(cases)
    met = {label for case in cases.values() for label, record in case.items() if record.common}
    if len(true - met) > _MAX_UNMET_SHARE * len(true) and predicted - met:
        raise DataError(
            f"Of {scored.sources.predictions} and {scored.sources.truth}, some files have only values and others only "
            f"names. By the files' own numbers, no prediction overlaps {abbreviate(sorted(true - met))}, so those seem "
            f'to be wrong. Give each name its value, as in --labels "{{{min(true - met)!r}: 1}}".'
        )


def _scored_labels(scored: Scored, scorer: LabelScorer, cases: Mapping[str, Mapping[str, Record]]) -> list[str]:
    (predicted, true) = _occurring(cases)
    listed = list(scorer.names.members)
    if never := [name for name in (*listed, *sorted(true - set(listed))) if name in true - predicted]:
        scored.note(f"No prediction has {abbreviate(never)}. Check that both sides use the same values or names.")
    if scorer.names.is_declared:
        return listed
    _check_stray_values(scored, cases, listed)
    unnamed = sorted((predicted | true) - set(listed), key=lambda name: int(name.removeprefix("label_")))
    return [name for name in listed if name in predicted | true] + unnamed


def score_labels(sources: Sources, scorer: LabelScorer, missing: str = "fail") -> Scored:
    """Score label maps. A case without a prediction is to "fail", to count as "empty", or one to "skip"."""
    options = {"surface_tolerance": scorer.tolerance, "lesion_iou": scorer.lesion_iou}
    if scorer.threshold is not None:
        options["threshold"] = scorer.threshold
    scored = _begin(sources, options, missing)
    cases = _measure(scored, scorer, missing)
    if not scorer.names.is_declared and sorted(map(sorted, _occurring(cases))) == [["label_1"], [f"label_{WHITE}"]]:
        scored.note(f"One side's masks have only 1 and the other's only {WHITE}, so both count as label_1.")
        scorer.names.aliases[WHITE] = 1
        cases = _measure(scored, scorer, missing)
    if scorer.names.is_assumed:
        _check_assumed_values(scored, cases)
    scored.labels = labels = _scored_labels(scored, scorer, cases)
    if not labels and not scored.failures:
        raise DataError(f"{sources.predictions} and {sources.truth} hold nothing but background. Check the paths.")
    has_sizes = {record.has_pixel_size for case in cases.values() for record in case.values()}
    scored.length_unit = "px" if has_sizes == {False} else "mm"
    scores = scores_by_label(list(cases.values()), labels)
    for number, name in enumerate(cases):
        scored.cases[name] = flattened({kind: values[number] for kind, values in scores.items()}, labels)
    overall = {kind: x.sum(0) if kind in COUNTS else mean_of_known(x) for kind, x in scores.items()}
    scored.means = flattened(overall, labels)
    return scored


def score_images(sources: Sources, scorer: ImageScorer, missing: str = "fail") -> Scored:
    """Score images. The frames in a folder are averaged first, as those of a clip."""
    if missing == "empty":
        raise SettingError("--missing empty is for label maps. For images, add the predictions or use --missing skip.")
    scored = _begin(sources, vars(scorer).copy(), missing)
    scored.cases = _measure(scored, scorer, missing)
    values = np.array([list(case.values()) for case in scored.cases.values()]).reshape(-1, 2)
    means = mean_of_known(clip_means(list(scored.cases), values)[1].reshape(-1, 2))
    scored.means = dict(zip(("psnr", "ssim"), means.tolist(), strict=True))
    return scored
