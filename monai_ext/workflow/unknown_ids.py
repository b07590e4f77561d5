"""Refusing the flags, and the ids in config files, that nothing would read. MONAI accepts any."""

from __future__ import annotations

import difflib
import pydoc
from collections.abc import Collection, Iterator
from typing import Any

from monai.bundle import ConfigComponent, ConfigExpression

from monai_ext.errors import SettingError
from monai_ext.utils.arguments import named_arguments, nearest, takes_any_argument
from monai_ext.workflow.command import Command, plain_id

_SECTIONS = ("train", "validate")
_MONAIS_IDS = (
    *("bundle_root", "imports", "initialize", "run", "finalize", "workflow_name", "workflow_type", "properties_path"),
    *("experiment_name", "run_name", "tracking_uri", "save_execute_config", "local_rank"),
)
_LIKENESS_OF_A_TYPO = 0.85
_PASSED_ON = {  # the targets with `**options`, and the classes that may get those
    "monai_ext.workflow.make_trainer": ["monai_ext.engines.SupervisedTrainerMGPU"],
    "monai_ext.workflow.make_evaluator": ["monai_ext.engines.SupervisedEvaluatorMGPU"],
    "monai_ext.workflow.make_loader": ["monai_ext.data.KeyedLoader", "torch.utils.data.DataLoader"],
}


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An id with its value, and all that lie within it."""
    yield name, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(f"{name}#{key}".removeprefix("#"), inner)


def _runs_by_itself(value: Any) -> bool:
    """An import, or a list of statements that another command may name as its `run_id`."""
    if isinstance(value, list):
        return bool(value) and all(map(ConfigExpression.is_expression, value))
    return ConfigExpression.is_import_statement(value)


class _Check:
    """The config that a command has merged, and the names of the settings that its task declares."""

    def __init__(self, command: Command, declared: Collection[str]) -> None:
        self.config = command.config
        self.command = command
        self.declared = declared
        self.locator = self.config.parser.locator

    def is_read(self, name: str) -> bool:
        """Whether the bundle, MONAI or a part of the config reads an id. One that begins with `_` is a note."""
        top = name.partition("#")[0]
        if top in (*self.declared, *_MONAIS_IDS, *self.command.entry_points) or name in _SECTIONS:
            return True
        if name.removeprefix(f"{top}#" if top in _SECTIONS else "").startswith("_"):
            return True
        return self.command.copies(name) or (name in self.config and self.config.refers_to(name))

    def _nearest(self, name: str) -> str:
        ids = [other for other, _ in _walk("", self.config.raw()) if other and "#_" not in f"#{other}"]
        ids = [other for other in ids if other != name and not self.command.sets(other)]
        return nearest(name, [*self.declared, *ids])

    def flag(self, written: str, value: Any) -> None:
        """A flag must reach the config as it was meant, and be read there."""
        name = plain_id(written)
        is_set_otherwise = self.config.raw(name) is not None if name in self.config else "#" in name
        if value is None and is_set_otherwise:
            raise SettingError(f"MONAI drops --{name} None, so it would stay as it is. To unset it, write null.")
        if written.startswith("+"):
            raise SettingError(f"MONAI adds with + only in a file: --{written} would replace {name}. Use an overlay.")
        if self.is_read(name):
            return
        if self.command.mentions(name):
            raise SettingError(f"--{name} has no effect: the part that reads it is replaced. Leave one of them out.")
        raise SettingError(
            f"--{name} is not one of this bundle's settings, and nothing refers to it. Did you mean "
            f"--{self._nearest(name)}?"
        )

    def overlays(self) -> None:
        """The ids that later files bring in must be read by something, in this mode or in training."""
        for name, path in self.command.overlays.items():
            if name in self.config and not self._has_use(name) and not self.command.is_of_bundle(name):
                raise SettingError(
                    f"{path} sets {name}, which is not one of this bundle's ids, and nothing refers to it. Did you "
                    f"mean {self._nearest(name)}? If it is a note, begin its name with _."
                )

    def _has_use(self, name: str) -> bool:
        return self.is_read(name) or self.command.mentions(name) or _runs_by_itself(self.config.raw(name))

    def typos(self) -> None:
        """The first file may be an edited copy, with ids that it no longer uses. Only near misses count there."""
        for prefix in ("", "train#", "validate#"):
            section = self.config.raw(prefix.rstrip("#"))
            names = [str(name) for name in section] if isinstance(section, dict) else []
            unused = [name for name in names if not self._has_use(prefix + name)]
            known = [name for name in (*names, *(() if prefix else self.declared)) if name not in unused]
            for name in unused:
                near = difflib.get_close_matches(name, known, 1, _LIKENESS_OF_A_TYPO)
                if near and not (self.command.sets(name) and self.command.is_of_bundle(name)):
                    raise SettingError(
                        f"Nothing refers to the config's {prefix}{name}. Did you mean {prefix}{near[0]}? If not, "
                        "remove it."
                    )

    def _arguments_of(self, target: Any) -> list[str] | None:
        """None where they cannot be told before the part is built."""
        if not isinstance(target, str) or target.startswith(("@", "$")):
            return None
        own = self._locate(target)
        if target in _PASSED_ON:
            takers = [own, *map(self._locate, _PASSED_ON[target])]
            return [name for taker in takers if taker is not None for name in named_arguments(taker)]
        return None if own is None or takes_any_argument(own) else named_arguments(own)

    def _locate(self, target: str) -> Any:
        modules = None if "." in target else self.locator.get_component_module_name(target)
        module = modules[0] if isinstance(modules, list) else modules
        try:
            return pydoc.locate(f"{module}.{target}" if module else target)
        except pydoc.ErrorDuringImport:  # which MONAI reports, if this mode builds the part
            return None

    def arguments(self) -> None:
        """Each argument that a flag or a later file gives a component must be one that it takes."""
        given = [*map(plain_id, self.command.flags), *self.command.overlays]
        for name, part in _walk("", self.config.raw()):
            if not isinstance(part, dict) or "_target_" not in part or part.get("_disabled_") in (True, "true"):
                continue
            keys = [key for key in part if any(f"{name}#{key}#".startswith(f"{other}#") for other in given)]
            known = self._arguments_of(part["_target_"]) if keys else None
            if known is None:
                continue
            known += sorted(ConfigComponent.non_arg_keys)
            for key in keys:
                if key not in known:
                    raise SettingError(
                        f"{name}#{key} is set, and {name} takes no {key}. Did you mean {name}#{nearest(key, known)}?"
                    )


def refuse_unknown_ids(command: Command, declared: Collection[str]) -> None:
    """Stop at the first flag or id that nothing would read, and name the nearest. `declared` names the settings."""
    check = _Check(command, declared)
    for written, value in command.flags.items():
        check.flag(written, value)
    check.overlays()
    check.typos()
    check.arguments()
