"""A run remembers its network, loss, optimizer, transforms and cases."""

import csv
import json
import math
import shutil
import sys

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from monai.transforms import Transform
from PIL import Image

from monai_ext.errors import SettingError, find_ours
from monai_ext.models.stored_parts import rebuild
from monai_ext.tasks.segmentation import Plan
from tests.bundles.test_stock_parts import METRICS
from tests.support import bundles, overlays
from tests.support.overlays import BUNDLES, run

every_bundle = pytest.mark.parametrize("bundle", BUNDLES)


def unet(dims, inputs, outputs):
    sizes = {"spatial_dims": dims, "in_channels": inputs, "out_channels": outputs}
    return {"_target_": "UNet", **sizes, "channels": [2, 4], "strides": [2], "act": "elu"}


NETWORKS = {
    "segmentation": {**unet(3, 1, "$len(@plan.labels)"), "norm": "batch", "num_res_units": 2},
    "restoration": {
        "_target_": "monai_ext.networks.AfterInterpolation",
        "network": unet(2, 3, 3),
        "spatial_dims": 2,
        "scale": 2,
    },
    "video_sr": {
        "_target_": "monai_ext.networks.FrameFusion",
        "in_channels": 3,
        "scale": 2,
        "features": 4,
        "blocks": 1,
        "flow_levels": 0,
    },
    "detection": {"_target_": "monai_ext.networks.PatchDetector", "backbone": unet(2, 3, 8), "features": 8},
    "embedding": {
        "_target_": "monai_ext.networks.CosineEmbedder",
        "backbone": {
            "_target_": "Regressor",
            "in_shape": [3, 16, 16],
            "out_shape": [8],
            "channels": [4, 4],
            "strides": [2, 2],
            "act": "elu",
        },
        "size": 8,
        "num_classes": "$@plan.num_classes",
    },
}
SHIFT = [{"_target_": "ShiftIntensityd", "keys": "image", "offset": 0.25}]


def export(bundle, output, weights):
    config, meta = bundles.config_files(bundle, "inference"), bundles.config_files(bundle, "metadata")[1]
    monai.bundle.ckpt_export("network_def", str(output / "model.ts"), str(weights), meta, config)
    return torch.jit.load(output / "model.ts")


@every_bundle
def test_a_network_and_preprocessing_of_ones_own_need_no_repeating(bundle, tmp_path):
    overlay = {"network_def": NETWORKS[bundle], "validate#preprocessing#transforms": SHIFT}
    run(bundle, "train", tmp_path, overlay).ok()
    model, names = {"model_dir": str(tmp_path / "models")}, bundles.TINY[bundle].scores
    run(bundle, "evaluate", tmp_path / "scored", **model).ok()
    assert [bundles.scores(tmp_path / "scored")[n] for n in names] == [bundles.scores(tmp_path)[n] for n in names]
    repeated = {"network_def": NETWORKS[bundle], "preprocessing#transforms": SHIFT}
    for name, given in (("plain", None), ("repeated", repeated)):
        run(bundle, "inference", tmp_path / name, given, **model).ok()
    assert overlays.files(tmp_path / "plain" / "predictions") == overlays.files(tmp_path / "repeated" / "predictions")
    exported = export(bundle, tmp_path, tmp_path / "models" / "model.pt")
    assert bundle == "video_sr" or "ELU" in {module.original_name for module in exported.modules()}


