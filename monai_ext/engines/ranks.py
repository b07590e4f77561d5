"""Making stock metrics and handlers behave among several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from ignite.metrics import Metric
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


def include_idle_ranks(engine: Any, idle: bool) -> None:
    """Prepare the engine's metrics for `compute` when some ranks have seen no case.

    On such a rank MONAI's metrics would skip their collective, and Ignite's would enter theirs with the wrong shapes.
    """
    world, device = engine.world, engine.state.device
    for metric in dict.fromkeys(item for item in attached(engine) if isinstance(item, Metric)):
        part = MetricState(metric)
        if isinstance(part.owner, Cumulative):
            stacks = [torch.stack(buffer) for buffer in part.owner._buffers or ()]
            ranks = [stacks for stacks in decode(world.gather(encode(stacks, "metric")), device) if stacks]
            part.owner._synced_tensors = [torch.cat(pieces) for pieces in zip(*ranks, strict=True)]
            part.owner._synced = True
        elif not getattr(metric, "allows_idle_ranks", False):
            modes = {key: getattr(metric, key) for key in ("_type", "_num_classes") if hasattr(metric, key)}
            shapes, modes = decode(world.broadcast(encode([part.state_dict(), modes], "metric")), device)
            if idle:
                part.load_state_dict({**{key: _emptied(value) for key, value in shapes.items()}, **modes})
