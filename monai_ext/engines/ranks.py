"""Making stock metrics and handlers behave among several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from ignite.metrics import EpochMetric, Metric
from monai.handlers import MLFlowHandler, TensorBoardHandler
from monai.metrics import Cumulative
from monai.utils import ensure_tuple

from monai_ext.engines.checkpoint import decode, encode
from monai_ext.engines.parts import MetricState, attached

_WRITE_ON_EVERY_RANK = (TensorBoardHandler, MLFlowHandler)


def attach_all(
    engine: Any, key_metric: dict[str, Metric] | None, metrics: dict[str, Metric] | None, handlers: Sequence[Any] | None
) -> None:
    """Attach metrics and handlers as MONAI does, but leave to rank 0 the stock writers that ignore rank."""
    if key_metric is not None:
        engine._register_metrics(key_metric, metrics)
    for handler in () if handlers is None else ensure_tuple(handlers):
        if engine.world.rank == 0 or not isinstance(handler, _WRITE_ON_EVERY_RANK):
            handler.attach(engine)


def _emptied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.zeros_like(value)
    if isinstance(value, list):
        return [item[:0] for item in value[:1] if isinstance(item, torch.Tensor) and item.ndim]
    return type(value)(0) if type(value) in (int, float) else value


def _pooled(engine: Any, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """Join each of this rank's tensors with the other ranks', in rank order. An idle rank has none."""
    ranks = decode(engine.world.gather(encode(pieces, "metric")), engine.state.device)
    return [torch.cat(column) for column in zip(*filter(None, ranks), strict=True)]


def even_out_metrics(engine: Any, idle_ranks: int) -> None:
    """Prepare the engine's metrics for `compute` when ranks have seen different numbers of cases, or none.

    Ignite's `EpochMetric` gathers equal shares only. On an idle rank MONAI's metrics would skip their collective, and
    Ignite's others would enter theirs with the wrong shapes.
    """
    for metric in dict.fromkeys(item for item in attached(engine) if isinstance(item, Metric)):
        part = MetricState(metric)
        if isinstance(metric, EpochMetric):
            own = [torch.cat(side) for side in (metric._predictions, metric._targets) if side]
            pred, target = (side.to(metric._device) for side in _pooled(engine, own))
            metric._predictions, metric._targets, metric._result = [pred], [target], metric.compute_fn(pred, target)
        elif idle_ranks and isinstance(part.owner, Cumulative):
            part.owner._synced_tensors = list(
                _pooled(engine, [torch.stack(rows) for rows in part.owner._buffers or ()])
            )
            part.owner._synced = True
        elif idle_ranks and not getattr(type(metric), "allows_idle_ranks", False):
            modes = {key: value for key, value in vars(metric).items() if key in ("_type", "_num_classes")}
            first = engine.world.broadcast(encode([part.state_dict(), modes], "metric"))
            if engine.state.epoch_length == 0:
                shapes, modes = decode(first, engine.state.device)
                part.load_state_dict({**{key: _emptied(value) for key, value in shapes.items()}, **modes})
