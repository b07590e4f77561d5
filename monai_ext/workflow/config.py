"""The bundle config that MONAI is building us from.

MONAI hands a component only its arguments, so the parser and the command's own values are taken from the call stack.
"""

from __future__ import annotations

import inspect
import itertools
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

from monai_ext.errors import SettingError
from monai_ext.utils.importing import find_class

_WHOLE_REFERENCE = re.compile(r"@([\w#:]+)(?![\w#:.])")
_STOCK = ("monai.", "monai_ext.", "torch.")
_HARMLESS_STOCK = re.compile(r"(monai|monai_ext)\.(networks|transforms)\.(?!io\.|.*\.Save)|torch\.nn\.")
_SIGNS = ("$", "@", "%")  # of an expression, a reference and a macro
_RELATIVE_ID = re.compile(r"(?<=[@%])(?=#|::)")


def _from_stack(module: str, variable: str) -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == f"monai.bundle.{module}" and variable in frame.f_locals:
            return frame.f_locals[variable]
        frame = frame.f_back
    return None


def exported_weights() -> str | None:
    """The `ckpt_file` of the export command that is running, if one is."""
    return _from_stack("scripts", "ckpt_file_")


def is_plain(value: Any) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def as_text(value: Any) -> Any:
    """Plain data in a form that MONAI's config parser does not evaluate.

    A space goes before a string that starts with `$`, `@` or `%`, before the key `_target_`, and into `@#` and `%#`.
    """
    if isinstance(value, Mapping):
        return {f" {key}" if key == "_target_" else key: as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _RELATIVE_ID.sub(" ", value)
    return f" {text}" if text.startswith(_SIGNS) else text


def as_typed(name: str, value: Any) -> Any:
    """A path as the command gives it.

    Fire cuts `run#2` at the `#`, and reads `2024_01_16` as a number. MONAI turns any `#` that reaches it into `::`.
    """
    given = (_from_stack("scripts", "override") or {}).get(name)
    if "#" in str(given) and str(given).replace("#", "::") == str(value):
        return given
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    typed = [text for flag, text in itertools.pairwise(words) if flag.replace("-", "_") == f"__{name}"]
    if not typed or typed[-1].startswith(("'", '"', "[")) or not isinstance(value, str | int | float):
        return value
    return typed[-1] if DefaultParseValue(typed[-1]) == value and str(value) != typed[-1] else value


class Config:
    """The config that is being resolved. Outside of one, as in a script, it is empty.

    Attributes:
        flags: the ids that the command itself sets.
    """

    def __init__(self) -> None:
        self._parser: ConfigParser = _from_stack("config_parser", "self") or ConfigParser()
        overrides = _from_stack("scripts", "override") or {}
        self.flags = [flag.lstrip("+") for flag in overrides]

    def __reduce__(self) -> Any:
        return type(self), ()  # a loader worker needs none of it

    def __contains__(self, name: str) -> bool:
        return name in self._parser

    def raw(self, name: str = "") -> Any:
        """An id as it is written; by default the whole config."""
        return self._parser.get(name)

    def value(self, name: str) -> Any:
        """An id as it is resolved."""
        return self._parser.get_parsed_content(name)

    def is_built(self, name: str) -> bool:
        """Whether an id has been resolved."""
        return name in self._parser.ref_resolver.resolved_content

    def correct(self, name: str, value: Any, dependents: list[str]) -> None:
        """Give a resolved id another value, and have those that may follow from it resolved again."""
        resolver = self._parser.ref_resolver
        resolver.resolved_content[name] = value
        for other in dependents:
            if str(self.raw(other)).startswith(("@", "$")):
                resolver.resolved_content.pop(other, None)
                resolver.items[other].update_config(self.raw(other))

    def refers_to(self, name: str) -> bool:
        """Whether an id is an argument of a component, or is referred to by itself or as part of a list."""
        text = json.dumps(self.raw(), default=str).replace("::", "#")
        parent, _, _ = name.replace("::", "#").rpartition("#")
        if re.search(rf"@{re.escape(name.replace('::', '#'))}(?!\w)", text):
            return True
        if parent in ("", "train", "validate"):
            return False
        return parent.startswith("_meta_") or "_target_" in self.raw(parent) or self.refers_to(parent)

    def recipe(self, name: str) -> Any:
        """An id as plain data: a component as its class and arguments, and any other object as its `$` expression."""
        raw = self.raw(name)
        value = self.value(name)
        if isinstance(raw, Mapping):
            parts = {key: self.recipe(f"{name}#{key}") for key in raw if not str(key).startswith("_")}
            if "_target_" not in raw:
                return parts
            kind = type(value)
            target = str(raw["_target_"])
            is_a_function = target.rpartition(".")[2] != kind.__name__ and not target.startswith("@")
            return {"_target_": target if is_a_function else f"{kind.__module__}.{kind.__name__}", **parts}
        if isinstance(raw, list):
            enabled = (n for n in range(len(raw)) if self.value(f"{name}#{n}") is not None or raw[n] is None)
            return [self.recipe(f"{name}#{number}") for number in enabled]
        if is_plain(value):
            return json.loads(json.dumps(value))
        if isinstance(raw, str) and raw.startswith("@"):
            return self.recipe(raw[1:])
        if isinstance(raw, str) and raw.startswith("$"):
            return _WHOLE_REFERENCE.sub(self._spelled_out, raw)
        return f"${type(value).__name__}"

    def _spelled_out(self, reference: re.Match[str]) -> str:
        value = self.value(reference[1])
        is_a_part = is_plain(value) or callable(value) or isinstance(value, list)
        return describe(self.recipe(reference[1])) if is_a_part and reference[1] != "max_epochs" else reference[0]


def describe(recipe: Any) -> str:
    """A recipe as one line, without the classes' modules, which may change between releases."""
    if isinstance(recipe, list):
        return f"[{', '.join(map(describe, recipe))}]"
    if not isinstance(recipe, dict):
        return str(int(recipe) if isinstance(recipe, float) and recipe.is_integer() else recipe)
    arguments = [f"{key}={describe(value)}" for key, value in sorted(recipe.items()) if key != "_target_"]
    return f"{recipe.get('_target_', '').rpartition('.')[2]}({', '.join(arguments)})"


def _may_import(name: str) -> bool:
    """Not so a program, or a stock class that calls what a string names, as `LoadImage` does with its reader."""
    if ".__" in name or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not name.startswith(_STOCK) or bool(_HARMLESS_STOCK.match(name))


def _allowed_class(recipe: Mapping[str, Any], allowed: tuple[type, ...]) -> type | None:
    """The class that a component names. None if it is of another kind, or has directives such as `_mode_`."""
    target = str(recipe["_target_"])
    if not _may_import(target) or any(key.startswith("_") for key in recipe if key != "_target_"):
        return None
    kind = find_class(target)
    if inspect.isclass(kind) and issubclass(kind, allowed) and _may_import(f"{kind.__module__}.{kind.__name__}"):
        return kind
    return None


def rebuild(name: str, recipe: Any, *allowed: type) -> Any:
    """Build a stored recipe. It is data: it may call only the `allowed` kinds of class, which `find_class` must find.

    It holds no expression, reference or macro, so a recipe that can be built can also go into an exported config.
    """
    if isinstance(recipe, list):
        return [rebuild(name, item, *allowed) for item in recipe]
    if not isinstance(recipe, dict) and not str(recipe).startswith(_SIGNS):
        return recipe
    if isinstance(dtype := vars(torch).get(str(recipe).removeprefix("$torch.")), torch.dtype):
        return dtype
    advice = f"Give this command that {name} too."
    if isinstance(recipe, dict):
        arguments = {key: rebuild(name, value, *allowed) for key, value in recipe.items() if key != "_target_"}
        if "_target_" not in recipe:
            return arguments
        if kind := _allowed_class(recipe, allowed):
            return kind(**arguments)
        module = str(recipe["_target_"]).rpartition(".")[0]
        if module and not module.startswith(_STOCK):
            advice = (
                f"A plan imports nothing from the working directory or a run's folder. If you trust {module}, "
                'import it first: in your script, or in an overlay with "+imports": ["$import MODULE"].'
            )
    raise SettingError(
        f"The model was trained with a {name} of its own, whose part {describe(recipe)} cannot be built from the plan. "
        f"{advice}"
    )
