"""Deriving an embedding plan from the training images."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from monai_ext.errors import SettingError
from monai_ext.tasks.embedding.cases import Identities
from monai_ext.tasks.embedding.plan import Plan, regressor_args
from monai_ext.utils import settings
from monai_ext.workflow.run import from_settings

_LONGEST_SIDE = 112
_SAMPLED_IMAGES = 32
_MIN_MAP_SIDE = 4  # of a backbone's features; a coarser map has lost the layout that tells identities apart


@from_settings
def make_plan(
    identities: Identities,
    flip: bool = False,
    *,
    image_size: Any = None,
    embedding_size: Any = None,
    mirror: Any = None,
    network_name: Any = None,
    network_args: Any = None,
    pretrained_backbone: Any = None,
    turned_copies: Any = None,
) -> Plan:
    """Derive what is not given from the training images; a resumed or evaluated run has it in its saved plan.

    Args:
        identities: the data set.
        flip: whether training mirrors images, and so whether `mirror` is on by default.
        image_size, embedding_size, mirror, network_name, network_args, pretrained_backbone, turned_copies: the
            bundle's settings.
    """
    chosen = Plan.fields_among(locals())
    saved = identities.saved_plan
    train = identities.train
    given = Plan.fill_in(saved, chosen)
    if given["turned_copies"] is True and (flip or given["mirror"]):
        raise SettingError(
            "With turned_copies a mirror image is another identity, and with flip or mirror it is the same. Leave "
            "one of them out."
        )
    if identities.run.mode != "train" and saved is not None:
        return dataclasses.replace(saved, mirror=given["mirror"]).logged()
    run = identities.run
    if run.batch_size < 2 * run.world.size * len(run.devices):
        raise SettingError(f"batch_size is {run.batch_size}, and each device needs two images or more. Raise it.")
    if (size := given["image_size"]) is None:
        sampled = train[:: len(train) // _SAMPLED_IMAGES + 1]
        median = np.median([identities.images[int(index)]["image"].shape[1:] for index in sampled], axis=0)
        size = np.ceil(median * min(1, _LONGEST_SIDE / median.max())).tolist()
    size = [settings.integer("image_size", side) for side in settings.per_axis("image_size", size, 2)]
    name = given["network_name"] or "Regressor"
    plan = Plan(
        image_size=size,
        embedding_size=128 if given["embedding_size"] is None else given["embedding_size"],
        num_classes=int(identities.classes.max()) + 1,
        mirror=flip if given["mirror"] is None else given["mirror"],
        network_name=name,
        network_args={**(regressor_args(size) if name == "Regressor" else {}), **(given["network_args"] or {})},
        train_cases=identities.trained,
        validation_cases=identities.held_out,
        data_digest=[part.fingerprint() for part in identities.images.parts],
        turned_copies=given["turned_copies"] or False,
        white_level=identities.images.white_level_of(train) if saved is None else saved.white_level,
    )
    return plan.with_backbone(run, pretrained_backbone, _MIN_MAP_SIDE).logged()
