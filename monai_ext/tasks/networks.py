"""Building a network from the name and arguments that a plan records."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

from monai.networks import nets
from torch import nn

from monai_ext.errors import SettingError


def build_network(name: str, arguments: Mapping[str, Any], derived: Mapping[str, Any]) -> nn.Module:
    """Build a class of `monai.networks.nets`. A plan is data, so it can name nothing else.

    Args:
        name: the class.
        arguments: for its constructor.
        derived: arguments that follow from the data, each passed if the class takes it.
    """
    known = {key: kind for key, kind in vars(nets).items() if inspect.isclass(kind) and issubclass(kind, nn.Module)}
    if name not in known:
        near = difflib.get_close_matches(str(name), {kind.__name__ for kind in known.values()} & set(known), n=3)
        raise SettingError(
            f"network_name must be a class in monai.networks.nets{', such as ' + ', '.join(near) if near else ''}; "
            f"got {name!r}. For a network of your own, replace network_def."
        )
    taken = inspect.signature(known[name]).parameters
    try:
        return known[name](**{**{key: value for key, value in derived.items() if key in taken}, **arguments})
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} cannot be built with network_args {dict(arguments)}: {error}") from error
