"""A bundle's merged config, from which a model's parts are built and recorded."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigParser

from monai_ext.errors import find_ours
from monai_ext.models.stored_parts import PLANNED, describe

PLANNED_NETWORK = "$@plan.build_network()"
_WHOLE_REFERENCE = re.compile(r"@([\w#:]+)(?![\w#:.])")
_WIRING_MODULES = ("monai_ext.tasks.", "monai_ext.workflow.")
_WIRING_EXPRESSIONS = ("$@plan.", "$@runtime.", "$@schedule.")


def _is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


class Config:
    """The ids of a `parser`, as they are written and as they are built. Without one, it is empty."""

    def __init__(self, parser: ConfigParser | None = None) -> None:
        self.parser = ConfigParser() if parser is None else parser
        self.shared: dict[str, Any] = {}  # the objects that its copies take over, by their ids

    def __reduce__(self) -> Any:
        return type(self), ()  # a loader worker needs none of it

    def __contains__(self, name: str) -> bool:
        return name in self.parser

    @property
    def gives_network(self) -> bool:
        """Whether `network_def` is the user's own, and not the plan's."""
        return self.raw("network_def") not in (None, PLANNED_NETWORK)

    def raw(self, name: str = "") -> Any:
        """An id as it is written; by default the whole config."""
        return self.parser.get(name)

    def value(self, name: str, default: Any = None) -> Any:
        """An id as it is built."""
        try:
            return self.parser.get_parsed_content(name) if name in self else default
        except RuntimeError as error:  # MONAI's wrapping
            if ours := find_ours(error):
                raise ours from None
            raise

    def is_built(self, name: str) -> bool:
        return name in self.parser.ref_resolver.resolved_content

    def with_values(self, **values: Any) -> Config:
        """A copy in which nothing is built yet, and some ids are these objects."""
        parser = ConfigParser(copy.deepcopy(self.raw()))
        parser.locator = self.parser.locator  # whose search of MONAI is slow
        parser.update(self.shared | values)
        return Config(parser)

    def correct(self, name: str, value: Any) -> None:
        """Give an id another value, for the parts that are still to be built."""
        self.parser.ref_resolver.resolved_content[name] = value

    def build_again(self, name: str) -> None:
        """Forget the value of an id that follows from others."""
        resolver = self.parser.ref_resolver
        if str(self.raw(name)).startswith(("@", "$")):
            resolver.resolved_content.pop(name, None)
            resolver.items[name].update_config(self.raw(name))

    def refers_to(self, name: str) -> bool:
        """Whether an id is an argument of a component, or is referred to by itself or as part of a list."""
        name = name.replace("::", "#")
        text = json.dumps(self.raw(), default=str).replace("::", "#")
        if re.search(rf"@{re.escape(name)}(?!\w)", text):
            return True
        parent = name.rpartition("#")[0]
        if parent in ("", "train", "validate"):
            return False
        return parent.startswith("_meta_") or "_target_" in self.raw(parent) or self.refers_to(parent)

    def recipe(self, name: str) -> Any:
        """An id as plain data: a component as its class and arguments, and any other object as its `$` expression.

        A part that the bundle makes from its plan and settings is `PLANNED`, with the values that the user has written
        into it. So no recipe depends on what the wiring of a bundle is called.
        """
        raw = self.raw(name)
        value = self.value(name)
        if isinstance(raw, Mapping) and value is not None:
            return self._component(name, raw, value)
        if isinstance(raw, list):
            enabled = [n for n in range(len(raw)) if raw[n] is None or self.value(f"{name}#{n}") is not None]
            return [self.recipe(f"{name}#{number}") for number in enabled]
        if _is_plain(value):
            return json.loads(json.dumps(value))
        if not isinstance(raw, str):
            return f"${type(value).__name__}"
        if raw.startswith("@"):
            return self.recipe(raw[1:])
        if raw.startswith(_WIRING_EXPRESSIONS):
            return PLANNED
        return _WHOLE_REFERENCE.sub(self._spelled_out, raw)

    def _component(self, name: str, raw: Mapping[str, Any], value: Any) -> dict[str, Any]:
        keys = [key for key in raw if not str(key).startswith("_")]
        if "_target_" not in raw:
            return {key: self.recipe(f"{name}#{key}") for key in keys}
        target = str(raw["_target_"])
        kind = type(value)
        if target.startswith(("@", "$")) or target.rpartition(".")[2] == kind.__name__:
            target = f"{kind.__module__}.{kind.__name__}"
        if target.startswith(_WIRING_MODULES):
            return PLANNED | {key: raw[key] for key in keys if raw[key] != {} and "@" not in str(raw[key])}
        return {"_target_": target} | {key: self.recipe(f"{name}#{key}") for key in keys}

    def _spelled_out(self, reference: re.Match[str]) -> str:
        value = self.value(reference[1])
        is_a_part = _is_plain(value) or callable(value) or isinstance(value, list)
        return describe(self.recipe(reference[1])) if is_a_part and reference[1] != "max_epochs" else reference[0]
