"""The one way in which a model predicts: in validation, evaluation, inference, `Predictor` and the export's check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from monai.inferers import Inferer, SimpleInferer

from monai_ext.engines.parallel import place
from monai_ext.models.model import Model
from monai_ext.models.network_io import keep_first_output
from monai_ext.models.recorded_transforms import postprocessing_for, preprocessing_for
from monai_ext.utils.weights import unwrap


class Member(NamedTuple):
    """A network, with the plan and the parts through which it predicts."""

    plan: Any
    network: Any
    inferer: Any
    preprocessing: Any


def build_member(model: Model, number: int, device: torch.device, section: str = "") -> Member:
    """A member of a stored model, from the ids of its config. Those of evaluation are in the `section` "validate#"."""
    config = model.config_of(number)
    network = place(model.new_network(number), device, config.value(f"{section}evaluator#channels_last", True))
    keep_first_output(network)
    return Member(model.plans[number], network, *(config.value(section + name) for name in Member._fields[2:]))


class _EachPreprocessing:
    """Preprocesses an item for the first member of an ensemble, and its entry `others` for the later ones."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.first, *self.later = [transform or dict for transform in transforms]

    def __call__(self, item: Mapping[str, Any]) -> dict[str, Any]:
        others = {}
        for number, transform in enumerate(self.later):
            image = item.get("others", {}).get(str(number), item["image"])
            others[str(number)] = transform({**item, "image": image.clone()})["image"]
        return {**self.first(item), "others": others}


class ModelInferer(Inferer):
    """Predicts with the `members` of a model, between the transforms that they were validated with.

    Args:
        members: one, or those of an ensemble. They have the parts that their config gives.
        postprocessing: the config's.
        is_scored: the items have labels.

    Attributes:
        preprocessing: to run on each item; None if there is nothing to do.
        postprocessing: to run on each prediction.
    """

    def __init__(self, members: Sequence[Member], postprocessing: Any, is_scored: bool = False) -> None:
        self.members = [member._replace(inferer=member.inferer or SimpleInferer()) for member in members]
        first = self.members[0]
        transforms = [preprocessing_for(member.plan, member.preprocessing) for member in members]
        self.preprocessing = _EachPreprocessing(transforms) if members[1:] else transforms[0]
        self.postprocessing = postprocessing_for(first.plan, postprocessing, transforms[0], is_scored)
        if expect := getattr(first.inferer, "expect_postprocessing", None):
            expect(self.postprocessing)

    @property
    def networks(self) -> list[Any]:
        """The members', without any wrapper."""
        return [unwrap(member.network) for member in self.members]

    @staticmethod
    def prepare_batch(batch: Mapping[str, Any], device: torch.device, *_: Any, **__: Any) -> tuple[Any, ...]:
        """An evaluator's function of that name for an ensemble, which passes each member's images on."""
        others = tuple(image.to(device) for image in batch["others"].values())
        return batch["image"].to(device), batch.get("label"), others, {}

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        """The prediction for a batch. `network` is the first member's, and `args` are the later ones' images."""
        first, *later = self.members
        if not later:
            return first.inferer(inputs, network, *args, **kwargs)
        members = [first._replace(network=network), *later]
        images = [inputs, *args]
        if hasattr(first.inferer, "predict_together"):
            return first.inferer.predict_together(members, images)
        outputs = [member.inferer(image, member.network) for member, image in zip(members, images, strict=True)]
        return first.plan.combine(outputs)
