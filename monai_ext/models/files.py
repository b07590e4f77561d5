"""Where the weights and the plan of a trained model lie."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError, SettingError
from monai_ext.migrations import PLAN_FORMAT, migrate_plan
from monai_ext.models.nnunet_files import FINAL_CHECKPOINT, is_nnunet, nnunet_folds
from monai_ext.utils.files import PathLike, read_json

BEST_WEIGHTS = "model.pt"
PLAN_FILE = "plan.json"
_OF_SEGMENTATION = re.compile(rb"segment|AsDiscrete|Activations|background|Spacingd", re.IGNORECASE)
_PATH_SETTINGS = ("_dir", "_file", "_root", "_weights", "pairs")  # by the ends of their names


def has_plan(folder: Path) -> bool:
    return (folder / PLAN_FILE).is_file()


def bundle_config_file(folder: Path) -> Path | None:
    """The config of the segmentation bundle whose `models` folder this is. None for ours, and beside a plan."""
    folder = Path(os.path.abspath(folder))
    if folder.name != "models" or not folder.is_dir() or has_plan(folder):
        return None
    names = [f"{mode}.{ending}" for mode in ("inference", "train") for ending in ("json", "yaml", "yml")]
    path = next((path for name in names if (path := folder.parent / "configs" / name).is_file()), None)
    if path is None or b"monai_ext.workflow" in path.read_bytes():
        return None
    texts = (file.read_bytes() for file in (path, path.with_name("metadata.json")) if file.is_file())
    return path if any(map(_OF_SEGMENTATION.search, texts)) else None


def read_plan(folder: PathLike) -> dict[str, Any]:
    """The content of a folder's `plan.json`, in today's format."""
    path = Path(folder, PLAN_FILE)
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("task"), str):
        raise DataError(f"{path} is not a plan of monai_ext. Use the tool that wrote it.")
    if content.get("format_version") not in range(1, PLAN_FORMAT + 1):
        raise DataError(f"{path} has a format that this release does not know. Upgrade monai_ext.")
    try:
        return migrate_plan(content, path.parent)
    except (TypeError, AttributeError) as error:
        raise DataError(f"{path} is not a valid plan: {error} Restore the file.") from error


def model_folders(path: Path) -> list[Path]:
    """The folders of weights that `path` stands for: that of a run, an export or a bundle, or a cross-validation's."""
    own = [folder for folder in (path / "models", path) if has_plan(folder)]
    folds = sorted(plan.parent for plan in path.glob(f"fold_*/models/{PLAN_FILE}"))
    return own[:1] or folds or [folder for folder in (path / "models", path) if bundle_config_file(folder)][:1]


def _expanded(entry: Any) -> list[Path]:
    """The paths that match a pattern, or else the entry itself."""
    if entry in (None, ""):
        raise SettingError(f"A model must be the folder of a training run, or a list of them; got {entry!r}.")
    path = Path(str(entry)).expanduser()
    if path.exists():
        return [path]
    matches = path.parent.glob(path.name) if path.parent.is_dir() else map(Path, glob.glob(str(path)))
    return sorted(matches) or [path]


def find_weights(models: Any, name: PathLike = BEST_WEIGHTS) -> list[Path]:
    """The weights files of some models.

    Args:
        models: a run, its `models` folder, an export, a cross-validation, an nnU-Net model, a weights file, or a
            pattern or a list of these.
        name: the file to take from a folder.
    """
    found = []
    for entry in models if isinstance(models, list | tuple) and models else [models or None]:
        for path in _expanded(entry):
            if path.is_file():
                found.append(path)
            elif folders := model_folders(path):
                found += [folder / name for folder in folders]
            elif folds := nnunet_folds(path):
                found += [fold / (FINAL_CHECKPOINT if str(name) == BEST_WEIGHTS else name) for fold in folds]
            else:
                raise DataError(
                    f"There is no trained model in {path}: it has no {PLAN_FILE}. Train first, or give the "
                    "output_dir of a training run, the folder of several folds, an export, or an nnU-Net model."
                )
    return found


def is_described(weights: Path) -> bool:
    """Whether a plan of ours, or another tool's, says what some weights mean."""
    return has_plan(weights.parent) or is_nnunet(weights) or bundle_config_file(weights.parent) is not None


def task_of(weights: Path) -> str:
    """The task in the plan beside some weights. Without a plan it is restoration, which can do without one."""
    if has_plan(weights.parent):
        return read_plan(weights.parent)["task"]
    return "segmentation" if is_described(weights) else "restoration"


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file's dictionary; empty if there is no such file."""
    content = read_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a dictionary. Restore the file.")
    return content


def read_settings(run: Path) -> dict[str, Any]:
    """The settings that the `run.json` in this folder records; empty if there is none.

    A relative path among them is made absolute if the run was started in another folder than this process.
    """
    record = read_record(run / "run.json")
    settings = record.get("settings", {})
    if not isinstance(settings, dict):
        raise DataError(f"{run / 'run.json'} must have a dictionary as its settings. Restore the file.")
    start = Path(str(record.get("working_dir", Path.cwd())))
    for name, value in settings.items() if start != Path.cwd() else ():
        if name.endswith(_PATH_SETTINGS) and isinstance(value, str) and os.path.exists(start / value):
            settings[name] = str(start / value)
    return settings
