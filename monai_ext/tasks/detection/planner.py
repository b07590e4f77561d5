"""Deriving a detection plan from the training rows."""

from __future__ import annotations

import logging

import numpy as np

from monai_ext.io.depth import sampled_white
from monai_ext.tasks.detection.cases import LabeledImages
from monai_ext.tasks.detection.plan import UNET, Plan
from monai_ext.tasks.detection.rows import short
from monai_ext.utils import settings

_PIXELS = 384**2
_CROP_SIDE = 128
_SAMPLED_ROWS = 32
_FALSE_POSITIVE_RATE = 0.05

logger = logging.getLogger(__name__)


def _rate(images: LabeledImages) -> float | None:
    """The false-positive rate for which validation chooses a threshold, or None. A stored run keeps its own."""
    run = images.run
    stage = images.stage
    given = run.settings["false_positive_rate"]
    if given is False:
        return None
    if given is not None:
        return given
    if images.saved_plan is not None:
        return images.saved_plan.false_positive_rate
    earlier = images.earlier.false_positive_rate if images.earlier else None
    if stage.adapts or (stage.name == "seg" and earlier is None):  # whose classifier may never have been trained
        reason = "takes nothing from labels" if stage.adapts else "follows no run that chose one for its classifier"
        logger.info("Stage %s chooses no threshold: it %s.", stage.name, reason)
        return None
    return earlier or _FALSE_POSITIVE_RATE


def _white_level(images: LabeledImages) -> int:
    """The white of 16-bit images. A stored run keeps its own, and a later stage that of the earlier one."""
    if images.saved_plan is not None:
        return images.saved_plan.white_level
    found = sampled_white(images.rows.image, sorted(images.train))
    earlier = images.earlier
    return found if earlier is None else max(found, earlier.white_level)


def make_plan(images: LabeledImages) -> Plan:
    """Derive what is neither set, stored nor inherited from the training rows."""
    run = images.run
    saved = images.saved_plan
    rows = images.rows
    train = images.train
    if run.mode != "train" and saved is not None:
        return saved
    given = Plan.chosen_fields(run.settings, saved, run.source_plan)
    patch = settings.integer("patch_size", 16 if given["patch_size"] is None else given["patch_size"])
    unit = np.lcm(patch, 16)
    size = given["image_size"]
    if size is None:
        sampled = sorted(train)[:: len(train) // _SAMPLED_ROWS + 1]
        median = np.median([rows.image(row).shape[1:] for row in sampled], axis=0)
        size = (np.maximum(1, np.rint(median * min(1, (_PIXELS / median.prod()) ** 0.5) / unit)) * unit).tolist()
    size = settings.each_axis(settings.integer, "image_size", size, 2)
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
        groups_copies=images.groups_copies or (saved is None and images.stage.name == "joint"),
    )
    return plan.with_backbone(run)
