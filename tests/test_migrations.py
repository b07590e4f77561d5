"""Stored plans and checkpoints beyond the default runs, which `tests/bundles/test_release_*.py` resume and use."""

import json
import shutil
from functools import partial

import pytest
import torch

from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.migrations import migrate_checkpoint
from monai_ext.tasks import segmentation
from tests.support import bundles
from tests.support.formats import FIXTURES

RELEASE = FIXTURES / "release_2"


def test_a_plan_of_the_first_release_states_how_it_was_trained():
    plan = segmentation.Plan.load(FIXTURES / "release_1/segmentation/trained/models")
    assert (plan.loss_kind, plan.optimizer_kind, plan.augmentation) == ("partial", "adamw", "loader")
    assert not plan.keeps_thick_slices and not plan.chooses_components


def test_the_classes_that_arguments_chose_become_fields(tmp_path):
    run = shutil.copytree(RELEASE / "segmentation/killed", tmp_path / "run")
    assert segmentation.Plan.load(run / "models").optimizer_kind == "muon"
    parts = {"loss": "PartialDiceCELoss(smooth=0.1)", "optimizer": "AdamW(betas=[0.8, 0.9])"}
    (run / "run.json").write_text(json.dumps({"parts": parts}))
    plan = segmentation.Plan.load(run / "models")
    assert type(plan.make_loss(smooth=0.1)).__name__ == "PartialDiceCELoss"
    assert type(plan.make_optimizer([torch.zeros(1)], 0.1, betas=(0.8, 0.9))) is torch.optim.AdamW


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DiceLoss(softmax=True)", "DiceLoss(softmax=True)"),
        (
            "make_augmentation(plan=configure(scans=A(run=B())), probabilities=(blur=0))",
            "planned(probabilities=(blur=0))",
        ),
        ("$mine(@plan.labels)", None),
    ],
)
def test_a_users_part_is_still_compared_where_it_can_be(before, after):
    identity = {"validation set": "", "recipe": "short", "the config's loss": before}
    assert migrate_checkpoint({"format_version": 1, "identity": identity})["identity"].get("the config's loss") == after


@pytest.mark.parametrize("bundle", ["segmentation", "detection", "embedding"])
def test_a_stored_run_still_refuses_another_transform(bundle, tmp_path):
    run = shutil.copytree(RELEASE / bundle / "killed", tmp_path / "run")
    settings = json.loads((RELEASE / bundle / "settings.json").read_text())
    settings["train#random_transforms"] = [{"_target_": "RandGaussianNoised", "keys": "image"}]
    assert "RandGaussianNoised" in bundles.run(bundle, "train", RELEASE / bundle / "data", run, **settings).log
    assert CheckpointFolder(run / "models").load()["finished"] is False


def rename_the_wiring():
    from monai_ext import workflow

    workflow.schedule_of = workflow.warmup_linear_decay
    segmentation.augmentation_of = segmentation.make_augmentation
    segmentation.Patches = segmentation.PlannedPatchd
    segmentation.Patches.__name__ = "Patches"


def test_renaming_the_wiring_does_not_stop_a_run(tmp_path):
    train = partial(bundles.run, "segmentation", "train", RELEASE / "segmentation/data", tmp_path, epoch_length=1)
    train(max_epochs=1).ok()
    renamed = {
        "lr_scheduler#_target_": "monai_ext.workflow.schedule_of",
        "train#augmentation#_target_": "monai_ext.tasks.segmentation.augmentation_of",
        "train#random_transforms#0#_target_": "monai_ext.tasks.segmentation.Patches",
    }
    assert "Resuming from step 1" in train(max_epochs=2, setup=rename_the_wiring, **renamed).ok().log


def test_the_long_preset_describes_its_parts_as_release_2_did(tmp_path):
    bundles.run("segmentation", "long", RELEASE / "segmentation/data", tmp_path, max_epochs=1, epoch_length=1).ok()
    today = CheckpointFolder(tmp_path / "models").load()["identity"]
    assert today["the config's optimizer"] == "AdamW(lr=0.01, params=$@network.parameters())"
    assert today["the config's train#preprocessing"].startswith("Compose(transforms=[RandPatchd(mirror_axes=")
    migrated = migrate_checkpoint({"format_version": 1, "identity": dict(today)})["identity"]
    assert migrated["the config's train#preprocessing"] == today["the config's train#preprocessing"]
