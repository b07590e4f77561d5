"""What makes a run this run: the settings that must not change when it is resumed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from monai.utils import ensure_tuple
from torch.nn.modules.loss import _Loss

from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.errors import ResumeError
from monai_ext.utils.files import PathLike
from monai_ext.utils.weights import unwrap

_NO_HYPERPARAMETERS = ("lr", "foreach", "fused", "capturable", "differentiable")  # lr has an entry of its own
_MAX_WEIGHTS = 4096  # a larger tensor is no weight for each class


def check_identity(saved: Mapping[str, Any], identity: Mapping[str, Any], folder: PathLike) -> None:
    """Refuse to continue a run under settings that would make it another run."""
    changes = [
        f"  {name}: was {saved[name]}, now {value}"
        for name, value in identity.items()
        if saved.get(name, value) != value
    ]
    if changes:
        raise ResumeError(
            "\n".join([f"The run in {folder} cannot be continued, because these differ:", *changes])
            + "\nTo continue it, restore them. To start afresh, choose another output_dir (checkpoint_dir in a script)."
            f"\nTo fine-tune, do that and add --init_weights {CheckpointFolder(folder).newest} "
            "(monai_ext.engines.load_weights in a script). Nothing was changed."
        )


def optimizer_identity(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its kind and hyperparameters, which the saved ones would replace unseen."""
    identity: dict[str, Any] = {"optimizer": type(optimizer).__name__}
    if "lr" in optimizer.defaults:
        identity["learning_rate"] = float(optimizer.defaults["lr"])
    for name, value in optimizer.defaults.items():
        if name not in _NO_HYPERPARAMETERS and all(isinstance(v, int | float) for v in ensure_tuple(value)):
            identity[f"the optimizer's {name}"] = ", ".join(str(float(v)) for v in ensure_tuple(value))
    return identity


def _described(value: Any) -> Any:
    """A loss's setting as plain data, or None if it is of another kind."""
    if type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor) and value.numel() <= _MAX_WEIGHTS and not value.requires_grad:
        numbers = [f"{number:.6g}" for number in value.flatten().tolist()]
        return ", ".join(numbers[:1] if len(set(numbers)) == 1 else numbers)  # MONAI repeats a single weight in use
    return value.__name__ if inspect.isroutine(value) else None


def loss_identity(loss: Any) -> dict[str, Any]:
    """Its name, and its settings if it is a `partial` or of torch's or MONAI's."""
    loss = unwrap(loss) if isinstance(loss, torch.nn.Module) else loss
    settings: dict[str, Any] = {}
    if isinstance(loss, functools.partial):
        settings = {f"loss_function.{name}": value for name, value in loss.keywords.items()}
        loss = loss.func
    parts = loss.named_modules(prefix="loss_function") if isinstance(loss, torch.nn.Module) else ()
    for path, part in parts:
        if isinstance(part, _Loss) and type(part).__module__.startswith(("torch.", "monai.")):
            own = vars(part) | part._buffers
            settings |= {f"{path}.{name}": value for name, value in own.items() if name != "training"}
    described = {name: "None" if value is None else _described(value) for name, value in settings.items()}
    identity = {name: value for name, value in described.items() if value is not None}
    return {"loss_function": getattr(loss, "__name__", type(loss).__name__), **identity}
