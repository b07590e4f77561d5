"""Deriving an embedding plan from the training images."""

from __future__ import annotations

import numpy as np

from monai_ext.errors import SettingError
from monai_ext.models.fine_tuning import inherited_white
from monai_ext.tasks.embedding.cases import Identities
from monai_ext.tasks.embedding.plan import Plan, regressor_args
from monai_ext.utils import settings

_LONGEST_SIDE = 112
_SAMPLED_IMAGES = 32
_MIN_MAP_SIDE = 4  # of a backbone's features; a coarser map has lost the layout that tells identities apart


def make_plan(identities: Identities) -> Plan:
    """Derive what is neither set, stored nor inherited from the training images."""
    run = identities.run
    saved = identities.saved_plan
    train = identities.train
    flip = run.settings.get("flip", False)
    given = Plan.chosen_fields({"turned_copies": None} | run.settings, saved, run.source_plan)
    if given["turned_copies"] is True and (flip or given["mirror"]):
        raise SettingError(
            "With turned_copies a mirror image is another identity, and with flip or mirror it is the same. Leave "
            "one of them out."
        )
    if run.mode != "train" and saved is not None:
        return saved
    if run.batch_size < 2 * run.world.size * len(run.devices):
        raise SettingError(f"batch_size is {run.batch_size}, and each device needs two images or more. Raise it.")
    if (size := given["image_size"]) is None:
        sampled = train[:: len(train) // _SAMPLED_IMAGES + 1]
        median = np.median([identities.images[int(index)]["image"].shape[1:] for index in sampled], axis=0)
        size = np.ceil(median * min(1, _LONGEST_SIDE / median.max())).tolist()
    size = settings.each_axis(settings.integer, "image_size", size, 2)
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
        white_level=inherited_white(identities.images.white_level_of(train), run.source_plan)
        if saved is None
        else saved.white_level,
        reads_folder_names=saved is None or saved.reads_folder_names,
    )
    return plan.with_backbone(run, _MIN_MAP_SIDE)
