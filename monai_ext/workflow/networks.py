"""Building a network from the name and arguments that a plan records."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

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
