"""The segmentation bundle on 2D images, regions, overlaps and sided labels, and with a budget."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support import bundles

LEARN = {"max_epochs": 1, "epoch_length": 80, "ema_decay": 0.9}


def run(mode, data, output, **settings):
    return bundles.run("segmentation", mode, data, output, **settings)


def plan_of(output):
    return json.loads((output / "models" / "plan.json").read_text())


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.eye(4)), path)


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def test_2d_images_of_any_size_and_color(tmp_path):
    rng, data = np.random.RandomState(0), tmp_path / "data"
    (data / "images").mkdir(parents=True), (data / "labels").mkdir()
    for number in range(10):
        mask = np.zeros((20 + 3 * number, 50 - 2 * number), np.uint8)
        mask[3 + number : 12 + number, 5:20] = 1
        image = Image.fromarray((rng.rand(*mask.shape) * 60 + 150 * mask).astype(np.uint8))
        image.convert("L" if number % 2 else "RGB").save(
            data / "images" / f"{number}.{('png', 'jpg', 'tif')[number % 3]}"
        )
        label = Image.fromarray(mask * 7)
        label.putpalette([9, 9, 9] * 7 + [255, 0, 0]) if number % 2 else None
        label.save(data / "labels" / f"{number}.png")
    run("train", data, tmp_path / "out", **LEARN).ok()
    run("evaluate", data, tmp_path / "out").ok()
    assert plan_of(tmp_path / "out")["flat_axis"] == 2 and bundles.scores(tmp_path / "out")["dice_label_7"] > 0.9
    run("inference", data, tmp_path / "new", model_dir=str(tmp_path / "out" / "models")).ok()
    for number in range(10):
        found, true = (
            np.asarray(Image.open(folder / f"{number}.png"))
            for folder in (tmp_path / "new/predictions", data / "labels")
        )
        assert dice(found == 7, true == 7) > 0.9
    (tmp_path / "shots").mkdir()
    for number in range(3):
        image.save(tmp_path / "shots" / f"shot_{number:04}.png")
    run("inference", tmp_path / "shots", tmp_path / "gray", model_dir=str(tmp_path / "out" / "models")).ok()
    assert len(list((tmp_path / "gray" / "predictions").iterdir())) == 3


def nested(number):
    label = np.zeros((16, 16, 16), np.uint8)
    label[2:13, 2 + number % 3 : 13, 3:14], label[5:10, 5:10, 4 + number % 4 : 11] = 1, 2
    return (np.random.RandomState(number).randn(16, 16, 16) * 10 + 100.0 * label).astype(np.float32), label


def test_regions_train_and_are_scored_by_region(tmp_path):
    for number in range(5):
        for folder, array in zip(("images", "labels"), nested(number), strict=True):
            save(tmp_path / "data" / folder / f"c{number}.nii.gz", array)
    labels = {"labels": {"background": 0, "organ": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]}
    (tmp_path / "data" / "dataset.json").write_text(json.dumps(labels))
    run("train", tmp_path / "data", tmp_path, **LEARN).ok()
    run("evaluate", tmp_path / "data", tmp_path).ok()
    (path,), scores = (tmp_path / "predictions").iterdir(), bundles.scores(tmp_path)
    found, true = voxels(path), voxels(tmp_path / "data" / "labels" / path.name)
    assert scores["dice_organ"] == pytest.approx(dice(found > 0, true > 0)) and scores["dice"] > 0.85
    assert scores["dice_lesion"] == pytest.approx(dice(found == 2, true == 2)) and scores["hd95_organ"] < 2


def test_overlapping_structures_are_kept(tmp_path):
    for number in range(5):
        image, label = nested(number)
        for name, array in {
            "mr": image,
            "masks/organ": np.uint8(label > 0),
            "masks/lesion": np.uint8(label == 2),
        }.items():
            save(tmp_path / "data" / f"c{number}" / f"{name}.nii.gz", array)
    run("train", tmp_path / "data", tmp_path / "out", keep_overlaps=True, **LEARN).ok()
    run("evaluate", tmp_path / "data", tmp_path / "out").ok()
    (folder,) = (tmp_path / "out" / "predictions").iterdir()
    for name in ("organ", "lesion"):
        masks = (voxels(home / f"{name}.nii.gz") > 0 for home in (folder, tmp_path / "data" / folder.name / "masks"))
        assert bundles.scores(tmp_path / "out")[f"dice_{name}"] == pytest.approx(score := dice(*masks)) and score > 0.8


@pytest.mark.parametrize("mode", ["train", "long"])
def test_sides_are_told_apart_whatever_their_names_in_a_padded_scan(tmp_path, mode):
    for number in range(5):
        label = np.zeros((16, 12, 12), np.uint8)
        label[10:14, 3:9, 3:9], label[2:6, 3:9, 3:9] = 1, 2
        image = (np.random.RandomState(number).randn(*label.shape) * 20 + 200 * (label > 0)).astype(np.float32)
        for folder, array in (("images", image), ("labels", label)):
            save(tmp_path / "data" / folder / f"c{number}.nii.gz", np.pad(array, [(number, 9 - number)] * 3))
    settings = {**LEARN, "epoch_length": 150 if mode == "train" else 1, "labels": {"rkid": 1, "lkid": 2}}
    run(mode, tmp_path / "data", tmp_path, **settings).ok()
    plan = plan_of(tmp_path)
    assert plan["mirror_axes"] == [] and plan["swapped_labels"] == [["rkid", "lkid"]] * (mode == "train")
    assert mode == "long" or (plan["crop"] and bundles.scores(tmp_path)["dice"] > 0.9)


def test_the_time_is_planned_once_and_a_resume_keeps_it(tmp_path):
    data, settings = write_phantoms(tmp_path / "data", 6, (16, 16, 12)), {"train_time": 8, "max_epochs": 2}
    first = run("train", data, tmp_path / "out", time_limit=1e-3, **settings)
    planned = plan_of(tmp_path / "out")
    assert first.codes == [75] and "A step takes" in first.log
    assert "train_time" in run("train", data, tmp_path / "out", **{**settings, "train_time": 99}).log.split("Error:")[1]
    log = run("train", data, tmp_path / "out", **settings).ok().log
    steps = len((tmp_path / "out" / "logs" / "train.csv").read_text().splitlines()) - 1
    assert "A step takes" not in log and steps == planned["steps"] == plan_of(tmp_path / "out")["steps"]


def test_only_a_short_run_equalizes_and_not_if_the_units_matter(phantoms, tmp_path):
    choices = [
        {},
        {"normalization": "ct"},
        {"degradation": "ct"},
        {"gpu_memory": 8, "network_args": {"features": [4, 8]}},
    ]
    for number, settings in enumerate(choices):
        run("train", phantoms, tmp_path / str(number), max_epochs=1, epoch_length=1, **settings).ok()
        assert ("levels" in plan_of(tmp_path / str(number))["normalization"][0]) == (not settings)


def test_a_stock_loader_is_timed_too(phantoms, tmp_path):
    loader = {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 2, "shuffle": True}
    log = run("train", phantoms, tmp_path, train_time=1, max_epochs=1, **{"train#dataloader": loader}).ok().log
    assert "A step takes" in log


def test_the_full_recipe_trains_with_a_stock_loss(tmp_path):
    data, loss = (
        write_phantoms(tmp_path / "data", 6, (32, 32, 32)),
        {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
    )
    small = {"max_epochs": 1, "epoch_length": 2, "loss": loss}
    run("train", data, tmp_path / "full", gpu_memory=8, network_args={"features": [4, 8, 8, 8]}, **small).ok()
    plan = plan_of(tmp_path / "full")
    assert (plan["recipe"], plan["network_args"]["norm"], plan["network_args"]["heads"]) == ("full", "instance", 2)
    run("long", data, tmp_path / "long", **small).ok()


class TwoOutputs(torch.nn.Conv3d):
    def forward(self, x):
        logits = super().forward(x)
        return (logits, logits.mean()) if self.training else logits


class LossOfBoth(torch.nn.Module):
    def forward(self, output, target):
        logits, extra = output
        return logits.square().mean() + extra.item()


OWN_PAIR = {
    "network_def": {
        "_target_": f"{__name__}.TwoOutputs",
        "in_channels": 1,
        "out_channels": "$len(@plan.outputs)",
        "kernel_size": 1,
    },
    "loss": {"_target_": f"{__name__}.LossOfBoth"},
    "validate#evaluator#network": "@network",
}


@pytest.mark.parametrize(
    ("overlay", "recipe", "parts"),
    [
        ({"optimizer#fused": False, "validate#inferer#axes": []}, "short", ["ConvMuon(", "PooledDiceCELoss("]),
        ({"optimizer#betas": [0.8, 0.9]}, "short", ["ConvMuon(betas=[0.8, 0.9]"]),
        ({"optimizer#_target_": "torch.optim.RMSprop", "train#batch_transform": None}, "short", ["RMSprop("]),
        (OWN_PAIR, "short", ["LossOfBoth("]),
    ],
)
def test_overlays_for_the_first_release_take_effect(overlay, recipe, parts, phantoms, tmp_path):
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    files = [*bundles.config_files("segmentation", "train"), str(tmp_path / "overlay.json")]
    settings = {"dataset_dir": str(phantoms), "output_dir": str(tmp_path), "max_epochs": 1, "epoch_length": 1}
    bundles.Job(1, bundles.run_files, files, None, settings).finish().ok()
    assert plan_of(tmp_path).get("recipe") == recipe
    assert all(part in (tmp_path / "run.json").read_text() for part in parts)


def test_overlays_may_refer_to_settings_that_the_plan_fills_in(phantoms, tmp_path):
    schedule = {
        "_target_": "torch.optim.lr_scheduler.StepLR",
        "step_size": "$@max_epochs // 2",
        "optimizer": "@optimizer",
    }
    for name, overlay in {"part": {"lr_scheduler": schedule}, "setting": {"val_interval": "$@max_epochs * 2"}}.items():
        (tmp_path / "overlay.json").write_text(json.dumps(overlay))
        files = [*bundles.config_files("segmentation", "train"), str(tmp_path / "overlay.json")]
        settings = {
            "dataset_dir": str(phantoms),
            "output_dir": str(tmp_path / name),
            "epoch_length": 1,
            "patch_size": 16,
        }
        log = bundles.Job(1, bundles.run_files, files, None, settings).finish().log
        assert {"part": "Epoch 20/20", "setting": "so set any that it refers to"}[name] in log


def test_a_step_that_main_memory_cannot_hold_is_refused(phantoms, tmp_path):
    log = run("train", phantoms, tmp_path, patch_size=16, batch_size=10**7).log
    assert "and this machine has" in log and "Lower patch_size" in log


def test_settings_that_would_learn_little_are_named(phantoms, tmp_path):
    log = run("train", phantoms, tmp_path, patch_size=17, loss={"_target_": "DiceLoss", "softmax": True}, **LEARN).log
    assert "Try 16 x 16 x 16" in log and "Set its to_onehot_y to true" in log


def add_a_speck(pred):
    pred = pred * 0
    pred[:, 2:13, 4:13, 3:14], pred[:, 15, :4, :4] = 1, 1
    return pred


@pytest.mark.parametrize(("with_second_part", "expected"), [(None, ["label_1"]), (1, []), (4, [])])
def test_the_largest_part_is_chosen_where_it_helps_and_no_truth_has_two(tmp_path, with_second_part, expected):
    for number in range(5):
        image, label = nested(number)
        label[0, 0, 0] = number == with_second_part
        for folder, array in (("images", image), ("labels", label)):
            save(tmp_path / "data" / folder / f"c{number}.nii.gz", array)
    (tmp_path / "data" / "split.json").write_text(json.dumps({"train": ["c0", "c1"], "val": ["c2", "c3", "c4"]}))
    speck = {
        "_target_": "Lambdad",
        "keys": "pred",
        "func": {"_target_": f"{__name__}.add_a_speck", "_mode_": "callable"},
    }
    overlay = {"+validate#postprocessing#transforms": [speck, {"_target_": "Identityd", "keys": "pred"}]}
    (tmp_path / "speck.json").write_text(json.dumps(overlay))
    files = [*bundles.config_files("segmentation", "train"), str(tmp_path / "speck.json")]
    settings = {"dataset_dir": str(tmp_path / "data"), "output_dir": str(tmp_path), "max_epochs": 1, "epoch_length": 1}
    bundles.Job(1, bundles.run_files, files, None, settings).finish().ok()
    assert plan_of(tmp_path)["largest_component"] == expected


def test_the_plan_is_printed_with_its_reasons(phantoms, capsys):
    before = sorted(phantoms.rglob("*"))
    assert main(["plan", str(phantoms), "--gpu-memory", "8"]) == 0
    assert "recipe: full" in (out := capsys.readouterr().out) and "that fits 8 GB" in out and "memory: about" in out
    assert main(["plan", str(phantoms), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["recipe"] == "short" and sorted(phantoms.rglob("*")) == before


def test_real_nested_targets_train_and_score_as_regions(real_data, tmp_path):
    source, data = real_data / "openkbp_head_neck", tmp_path / "data"
    for folder, own in (("images", "imagesTr"), ("labels", "targets")):
        (data / folder).mkdir(parents=True)
        for path in sorted((source / own).glob("*.gz"))[:3]:
            shutil.copy(path, data / folder)
    regions = {"background": 0, "ptv56": [1, 2, 3], "ptv63": [2, 3], "ptv70": [3]}
    run("train", data, tmp_path, labels=regions, max_epochs=1, epoch_length=25, ema_decay=0.5, patch_size=32).ok()
    scores = bundles.scores(tmp_path)
    true = voxels(data / "labels" / f"{plan_of(tmp_path)['validation_cases'][0]}.nii.gz")
    assert scores["true_volume_ptv63"] / scores["true_volume_ptv56"] == pytest.approx(
        (true > 1).sum() / (true > 0).sum()
    )
    assert plan_of(tmp_path)["painted"] == [1, 2, 3] and scores["dice_ptv56"] > 0
