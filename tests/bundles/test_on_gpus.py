"""Every bundle with its GPU defaults: half precision, deterministic kernels, pinned memory, and NCCL."""

import json
from functools import partial

import pytest
import torch

from monai_ext.utils.bundles import bundle_names
from tests.bundles.test_stock_parts import METRICS
from tests.support import bundles, faults, overlays
from tests.support.bundles import TINY
from tests.support.gpus import allow_one_wait_a_step, on_gpus

SHORT = {"max_epochs": 2, "epoch_length": 4, "batch_size": 4, "val_interval": 2, "checkpoint_interval": 3}
BRIEF = {"max_epochs": 1, "epoch_length": 4, "batch_size": 4}


def run(gpus, bundle, mode, data, output, *faults, **settings):
    """A rank on each GPU, unless the settings say otherwise."""
    settings = {"size": gpus.count, "device": None, **(TINY[bundle].settings if mode == "train" else {}), **settings}
    return bundles.run(bundle, mode, data, output, setup=partial(gpus, allow_one_wait_a_step, *faults), **settings)


@on_gpus(1, 2)
@pytest.mark.parametrize("bundle", bundle_names())
def test_train_resume_evaluate_infer(bundle, gpus, tmp_path):
    data, whole, killed = TINY[bundle].write(tmp_path / "data"), tmp_path / "whole", tmp_path / "killed"
    log = run(gpus, bundle, "train", data, whole, **SHORT).ok().log
    assert " on cuda:0" in log and "Grad strides" not in log and "deterministic implementation" not in log
    assert gpus.is_real or "Waits in step 2: 1" in log
    saved = torch.load(whole / "models" / "checkpoint.pt", weights_only=True, map_location="cpu")
    assert saved["optimizer"]["state"], "no update was made"
    assert bundle == "segmentation" or saved["scaler"]["scale"] > 1

    kill = partial(faults.kill_at_step, 5, rank=gpus.count - 1)
    assert any(run(gpus, bundle, "train", data, killed, kill, **SHORT).codes)
    assert "Resuming from step 3" in run(gpus, bundle, "train", data, killed, num_workers=1, **SHORT).ok().log
    assert bundles.results(killed) == bundles.results(whole)

    trained, model_dir = bundles.scores(whole), str(whole / "models")
    run(gpus, bundle, "evaluate", data, tmp_path / "scored", model_dir=model_dir).ok()
    assert all(bundles.scores(tmp_path / "scored")[key] == pytest.approx(trained[key]) for key in TINY[bundle].scores)
    run(gpus, bundle, "inference", data, tmp_path / "applied", model_dir=model_dir).ok()
    assert sum(path.is_file() for path in (tmp_path / "applied" / "predictions").rglob("*")) == TINY[bundle].predictions


@on_gpus(1, 2)
@pytest.mark.parametrize("bundle", bundle_names())
def test_a_stock_metric(bundle, gpus, tmp_path):
    overlay = {"validate#additional_metrics": {"stock": METRICS[bundle]}}
    overlays.run(bundle, "evaluate", tmp_path / "cpu", overlay).ok()
    overlays.run(bundle, "evaluate", tmp_path, overlay, size=gpus.count, setup=gpus, device=None, amp=False).ok()
    assert bundles.scores(tmp_path)["stock"] == pytest.approx(bundles.scores(tmp_path / "cpu")["stock"], abs=0.01)


@on_gpus(2)
@pytest.mark.parametrize("bundle", bundle_names())
def test_data_parallel(bundle, gpus, tmp_path):
    data = TINY[bundle].write(tmp_path / "data")
    assert "on cuda:0, cuda:1" in run(gpus, bundle, "train", data, tmp_path, size=1, device=[0, 1], **BRIEF).ok().log
    assert isinstance(bundles.scores(tmp_path)[TINY[bundle].scores[0]], float)


@on_gpus(1)
@pytest.mark.parametrize(
    ("bundle", "settings"),
    [
        ("segmentation", {"degradation": "mri", "amp": "bf16"}),
        ("segmentation", {"degradation": "ct", "accumulation_steps": 2}),
        ("restoration", {"degradation": "mri", "scale": [1, 1, 2]}),
        ("restoration", {"degradation": "ct", "scale": 1}),
    ],
)
def test_degraded_volumes(bundle, settings, gpus, phantoms, tmp_path):
    log = run(gpus, bundle, "train", phantoms, tmp_path, **BRIEF, **settings).ok().log
    assert "deterministic implementation" not in log and (gpus.is_real or "Waits in step 3: 1" in log)


@on_gpus(2)
def test_segmentations_further_configs(gpus, phantoms, tmp_path):
    settings = {**BRIEF, "network_args": None, "patch_size": [24, 24, 16]}
    run(gpus, "segmentation", "long", phantoms, tmp_path / "fold_0", **settings).ok()
    run(gpus, "segmentation", "robustness", phantoms, tmp_path / "fold_0", effects="all").ok()
    assert (tmp_path / "fold_0" / "eval" / "robustness.csv").read_text().count("\n") == 3
    run(gpus, "segmentation", "ensemble", phantoms, tmp_path, model_dirs=[str(tmp_path / "fold_0/models")] * 2).ok()
    assert len(list((tmp_path / "predictions").iterdir())) == 6


@on_gpus(2)
def test_sync_batch_norm(gpus, phantoms, tmp_path):
    """Torch's layer waits for the host by itself, so the waits are not counted."""
    settings = {**BRIEF, **TINY["segmentation"].settings, "sync_batch_norm": True, "device": None}
    assert (
        "Grad strides"
        not in bundles.run("segmentation", "train", phantoms, tmp_path, 2, setup=gpus, **settings).ok().log
    )


@on_gpus(2)
def test_detections_stages(gpus, tmp_path):
    data = TINY["detection"].write(tmp_path / "data")
    for stage in ("joint", "cls", "seg"):
        run(gpus, "detection", "train", data, tmp_path / stage, stage=stage, **BRIEF).ok()
        assert json.loads((tmp_path / stage / "run.json").read_text())["settings"]["stage"] == stage
