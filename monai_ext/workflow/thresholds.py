"""`models/thresholds.json`: the thresholds that were chosen for a run's weights, and putting them to use."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ignite.engine import Events
from torch import nn

from monai_ext.engines.parts import attached
from monai_ext.errors import DataError, SettingError
from monai_ext.handlers.reading import has_new_best
from monai_ext.metrics.thresholds import Threshold, ThresholdMetric
from monai_ext.models.model import Model
from monai_ext.models.plan import StoredPlan
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.models.weight_notes import read_notes, store_note, weights_digest
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.run import Run

THRESHOLDS_FILE = "thresholds.json"
_NONE_CHOSEN = "No threshold can be chosen, since there is no negative to choose on, or a score is NaN."

logger = logging.getLogger(__name__)


def _parsed(entry: dict[str, Any]) -> Threshold:
    rate = None if entry["rate"] is None else settings.positive("rate", entry["rate"])
    return Threshold(settings.number("value", entry["value"]), rate, int(entry["negatives"]))


def _read(folder: Path) -> dict[str, tuple[str, Threshold]]:
    """By the name of a weights file, its digest and its threshold."""
    return read_notes(folder / THRESHOLDS_FILE, _parsed)


def store_threshold(folder: Path, names: Sequence[str], network: nn.Module, threshold: Threshold | None) -> None:
    """Enter the threshold of the `network`, whose weights have these file `names`. None removes it."""
    note = None if threshold is None else threshold._asdict()
    store_note(folder / THRESHOLDS_FILE, names, weights_digest(network), note)


def find_threshold(given: Any, model: Model, network: nn.Module) -> Threshold | None:
    """The threshold to decide by.

    Args:
        given: the setting `decision_threshold`: a number, false for none, or None for the stored one.
        model: beside whose weights or plan that may be stored.
        network: with its weights.
    """
    if (given := settings.literal(given)) is not None:
        return None if given is False else Threshold(settings.number("decision_threshold", given, -1, 1))
    if model.is_ensemble:
        job_logger.warning(
            "A threshold holds for one model's scores, so this ensemble has none. Choose one with "
            "monai_ext.metrics.choose_threshold, and give it as decision_threshold."
        )
        return None
    plan = model.plan
    folders = list(dict.fromkeys([model.weights[0].parent, model.folder]))
    entries = [entry for folder in folders for entry in _read(folder).values()]
    digest = weights_digest(network) if entries else None
    threshold = next((threshold for other, threshold in entries if other == digest), None)
    if threshold is None and entries and hasattr(plan, "false_positive_rate"):  # its masks follow the threshold
        raise DataError(
            f"{folders[0] / THRESHOLDS_FILE} has no threshold for these very weights, only for others. Evaluate them "
            "with --choose_threshold true, or set decision_threshold: a number, or false for none."
        )
    if threshold is None and (entries or getattr(plan, "false_positive_rate", None)):
        job_logger.warning(
            "%s has no threshold for these very weights, so none is used. Evaluate them with --choose_threshold true, "
            "or set decision_threshold.",
            folders[0] / THRESHOLDS_FILE,
        )
    if threshold is not None and threshold.shortfall():
        job_logger.warning(threshold.shortfall())
    return threshold


def hand_out(threshold: Threshold | None, parts: Iterable[Any]) -> None:
    """Give the threshold to those transforms, metrics and handlers that have a method `use_threshold`."""
    for part in parts:
        if hasattr(type(part), "use_threshold"):  # an Ignite metric itself has every attribute
            part.use_threshold(threshold)


class _ThresholdSaver:
    """Stores what each evaluation chooses.

    In training a new threshold is stored before `model.pt` is replaced, and the old one goes only after that. So
    whichever weights a kill leaves there have theirs.
    """

    def __init__(self, run: Run, metric: ThresholdMetric) -> None:
        self.run = run
        self.metric = metric
        self._said = ""

    def attach(self, evaluator: Any) -> None:
        """Call this after the saver of the weights is attached."""
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._check)
        if evaluator.state.rank > 0:
            return
        if self.run.mode == "train":
            evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._store_latest)
            evaluator.add_event_handler(Events.COMPLETED, self._store_best)
        else:
            evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._store_chosen)

    def _check(self) -> None:
        threshold = self.metric.threshold
        if threshold is None and self.run.mode != "train":
            raise DataError(f"{_NONE_CHOSEN} Nothing was stored. Evaluate on data with negatives.")
        doubt = _NONE_CHOSEN if threshold is None else threshold.shortfall()
        if doubt and doubt != self._said:
            job_logger.warning(doubt)
            self._said = doubt

    def _store_latest(self, evaluator: Any) -> None:
        """The last epoch is always validated, so the latest weights become the final ones."""
        store_threshold(self.run.model_dir, ["model_final.pt"], evaluator.module, self.metric.threshold)

    def _store_best(self, evaluator: Any) -> None:
        if has_new_best(evaluator):
            self._replace(self.run.model_dir / "model.pt", evaluator.module)

    def _store_chosen(self, evaluator: Any) -> None:
        weights = self.run.model.weights[0]
        threshold = self.metric.threshold
        assert threshold is not None
        self._replace(weights, evaluator.module)
        path = weights.with_name(THRESHOLDS_FILE)
        logger.info("Stored the threshold %.6g in %s, %s.", threshold.value, path, threshold.origin())

    def _replace(self, weights: Path, network: nn.Module) -> None:
        threshold = self.metric.threshold
        (_, earlier) = _read(weights.parent).get(weights.name, ("", None))
        is_routine = self.run.mode == "train" and earlier and threshold and earlier.origin() == threshold.origin()
        if earlier is not None and not is_routine:
            job_logger.warning("This replaces the threshold %r of %s, %s.", earlier.value, weights, earlier.origin())
        store_threshold(weights.parent, [weights.name], network, threshold)


def _changed_fields(run: Run, plan: StoredPlan) -> dict[str, Any]:
    """The model's own values of those fields of its plan that an evaluation changes."""
    saved = plan.load(run.model_dir).identity()
    return {name: saved[name] for name, value in plan.identity().items() if value != saved[name]}


