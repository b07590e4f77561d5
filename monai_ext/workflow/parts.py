"""The parts of a config that a resumed run must keep: each described in one line, and the class that it had."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from monai_ext.engines.parts import SCHEDULE_LENGTHS
from monai_ext.utils.arguments import check_arguments
from monai_ext.workflow.config import Config, describe

_FIXED_PARTS = (
    *("network_def", "loss", "optimizer", "lr_scheduler", "train#trainer#max_grad_norm", "train#batch_transform"),
    *("train#preprocessing", "train#dataset#transform", "validate#preprocessing", "validate#dataset#transform"),
    "train#augmentation",
)
_FREE_ARGUMENTS = ("optimizer", "fused", "foreach", *SCHEDULE_LENGTHS)


def _describe_part(config: Config, name: str) -> str:
    raw = config.raw(name)
    if str(raw).removeprefix("@") in _FIXED_PARTS:  # which has a line of its own
        return "none"
    recipe: Any = None if raw is None else config.recipe(name)
    if isinstance(raw, dict):  # a run may be extended, or move to another device
        recipe = {k: v for k, v in recipe.items() if k not in _FREE_ARGUMENTS and "@max_epochs" not in str(raw[k])}
    return "none" if recipe is None or describe(recipe) == "Compose(transforms=[])" else describe(recipe)


def describe_parts(config: Config) -> dict[str, str]:
    """The network, loss, optimizer, schedule, transforms and key metric, by their ids."""
    is_idle = not config.is_built("lr_scheduler")  # building it would set the optimizer's rate
    parts = {name: _describe_part(config, name) for name in _FIXED_PARTS if not (is_idle and name == "lr_scheduler")}
    metrics = config.value("validate#key_metric") if "validate#key_metric" in config else None
    kinds = [f"{name} ({type(metric).__name__})" for name, metric in (metrics or {}).items()]
    return {**parts, "validate#key_metric": ", ".join(kinds)}


def began_with(part: str, kind: type) -> bool:
    """Whether the run is a resumed one whose `part`, such as "loss", was of this class."""
    config = Config()
    resumed = config.value("runtime").resumed if "runtime" in config else {}
    return resumed.get(f"the config's {part}", "").startswith(f"{kind.__name__}(")


def check_planned(part: str, kind: type, given: Iterable[str], other: str) -> None:
    """Refuse the `given` arguments that the planned class of a `part` lacks. `other` names a class for the advice."""
    check_arguments(part, kind, given, f"For another {part} than the planned one, name it: --{part}#_target_ {other}.")
