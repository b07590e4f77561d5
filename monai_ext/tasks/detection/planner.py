"""Deriving a detection plan from the training rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from monai_ext import settings
from monai_ext.data.pictures import read_picture
from monai_ext.tasks.detection.data import LabelledPictures, short
from monai_ext.tasks.detection.plan import UNET, Plan

_PIXELS = 384**2
_CROP_SIDE = 128
_SAMPLED_ROWS = 32


def make_plan(pictures: LabelledPictures, **chosen: Any) -> Plan:
    """Derive what is not `chosen` from the training rows; a later stage or a resumed run has it in a saved plan.

    Args:
        pictures: the data set.
        chosen: `image_size`, `crop_size`, `patch_size`, `network_name` and `network_args`, each perhaps None.
    """
    saved, rows, train = pictures.saved_plan, pictures.rows, pictures.train
    if pictures.run.mode != "train" and saved is not None:
        return saved.announced()
    given = Plan.fill_in(saved or pictures.stage.earlier, chosen)
    patch = settings.integer("patch_size", 16 if given["patch_size"] is None else given["patch_size"])
    unit, size = np.lcm(patch, 16), given["image_size"]
    if size is None:
        sampled = map(rows.locate, sorted(train)[:: len(train) // _SAMPLED_ROWS + 1])
        median = np.median([read_picture(source.source(row, "image")).shape[1:] for source, row in sampled], axis=0)
        size = (np.maximum(1, np.rint(median * min(1, (_PIXELS / median.prod()) ** 0.5) / unit)) * unit).tolist()
    size = [settings.integer("image_size", side) for side in settings.per_axis("image_size", size, 2)]
    # Without a mask there is no telling whether a crop shows what makes its picture positive.
    all_masked = rows.has_mask[train][rows.labels[train] > 0].all()
    crop = np.minimum(size, -(-_CROP_SIDE // unit) * unit).tolist() if all_masked else size
    name = given["network_name"] or "UNet"
    return Plan(
        image_size=size,
        crop_size=crop if given["crop_size"] is None else given["crop_size"],
        patch_size=patch,
        network_name=name,
        network_args={**(UNET if name == "UNet" else {}), **(given["network_args"] or {})},
        train_cases=pictures.seen,
        validation_cases=[short(rows.keys[row]) for row in pictures.validation],
        data_digest=rows.digest(),
    ).announced()
