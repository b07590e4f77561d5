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
from monai_ext.workflow.run import Run

FROZEN = {
    "joint": (),
    "cls": ("backbone", "mask_head"),
    "seg": ("backbone", "classifier"),
    "cls_seg": (),
    "test": ("backbone", "classifier"),
}

logger = logging.getLogger(__name__)


class Stage:
    """The step of a staged training that a `run` is, or the single "joint" run.

    Without `init_weights`, a stage starts from the best model of the nearest earlier stage whose `output_dir` lies
    beside its own and has that stage's name.

    Attributes:
        name: "joint", "cls", "seg", "cls_seg" or "test".
        adapts: "test" fits the mask head to the network's own patch predictions.
        trains_on_validation: the last two train on validation rows, unless `train_on_trainset` is set.
        headline: the score that picks the best model.
    """

    def __init__(self, run: Run) -> None:
        self.name = name = settings.choice("stage", run.settings["stage"] or "joint", FROZEN)
        self.adapts = run.settings.get("tta", False)
        self.trains_on_validation = name in ("cls_seg", "test") and not run.settings.get("train_on_trainset")
        self.headline = {"cls": "auc", "seg": "f1"}.get(name, "overall")
        if run.mode != "train":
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
            logger.info("Stage %s starts from %s.", name, weights)
        elif self.adapts and not run.resumed:
            raise SettingError("Stage test needs a trained model. Give its run as --init_weights.")
        elif FROZEN[name] and not run.resumed and not run.settings.get("pretrained_backbone"):
            self._check_frozen_backbone(run)

    def _check_frozen_backbone(self, run: Run) -> None:
        """The bundle's own starts from random weights. One that the user chose may bring its own."""
        problem = f"Stage {self.name} freezes the backbone, and has no weights to start from."
        advice = "run --stage joint first, or give --pretrained_backbone or --init_weights."
        if not run.config.gives_network and run.settings.get("network_name") in (None, "UNet"):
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
