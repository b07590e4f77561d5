"""A pretrained backbone in a plan, and in the optimizer."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from monai_ext.errors import SettingError
from monai_ext.models.files import has_plan, read_plan
from monai_ext.models.plan import StoredPlan
from monai_ext.networks import PretrainedEncoder
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.model_choice import initial_weights
from monai_ext.workflow.run import Run
from monai_ext.workflow.schema import FIXED, Setting, path

PRETRAINED = PretrainedEncoder.__name__
_SETTING = "pretrained_backbone"
BACKBONE_SETTINGS = (
    Setting(_SETTING, path, None, "[Its name or folder](../../common.md#pretrained-backbones)"),
    Setting("backbone_lr_factor", settings.positive, 0.1, "Its share of `learning_rate`", resume=FIXED),
)

PlanType = TypeVar("PlanType", bound="BackbonePlan")


def _backbone_beside(weights: Path | None) -> dict[str, Any]:
    """The arguments of the pretrained backbone in the plan beside some weights, of whichever task; else none."""
    plan = read_plan(weights.parent) if weights and has_plan(weights.parent) else {}
    return plan["network_args"] if plan.get("network_name") == PRETRAINED else {}


def _other_networks(run: Run) -> list[str]:
    """The settings that describe a network without the backbone."""
    given = [key for key in ("network_name", "network_args") if run.settings.get(key) is not None]
    is_replaced = "@plan" not in str(run.config.raw("network_def") or "@plan")
    return [*given, "network_def"] if is_replaced else given


@dataclasses.dataclass
class BackbonePlan(StoredPlan):
    """A plan whose `network_name` may be `PretrainedEncoder`, with all that rebuilds it offline as `network_args`."""

    def with_backbone(self: PlanType, run: Run, min_side: int = 1) -> PlanType:
        """This plan with the `run`'s `pretrained_backbone`, or else with that of its `init_weights`.

        The published weights are fetched unless a checkpoint or `init_weights` of that backbone will replace them.
        `min_side` is `PretrainedEncoder`'s.
        """
        fields: Any = self
        given = run.settings[_SETTING]
        own = fields.network_args if fields.network_name == PRETRAINED else {}
        others = _other_networks(run)
        if not (own or others or run.resumed) and (own := _backbone_beside(initial_weights(run.settings))):
            fields = dataclasses.replace(fields, network_name=PRETRAINED, network_args=own | {"min_side": min_side})
        if given is None:
            if "backbone_lr_factor" in run.command.flags and not own:
                job_logger.warning("backbone_lr_factor has no effect without %s.", _SETTING)
            return fields
        name = str(Path(given))
        if others:
            raise SettingError(f"The network is the backbone {name}, so {others[0]} has no use. Leave one of them out.")
        if own and own["name"] != name:
            raise SettingError(
                f"The weights that this run starts from are of the backbone {own['name']}, not {name}. Leave "
                f"{_SETTING} out to go on with them, or start anew in a folder apart from theirs."
            )
        if own:
            return fields
        encoder = PretrainedEncoder.load(name, fields.image_size, min_side)
        plan = dataclasses.replace(fields, network_name=PRETRAINED, network_args=encoder.arguments)
        vars(plan)["_fetched"] = encoder
        return plan

    def encoder(self) -> PretrainedEncoder:
        """With the published weights, if the run starts from them."""
        fields: Any = self
        return vars(self).get("_fetched") or PretrainedEncoder(**fields.network_args, image_size=fields.image_size)


def public_backbone(plan: StoredPlan) -> str | None:
    """The name of a plan's pretrained backbone, without the folders above a local one."""
    if not isinstance(plan, BackbonePlan) or vars(plan)["network_name"] != PRETRAINED:
        return None
    name = Path(vars(plan)["network_args"]["name"])
    return name.name if name.is_absolute() or len(name.parts) > 2 else str(name)


def parameter_groups(network: nn.Module, learning_rate: float, backbone_lr_factor: float) -> list[dict[str, Any]]:
    """An optimizer's groups for a `network`. A pretrained backbone gets `backbone_lr_factor` x `learning_rate`."""
    encoders = [part for part in network.modules() if isinstance(part, PretrainedEncoder)]
    pretrained = dict.fromkeys(weight for encoder in encoders for weight in encoder.parameters())
    groups: list[dict[str, Any]] = [{"params": [weight for weight in network.parameters() if weight not in pretrained]}]
    if pretrained:
        groups.append({"params": list(pretrained), "lr": learning_rate * backbone_lr_factor})
    return groups
