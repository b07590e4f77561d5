"""The settings that a task declares and a run does not use: refused, unless passing over them changes nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from monai_ext.errors import SettingError
from monai_ext.utils.logs import job_logger
from monai_ext.utils.settings import literal
from monai_ext.workflow import schema
from monai_ext.workflow.command import Command

_OF_STEPS = ("seed", "epoch_length", "batch_size", "accumulation_steps", "learning_rate")
_NOT_IN_TRAINING = {
    "weights": "To start from these weights, give them as --init_weights.",
    **dict.fromkeys(("model_dir", "model_dirs"), "The model goes into output_dir. Give another as --init_weights."),
    "split": "Choose the cases with split_file or held_out.",
    "decision_threshold": "Give it to evaluate.json or inference.json.",
}
_ADVICE_AFTER_TRAINING = {
    "init_weights": "To use these weights, give them as --weights.",
    "weights_key": "Give it with --weights.",
}
_NEEDS_ITS_CONFIG = "Add the config that it belongs to, or leave it out."
_USES_PLANNED_NETWORK = ("build_network", "planned_network", "network_name", "network_args")


def _agrees(given: Any, stored: Any) -> bool:
    """Whether a setting says what is stored: one number may stand for all axes, and some arguments for all."""
    given = json.loads(json.dumps(given, default=str))
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(name in stored and _agrees(value, stored[name]) for name, value in given.items())
    if isinstance(stored, list) and not isinstance(given, list):
        return bool(stored) and all(_agrees(given, value) for value in stored)
    if isinstance(given, str) and isinstance(stored, str):
        return os.path.realpath(os.path.expanduser(given)) == os.path.realpath(os.path.expanduser(stored))
    return given == stored


def _check_in_training(setting: schema.Setting) -> None:
    """Others only shape the predictions or add a score."""
    if not setting.modes:
        raise SettingError(f"{setting.name} is set, and no part of these configs reads it. {_NEEDS_ITS_CONFIG}")
    if setting.name in _NOT_IN_TRAINING:
        raise SettingError(f"{setting.name} has no effect in training. {_NOT_IN_TRAINING[setting.name]}")


def _check_after_training(
    setting: schema.Setting, value: Any, mode: str, trained: Mapping[str, Any], plan: Mapping[str, Any]
) -> None:
    """A flag may repeat what the model was trained with. It cannot ask for another model, or for other inputs."""
    name = setting.name
    if name == "low_quality_dir":
        raise SettingError(f"--{name} has no effect in {mode}. Give the images to restore as --dataset_dir.")
    if any(name in stored and _agrees(value, stored[name]) for stored in (trained, plan)):
        return
    if not setting.modes:
        raise SettingError(f"--{name} is set, and no part of these configs reads it. {_NEEDS_ITS_CONFIG}")
    if name in _ADVICE_AFTER_TRAINING:
        raise SettingError(f"--{name} has no effect in the mode {mode}. {_ADVICE_AFTER_TRAINING[name]}")
    is_free = setting.resume == schema.FREE or name in _OF_STEPS or "train" not in setting.modes
    if not is_free and (name in trained or name in plan):
        had = plan.get(name) if trained.get(name) is None else trained[name]
        raise SettingError(
            f"--{name} {value} has no effect in the mode {mode}, and the model was trained with "
            f"{'none' if had is None else had}. Leave it out, or train with it."
        )


def check_idle_settings(
    command: Command,
    task: schema.Task,
    mode: str,
    settings: Mapping[str, Any],
    trained: Mapping[str, Any],
    plan: Mapping[str, Any],
) -> None:
    """Stop if the user would not get what a setting asks for. Warn of the other flags that have no effect.

    Args:
        command: the run's.
        task: declares the settings.
        mode: the run's.
        settings: those that are in force.
        trained: the settings of the model's training, as far as they are known.
        plan: the fields of its plan, likewise.
    """
    config = command.config
    for name, setting in task.declared.items():
        is_flag = command.flags.get(name) is not None
        lacks_weights = name == "weights_key" and mode != "train" and not settings.get("weights")
        if not command.sets(name) or name not in config or (name in settings and not lacks_weights):
            continue
        value = literal(config.value(name)) if is_flag or mode == "train" else None
        is_of_training = mode != "train" and "train" in setting.modes
        if value is None or (config.refers_to(name) and not is_of_training):
            continue
        if mode == "train":
            _check_in_training(setting)
        elif value != setting.default or name in trained:
            _check_after_training(setting, setting.checked(value), mode, trained, plan)
        job_logger.warning("%s has no effect in the mode %s.", f"--{name}" if is_flag else name, mode)


def check_replaced_settings(command: Command) -> None:
    """Stop a new training whose flags describe a network or an optimizer that a later file replaces."""
    config = command.config
    given = [name for name, value in command.flags.items() if literal(value) is not None]
    network = json.dumps(config.raw("network_def"), default=str)
    uses_plan = "network_def" not in config or any(word in network for word in _USES_PLANNED_NETWORK)
    for name in ("network_name", "network_args"):
        if name in given and not uses_plan and not config.refers_to(name):
            raise SettingError(f"--{name} has no effect, since network_def is replaced. Leave one of them out.")
    if "learning_rate" not in given or not command.mentions("learning_rate"):
        return
    has_own_rate = isinstance(config.raw("optimizer#lr"), int | float)
    if not config.refers_to("learning_rate") or (
        has_own_rate and "@learning_rate" not in str(config.raw("lr_scheduler"))
    ):
        raise SettingError('--learning_rate has no effect on this optimizer. Give that "lr": "@learning_rate".')
