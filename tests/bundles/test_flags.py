"""A setting does what it says, or the run stops before it writes anything."""

import json
import shutil
import sys

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from monai.losses import DiceLoss

from monai_ext.errors import find_ours
from monai_ext.utils import warning_log
from tests.support import bundles
from tests.support.formats import FIXTURES
from tests.support.overlays import BUNDLES

RELEASE = FIXTURES / "release_2"
every_bundle = pytest.mark.parametrize("bundle", BUNDLES)
every_mode = pytest.mark.parametrize("mode", ["train", "evaluate", "inference"])
SEEN = []


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds one id of a bundle in this process, as a command would. Modes after training get a stored model."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("monai.bundle.workflows._apply_logging_file", lambda file: None)

    def call(bundle, mode, overlay=None, part="runtime", **flags):
        files = bundles.config_files(bundle, mode)
        own = {"imports": [f"$import {__name__} as tests"], "look": [f"$tests.SEEN.append((@runtime, @{part}))"]}
        own["imports"] += json.loads((bundles.ROOT / files[0]).read_text()).get("imports", [])
        (tmp_path / "mine.json").write_text(json.dumps(own | (overlay or {})))
        usual = {"dataset_dir": str(RELEASE / bundle / "data"), "output_dir": str(tmp_path / "out"), "device": "cpu"}
        if bundle == "embedding" and mode == "train":
            usual["class_depth"] = 2  # its five patients are too few to be the identities
        if mode != "train":
            usual["model_dir"] = str(RELEASE / bundle / "finished" / "models")
        if mode != "inference":
            usual["deterministic"] = False
        try:
            monai.bundle.run("look", config_file=[*files, str(tmp_path / "mine.json")], **usual | flags)
        except RuntimeError as error:
            raise find_ours(error) or error from None
        finally:
            warning_log.stop_recording()
        return SEEN.pop()[1]

    return call


@pytest.fixture
def refused(build, tmp_path):
    def call(message, *arguments, **flags):
        with pytest.raises(ValueError, match=message):
            build(*arguments, **flags)
        assert "part" in flags or not (tmp_path / "out").exists()

    return call


@every_bundle
@every_mode
def test_an_unknown_flag_or_argument_names_the_nearest(bundle, mode, refused):
    engine = "evaluator" if mode == "inference" else "validate#evaluator"
    refused("--num_worker is not .* mean --num_workers", bundle, mode, num_worker=0)
    refused(f"mean {engine}#non_blocking", bundle, mode, **{f"{engine}#nonblocking": True})
    refused("mine.json sets ampp, .* mean amp", bundle, mode, {"ampp": False})


@pytest.mark.parametrize(
    ("overlay", "flags", "message"),
    [
        ({}, {"lr": 0.1}, "mean --learning_rate"),
        ({}, {"splits_file": None}, "mean --split_file"),
        ({}, {"train#trainer#max_epoch": 1}, "mean train#trainer#max_epochs"),
        ({}, {"train#dataloader#num_worker": 1}, "mean train#dataloader#num_workers"),
        ({}, {"validate#windows#overlpa": 0.1}, "mean validate#windows#overlap"),
        ({}, {"train#trainer#max_grad_norm": None}, "MONAI drops .* write null"),
        ({}, {"ema_decay": None}, "MONAI drops --ema_decay"),
        ({}, {"+train#handlers": []}, "would replace train#handlers"),
        ({"epochs": 3}, {}, "mean max_epochs"),
        ({"validate#additional_metric": {}}, {}, "mean validate#additional_metrics"),
        ({"+train#random_transform": []}, {}, "mean train#random_transforms"),
        ({"+train#random_transforms": [{"_target_": "RandFlipd", "key": "image"}]}, {}, "#2#keys"),
        ({}, {"weights": "model.pt"}, "as --init_weights"),
        ({"model_dir": "elsewhere"}, {}, "model_dir has no effect in training"),
        ({}, {"effects": "noise"}, "no part of these configs reads it"),
        ({"network_def": {"_target_": "torch.nn.Identity"}}, {"network_name": "UNet"}, "network_def is replaced"),
        ({"optimizer#lr": 0.5}, {"learning_rate": 0.1}, "--learning_rate has no effect"),
    ],
)
def test_what_training_would_pass_over_is_refused(overlay, flags, message, refused):
    refused(message, "segmentation", "train", overlay, **flags)


def test_an_edited_copy_and_an_args_file_are_checked_too(tmp_path):
    config = json.loads((bundles.ROOT / bundles.config_files("detection", "train")[0]).read_text())
    (tmp_path / "train.json").write_text(json.dumps({**config, "max_epoch": 3}))
    (tmp_path / "args.json").write_text(json.dumps({"epochs": 3}))
    for files, given in (
        ([str(tmp_path / "train.json")], {}),
        (bundles.config_files("detection", "train"), {"args_file": str(tmp_path / "args.json")}),
    ):
        outcome = bundles.Job(1, bundles.run_files, files, None, {"output_dir": str(tmp_path), **given}).finish()
        assert outcome.codes == [1] and "Did you mean max_epochs?" in outcome.log


def test_ids_that_something_reads_are_allowed(build):
    overlay = {"_note": "mine", "rate": 1, "copied": 2, "mine": ["@rate", "%copied"], "other_run": ["$print()"]}
    overlay |= {"loss": {"_target_": "DiceLoss", "softmax": True}}  # an overlay for training serves inference too
    stock = {"bundle_root": ".", "experiment_name": "a", "_meta_#version": "1", "weights": None}
    assert build("segmentation", "inference", overlay, "mine", rate=3, copied=4, **stock) == [3, 4]


