"""A MONAI bundle's config, read as data: no expression is evaluated, and no name is imported."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from monai.bundle import ConfigParser

from monai_ext.errors import DataError

_REFERENCE = re.compile(r"(?:\$?@|%)([\w#:]+)")
_SUM = re.compile(r"\$\s*@[\w#:]+(\s*\+\s*@[\w#:]+)+\s*")
_NOTES = ("_desc_", "_requires_", "_disabled_")
_MOST_REFERENCES = 50  # in a row; more are taken for a circle


def is_open(value: Any) -> bool:
    """Whether a resolved value still holds an expression, a dead reference or a component."""
    if isinstance(value, dict):
        return "_target_" in value or is_open(list(value.values()))
    if isinstance(value, list):
        return any(map(is_open, value))
    return isinstance(value, str) and value.startswith(("$", "@", "%"))


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


class Component(NamedTuple):
    """A class and its arguments. One of MONAI's has its bare `name`; an expression has its own text for one."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, value: Any) -> Component:
        """From a resolved value of a config."""
        if not isinstance(value, dict) or "_target_" not in value:
            return cls(str(value), {})
        name = str(value["_target_"])
        if name.startswith("monai."):
            name = name.rpartition(".")[2]
        name = re.sub(r"^([A-Za-z]+)(D|Dict)$", r"\1d", name)  # MONAI's aliases of a dictionary transform
        arguments = {key: item for key, item in value.items() if key not in ("_target_", *_NOTES)}
        switch = value.get("_disabled_")
        if is_open(switch):
            return cls(f"{name}, which {switch} may disable", arguments)
        return cls(name, arguments)

    @property
    def keys(self) -> list[Any]:
        """The entries that a dictionary transform works on."""
        keys = self.arguments.get("keys", [])
        return keys if isinstance(keys, list) else [keys]

    def may_change(self, key: str) -> bool:
        """False only for a transform that names other entries than `key`."""
        return not self.keys or is_open(self.keys) or key in (*self.keys, self.arguments.get("name"))

    def options(self) -> dict[str, Any]:
        """A transform's arguments, without those that choose its entries."""
        return {name: value for name, value in self.arguments.items() if name not in ("keys", "allow_missing_keys")}


def chained(value: Any) -> Iterator[Component]:
    """The enabled transforms in a resolved value, through any lists and `Compose`."""
    if isinstance(value, list):
        for item in value:
            yield from chained(item)
    elif isinstance(value, dict) and str(value.get("_disabled_")).strip().lower() in ("true", "1"):
        return
    elif Component.of(value).name == "Compose":
        yield from chained(value.get("transforms"))
    elif value is not None:
        yield Component.of(value)


class BundleConfig:
    """The ids in the JSON or YAML file at `path`.

    References, literals and sums of lists, as in `$@first + @second`, are resolved. Other expressions stay text.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._content = ConfigParser.load_config_file(path)
        except Exception as error:  # that of json or of yaml, or the lack of yaml
            raise DataError(f"{path} cannot be read: {error}. Correct it there.") from error

    def first(self, *names: str) -> Any:
        """The value of the first of these ids that the config has; None if it has none."""
        values = (self._lookup(name, 0) for name in names)
        return next((value for value in values if value is not None), None)

    def _lookup(self, name: str, depth: int) -> Any:
        if depth > _MOST_REFERENCES:
            raise DataError(f"{self.path} has a circle of references through {name}. Correct it there.")
        value = self._content
        parts = name.replace("::", "#").split("#")
        for count, part in enumerate(parts):
            if isinstance(value, str):
                value = self._resolved(value, "::".join(parts[:count]), depth)
            if isinstance(value, list):
                value = {str(number): item for number, item in enumerate(value)}
            if not isinstance(value, dict) or part not in value:
                return None
            value = value[part]
        return self._resolved(value, "::".join(parts), depth)

    def _resolved(self, value: Any, place: str, depth: int) -> Any:
        if isinstance(value, dict):
            return {key: self._resolved(item, f"{place}::{key}", depth) for key, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item, f"{place}::{number}", depth) for number, item in enumerate(value)]
        if not is_open(value):
            return value
        try:
            text = ConfigParser.resolve_relative_ids(place, value)
        except ValueError:  # it leads out of the config
            return value
        if reference := _REFERENCE.fullmatch(text):
            return self._referred(reference[1], value, depth)
        if _SUM.fullmatch(text):
            terms = [self._lookup(name, depth + 1) for name in _REFERENCE.findall(text)]
            if all(isinstance(term, list) for term in terms):
                return [item for term in terms for item in term]
        try:
            return _as_lists(ast.literal_eval(text[1:]))
        except (ValueError, SyntaxError, TypeError):
            return value

    def _referred(self, name: str, written: str, depth: int) -> Any:
        """An id's value, or the reference as it is `written` if that leads nowhere."""
        value = self._lookup(name, depth + 1)
        if value is None and name not in self._content:
            return written
        return value
