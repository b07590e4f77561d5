"""Stating a transform's argument once, for the signatures and docstrings of all the classes that take it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import textwrap
from collections import ChainMap
from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

from monai_ext.errors import SettingError

Class = TypeVar("Class", bound=type)
_ARGS_SECTION = re.compile(r"\n\nArgs:(?:\n    .*)+|(?=\n\nExample:)|\Z")  # or the place for one
_ARGS_ENTRY = re.compile(r"\n    (\w+): .*(?:\n        .*)*")


def inherit_args(*sources: type) -> Callable[[Class], Class]:
    """Fill in the `Args` that a class's docstring leaves out, from its bases and then from `sources`."""

    def entries(kind: type) -> dict[str, str]:
        return {entry[1]: entry[0] for entry in _ARGS_ENTRY.finditer(inspect.getdoc(kind) or "")}

    def decorate(kind: Class) -> Class:
        known = ChainMap(*map(entries, (*kind.__mro__, *sources)))
        section = "\n\nArgs:" + "".join(known.get(name, "") for name in inspect.signature(kind).parameters)
        kind.__doc__ = _ARGS_SECTION.sub(lambda _: section, inspect.getdoc(kind) or "", count=1)
        return kind

    return decorate


def _document_settings(kind: Any) -> None:
    """Add the legal values from its table to each entry in a single effect's `Args`."""

    def completed(entry: re.Match[str]) -> str:
        text = f"{entry[0].strip()} {kind.table[kind.effect].settings[entry[1]].describe()}"
        return "\n    " + "\n        ".join(textwrap.wrap(text, 108))

    kind.__doc__ = _ARGS_ENTRY.sub(completed, inspect.cleandoc(kind.__doc__))


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def effect_transform(effect: str | None = None) -> Callable[[Class], Class]:
    """Make a dataclass of a chain of effects or, given the name of an `effect`, of that one alone.

    Its own fields come before its bases' in the signature and the docstring. An unknown argument is a `SettingError`.
    """

    def decorate(kind: Any) -> Any:
        kind.effect = effect
        if effect:
            _document_settings(kind)
        initialize = dataclasses.dataclass(kw_only=True, eq=False, repr=False)(kind).__init__
        accepted = inspect.signature(kind).parameters
        own_first = [name for base in kind.__mro__ for name in inspect.get_annotations(base) if name in accepted]
        names = [name for name in dict.fromkeys(["keys", "effect_prob", *own_first]) if not effect or name != "effects"]

        @functools.wraps(initialize)
        def check_names(self: Any, *args: Any, **kwargs: Any) -> None:
            if unknown := [name for name in kwargs if name not in names]:
                hint = "" if effect else " An effect's settings go under its name, as in effects={'blur': {...}}."
                raise SettingError(f"{kind.__name__} has no argument {unknown[0]}. It takes {', '.join(names)}.{hint}")
            initialize(self, *args, **kwargs)

        instance = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        kind.__init__ = check_names
        kind.__init__.__signature__ = inspect.Signature([instance, *(accepted[name] for name in names)])
        return inherit_args()(kind)

    return decorate
