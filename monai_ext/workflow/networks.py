"""Building a network from the name and arguments that a plan records, and checking that it fits."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.networks import nets
from torch import nn

from monai_ext.errors import SettingError
from monai_ext.utils.arguments import check_arguments


def build_network(
    name: str, arguments: Mapping[str, Any], derived: Mapping[str, Any], own: Sequence[type[nn.Module]] = ()
) -> nn.Module:
    """Build a class of `monai.networks.nets`, or one of `own`. A plan is data, so it can name nothing else.

    Args:
        name: the class.
        arguments: for its constructor.
        derived: arguments that follow from the data, each passed if the class takes it.
        own: further classes.
    """
    known = {key: kind for key, kind in vars(nets).items() if inspect.isclass(kind) and issubclass(kind, nn.Module)}
    known |= {kind.__name__: kind for kind in own}
    if not isinstance(name, str) or name not in known:
        near = difflib.get_close_matches(str(name), {kind.__name__ for kind in known.values()} & set(known), n=3)
        raise SettingError(
            f"network_name must be {''.join(kind.__name__ + ' or ' for kind in own)}a class in monai.networks.nets"
            f"{', such as ' + ', '.join(near) if near else ''}; got {name!r}. For a network of your own, replace "
            "network_def."
        )
    check_arguments("network_args", known[name], arguments, "Or choose another network.")
    taken = inspect.signature(known[name]).parameters
    try:
        return known[name](**{**{key: value for key, value in derived.items() if key in taken}, **arguments})
    except (TypeError, ValueError, ImportError) as error:
        raise SettingError(f"{name} cannot be built with network_args {dict(arguments)}: {error}") from error


def is_stock(part: Any) -> bool:
    """Whether its class is torch's, MONAI's or ours, and not the user's own."""
    return type(part).__module__.startswith(("torch.", "monai.", "monai_ext."))


def first_output(output: Any) -> Any:
    """Of a network's several outputs, the first is its prediction."""
    if isinstance(output, Mapping | list | tuple):
        return first_output(next(iter(output.values() if isinstance(output, Mapping) else output)))
    return output


def keep_first_output(network: nn.Module, in_training: bool = True) -> None:
    """Make the network give only its `first_output`: in evaluation, and `in_training` too."""
    network.register_forward_hook(
        lambda own, _, output: first_output(output) if in_training or not own.training else None
    )


def check_network(network: nn.Module, takes: Sequence[int], gives: Sequence[int], advice: str) -> nn.Module:
    """Return the network if it turns a sample of the shape `takes` into `gives`, and say what is wrong otherwise."""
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
    return network
