"""Further networks that a trainer trains in the same steps, each with its own optimizer and loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from ignite.utils import apply_to_tensor
from torch import nn

from monai_ext.engines import parallel
from monai_ext.engines.update import LOSS, named_losses, refuse_closure
from monai_ext.errors import SettingError
from monai_ext.runtime import World
from monai_ext.utils import settings
from monai_ext.utils.weights import unwrap


class Companion:
    """A network that learns beside the trainer's own, such as a discriminator.

    Each loss may call any of the networks, and gives gradients only to its own optimizer's parameters. A companion's
    sees the prediction detached. All gradients of a step are taken at the same weights.

    Args:
        name: in checkpoints, and in the logs as `loss_<name>`.
        network: bare. The trainer moves it to the device, and keeps it alike on all ranks.
        optimizer: of parameters that no other optimizer has.
        loss_function: called with the network and a dictionary of the batch's `image`, `label` and `pred`. It gives a
            tensor, or named terms that are added up.
        max_grad_norm: clip its gradients to this total norm.
    """

    def __init__(
        self,
        name: str,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[[nn.Module, dict[str, Any]], Any],
        max_grad_norm: float | None = None,
    ) -> None:
        refuse_closure(optimizer)
        self.name = name
        self.network = unwrap(network)
        self.optimizer = optimizer
        self.loss_function = loss_function
        max_grad_norm = settings.literal(max_grad_norm)
        self.max_grad_norm = None if max_grad_norm is None else settings.positive("max_grad_norm", max_grad_norm)

    def place(self, device: torch.device, channels_last: bool, world: World) -> None:
        """Move the network and the loss to `device`, and give all ranks of `world` the weights of rank 0."""
        world.broadcast_tensors(parallel.place(self.network, device, channels_last).parameters())
        if isinstance(self.loss_function, nn.Module):
            self.loss_function.to(device)

    def losses(self, output: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By their names in the logs, for the `output` of a step."""
        batch = {**output, "pred": apply_to_tensor(output["pred"], torch.Tensor.detach)}
        return named_losses(self.loss_function(self.network, batch), f"{LOSS}_{self.name}")


def check_companions(companions: Sequence[Companion], optimizer: torch.optim.Optimizer) -> None:
    """Refuse names that repeat, and parameters that two optimizers would step."""
    names = [companion.name for companion in companions]
    if len(set(names)) < len(names):
        raise SettingError(f"The companions are named {names}. Give each a name of its own.")
    taken = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for companion in companions:
        own = {id(parameter) for group in companion.optimizer.param_groups for parameter in group["params"]}
        if own & taken:
            raise SettingError(f"The optimizer of {companion.name} shares parameters with another. Give each to one.")
        taken |= own


def begin_window(companions: Sequence[Companion], world: World) -> None:
    """Do what DDP does for the trainer's own network: all ranks go on from the buffers of rank 0."""
    for companion in companions:
        companion.network.train()
        world.broadcast_tensors(companion.network.buffers())
