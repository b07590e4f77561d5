"""`models/thresholds.json`: the thresholds that were chosen for a run's weights, and putting them to use."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from torch import nn

from monai_ext.engines.parts import attached
from monai_ext.errors import DataError, SettingError
from monai_ext.handlers.reading import has_new_best
from monai_ext.metrics.thresholds import Threshold, ThresholdMetric
from monai_ext.utils import settings
from monai_ext.utils.files import read_json, write_json
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.plan import StoredPlan, steps_of
from monai_ext.workflow.run import Run

THRESHOLDS_FILE = "thresholds.json"

logger = logging.getLogger(__name__)


def weights_digest(network: nn.Module) -> str:
    """Of the values alone, so that neither the file's name and format nor the device counts."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _read(folder: Path) -> dict[str, tuple[str, Threshold]]:
    """By the name of a weights file, its digest and its threshold."""
    path, entries = folder / THRESHOLDS_FILE, {}
    content = read_json(path) if path.is_file() else {}
    try:
        for name, entry in content.items():
            rate = None if entry["rate"] is None else settings.positive("rate", entry["rate"])
            value, count = settings.number("value", entry["value"]), int(entry["negatives"])
            entries[name] = entry["weights_digest"], Threshold(value, rate, count)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not as it was written ({error}). Restore it, or remove it.") from error
    return entries


def store_threshold(folder: Path, names: Sequence[str], network: nn.Module, threshold: Threshold | None) -> None:
    """Enter the threshold of the `network`, whose weights have these file `names`. None removes it."""
    entries, digest = _read(folder), weights_digest(network)
    for name in {*names, *(name for name, (other, _) in entries.items() if other == digest)}:
        entries.pop(name, None)
        entries |= {} if threshold is None else {name: (digest, threshold)}
    content = {name: {**one._asdict(), "weights_digest": key} for name, (key, one) in sorted(entries.items())}
    if content or (folder / THRESHOLDS_FILE).exists():
        write_json(folder / THRESHOLDS_FILE, content)


def find_threshold(given: Any, folders: Iterable[Path], network: nn.Module, plan: StoredPlan) -> Threshold | None:
    """The threshold to decide by.

    Args:
        given: the setting `decision_threshold`: a number, false for none, or None for the stored one.
        folders: where that may be stored, that of the weights first.
        network: with its weights.
        plan: its plan.
    """
    if (given := settings.literal(given)) is not None:
        return None if given is False else Threshold(settings.number("decision_threshold", given, -1, 1))
    folders = list(dict.fromkeys(folders))
    entries = [entry for folder in folders for entry in _read(folder).values()]
    digest = weights_digest(network) if entries else None
    threshold = next((threshold for other, threshold in entries if other == digest), None)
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
    def __init__(self, run: Run, metric: ThresholdMetric) -> None:
        self.run, self.metric, self._said = run, metric, ""

    def __call__(self, evaluator: Any) -> None:
        run, threshold = self.run, self.metric.threshold
        lack = "No threshold can be chosen, since there is no negative to choose on, or a score is NaN."
        if (doubt := lack if threshold is None else threshold.shortfall()) and doubt != self._said:
            job_logger.warning(doubt)
            self._said = doubt
        if run.mode == "train":  # the last epoch is always validated, so the latest weights become the final ones
            folder, names = run.model_dir, ["model_final.pt", *["model.pt"] * has_new_best(evaluator)]
            store_threshold(folder, names, evaluator.module, threshold)
        elif threshold is not None:
            folder, name = run.weights[0].parent, run.weights[0].name
            if earlier := _read(folder).get(name):
                job_logger.warning("This replaces the threshold %r, %s.", earlier[1].value, earlier[1].origin())
            store_threshold(folder, [name], evaluator.module, threshold)
            logger.info(
                "Stored the threshold %.6g in %s, %s.", threshold.value, folder / THRESHOLDS_FILE, threshold.origin()
            )


def _mention_unused_rate(run: Run, name: str, threshold: Threshold | None) -> None:
    if name in run.config.flags and threshold is not None and run.settings[name] != threshold.rate:
        job_logger.warning("--%s does not move the stored threshold. For that, add --choose_threshold true.", name)


def attach_thresholds(run: Run, plan: StoredPlan, evaluator: Any, postprocessing: Any) -> None:
    """Have the evaluator of a task that decides choose and store a threshold, or else use the stored one."""
    if (name := run.task.rate_setting) is None:
        return
    parts, given = list(attached(evaluator)), run.settings.get("decision_threshold")
    if run.mode != "train" and not run.settings.get("choose_threshold"):
        folders = [*(path.parent for path in run.weights), run.model_dir]
        if (threshold := find_threshold(given, folders, evaluator.module, plan)) is not None:
            logger.info("Deciding by the threshold %.6g, %s.", threshold.value, threshold.origin())
        if run.mode == "evaluate":
            _mention_unused_rate(run, name, threshold)
        hand_out(threshold, [*parts, *steps_of(postprocessing)])
        return
    values: Mapping[str, Any] = vars(plan)
    rate = values.get(name, run.settings[name]) if run.mode == "train" else run.settings[name] or values.get(name)
    metric = next((part for part in parts if isinstance(part, ThresholdMetric)), None)
    if run.mode == "evaluate" and (not rate or metric is None or given is not None):
        raise SettingError(f"choose_threshold needs a {name} above 0, the bundle's metric, and no decision_threshold.")
    if rate and metric is not None:
        metric.rate = settings.number(name, rate, 0, 1)
        if evaluator.state.rank == 0:
            evaluator.add_event_handler(Events.COMPLETED, _ThresholdSaver(run, metric))
