"""Loupe's stages: what each trains, and which weights it starts from."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from torch import nn

from monai_ext.errors import SettingError
from monai_ext.losses import DetectionLoss
from monai_ext.networks import PatchDetector
from monai_ext.tasks.detection.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.plan import PLANNED_NETWORK
from monai_ext.workflow.run import Run, from_settings

FROZEN = {
    "joint": (),
    "cls": ("backbone", "mask_head"),
    "seg": ("backbone", "classifier"),
    "cls_seg": (),
    "test": ("backbone", "classifier"),
}

logger = logging.getLogger(__name__)


class Stage:
    """One step of a staged training, or the single "joint" run.

    Without `init_weights`, a stage starts from the best model of the nearest earlier stage whose `output_dir` lies
    beside its own and has that stage's name.

    Args:
        run: the bundle's run.
        name: "joint", "cls", "seg", "cls_seg" or "test".
        train_on_trainset: the last two train on the train split, and not on validation rows.
        tta: "test" adapts the mask head to the network's own patch predictions.

    Attributes:
        earlier: the plan beside the weights that it starts from, if there is one.
        headline: the score that picks the best model.
    """

    @from_settings
    def __init__(self, run: Run, name: str = "joint", train_on_trainset: bool = False, tta: bool = False) -> None:
        self.name = name = settings.choice("stage", settings.literal(name) or "joint", FROZEN)
        self.adapts = settings.flag("tta", tta)
        self.earlier = None
        training = run.mode == "train"
        self.trains_on_validation = name in ("cls_seg", "test") and not settings.flag(
            "train_on_trainset", train_on_trainset
        )
        self.headline = {"cls": "auc", "seg": "f1"}.get(name, "overall")
        if not training:
            return
        if self.adapts != (name == "test"):
            raise SettingError(
                "tta goes with --stage test, which trains nothing without it. To score a model on the whole validation "
                "split, give --stage test to evaluate.json."
            )
        before = list(FROZEN)[: list(FROZEN).index(name)]
        beside = [run.output_dir.absolute().parent / stage / "models" / "model.pt" for stage in reversed(before)]
        weights = run.settings.get("init_weights") or next(filter(Path.is_file, beside), None)
        if weights is not None:
            run.settings["init_weights"] = str(weights)
            folder = Path(str(weights)).expanduser().parent
            self.earlier = Plan.load(folder) if (folder / "plan.json").exists() else None
            logger.info("Stage %s starts from %s.", name, weights)
        elif self.adapts and not run.resumed:
            raise SettingError("Stage test needs a trained model. Give its model.pt as --init_weights.")
        elif FROZEN[name] and not run.resumed and not run.settings.get("pretrained_backbone"):
            self._check_frozen_backbone(run)

    def _check_frozen_backbone(self, run: Run) -> None:
        """The bundle's own starts from random weights. One that the user chose may bring its own."""
        problem = f"Stage {self.name} freezes the backbone, and has no weights to start from."
        advice = "run --stage joint first, or give --pretrained_backbone or --init_weights."
        is_planned = run.config.raw("network_def") in (None, PLANNED_NETWORK)
        if is_planned and run.settings.get("network_name") in (None, "UNet"):
            raise SettingError(f"{problem} It would stay random, so {advice}")
        job_logger.warning("%s Unless it is pretrained, %s", problem, advice)

    def freeze(self, network: nn.Module) -> nn.Module:
        if isinstance(network, PatchDetector):
            return network.freeze(FROZEN[self.name])
        if FROZEN[self.name]:
            raise SettingError(f"Stage {self.name} freezes parts of a PatchDetector. Put your backbone into one.")
        return network

    def key_metric(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Put the bundle's own metric under the name of the score that this stage is judged by."""
        return {self.headline if name == "overall" else name: metric for name, metric in metrics.items()}

    def loss(self, plan: Plan) -> DetectionLoss:
        unused: Any = {"cls": {"mask_weight": 0}, "seg": {"patch_weight": 0, "image_weight": 0}}.get(self.name, {})
        return DetectionLoss(plan.patch_size, adapt=self.adapts, **unused)
