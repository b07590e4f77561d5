"""The settings that a run is given, by its config and its flags, and warnings of those that have no effect."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.utils.files import read_json
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import literal
from monai_ext.workflow import schema
from monai_ext.workflow.config import Config, as_typed

_MONAIS_IDS = ("bundle_root", "imports", "initialize", "run", "finalize", "_meta_", "experiment_name", "run_name")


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


def recalled_settings(task: schema.Task, settings: Mapping[str, Any], run_file: Path) -> dict[str, Any]:
    """The unset settings on how to read the data, as the training in `run_file` had them for the same data set."""
    record = read_json(run_file) if run_file.is_file() else None
    trained = record.get("settings", {}) if isinstance(record, dict) else {}
    if len({os.path.realpath(str(given.get("dataset_dir"))) for given in (trained, settings)}) > 1:
        return {}
    recalled = {}
    for name, setting in task.declared.items():
        if not setting.recalled or name not in settings or trained.get(name) is None:
            continue
        if settings[name] is None:
            recalled[name] = trained[name]
        elif setting.default is not None and settings[name] != trained[name]:
            job_logger.warning("%s is %s, and was %s in training.", name, settings[name], trained[name])
    return recalled


def mention_idle_settings(config: Config, task: schema.Task, mode: str, settings: Mapping[str, Any]) -> None:
    """Warn of each flag, and each id in a file, that does not do what it seems to."""
    for flag in config.dropped_flags:
        if flag in config and config.raw(flag) is not None:
            kept = settings.get(flag, config.raw(flag))
            job_logger.warning("MONAI drops --%s None, so it stays %r. To unset a setting, write null.", flag, kept)
    for flag in config.flags:
        if flag in settings or flag in _MONAIS_IDS:
            continue
        if flag in task.declared and mode in task.declared[flag].modes:
            job_logger.warning("--%s has no effect: this copy of the bundle lacks it. See monai-ext new.", flag)
        elif flag in task.declared:
            job_logger.warning("--%s has no effect in the mode %s.", flag, mode)
        elif not config.refers_to(flag):
            near = difflib.get_close_matches(flag, settings, n=1, cutoff=0.75)
            hint = f"Did you mean --{near[0]}?" if near else "The settings in force are listed above."
            job_logger.warning("--%s is not one of this bundle's settings, and nothing refers to it. %s", flag, hint)
    for name, meant in config.mistyped([*task.declared, *_MONAIS_IDS]).items():
        job_logger.warning("Nothing refers to the config's %s. Did you mean %s?", name, meant)
