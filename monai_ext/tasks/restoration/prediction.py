"""`Predictor` for low-quality images and volumes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec

from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.io.appearance import WholeImage, read_color_space, split_alpha
from monai_ext.io.formats import Image, finite
from monai_ext.io.geometry import from_ras
from monai_ext.tasks.restoration import large
from monai_ext.tasks.restoration.cache import oriented
from monai_ext.tasks.restoration.datasets import as_input, check_image, read_input


class Prediction(TaskPrediction):
    """Gives the restored image in the input's units, type and axis order. A volume covers the input's space.

    Any alpha is the last channel, and a file's color profile is in `meta["icc_profile"]`.
    """

    def _read(self, source: Source) -> tuple[Image, WholeImage]:
        if source.paths:
            return read_input(source.only_path())
        if len(self.plan.scale) == 2:
            whole = split_alpha(source.image_with_alpha().numpy())
            return Image(source.name, torch.from_numpy(whole.colors), None), whole
        volume = source.volume()
        image = finite(Image(source.name, torch.from_numpy(np.array(volume.array)), volume.grid))
        return image, WholeImage(oriented(image))

    def _from_strips(self, item: dict[str, Any]) -> torch.Tensor:
        """The postprocessed prediction, without ever holding all of it as floats."""
        member = self.inferer.members[0]
        strips = member.inferer.strips(self.batch_of(self.inferer.preprocessing(item)["image"]), member.network)
        channels, *sides = item["image"].shape
        step = self.plan.scale[0]
        if "alpha" in item:
            channels += 1
        result = np.empty((channels, *np.multiply(sides, self.plan.scale)), item["dtype"])
        with self.precision.autocast():
            for row, strip in enumerate(large.finished_strips(self.plan, item, strips)):
                result[:, row * step : (row + 1) * step] = strip
        return torch.from_numpy(result)

    def result(self, source: Source) -> MetaTensor:
        image, whole = self._read(source)
        is_large = large.result_values(self.plan, image.values.shape) > large.LARGE_VALUES
        in_strips = is_large and large.allows_strips(
            self.plan, self.inferer.members[0].inferer, self.inferer.postprocessing
        )
        source.warn([*check_image(self.plan, image, in_strips, self.settings["check_units"]), *whole.notes])
        item = {**as_input(self.plan, whole.colors, whole.alpha), "path": str(source.name), "grid": image.grid}
        restored = self._from_strips(item) if in_strips else self.postprocess(self.infer(item))["pred"]
        if image.grid is None:
            result = source.result(restored)
            if source.paths and (profile := read_color_space(source.name, len(result)).profile):
                result.meta["icc_profile"] = profile
            return result
        restored = restored.as_subclass(torch.Tensor)
        restored = torch.from_numpy(np.ascontiguousarray(from_ras(restored.numpy(), image.grid)))
        ratios = np.divide(image.grid.shape, restored.shape[1:])
        return source.result(restored, image.grid.affine @ from_matvec(np.diag(ratios), (ratios - 1) / 2))
