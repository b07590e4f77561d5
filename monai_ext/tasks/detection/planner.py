"""Deriving a detection plan from the training rows."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from monai_ext.io.depth import sampled_white
from monai_ext.tasks.detection.cases import LabeledImages
from monai_ext.tasks.detection.plan import UNET, Plan
from monai_ext.tasks.detection.rows import short
from monai_ext.utils import settings
from monai_ext.workflow.run import from_settings

_PIXELS = 384**2
_CROP_SIDE = 128
_SAMPLED_ROWS = 32
_FALSE_POSITIVE_RATE = 0.05

logger = logging.getLogger(__name__)


def _rate(images: LabeledImages) -> float | None:
    """A stored run keeps its own. Configs of the first release lack the setting, and choose no threshold."""
    run = images.run
    stage = images.stage
    given = run.settings.get("false_positive_rate", False)
    if given is False:
        return None
    if given is not None:
        return given
    if images.saved_plan is not None:
        return images.saved_plan.false_positive_rate
    earlier = stage.earlier.false_positive_rate if stage.earlier else None
    if stage.adapts or (stage.name == "seg" and earlier is None):  # whose classifier may never have been trained
        reason = "takes nothing from labels" if stage.adapts else "follows no run that chose one for its classifier"
        logger.info("Stage %s chooses no threshold: it %s.", stage.name, reason)
        return None
    return earlier or _FALSE_POSITIVE_RATE


def _white_level(images: LabeledImages) -> int:
    """A stored run keeps its own, and a later stage sees the earlier one's images as that did."""
    if images.saved_plan is not None:
        return images.saved_plan.white_level
    found = sampled_white(images.rows.image, sorted(images.train))
    earlier = images.stage.earlier
    return found if earlier is None else max(found, earlier.white_level)


@from_settings
def make_plan(
    images: LabeledImages,
    *,
    image_size: Any = None,
    crop_size: Any = None,
    patch_size: Any = None,
    network_name: Any = None,
    network_args: Any = None,
    pretrained_backbone: Any = None,
) -> Plan:
    """Derive what is not given from the training rows; a later stage or a resumed run has it in a saved plan.

    Args:
        images: the data set.
        image_size, crop_size, patch_size, network_name, network_args, pretrained_backbone: the bundle's settings.
    """
    chosen = Plan.fields_among(locals())
    saved = images.saved_plan
    rows = images.rows
    train = images.train
    if images.run.mode != "train" and saved is not None:
        return saved.logged()
    before = saved or images.stage.earlier
    given = Plan.fill_in(before, chosen)
    inherited = before.overlays if before and network_name is None and network_args is None else {}
    patch = settings.integer("patch_size", 16 if given["patch_size"] is None else given["patch_size"])
    unit = np.lcm(patch, 16)
    size = given["image_size"]
    if size is None:
        sampled = sorted(train)[:: len(train) // _SAMPLED_ROWS + 1]
        median = np.median([rows.image(row).shape[1:] for row in sampled], axis=0)
        size = (np.maximum(1, np.rint(median * min(1, (_PIXELS / median.prod()) ** 0.5) / unit)) * unit).tolist()
    size = [settings.integer("image_size", side) for side in settings.per_axis("image_size", size, 2)]
    # Without a mask there is no telling whether a crop shows what makes its image positive.
    all_masked = rows.has_mask[train][rows.labels[train] > 0].all()
    crop = np.minimum(size, -(-_CROP_SIDE // unit) * unit).tolist() if all_masked else size
    name = given["network_name"] or "UNet"
    plan = Plan(
        image_size=size,
        crop_size=crop if given["crop_size"] is None else given["crop_size"],
        patch_size=patch,
        network_name=name,
        network_args={**(UNET if name == "UNet" else {}), **(given["network_args"] or {})},
        train_cases=images.seen,
        own_cases=[short(rows.keys[row]) for row in train],
        validation_cases=[short(rows.keys[row]) for row in images.validation],
        data_digest=rows.digest(),
        false_positive_rate=_rate(images),
        empty_masks=images.empty_masks,
        white_level=_white_level(images),
        overlays={key: recipe for key, recipe in inherited.items() if key == "network_def"},
    )
    return plan.with_backbone(images.run, pretrained_backbone).logged()
