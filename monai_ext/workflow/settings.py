"""The settings in force for a run: read from its config, as they were typed, and recalled from training."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from monai_ext.errors import SettingError
from monai_ext.models.config import Config
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import literal
from monai_ext.workflow import schema
from monai_ext.workflow.command import Command, plain_id


def _restore_paths(command: Command, task: schema.Task) -> None:
    """Put them back into the config as they were typed."""
    config = command.config
    paths = [name for name, setting in task.declared.items() if setting.check is schema.path and name in config]
    for name in ["bundle_root", *paths]:
        value = config.value(name)
        if (typed := command.as_typed(name, value)) != value:
            config.correct(name, typed)
            for other in set(paths) - {name}:
                config.build_again(other)


def _as_meant(value: Any) -> Any:
    """Fire passes a flag's `false` and `null` as text, which a stock part would take for true."""
    return literal(value) if isinstance(value, str) and value in ("false", "null") else value


def _restore_words(command: Command, settings: dict[str, Any]) -> None:
    """Give `false` and `null` their meaning, in the flags that are no settings and among a part's arguments."""
    for written, value in command.flags.items():
        name = plain_id(written)
        if name.endswith("_args") and isinstance(settings.get(name), dict):
            settings[name] = {key: _as_meant(word) for key, word in settings[name].items()}
        elif name not in settings and name in command.config and _as_meant(value) is not value:
            parent, _, key = name.rpartition("#")
            holder = command.config.raw(parent)
            holder[int(key) if isinstance(holder, list) else key] = literal(value)
            command.config.correct(name, literal(value))


def _value_of(config: Config, setting: schema.Setting) -> Any:
    try:
        return config.value(setting.name, setting.default)
    except RuntimeError as error:
        raise SettingError(
            f"{setting.name} is {config.raw(setting.name)}, which fails: {error.__cause__}. Settings are read before "
            "there is a plan, so set any that it refers to."
        ) from error


def settings_in_force(command: Command, task: schema.Task, mode: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of the settings that a task declares for a mode: those `given`, the config's, or defaults."""
    config = command.config
    _restore_paths(command, task)
    settings = dict(given)
    for name, setting in task.declared.items():
        if name in given:
            settings[name] = setting.checked(given[name])
        elif mode in setting.modes or (not setting.modes and config.refers_to(name)):
            settings[name] = setting.checked(_value_of(config, setting))
    _restore_words(command, settings)
    return settings


def recall_settings(command: Command, task: schema.Task, settings: dict[str, Any], trained: Mapping[str, Any]) -> None:
    """On a model's own data, fill in the settings on how to read it from those that it was `trained` with."""
    if len({os.path.realpath(str(given.get("dataset_dir"))) for given in (trained, settings)}) > 1:
        return
    for name, setting in task.declared.items():
        if not setting.recalled or name not in settings or trained.get(name) in (None, settings[name]):
            continue
        if settings[name] is None or (settings[name] == setting.default and not command.sets(name)):
            settings[name] = trained[name]
            command.config.correct(name, trained[name])
        elif setting.default is not None:
            job_logger.warning("%s is %s, and was %s in training.", name, settings[name], trained[name])
