"""What makes a run this run: the settings that must not change when it is resumed."""

from __future__ import annotations

import functools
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


def loss_identity(loss: Any) -> dict[str, Any]:
    """Its name, and the plain settings of a loss of torch's or MONAI's."""
    loss = unwrap(loss) if isinstance(loss, torch.nn.Module) else loss
    loss = loss.func if isinstance(loss, functools.partial) else loss
    identity: dict[str, Any] = {"loss_function": getattr(loss, "__name__", type(loss).__name__)}
    parts = loss.named_modules(prefix="loss_function") if isinstance(loss, torch.nn.Module) else ()
    for path, part in parts:
        if isinstance(part, _Loss) and type(part).__module__.startswith(("torch.", "monai.")):
            plain = {name: value for name, value in vars(part).items() if type(value) in (bool, int, float, str)}
            identity |= {f"{path}.{name}": value for name, value in plain.items() if name != "training"}
    return identity
