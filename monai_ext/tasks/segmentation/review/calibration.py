"""Choosing a model's limits from its labeled cases, and from its results on those that validate it."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ignite.engine import Events

from monai_ext.cases.scans.statistics import CaseStatistics, ReadCase
from monai_ext.engines.parts import attached
from monai_ext.errors import WriteError
from monai_ext.handlers.reading import has_new_best
from monai_ext.metrics import LabelScores
from monai_ext.metrics.base import mean_of_known
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.review.bounds import (
    FEWEST_CASES,
    least_score,
    usual_factors,
    usual_range,
    usual_volumes,
)
from monai_ext.tasks.segmentation.review.findings import (
    QUANTILES,
    StructureFindings,
    appearance_of,
    findings_of,
    reached_edges,
    structure_values,
)
from monai_ext.tasks.segmentation.review.limits import (
    LIMITS_FILE,
    Limits,
    StructureLimits,
    find_limits,
    store_limits,
    stored_limits,
    widened,
)
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.run import Run

_FAILED_BELOW = 0.5  # in Dice
_SOUND_SHARE = 0.85  # of the upper quartile of the Dice
_RATE = 0.005  # of false alarms, for each kind of check; a kind's labels or measures share it
_MOST_DOUBT_FACTOR = 2.0  # for a whole result, over the median
_AGREEMENT_FOR_DICE = 0.9
_LEAST_ROUGHNESS_FACTOR = 2.0
_LEAST_SHIFT = 0.3  # of the span between the outer quantiles

logger = logging.getLogger(__name__)


class ScoredResult(NamedTuple):
    """What was found in a validation case, with its `dice` over all structures and its `dices` by name."""

    structures: dict[str, StructureFindings]
    confidence: float
    agreement: float
    appearance: np.ndarray
    dice: float
    dices: dict[str, float]


class _Truth(NamedTuple):
    volume: float
    large_parts: int
    edges: set[str]


def _truth(stats: CaseStatistics, values: Sequence[int]) -> _Truth:
    """Of the structure that these values make up."""
    places = [place for place, value in enumerate(stats.values) if value in values]
    return _Truth(
        sum(stats.counts[place] for place in places) * stats.voxel_ml,
        sum(stats.large_parts[place] for place in places),
        {edge for place in places for edge, *_ in reached_edges(stats.boxes[place], stats.shape)},
    )


def _least_agreement(agreements: Sequence[float], dices: Sequence[float], rate: float) -> float | None:
    """From an ensemble's own `agreements`. A single model has none, but members differ less than it and the truth."""
    known = np.compress(np.isfinite(dices), dices)
    if len(known) < FEWEST_CASES or np.isfinite(agreements).any():
        return least_score(agreements, rate)
    return _AGREEMENT_FOR_DICE * float(known.min())


def _structure_limits(
    truths: Sequence[_Truth], found: Sequence[StructureFindings], dices: Sequence[float], rate: float
) -> StructureLimits:
    """From its `truths`, and from what was `found` where it was predicted well."""
    present = [truth for truth in truths if truth.volume]
    if not present:
        return StructureLimits()
    volumes = [truth.volume for truth in present]
    limits = StructureLimits([min(volumes), max(volumes)])
    limits.is_always_there = len(present) == len(truths) >= FEWEST_CASES
    limits.confidence = least_score([own.confidence for own in found], rate)
    limits.agreement = _least_agreement([own.agreement for own in found], dices, rate)
    if len(present) >= FEWEST_CASES:
        limits.volumes = usual_volumes(volumes + [own.volume for own in found], len(volumes))
        most = max([truth.large_parts for truth in present] + [own.parts.large for own in found])
        limits.large_parts = None if min(truth.large_parts for truth in present) == 0 else 2 * most - 1
        limits.edges = sorted({edge for own in (*present, *found) for edge in own.edges})  # type: ignore[attr-defined]
    return limits


def _appearance_limits(appearances: np.ndarray) -> list[list[list[float]]] | None:
    """(channels, measures, 2), from (cases, channels, measures)."""
    rate = _RATE / (2 * appearances[0].size)
    channels: list[Any] = []
    for *levels, roughness in appearances.transpose(1, 2, 0):
        least_shift = _LEAST_SHIFT * float(mean_of_known(levels[len(QUANTILES) - 1] - levels[0]))
        ranges = [usual_range(values, rate, least_shift) for values in levels]
        channels.append([*ranges, usual_factors(roughness, rate, _LEAST_ROUGHNESS_FACTOR)])
    return None if any(None in ranges for ranges in channels) else channels


def _sound(results: Sequence[ScoredResult]) -> list[ScoredResult]:
    """Those near the model's better ones. Mediocre results would give limits that failures pass."""
    dices = [result.dice for result in results if not math.isnan(result.dice)]
    least = max(_FAILED_BELOW, _SOUND_SHARE * float(np.quantile(dices or [0], 0.75)))
    return [result for result in results if not result.dice < least]


