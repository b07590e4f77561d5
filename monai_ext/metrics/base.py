"""The base of metrics that keep a row for each case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric

from monai_ext.runtime import World, current_world


def column(data: Any, key: str) -> Any:
    """The values under `key` of a batch, collated or decollated; None if it has none."""
    if isinstance(data, Mapping):
        return data.get(key)
    if isinstance(data, list) and data and all(isinstance(item, Mapping) and key in item for item in data):
        return [item[key] for item in data]
    return None


def pred_and_label(output: Any) -> tuple[Any, Any]:
    """Pick the prediction and the truth from a MONAI engine's output; a pair is taken as it is."""
    pred = column(output, "pred")
    return output if pred is None else (pred, column(output, "label"))


def mean_of_known(values: Any) -> np.ndarray:
    """The mean over the first axis without NaNs; NaN, and no warning, where nothing else is left."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.count_nonzero(~np.isnan(values), axis=0)


class CaseMetric(Metric):
    """Scores each case by itself and pools the cases of all ranks, so the number of ranks does not matter.

    `compute` returns a flat dictionary, which goes into `engine.state.metrics`. The name that the metric is attached
    under gets the `headline` score. Cases are named by the batch's `name` or `filename`.

    Args:
        output_transform: picks (prediction, truth) for `measure` from the engine's output.

    Attributes:
        scores: the latest result of `compute`.
    """

    headline: str
    allows_idle_ranks = True
    _state_dict_all_req_keys = ("_records", "_names")

    def __init__(self, output_transform: Callable[[Any], Any] = pred_and_label) -> None:
        self.scores: dict[str, Any] = {}
        self._world: World | None = None
        self._batch: Any = None
        self._output: Any = None
        self._pooled: tuple[list[str], np.ndarray] = [], np.empty(0)
        super().__init__(output_transform)

    def measure(self, pred: Any, label: Any, batch: Any) -> torch.Tensor:
        """Return a tensor with one record of numbers per case. `batch` is the engine's, or None."""
        raise NotImplementedError

    def case_scores(self, records: np.ndarray) -> dict[str, np.ndarray]:
        """Turn the records of all cases into columns of scores."""
        raise NotImplementedError

    def summarize(self, names: list[str], records: np.ndarray) -> dict[str, Any]:
        """Turn the records of all cases into the result; by default each column's mean."""
        return {key: float(mean_of_known(values)) for key, values in self.case_scores(records).items()}

    def reset(self) -> None:
        self._records: list[torch.Tensor] = []
        self._names: list[str | None] = []

    @torch.no_grad()
    def iteration_completed(self, engine: Engine) -> None:
        self._batch = engine.state.batch
        self._output = engine.state.output
        try:
            self.update(self._output_transform(engine.state.output))
        finally:
            self._batch = None
            self._output = None

    def update(self, output: Any) -> None:
        records = self.measure(output[0], output[1], self._batch)
        names = column(self._batch, "name") or column(self._batch, "filename") or []
        self._records.append(records)
        self._names += [str(name) for name in names] if len(names) == len(records) else [None] * len(records)

    def compute(self) -> dict[str, Any]:
        own = torch.cat(self._records).cpu().numpy() if self._records else None
        ranks = (self._world or current_world()).gather((self._names, own))
        if all(records is None for _, records in ranks):
            raise NotComputableError(f"{type(self).__name__} has seen no case.")
        names = [name for rank_names, _ in ranks for name in rank_names]
        self._pooled = (
            [str(number) if name is None else name for number, name in enumerate(names)],
            np.concatenate([records for _, records in ranks if records is not None]),
        )
        self.scores = self.summarize(*self._pooled)
        return self.scores

    def completed(self, engine: Engine, name: str) -> None:
        self._world = getattr(engine, "world", None)
        scores = self.compute()
        engine.state.metrics.update({**scores, name: scores.get(name, scores[self.headline])})

    def latest(self) -> list[dict[str, float]]:
        """The scores of each case of this rank's latest batch."""
        columns = self.case_scores(self._records[-1].cpu().numpy())
        return [dict(zip(columns, map(float, row), strict=True)) for row in zip(*columns.values(), strict=True)]

    def scores_of(self, cases: slice) -> dict[str, Any]:
        """The result for only some of the cases of the latest `compute`."""
        names, records = self._pooled
        return self.summarize(names[cases], records[cases])

    def rows(self) -> list[dict[str, Any]]:
        """One row of scores for each case of the latest `compute`, in data set order."""
        names, records = self._pooled
        columns = self.case_scores(records)
        return [{"case": name, **{key: float(v[i]) for key, v in columns.items()}} for i, name in enumerate(names)]
