"""Telling a mistyped name from those that are known, such as the arguments of a class."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from monai_ext.errors import SettingError


def _likeness(name: str, known: str) -> float:
    if "_" in known and name == "".join(word[:1] for word in known.split("_")):  # as lr for learning_rate
        return 1.0
    whole = difflib.SequenceMatcher(None, name.lower(), known.lower()).ratio()
    last = difflib.SequenceMatcher(None, name.lower(), known.lower().rpartition("#")[2]).ratio()
    return max(whole, 0.9 * last)


def nearest(name: str, known: Iterable[str]) -> str:
    """The `known` name that is most like `name`, as a whole or after its last `#`; empty if none is known."""
    return max(known, key=lambda other: _likeness(name, other), default="")


def named_arguments(function: Callable[..., Any]) -> list[str]:
    """The arguments of a class or function that can be given by name."""
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def takes_any_argument(function: Callable[..., Any]) -> bool:
    """Whether it has `**kwargs`, or does not tell what it takes."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(one.kind is one.VAR_KEYWORD for one in parameters)


def check_arguments(setting: str, kind: Callable[..., Any], given: Iterable[str], advice: str = "") -> None:
    """Refuse the first of the `given` names that the class `kind` does not take.

    Args:
        setting: where the user wrote them.
        kind: the class.
        given: the names.
        advice: ends the message.
    """
    if takes_any_argument(kind):
        return
    known = named_arguments(kind)
    for name in given:
        if name not in known:
            raise SettingError(
                f"{setting} has {name}, which {kind.__name__} does not take. The nearest is "
                f"{nearest(str(name), known)}, of {', '.join(known)}. {advice}".rstrip()
            )