def choose_limits(plan: Plan, cases: Sequence[ReadCase], results: Sequence[ScoredResult]) -> Limits:
    """From all labeled `cases`, and the `results` on those that the weights have not learned."""
    sound = _sound(results)
    limits = Limits(len(results), sum(result.dice < _FAILED_BELOW for result in results))
    limits.confidence = least_score([result.confidence for result in sound], _RATE, _MOST_DOUBT_FACTOR)
    limits.agreement = _least_agreement([own.agreement for own in sound], [own.dice for own in sound], _RATE)
    limits.appearance = _appearance_limits(np.array([result.appearance for result in sound])) if sound else None
    structures = structure_values(plan)
    labeled = {value for values in structures.values() for value in values}
    limits.is_never_empty = all(labeled.intersection(stats.values) for _, stats in cases)
    for name, values in structures.items():
        truths = [_truth(stats, values) for case, stats in cases if name not in case.unknown]
        good = [result for result in sound if result.dices[name] >= _FAILED_BELOW]
        found = [result.structures[name] for result in good]
        dices = [result.dices[name] for result in good]
        limits.structures[name] = _structure_limits(truths, found, dices, _RATE / len(structures))
    return limits


class LimitChooser:
    """Stores the limits of each validated model of a `run`, and of an evaluated one whose own are not complete.

    In training, those of the latest weights are stored before `model.pt` is replaced. So whichever weights a kill
    leaves there have theirs. Attach it after the saver of the weights.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run = run
        self.plan = plan
        self._results: list[ScoredResult] = []
        self._limits = Limits()

    def attach(self, evaluator: Any) -> None:
        self._metric: Any = next((part for part in attached(evaluator) if isinstance(part, LabelScores)), None)
        self._networks = evaluator.inferer.networks
        if not isinstance(getattr(evaluator.data_loader.dataset, "data", None), PreprocessedCases):
            return
        if self.run.mode != "train" and self.run.world.on_first(self._is_complete):
            logger.info("The model keeps the limits for review that it has in %s.", LIMITS_FILE)
            return
        evaluator.add_event_handler(Events.STARTED, self._results.clear)
        if self._metric is not None:
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._choose)
        if evaluator.state.rank > 0:
            return
        if self.run.mode == "train":
            evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._store_latest)
            evaluator.add_event_handler(Events.COMPLETED, self._store_best)
        else:
            evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._store_evaluated)

    def _is_complete(self) -> bool:
        stored = stored_limits(self.run.model.weights[0].parent, *self._networks)
        return stored is not None and stored.confidence is not None

    def _add(self, evaluator: Any) -> None:
        if not isinstance(evaluator.state.output, list):
            return
        # An evaluation refuses learned cases, unless it is told to score all.
        may_be_learned = self.run.mode == "train" or self.run.settings["split_file"] == "all"
        learned = set(self.plan.train_cases) if may_be_learned else set()
        state = evaluator.state
        for item, output, scores in zip(state.batch, state.output, self._metric.latest(), strict=True):
            if item["name"] in learned or "certainty" not in output:
                continue
            findings = findings_of(self.plan, {**item, **output}, appearance_of(item["image"]))
            dices = {name: scores.get(f"dice_{name}", math.nan) for name in findings.structures}
            means = findings.mean("confidence"), findings.mean("agreement")
            self._results.append(ScoredResult(findings.structures, *means, findings.appearance, scores["dice"], dices))

    def _choose(self, evaluator: Any) -> None:
        results = [result for rank in evaluator.world.gather_on_first(self._results) for result in rank]
        if evaluator.state.rank == 0:
            results.sort(key=lambda result: result.appearance.tobytes())  # so that the ranks' number rounds nothing
            cases = {case.name: (case, stats) for case, stats in (*self.run.cases.train, *self.run.cases.validation)}
            self._limits = choose_limits(self.plan, list(cases.values()), results)

    def _store_latest(self) -> None:
        """The last epoch is always validated, so the latest weights become the final ones."""
        store_limits(self.run.model_dir, "model_final.pt", self._networks, self._limits)

    def _store_best(self, evaluator: Any) -> None:
        if has_new_best(evaluator):
            store_limits(self.run.model_dir, "model.pt", self._networks, self._limits)

    def _store_evaluated(self) -> None:
        weights, *others = self.run.model.weights
        name = f"{weights.name} with {len(others)} more" if others else weights.name
        has_failed = self._limits.has_mostly_failed and self._limits.cases >= FEWEST_CASES
        if self._limits.confidence is None and not has_failed:
            logger.info("Fewer than %d cases were predicted well, so no review limits are added.", FEWEST_CASES)
            return
        limits = widened(self._limits, find_limits(self.run.model, self._networks))
        try:
            store_limits(weights.parent, name, self._networks, limits)
        except WriteError as error:
            job_logger.warning("The limits for review are not stored. Evaluate a copy of the model. %s", error)
        else:
            logger.info("Stored the limits for review in %s.", weights.with_name(LIMITS_FILE))
