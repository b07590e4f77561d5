"""A pretrained backbone in a plan, and in the optimizer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from monai_ext.errors import SettingError
from monai_ext.networks import PretrainedEncoder
from monai_ext.utils import settings
from monai_ext.workflow.plan import StoredPlan
from monai_ext.workflow.run import Run
from monai_ext.workflow.schema import FIXED, Setting, path

PRETRAINED = PretrainedEncoder.__name__
BACKBONE_SETTINGS = (
    Setting("backbone", path, None, "A [pretrained one](../../common.md#pretrained-backbones): its name or folder"),
    Setting("backbone_lr_factor", settings.positive, 0.1, "Its share of `learning_rate`", resume=FIXED),
)

PlanType = TypeVar("PlanType", bound="BackbonePlan")


@dataclasses.dataclass
class BackbonePlan(StoredPlan):
    """A plan whose `network_name` may be `PretrainedEncoder`, with all that rebuilds it offline as `network_args`."""

    def with_backbone(self: PlanType, run: Run, backbone: Any, before: PlanType | None) -> PlanType:
        """This plan with the `backbone` of a run's settings, or with that of the plan `before` it.

        The published weights are fetched unless a checkpoint or `init_weights` of that backbone will replace them.
        """
        fields: Any = self
        earlier: Mapping[str, Any] = getattr(before, "network_args", {})
        inherited = fields.network_args.get("name") if fields.network_name == PRETRAINED else None
        if (name := settings.literal(backbone) or inherited) is None:
            return self
        if given := [key for key in ("network_name", "network_args") if run.settings.get(key) is not None]:
            raise SettingError(f"The network is the backbone {name}, so {given[0]} has no use. Leave one of them out.")
        if earlier.get("name") == str(name) and (run.resumed or run.settings.get("init_weights")):
            return dataclasses.replace(fields, network_name=PRETRAINED, network_args=dict(earlier))
        encoder = PretrainedEncoder.load(name, fields.image_size)
        plan = dataclasses.replace(fields, network_name=PRETRAINED, network_args=encoder.arguments)
        vars(plan)["_fetched"] = encoder
        return plan

    def encoder(self) -> PretrainedEncoder:
        """With the published weights, if the run starts from them."""
        fields: Any = self
        return vars(self).get("_fetched") or PretrainedEncoder(**fields.network_args, image_size=fields.image_size)


def parameter_groups(network: nn.Module, learning_rate: float, backbone_lr_factor: float) -> list[dict[str, Any]]:
    """An optimizer's groups for a `network`. A pretrained backbone in it gets `backbone_lr_factor` times the rate."""
    encoders = [part for part in network.modules() if isinstance(part, PretrainedEncoder)]
    pretrained = dict.fromkeys(weight for encoder in encoders for weight in encoder.parameters())
    groups: list[dict[str, Any]] = [{"params": [weight for weight in network.parameters() if weight not in pretrained]}]
    if pretrained:
        groups.append({"params": list(pretrained), "lr": learning_rate * backbone_lr_factor})
    return groups
