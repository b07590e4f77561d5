"""A task's share of `Predictor`: reading one input, and shaping its result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from monai.data import MetaTensor

from monai_ext.engines.batches import widen
from monai_ext.engines.parallel import to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.errors import SettingError
from monai_ext.inference.sources import Source
from monai_ext.models.inferer import ModelInferer, build_member
from monai_ext.models.model import Model


class TaskPrediction:
    """From one input to the result of a `model` on a `device`, with the parts and `settings` of its inference config.

    As it stands, it gives the network's postprocessed output for what the plan's `prepare` makes of a file.
    """

    def __init__(self, model: Model, device: torch.device, settings: Mapping[str, Any]) -> None:
        self.plan = model.plan
        self.device = device
        self.settings = settings
        self.precision = Precision(settings.get("amp", False), device, None)
        config = model.config_of(0)
        self._channels_last = config.value("evaluator#channels_last", True)
        members = [build_member(model, number, device) for number in range(len(model.plans))]
        self.inferer = ModelInferer(members, config.value("postprocessing"))

    def batch_of(self, image: torch.Tensor) -> torch.Tensor:
        """An item's image as the network takes it."""
        batch = image[None].to(self.device)
        return to_channels_last(batch) if self._channels_last else batch

    def infer(self, item: dict[str, Any], inferer: ModelInferer | None = None) -> dict[str, Any]:
        """The preprocessed item with its `pred`, as an evaluator has it before the postprocessing."""
        inferer = inferer or self.inferer
        item = inferer.preprocessing(item) if inferer.preprocessing else item
        others = [image[None].to(self.device) for image in item.get("others", {}).values()]
        with self.precision.autocast():
            pred = inferer(self.batch_of(item["image"]), inferer.members[0].network, *others)
        return {**item, "pred": widen(pred)[0]}

    def postprocess(self, sample: dict[str, Any]) -> dict[str, Any]:
        return self.inferer.postprocessing(sample) if self.inferer.postprocessing else sample

    def item(self, source: Source) -> dict[str, Any]:
        """What the bundle's inference would load for this input."""
        if not source.paths:
            raise SettingError(f"A {self.plan.task} model takes the path of a file, and no array.")
        return {"image": self.plan.prepare(source.only_path())}

    def result(self, source: Source) -> MetaTensor:
        return source.result(self.postprocess(self.infer(self.item(source)))["pred"])

    def with_probabilities(self, source: Source) -> tuple[MetaTensor, MetaTensor]:
        raise SettingError(f"A {self.plan.task} model gives no probabilities. Leave that argument out.")
