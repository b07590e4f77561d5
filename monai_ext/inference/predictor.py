"""A trained model as a function."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_ext.errors import DataError, SettingError, find_ours
from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.models.config import Config
from monai_ext.models.files import BEST_WEIGHTS, find_weights, task_of
from monai_ext.models.model import Model
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.utils.bundles import find_bundle
from monai_ext.utils.devices import DeviceSpec, choose_devices
from monai_ext.utils.files import PathLike
from monai_ext.workflow.schema import COMMON, Task, find_task
from monai_ext.workflow.thresholds import find_threshold, hand_out

_PARTS = ("imports", "network_def", "preprocessing", "windows", "inferer", "postprocessing")
_OF_FILES = ("skip_bad_cases", "output_format", "crf", "cache_mb", "save_probabilities", "file_per_input", "split")


def _settings_of(task: Task, config: Config) -> list[str]:
    """The names of the config's settings that shape a result, and not a job or its files."""
    of_jobs = {setting.name for setting in COMMON} - {"amp", "weights_key"}
    return [name for name in task.declared if name in config and name not in (*of_jobs, *_OF_FILES)]


def _open_bundle(folder: Path, overrides: Mapping[str, Any]) -> tuple[Task, Config]:
    """A bundle's task, and its inference config with the `overrides`."""
    config = Config(
        ConfigParser({"imports": [], "amp": "auto", **ConfigParser.load_config_file(folder / "configs/inference.json")})
    )
    name = config.raw("runtime#task")
    if "." in name and str(folder) not in sys.path:  # as MONAI does for a bundle with a module of its own
        sys.path.insert(1, str(folder))
    task = find_task(name)
    allowed = [*(part for part in _PARTS if part in config), *_settings_of(task, config)]
    for written in overrides:
        if written.replace("::", "#").partition("#")[0] not in allowed:
            raise SettingError(f"{written} has no effect on a {folder.name} model. Its ids are {', '.join(allowed)}.")
    config.parser.update(dict(overrides))
    return task, config


class Predictor:
    """Predicts as a bundle's `inference.json` does, with the parts of that config, one input at a time.

    It writes no file, needs no process group, and leaves logging, seeds and exception hooks alone.

    Args:
        run: a run's `output_dir`, its `models` folder, a weights file in that, or an export. A list of these, or a
            folder with `fold_*` runs, makes an ensemble. For restoration, a weights file alone will do.
        device: by default CUDA, MPS or the CPU.
        weights: the file to take from each `models` folder.
        overrides: values for the ids of `inference.json`, such as `{"windows#overlap": 0.25, "amp": False}`.
        bundle: the folder of a bundle of your own, in place of the installed one of the model's task.

    Attributes:
        task: the bundle's name.
        model: its weights and plans.
        plan: the first model's, which has the `labels` of a segmentation.
        threshold: the `Threshold` on a detection's score or on the cosine of two embeddings, if the model has one.

    Raises:
        DataError: when there is no trained model, or several do not fit each other.
    """

    def __init__(
        self,
        run: PathLike | Sequence[PathLike],
        device: DeviceSpec = None,
        *,
        weights: str = BEST_WEIGHTS,
        overrides: Mapping[str, Any] | None = None,
        bundle: PathLike | None = None,
    ) -> None:
        self.device, *more = choose_devices(device, distributed=False)
        if more:
            raise SettingError(f"A Predictor takes one device, and got {device}. Make one for each.")
        files = find_weights(run, weights)
        tasks = sorted(set(map(task_of, files)))
        if len(tasks) > 1:
            raise DataError(f"The runs are of different bundles: {', '.join(tasks)}. Make a Predictor for each.")
        self.task = tasks[0]
        self.bundle = find_bundle(bundle, self.task)
        self.roles, config = _open_bundle(self.bundle, overrides or {})
        declared = self.roles.declared
        settings = {name: declared[name].checked(config.value(name)) for name in _settings_of(self.roles, config)}
        self.model = Model(files, self.roles.plan, config, settings)
        self.plan = self.model.plan
        self._prediction = (self.roles.prediction or TaskPrediction)(self.model, self.device, settings)
        self.threshold = None
        if self.roles.rate_setting:
            inferer = self._prediction.inferer
            self.threshold = find_threshold(settings["decision_threshold"], self.model, inferer.members[0].network)
            hand_out(self.threshold, steps_of(inferer.postprocessing))

    def __call__(self, source: Any, spacing: Any = None, *, affine: Any = None, probabilities: bool = False) -> Any:
        """The result for one scan, image or clip, as a MetaTensor on the CPU with the channels first.

        Args:
            source: a path, an array, a tensor or a MetaTensor. A scan's channels may be a list of paths.
            spacing: mm for each voxel of an array, whose axes must then run to the right, anterior and superior.
            affine: of an array in any other order: from voxel indices to RAS+ millimeters, as in NiBabel.
            probabilities: for segmentation and detection, return the pair of the result and its probabilities.

        Raises:
            DataError: when the input cannot be read, or does not fit the model.
        """
        given = Source(source, spacing, affine)
        try:
            with torch.no_grad():
                return self._prediction.with_probabilities(given) if probabilities else self._prediction.result(given)
        except RuntimeError as error:  # MONAI wraps what a transform raises
            raise find_ours(error) or error from None