def _check_rate(run: Run, plan: StoredPlan, rate_setting: str, threshold: Threshold | None) -> None:
    """An evaluation that is given another rate than its threshold's would not decide at that rate."""
    given = run.settings.get(rate_setting)
    if run.mode != "evaluate" or not given or rate_setting not in run.command.flags:
        return
    chosen_for = threshold.rate if threshold else None
    if not hasattr(plan, rate_setting):  # then it serves a score too, which is computed at the given rate
        if chosen_for not in (None, given):
            job_logger.warning("--%s alone sets no threshold. For that, add --choose_threshold true.", rate_setting)
    elif given != (chosen_for or getattr(plan, rate_setting)):
        raise SettingError(f"--{rate_setting} alone sets no threshold. Add --choose_threshold true, or leave it out.")


def _use_stored(run: Run, plan: StoredPlan, evaluator: Any, postprocessing: Any, rate_setting: str) -> None:
    given = run.settings.get("decision_threshold")
    if given is None and run.mode == "evaluate" and (changed := _changed_fields(run, plan)):
        logger.info("No threshold is used: the model's own is for another %s.", ", ".join(changed))
        given = False
    threshold = find_threshold(given, run.model, evaluator.module)
    _check_rate(run, plan, rate_setting, threshold)
    if threshold is not None:
        logger.info("Deciding by the threshold %.6g, %s.", threshold.value, threshold.origin())
    hand_out(threshold, [*attached(evaluator), *steps_of(postprocessing)])


def _check_choosing(run: Run, plan: StoredPlan, rate_setting: str, rate: Any, metric: ThresholdMetric | None) -> None:
    if not rate:
        raise SettingError(f"choose_threshold needs a {rate_setting} above 0, such as --{rate_setting} 0.01.")
    if run.model.is_ensemble:
        raise SettingError("choose_threshold stores a threshold with one model's weights. Give one fold as model_dir.")
    if metric is None:
        raise SettingError("choose_threshold needs the bundle's own metric. Keep it among the validation's metrics.")
    if run.settings.get("decision_threshold") is not None:
        raise SettingError("choose_threshold and decision_threshold exclude each other. Give one of them.")
    if run.settings.get("save_probabilities"):
        raise SettingError("choose_threshold writes no predictions. Give save_probabilities to a second evaluation.")
    for name, value in _changed_fields(run, plan).items():
        raise SettingError(
            f"Inference takes the model's own {name}, {value}, so a threshold must be chosen with that. Leave out "
            f"{name} or choose_threshold."
        )


def attach_thresholds(run: Run, plan: StoredPlan, evaluator: Any, postprocessing: Any) -> None:
    """Have the evaluator of a task that decides choose and store a threshold, or else use the stored one."""
    if (name := run.task.rate_setting) is None:
        return
    if run.mode != "train" and not run.settings.get("choose_threshold"):
        _use_stored(run, plan, evaluator, postprocessing, name)
        return
    metric = next((part for part in attached(evaluator) if isinstance(part, ThresholdMetric)), None)
    given = run.settings.get(name)
    if run.mode == "train":
        rate = getattr(plan, name, given)
    else:
        rate = getattr(plan, name, None) if given is None else given
        _check_choosing(run, plan, name, rate, metric)
    if rate and metric is not None:
        metric.rate = settings.number(name, rate, 0, 1)
        _ThresholdSaver(run, metric).attach(evaluator)
