"""A trained model as a function."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ext.errors import DataError, SettingError, find_ours
from monai_ext.inference.models import Model, find_weights
from monai_ext.inference.sources import Source
from monai_ext.utils.devices import DeviceSpec, choose_devices
from monai_ext.utils.files import PathLike


class Predictor:
    """Predicts as a bundle's `inference.json` does, with the parts of that config, one input at a time.

    It writes no file, needs no process group, and leaves logging, seeds and exception hooks alone.

    Args:
        run: a run's `output_dir`, its `models` folder, a weights file in that, or an export. A list of these, or a
            folder with `fold_*` runs, makes an ensemble. For restoration, a weights file alone will do.
        device: by default CUDA, MPS or the CPU.
        weights: the file to take from each `models` folder.
        overrides: values for the ids of `inference.json`, such as `{"windows#overlap": 0.25, "amp": False}`.

    Attributes:
        task: the bundle's name.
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
        weights: str = "model.pt",
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.device, *more = choose_devices(device, distributed=False)
        if more:
            raise SettingError(f"A Predictor takes one device, and got {device}. Make one for each.")
        self.models = [Model(path, self.device, overrides) for path in find_weights(run, weights)]
        if len(tasks := sorted({model.task for model in self.models})) > 1:
            raise DataError(f"The runs are of different bundles: {', '.join(tasks)}. Make a Predictor for each.")
        self.task = tasks[0]
        self._prediction = importlib.import_module(
            f"monai_ext.tasks.{self.task}.prediction" + ".predictor" * (self.task == "segmentation")
        ).Prediction(self.models)
        self.plan = self._prediction.plan
        self.threshold = self._prediction.threshold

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
                found = self._prediction.with_probabilities(given) if probabilities else self._prediction.result(given)
        except RuntimeError as error:  # MONAI wraps what a transform raises
            raise find_ours(error) or error from None
        if found is None:
            raise SettingError(f"A {self.task} model gives no probabilities. Leave that argument out.")
        return found
