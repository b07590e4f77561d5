"""Checks for single settings. They also undo the command line's habit of passing `false` and `null` as text."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

from monai_ext.errors import SettingError

_WORDS = {"null": None, "none": None, "true": True, "false": False}


def literal(value: Any) -> Any:
    """Turn the words null, none, true and false, in any case, into their values."""
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a boolean."""
    value = literal(value)
    if value is None or value in (0, 1):
        return bool(value)
    raise SettingError(f"{name} must be true or false, got {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a whole number of at least `minimum`."""
    if not _is_number(value) or value != int(value) or value < minimum:
        raise SettingError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite number within the closed bounds."""
    if not _is_number(value) or not minimum <= value <= maximum:
        bounds = f" from {minimum:g} to {maximum:g}" if maximum < math.inf else f" of at least {minimum:g}"
        raise SettingError(f"{name} must be a number{bounds if minimum > -math.inf else ''}, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a finite number above zero."""
    if not _is_number(value) or value <= 0:
        raise SettingError(f"{name} must be a number above 0 and below infinity, got {value!r}.")
    return float(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    """Return the option that `value` names, whatever its case."""
    for option in options:
        if value == option or (isinstance(value, str) and value.lower() == str(option).lower()):
            return option
    raise SettingError(f"{name} must be one of {', '.join(map(str, options))}; got {value!r}.")


def per_axis(name: str, value: Any, axes: int) -> list[Any]:
    """Return one value per axis, from a single value or a list of that many."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * axes
    if len(value) != axes:
        raise SettingError(f"{name} must be one value or a list of {axes}, got {list(value)}.")
    return list(value)


def each_axis(check: Callable[[str, Any], Any], name: str, value: Any, axes: int) -> list[Any]:
    """Return `per_axis`, with each value as `check` returns it."""
    return [check(name, one) for one in per_axis(name, value, axes)]


def duration(name: str, value: Any) -> float:
    """Return seconds, from a number of seconds or from text of the form HH:MM:SS."""
    if not isinstance(value, str):
        return positive(name, value)
    parts = value.split(":")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts):
        raise SettingError(f"{name} must be a number of seconds or HH:MM:SS, got {value!r}.")
    return positive(name, int(parts[0]) * 3600 + int(parts[1]) * 60 + int(parts[2]))
