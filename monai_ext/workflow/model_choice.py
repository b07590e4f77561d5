"""Which model the settings of a run name: the one that it uses, and the one that it fine-tunes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.errors import SettingError
from monai_ext.models.config import Config
from monai_ext.models.files import (
    BEST_WEIGHTS,
    bundle_config_file,
    find_weights,
    has_plan,
    is_described,
    model_folders,
    task_of,
)
from monai_ext.models.model import Model
from monai_ext.models.plan import StoredPlan


def open_model(kind: type[StoredPlan], config: Config, settings: Mapping[str, Any], output_dir: Path) -> Model:
    """The model that an evaluation or an inference uses.

    A `weights` file goes with the plan beside it. Without one it takes that of a given `model_dir`, or that of the run
    in whose folder it lies. Any other `weights` is the name of a file in the model's folder, or in each member's.
    """
    given = settings.get("model_dirs") or settings.get("model_dir")
    weights = Path(str(settings.get("weights") or BEST_WEIGHTS)).expanduser()
    if given and settings.get("weights") and len(weights.parts) == 1 and weights.is_file():
        own = find_weights(given, weights)[0]
        if own.is_file() and not own.samefile(weights):
            raise SettingError(
                f"weights may mean {weights.absolute()} or {own}. Give its whole path, or work elsewhere."
            )
    is_a_name = len(weights.parts) == 1 and not weights.exists() and (given or model_folders(output_dir))
    if is_a_name or not settings.get("weights"):
        return Model(find_weights(given or output_dir, weights), kind, config, settings)
    if weights.is_dir():
        return Model(find_weights(weights), kind, config, settings)
    plan_dir = None
    if is_described(weights) and weights.exists():
        plan_dir = weights.parent
    elif given or (weights.resolve().is_relative_to(output_dir.resolve()) and model_folders(output_dir)):
        plan_dir = find_weights(given or output_dir)[0].parent
    return Model([weights], kind, config, settings, plan_dir)


def initial_weights(settings: Mapping[str, Any]) -> Path | None:
    """The file that `init_weights` names. Of a cross-validation it is that of the run's fold, or else the first."""
    if not settings.get("init_weights"):
        return None
    path = Path(str(settings["init_weights"])).expanduser()
    if not path.is_dir():
        return path
    own_fold = path / f"fold_{settings.get('fold')}"
    return find_weights(own_fold if own_fold.is_dir() else path)[0]


def open_source(kind: type[StoredPlan], settings: Mapping[str, Any], gives_network: bool = False) -> Model | None:
    """The model that a new run fine-tunes; None unless its `init_weights` have a plan of this `kind` beside them.

    A MONAI bundle's file is only weights if the run's config `gives_network`, or a setting names one.
    """
    path = initial_weights(settings)
    is_own_network = gives_network or settings.get("network_name")
    if path and is_own_network and Path(str(settings["init_weights"])).is_file() and bundle_config_file(path.parent):
        return None
    if path is None or not path.is_file() or not is_described(path) or not kind.has_task(task_of(path)):
        return None
    given = {name: settings.get(name) for name in ("weights_key", "axis_order")}
    return Model([path], kind, Config(), given if has_plan(path.parent) else settings)
