"""What a network takes and gives: its prediction, safe from an overflow, and the check of its shapes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.errors import SettingError

logger = logging.getLogger(__name__)


def first_output(output: Any) -> Any:
    """Of a network's several outputs, the first is its prediction."""
    if isinstance(output, Mapping):
        output = list(output.values())
    return first_output(output[0]) if isinstance(output, list | tuple) else output


@functools.cache
def _mention_overflow() -> None:
    logger.info("Where the network overflows fp16, it is run again in float32. With amp false, it runs once.")


def without_overflow(output: Any, run_again: Callable[[], Any]) -> Any:
    """A network's `output`; or, if fp16's autocast has left its prediction not finite, that in float32.

    Weights that were trained in another type may give values above 65,504, and NaN would pass for background.
    """
    prediction = first_output(output)
    if not isinstance(prediction, torch.Tensor) or prediction.is_meta:
        return output
    kind = prediction.device.type
    is_fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
    if not is_fp16 or prediction.sum(dtype=torch.float32).isfinite():
        return output
    _mention_overflow()
    with torch.autocast(kind, enabled=False):
        return run_again()


def _overflow_hook(network: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    return output if network.training else without_overflow(output, lambda: network.forward(*args, **kwargs))


class _FirstOutputHook:
    def __init__(self, in_training: bool) -> None:
        self.in_training = in_training

    def __call__(self, network: nn.Module, _: Any, output: Any) -> Any:
        return first_output(output) if self.in_training or not network.training else None


def keep_first_output(network: nn.Module, in_training: bool = True) -> None:
    """Make the network give only its `first_output`: in evaluation, `without_overflow`, and `in_training` too."""
    network.register_forward_hook(_overflow_hook, prepend=True, with_kwargs=True)  # the network's own hooks follow it
    network.register_forward_hook(_FirstOutputHook(in_training))


def is_hooked(network: nn.Module) -> bool:
    """Whether any of its layers has a `forward` of its own, or a hook that `keep_first_output` did not put there."""
    for layer in network.modules():
        hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        are_ours = all(hook is _overflow_hook or isinstance(hook, _FirstOutputHook) for hook in hooks)
        if "forward" in vars(layer) or not are_ours:
            return True
    return False


def check_shapes(network: nn.Module, takes: Sequence[int], gives: Sequence[int], advice: str) -> None:
    """Say what is wrong, with some `advice`, unless the network turns a sample of the shape `takes` into `gives`."""
    training = network.training
    try:
        with torch.no_grad():
            sample = torch.zeros(1, *takes, device=next(network.parameters(), torch.empty(0)).device)
            shape: Any = tuple(first_output(network.eval()(sample)).shape)
    except (RuntimeError, ValueError, AttributeError) as error:
        shape = f"the error: {str(error).splitlines()[0]}"
    network.train(training)
    if shape != (1, *gives):
        raise SettingError(f"The network must turn {(1, *takes)} into {(1, *gives)}, but gives {shape}\n{advice}")