def test_false_and_null_in_a_flag_are_no_text(build):
    overlay = {"mine": {"_target_": "DiceLoss", "squared_pred": "@squared"}, "squared": True}
    loss = build("segmentation", "train", overlay, "mine", squared="false", **{"mine#jaccard": "false"})
    assert isinstance(loss, DiceLoss) and loss.jaccard is False and loss.squared_pred is False
    assert build("detection", "train", network_args={"bias": "false"}).settings["network_args"] == {"bias": False}


@every_bundle
@pytest.mark.parametrize("mode", ["evaluate", "inference"])
def test_training_flags_may_be_repeated_and_cannot_change_a_trained_model(bundle, mode, build, refused):
    refused("give them as --weights", bundle, mode, init_weights="other.pt")
    name = "image_size" if bundle == "embedding" else "patch_size"
    refused(f"--{name} 400 has no effect .* trained with", bundle, mode, **{name: 400})
    size = json.loads((RELEASE / bundle / "finished/models/plan.json").read_text())[name]
    build(bundle, mode, **json.loads((RELEASE / bundle / "settings.json").read_text()), **{name: size})


@pytest.mark.parametrize(
    ("bundle", "mode", "flags", "message"),
    [
        ("restoration", "inference", {"scale": 3, "part": "plan"}, "this model enlarges by"),
        ("restoration", "inference", {"network_args": {"blocks": 9}, "part": "plan"}, "cannot change a trained"),
        ("restoration", "inference", {"low_quality_dir": "small"}, "images to restore as --dataset_dir"),
        ("restoration", "train", {"adversarial_weight": 0.5}, "no part of these configs"),
        ("segmentation", "inference", {"weights_key": "ema"}, "Give it with --weights"),
        ("detection", "train", {"stage": "cls", "part": "schedule"}, "would stay random"),
        ("detection", "evaluate", {"false_positive_rate": 0.3, "part": "validate#evaluator"}, "sets no threshold"),
        ("segmentation", "train", {"optimizer#weight_decy": 0.1, "part": "optimizer"}, "nearest is weight_decay"),
        ("segmentation", "train", {"loss#smooth": 0.1, "part": "loss"}, "smooth, which PooledDiceCELoss"),
        ("segmentation", "train", {"optimizer#amsgrad": True, "part": "optimizer"}, "amsgrad, which ConvMuon"),
        ("segmentation", "train", {"loss#_target_": "DiceLoss", "part": "steps_per_epoch"}, "softmax to true"),
        ("restoration", "train", {"loss#floor": 0.1, "part": "loss"}, "floor, which CharbonnierLoss"),
    ],
)
def test_a_setting_that_cannot_be_honored_is_refused(bundle, mode, flags, message, refused):
    refused(message, bundle, mode, **flags)


@every_bundle
def test_arguments_change_the_planned_parts_or_are_refused(bundle, build, refused):
    optimizer = build(bundle, "train", part="optimizer", **{"optimizer#betas": [0.5, 0.6], "optimizer#eps": 0.1})
    assert type(optimizer).__name__ == ("ConvMuon" if bundle == "segmentation" else "AdamW")
    assert list(optimizer.defaults["betas"]) == [0.5, 0.6] and optimizer.defaults["eps"] == 0.1
    refused("network_args has depht, which", bundle, "train", part="network", network_args={"depht": 3})


def test_the_full_recipe_keeps_its_optimizer(build):
    optimizer = build("segmentation", "train", part="optimizer", gpu_memory=8, **{"optimizer#weight_decay": 0.1})
    assert type(optimizer).__name__ == "ConvMuon" and optimizer.defaults["weight_decay"] == 0.1
    optimizer = build("segmentation", "train", part="optimizer", gpu_memory=8, **{"plan#optimizer_kind": "sgd"})
    assert type(optimizer) is torch.optim.SGD and optimizer.defaults["nesterov"]


def test_a_flip_that_would_confuse_twins_is_refused(refused, tmp_path):
    label = np.zeros((60, 40, 8), np.uint8)
    label[8:15, 20:28], label[44:51, 20:28], label[2:20, 2:18] = 1, 2, 3
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number in range(5):
        image = np.random.default_rng(number).random(label.shape, np.float32)
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), tmp_path / "images" / f"{number}.nii")
        nibabel.save(nibabel.Nifti1Image(label, np.eye(4)), tmp_path / "labels" / f"{number}.nii")
    flags = {"part": "plan", "dataset_dir": str(tmp_path), "mirror_axes": [0]}
    refused("would put label_1 where label_2 lies", "segmentation", "train", **flags)


def test_evaluation_reads_the_training_data_as_training_did(build, tmp_path):
    models = shutil.copytree(RELEASE / "embedding/finished/models", tmp_path / "run/models")
    trained = {"dataset_dir": str(RELEASE / "embedding/data"), "channel_order": "bgr", "far": 0.25}
    (tmp_path / "run/run.json").write_text(json.dumps({"settings": trained}))
    assert build("embedding", "evaluate", model_dir=str(models)).settings["channel_order"] == "bgr"
    assert build("embedding", "evaluate", part="far", model_dir=str(models)) == 0.25
    given = build("embedding", "evaluate", model_dir=str(models), channel_order="rgb")
    assert given.settings["channel_order"] == "rgb"


def test_a_threshold_is_not_used_with_another_mirror(build):
    for mirror in (False, True):
        both = {"both": ["@validate#evaluator", "@validate#key_metric#accuracy"]}
        _, metric = build("embedding", "evaluate", both, "both", mirror=mirror)
        assert (metric.threshold is None) == mirror
