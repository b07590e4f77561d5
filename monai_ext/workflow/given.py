"""The settings that a run is given, by its config and its flags, and the checks that each does what it says."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.errors import DataError
from monai_ext.utils.files import read_json
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import literal
from monai_ext.workflow import schema
from monai_ext.workflow.command import Command, plain_id
from monai_ext.workflow.config import Config, as_typed
from monai_ext.workflow.idle_settings import check_idle_settings, check_replaced_settings
from monai_ext.workflow.unknown_ids import refuse_unknown_ids


def read_settings(config: Config, task: schema.Task, mode: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The checked values: those `given`, or else the config's ids that the task declares for this mode."""
    declared = task.declared
    paths = [name for name, setting in declared.items() if setting.check is schema.path and name in config]
    were_mangled = _restore_paths(config, paths)
    if given is None:
        names = [n for n, s in declared.items() if mode in s.modes or (not s.modes and config.refers_to(n))]
        _keep_common_defaults(config, task, names)
        given = {name: config.value(name) if name in config else declared[name].default for name in names}
    elif were_mangled:
        given = {**given, **{name: config.value(name) for name in paths if name in given}}
    return {name: declared[name].checked(v) if name in declared else literal(v) for name, v in given.items()}


def _restore_paths(config: Config, paths: list[str]) -> bool:
    """Put them back as they were typed, and say whether any had been changed."""
    were_mangled = False
    for name in ["bundle_root", *paths]:
        if name in config and (typed := as_typed(name, value := config.value(name))) != value:
            config.correct(name, typed, [other for other in paths if other != name])
            were_mangled = True
            if os.path.exists(str(value)) and not os.path.exists(typed):
                job_logger.warning("%s is %s, as typed. Earlier releases read that as %s.", name, typed, value)
    return were_mangled


def _keep_common_defaults(config: Config, task: schema.Task, names: list[str]) -> None:
    """Settings are read before there is a plan, so one that another refers to cannot be left to the plan."""
    written = [str(config.raw(name)) for name in names]
    for setting in schema.COMMON:
        is_unset = setting.name in names and setting.name in config and config.raw(setting.name) is None
        is_planned = is_unset and setting.default is not None and task.declared[setting.name].default is None
        if is_planned and any(re.search(rf"@{setting.name}\b", text) for text in written):
            config.value(setting.name)
            config.correct(setting.name, setting.default, [])
            job_logger.warning(
                "Another setting refers to %s, which is therefore %s and not planned. Set it to choose another.",
                setting.name,
                setting.default,
            )


def _record(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, which is reported where the run needs it."""
    with contextlib.suppress(DataError):
        if path.is_file() and isinstance(content := read_json(path), dict):
            return content
    return {}


def recalled_settings(task: schema.Task, settings: Mapping[str, Any], run_file: Path) -> dict[str, Any]:
    """The settings on how to read the data that are not given, as the training in `run_file` had them for that data."""
    record = read_json(run_file) if run_file.is_file() else None
    trained = record.get("settings", {}) if isinstance(record, dict) else {}
    if len({os.path.realpath(str(given.get("dataset_dir"))) for given in (trained, settings)}) > 1:
        return {}
    config = Config()
    command = Command()
    recalled = {}
    for name, setting in task.declared.items():
        if not setting.recalled or name not in settings or trained.get(name) in (None, settings[name]):
            continue
        if settings[name] is None or (settings[name] == setting.default and not command.sets(name)):
            recalled[name] = trained[name]
            if name in config:
                config.correct(name, trained[name], [])
        elif setting.default is not None:
            job_logger.warning("%s is %s, and was %s in training.", name, settings[name], trained[name])
    return recalled


def _read_words(config: Config, command: Command, settings: dict[str, Any], record: Mapping[str, Any]) -> None:
    """Give `false` and `null` in flags their meaning. Fire passes them as text, which a stock part takes for true.

    The run in the `record` keeps a word that it began with.
    """
    stored = json.dumps(record)

    def meant(key: str, value: Any) -> Any:
        is_word = isinstance(value, str) and value in ("false", "null")
        is_stored = is_word and (f'{key}": "{value}"' in stored or f"{key}={value}" in stored)
        return literal(value) if is_word and not is_stored else value

    for written, value in command.flags.items():
        name = plain_id(written)
        parent, _, key = name.rpartition("#")
        if name.endswith("_args") and isinstance(settings.get(name), dict):
            settings[name] = {own: meant(own, word) for own, word in settings[name].items()}
        elif name not in settings and meant(key, value) is not value:
            holder = config.raw(parent)
            holder[int(key) if isinstance(holder, list) else key] = literal(value)
            config.correct(name, literal(value), [])


def check_given(config: Config, task: schema.Task, mode: str, settings: dict[str, Any], model_dir: Path) -> None:
    """Stop at a flag, or an id in a file, that would not do what it says. Nothing is written before that.

    Args:
        config: the run's.
        task: declares the settings.
        mode: the run's.
        settings: those in force. The words `false` and `null` among a part's arguments are replaced in place.
        model_dir: of the model that is trained or used.
    """
    command = Command()
    refuse_unknown_ids(config, command, task.declared)
    record = _record(model_dir.parent / "run.json")
    _read_words(config, command, settings, record)
    plan = _record(model_dir / "plan.json")
    check_idle_settings(config, command, task, mode, settings, record.get("settings") or {}, plan)
    if mode == "train" and not CheckpointFolder(model_dir).exists():
        check_replaced_settings(config, command)
