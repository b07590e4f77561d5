"""Parts of a config as plain data, which a plan can store and which is never evaluated."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from monai_ext.errors import SettingError
from monai_ext.utils.importing import find_class

PLANNED = {"_target_": "planned"}  # stands for a part that a bundle makes from its plan and settings
_STOCK = ("monai.", "monai_ext.", "torch.")
_HARMLESS_STOCK = re.compile(r"(monai|monai_ext)\.(networks|transforms)\.(?!io\.|.*\.Save)|torch\.nn\.")
_SIGNS = ("$", "@", "%")  # of an expression, a reference and a macro
_RELATIVE_ID = re.compile(r"(?<=[@%])(?=#|::)")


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


def class_name(recipe: Any) -> str:
    """The name of the class that a recipe builds, without its module; empty if it names none."""
    return recipe.get("_target_", "").rpartition(".")[2] if isinstance(recipe, dict) else ""


def single_steps(recipe: Any) -> list[Any]:
    """The recipes of the single transforms in that of a list or a `Compose`."""
    if class_name(recipe) == "Compose":
        return single_steps(recipe.get("transforms", []))
    if isinstance(recipe, list):
        return [step for part in recipe for step in single_steps(part)]
    return [] if recipe is None else [recipe]


def describe(recipe: Any) -> str:
    """A recipe as one line, without the classes' modules, which may change between releases."""
    if isinstance(recipe, list):
        return f"[{', '.join(map(describe, recipe))}]"
    if not isinstance(recipe, dict):
        return str(int(recipe) if isinstance(recipe, float) and recipe.is_integer() else recipe)
    arguments = [f"{key}={describe(value)}" for key, value in sorted(recipe.items()) if key != "_target_"]
    return f"{class_name(recipe)}({', '.join(arguments)})"


def _may_import(name: str) -> bool:
    """Whether a name is neither a program nor a stock class that calls what a string names, as `LoadImage` does."""
    if ".__" in name or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not name.startswith(_STOCK) or bool(_HARMLESS_STOCK.match(name))


def _allowed_class(recipe: Mapping[str, Any], allowed: type) -> type | None:
    """The class that a component names. None if it is of another kind, or has directives such as `_mode_`."""
    target = str(recipe["_target_"])
    if "." not in target or not _may_import(target) or any(key.startswith("_") for key in recipe.keys() - {"_target_"}):
        return None
    kind = find_class(target)
    if inspect.isclass(kind) and issubclass(kind, allowed) and _may_import(f"{kind.__module__}.{kind.__name__}"):
        return kind
    return None


def rebuild(name: str, recipe: Any, allowed: type) -> Any:
    """Build the stored recipe of the id `name`. It may call only `allowed` classes, which `find_class` must find.

    It holds no expression, reference or macro, so a recipe that can be built can also go into an exported config.
    """
    if isinstance(recipe, list):
        return [rebuild(name, item, allowed) for item in recipe]
    if not isinstance(recipe, dict) and not str(recipe).startswith(_SIGNS):
        return recipe
    if isinstance(dtype := vars(torch).get(str(recipe).removeprefix("$torch.")), torch.dtype):
        return dtype
    advice = f"Give this command that {name} too, under that id in an overlay."
    if isinstance(recipe, dict):
        arguments = {key: rebuild(name, value, allowed) for key, value in recipe.items() if key != "_target_"}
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