@pytest.mark.parametrize("bundle", sorted(set(overlays.BUNDLES) - {"restoration"}))
def test_an_export_never_takes_the_example_plan(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = shutil.copy(f"{overlays.model_dir(bundle)}/model.pt", tmp_path)
    with pytest.raises(RuntimeError) as caught:
        export(bundle, tmp_path, weights)
    assert "has no plan.json beside it" in str(find_ours(caught.value))


@pytest.mark.parametrize(
    "recipe",
    [
        *({"_target_": name} for name in ("os.getcwd", "pathlib.Path", "no.Such", "this.s", "pytest.__main__.x")),
        {"_target_": "monai.transforms.LoadImaged", "keys": "image", "reader": "builtins.dict"},
        "$1 + 1",
        "$torch.load",
    ],
)
def test_a_plan_calls_nothing_but_networks_and_transforms(recipe):
    with pytest.raises(SettingError, match="cannot be built from the plan"):
        rebuild("network_def", {"_target_": "torch.nn.Identity", "inner": recipe}, torch.nn.Module | Transform)
    assert "this" not in sys.modules and rebuild("preprocessing", "$torch.float32", Transform) is torch.float32


@every_bundle
def test_a_preprocessing_that_would_misplace_predictions_is_refused(bundle, tmp_path):
    flip = [{"_target_": "Flipd", "keys": "image", "spatial_axis": -1}]
    outcome = run(bundle, "inference", tmp_path, {"preprocessing#transforms": flip})
    assert ("Flipd in the preprocessing moves" in outcome.log) == bool(outcome.codes[0]) == (bundle != "embedding")


@pytest.mark.parametrize("mode", ["inference", "ensemble"])
def test_stock_transforms_before_the_labels_get_logits_that_can_be_inverted(mode, tmp_path):
    flip = [{"_target_": "Flipd", "keys": "image", "spatial_axis": 0}]
    invert = {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"}
    restore = {"_target_": "monai_ext.tasks.segmentation.RestoreLabelMapd", "plan": "@plan"}
    softmax = {"_target_": "Activationsd", "keys": "pred", "softmax": True}
    overlay = {"preprocessing#transforms": flip, "postprocessing#transforms": [softmax, invert, restore]}
    plan, models = Plan.load(overlays.model_dir("segmentation")), tmp_path / "models"
    plan.network_name, plan.network_args = "ResidualUNet", {"features": [8], "strides": [], "kernels": [1]}
    plan.save(models)
    torch.manual_seed(0)
    torch.save(plan.build_network().state_dict(), models / "model.pt")  # it sees one voxel, so a flip changes nothing
    given = {"model_dirs": [str(models)] * 2} if mode == "ensemble" else {"model_dir": str(models)}
    found = []
    for name, own in (("plain", None), ("flipped", overlay)):
        run("segmentation", mode, tmp_path / name, own, **given).ok()
        found.append(np.asarray(nibabel.load(min((tmp_path / name).glob("predictions/*.nii*"))).dataobj))
    assert (found[0] == found[1]).mean() > 0.999 > 0.95 > (found[0] == found[1][::-1]).mean()


def test_what_a_model_was_trained_with_reaches_ensembles_and_fine_tuning(tmp_path):
    shift = [{**SHIFT[0], "offset": 3}]
    overlay = {"network_def": NETWORKS["segmentation"], "validate#preprocessing#transforms": shift}
    run("segmentation", "train", tmp_path, overlay).ok()
    models, weights = str(tmp_path / "models"), str(tmp_path / "models" / "model.pt")
    run("segmentation", "inference", tmp_path / "one", model_dir=models).ok()
    run("segmentation", "ensemble", tmp_path / "two", model_dirs=[models] * 2).ok()
    assert overlays.files(tmp_path / "one" / "predictions") == overlays.files(tmp_path / "two" / "predictions")
    tuning = {"init_weights": weights, "max_epochs": 1, "epoch_length": 1}
    command = ("segmentation", "train", overlays.data("segmentation"), tmp_path / "tuned")
    assert "Give their overlay again" in bundles.run(*command, **tuning).log
    log = bundles.run(*command, **tuning, **{"validate#preprocessing#transforms": shift}).ok().log
    assert "The network_def is UNet(" in log and "start afresh" not in log


def test_a_later_stage_trains_the_earlier_ones_network(tmp_path):
    run("detection", "train", tmp_path / "joint", {"network_def": NETWORKS["detection"]}).ok()
    for epochs in (1, 2):
        run("detection", "train", tmp_path / "seg", stage="seg", network_args=None, max_epochs=epochs).ok()
    plans = [json.loads((tmp_path / stage / "models" / "plan.json").read_text()) for stage in ("joint", "seg")]
    assert plans[0]["overlays"] == plans[1]["overlays"] != {}


@every_bundle
def test_a_resume_names_each_changed_part_and_an_extension_learns_at_once(bundle, tmp_path):
    run(bundle, "train", tmp_path).ok()
    changes = {
        "loss": {"_target_": "torch.nn.L1Loss"},
        "optimizer#weight_decay": 0.5,
        "+train#random_transforms": SHIFT,
        "train#trainer#max_grad_norm": 0.5,
        "lr_scheduler#warmup": 0.5,
        "validate#dataset#transform": SHIFT[0],
    }
    log = run(bundle, "train", tmp_path, changes, max_epochs=3).log
    for text in ("now L1Loss()", "weight_decay: was 0.0", "ShiftIntensityd(keys=image, offset=0.25)])"):
        assert text in log.split("cannot be continued")[1]
    assert all(f"{name}: was" in log for name in ("max_grad_norm", "lr_scheduler", "validate#dataset#transform"))
    run(bundle, "train", tmp_path, {"optimizer#fused": False}, max_epochs=4).ok()
    rates = [float(row["learning_rate"]) for row in csv.DictReader((tmp_path / "logs" / "train.csv").open())]
    assert rates[6] == pytest.approx(max(rates) * (12 - 6) / (0.6 * 12))


class NanAtFirst:
    """A handler that makes the first key metric NaN."""

    def attach(self, engine):
        def spoil(engine):
            engine.state.metrics[engine.state.key_metric_name] = math.nan if engine.state.epoch == 1 else 0.5

        handlers = engine._event_handlers[monai.engines.workflow.Events.EPOCH_COMPLETED]
        handlers.insert(len(handlers) - 1, (spoil, (engine,), {}))  # before MONAI's comparison


@every_bundle
def test_a_nan_score_does_not_stay_the_best(bundle, tmp_path):
    run(bundle, "train", tmp_path, {"validate#handlers": [{"_target_": f"{__name__}.NanAtFirst"}]}).ok()
    results = bundles.results(tmp_path)
    assert results["model.pt"] == results["model_final.pt"]


def darken(folder):
    for path in folder.rglob("*.*"):
        if path.suffix == ".png" and "masks" not in path.parts:
            Image.open(path).point(lambda value: value // 2).save(path)
        elif path.suffix == ".nii" and "labels" not in path.parts:
            scan = nibabel.load(path, mmap=False)
            nibabel.save(nibabel.Nifti1Image(np.asarray(scan.dataobj) - 2, scan.affine), path)


@every_bundle
def test_other_data_with_the_same_names_is_scored_whole_and_the_validation_is_kept(bundle, tmp_path):
    def count(output):
        return len((output / "eval" / "cases.csv").read_text().splitlines())

    out, model = tmp_path / "run", {"model_dir": None}
    run(bundle, "train", out).ok()
    validation, held_out = bundles.scores(out), count(out)
    assert (validation["dataset_dir"], validation["weights"]) == (str(overlays.data(bundle)), "models/model.pt")
    copy = overlays.copy_of_data(bundle, tmp_path / "copy")
    run(bundle, "evaluate", out, dataset_dir=copy, **model).ok()
    assert count(out) == held_out and not (out / "earlier").exists()
    run(bundle, "evaluate", tmp_path / "all", split_file="all", model_dir=str(out / "models")).ok()
    darken(copy)
    assert "count as new" in run(bundle, "evaluate", out, dataset_dir=copy, **model).ok().log
    assert count(out) == count(tmp_path / "all") > held_out
    (kept,) = (json.loads(path.read_text()) for path in out.glob("earlier/*/eval/metrics.json"))
    assert all(kept[name] == pytest.approx(validation[name]) for name in bundles.TINY[bundle].scores)


@every_bundle
def test_a_resume_keeps_its_key_metric_and_its_columns(bundle, tmp_path):
    stock = {"stock": METRICS[bundle]}
    run(bundle, "train", tmp_path, {"validate#additional_metrics": stock}).ok()
    assert "key_metric: was" in run(bundle, "train", tmp_path, {"validate#key_metric": stock}, max_epochs=3).log
    renamed = {"validate#additional_metrics": {"other": METRICS[bundle]}}
    assert "has no column for other" in run(bundle, "train", tmp_path, renamed, max_epochs=3).ok().log
    first, *_, last = csv.DictReader((tmp_path / "logs" / "validation.csv").open())
    assert first["stock"] and not last["stock"] and None not in last
