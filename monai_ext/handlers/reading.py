"""Reading numbers off an engine's state."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch


def _step_output(engine: Any) -> dict[Any, Any]:
    output = engine.state.output
    output = output[0] if isinstance(output, list) and output else output
    return output if isinstance(output, dict) else {"loss": output}


def _as_number(loss: Any) -> float:
    if isinstance(loss, torch.Tensor):
        return loss.detach().mean().item()
    return float(loss) if isinstance(loss, numbers.Real) else math.nan


def latest_loss(engine: Any) -> float:
    """The loss of the step just made, decollated or not; NaN if the output has none."""
    return _as_number(_step_output(engine).get("loss"))


def further_losses(engine: Any) -> dict[str, float]:
    """That step's scalars named `loss_...`: the terms of its loss, and its companions' losses."""
    named = {name: value for name, value in _step_output(engine).items() if str(name).startswith("loss_")}
    return {name: _as_number(value) for name, value in named.items() if not getattr(value, "ndim", 0)}


def scalar_metrics(engine: Any) -> dict[str, float]:
    """The engine's metrics that are single numbers."""
    metrics = [(name, v.item() if getattr(v, "shape", None) == () else v) for name, v in engine.state.metrics.items()]
    return {name: float(v) for name, v in metrics if isinstance(v, numbers.Real) and not isinstance(v, bool)}


def has_new_best(engine: Any) -> bool:
    """Whether the evaluation that just ended set the best key metric."""
    state = engine.state
    if state.key_metric_name is None:
        return True
    score = state.metrics[state.key_metric_name]
    return bool(state.best_metric_epoch == state.epoch and (score == state.best_metric or score != score))
