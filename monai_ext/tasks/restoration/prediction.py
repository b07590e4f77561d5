"""`Predictor` for low-quality images and volumes."""

from __future__ import annotations

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec

from monai_ext.inference.prediction import TaskPrediction
from monai_ext.inference.sources import Source
from monai_ext.io.formats import Image, finite, read_image
from monai_ext.io.geometry import from_ras
from monai_ext.tasks.restoration.cache import oriented
from monai_ext.tasks.restoration.datasets import as_input, check_image
from monai_ext.utils.logs import job_logger


class Prediction(TaskPrediction):
    """Gives the restored image in the input's units, type and axis order. A volume covers the input's space."""

    shared = ("scale", "hounsfield")

    def _read(self, source: Source) -> Image:
        if source.paths:
            return read_image(source.only_path())
        if len(self.plan.scale) == 2:
            return Image(source.name, source.image(), None)
        volume = source.volume()
        return finite(Image(source.name, torch.from_numpy(np.array(volume.array)), volume.grid))

    def result(self, source: Source) -> MetaTensor:
        image = self._read(source)
        for note in check_image(self.plan, image):
            job_logger.warning("%s", note)
        item = {**as_input(self.plan, oriented(image)), "path": str(source.name), "grid": image.grid}
        restored = self.run([item] * len(self.models))["pred"].as_subclass(torch.Tensor)
        if image.grid is None:
            return source.result(restored)
        restored = torch.from_numpy(np.ascontiguousarray(from_ras(restored.numpy(), image.grid)))
        ratios = np.divide(image.grid.shape, restored.shape[1:])
        return source.result(restored, image.grid.affine @ from_matvec(np.diag(ratios), (ratios - 1) / 2))
