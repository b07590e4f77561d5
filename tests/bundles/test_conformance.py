"""What holds for every bundle, and for the one that the manual's recipe builds."""

import csv
import json
import os
import re
from functools import partial
from pathlib import Path

import monai.bundle
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.cli import main
from monai_ext.utils.bundles import bundle_names
from tests.support import bundles, faults
from tests.support.bundles import TINY
from tests.support.processes import launch

pytestmark = pytest.mark.parametrize("bundle", [*bundle_names(), bundles.RECIPE])
SHORT = {"max_epochs": 3, "epoch_length": 3, "batch_size": 4, "val_interval": 1, "checkpoint_interval": 2}


def test_the_network_matches_the_metadata_before_any_training(bundle, tmp_path):
    meta_file, config_file = (bundles.config_files(bundle, "metadata")[1], bundles.config_files(bundle, "inference"))
    monai.bundle.verify_net_in_out("network_def", meta_file, config_file, "cpu", output_dir=str(tmp_path))


def train(bundle, data, output, **settings):
    return bundles.run(bundle, "train", data, output, **{**SHORT, **TINY[bundle].settings, **settings})


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_run_ends_as_an_undisturbed_one(bundle, tmp_path, size):
    data, whole, killed = TINY[bundle].write(tmp_path / "données 1"), tmp_path / "whole", tmp_path / "killed"
    train(bundle, data, whole, size=size).ok()
    for fault in (partial(faults.kill_at_step, 5, rank=size - 1), partial(faults.kill_in_validation, 3)):
        assert any(train(bundle, data, killed, size=size, setup=fault).codes)
    log = train(bundle, data, killed, size=size).ok().log
    assert "Resuming from step 8" in log and "other software" not in log
    assert bundles.results(killed) == bundles.results(whole)
    assert "learning_rate: was" in train(bundle, data, killed, learning_rate=0.123).log


def test_stock_handlers_log_the_loss(bundle, tmp_path):
    loss = {"tag_name": "stock_loss", "output_transform": "$monai.handlers.from_engine(['loss'], first=True)"}
    handlers = [
        {"_target_": "StatsHandler", **loss},
        {"_target_": "TensorBoardStatsHandler", "log_dir": str(tmp_path / "stock"), **loss},
    ]
    config = json.loads(Path(bundles.config_files(bundle, "train")[0]).read_text())
    changes = {"train#handlers": config["train"]["handlers"] + handlers, "max_epochs": 1}
    log = train(bundle, TINY[bundle].write(tmp_path / "data"), tmp_path, **changes).ok().log
    losses = [float(row["loss"]) for row in csv.DictReader((tmp_path / "logs" / "train.csv").open())]
    events = EventAccumulator(str(tmp_path / "stock")).Reload().Scalars("stock_loss")
    assert len(losses) == 3 and [event.value for event in events] == pytest.approx(losses, rel=1e-4)
    assert [float(text) for text in re.findall(r"stock_loss: ([\d.]+)", log)] == pytest.approx(losses, abs=1e-3)


def test_more_processes_make_as_many_updates(bundle, tmp_path):
    data, settings = TINY[bundle].write(tmp_path / "data"), []
    for size in (1, 2):
        outcome = train(
            bundle, data, tmp_path / str(size), size=size, batch_size=None, epoch_length=None, time_limit=0.001
        )
        assert outcome.codes == [75] * size and outcome.log.count("One device would make as many steps") == size - 1
        assert "Grad strides" not in outcome.log
        settings.append(json.loads((tmp_path / str(size) / "run.json").read_text())["settings"])
    changed = {name for name in settings[0] if settings[0][name] != settings[1][name]}
    assert changed == {"batch_size", "output_dir"} and settings[1]["batch_size"] == 2 * settings[0]["batch_size"]
    assert settings[0]["epoch_length"] > 1


def be_unlike_linux():
    faults.use_forkserver()
    del os.pread, os.pwrite


def test_python_3_14s_workers_and_windows_reads(bundle, tmp_path):
    data = TINY[bundle].write(tmp_path / "data")
    train(bundle, data, tmp_path / "plain", max_epochs=1).ok()
    train(bundle, data, tmp_path / "other", max_epochs=1, num_workers=1, setup=be_unlike_linux).ok()
    assert bundles.results(tmp_path / "other") == bundles.results(tmp_path / "plain")


def predictions(output):
    folder = output / "predictions"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_evaluation_and_inference_do_not_depend_on_the_ranks(bundle, tmp_path):
    data, tiny = TINY[bundle].write(tmp_path / "données 1"), TINY[bundle]
    train(bundle, data, tmp_path / "run", num_workers=1).ok()
    trained, model_dir = bundles.scores(tmp_path / "run"), str(tmp_path / "run" / "models")
    assert all(isinstance(trained[key], float) for key in tiny.scores)
    state = torch.load(tmp_path / "run" / "models" / "model.pt", weights_only=True)
    assert all(isinstance(value, torch.Tensor) and not key.startswith("module.") for key, value in state.items())
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["batch_size"] == 4
    report = bundles.Report(tmp_path / "run")
    assert {"The worst cases", "waiting for data", "learning_rate", f"{trained[tiny.scores[0]]:.4g}"} <= {*report.texts}
    assert "Training loss" in report.images and len(report.images) >= 5
    for size in (1, 2):
        bundles.run(bundle, "evaluate", data, tmp_path / f"e{size}", size=size, model_dir=model_dir).ok()
        bundles.run(bundle, "inference", data, tmp_path / f"i{size}", size=size, model_dir=model_dir).ok()
        assert all(bundles.scores(tmp_path / f"e{size}")[key] == pytest.approx(trained[key]) for key in tiny.scores)
    cases = [list(csv.DictReader((tmp_path / f"e{size}" / "eval" / "cases.csv").open())) for size in (1, 2)]
    assert cases[0] == cases[1] and len({row["case"] for row in cases[0]}) == len(cases[0])
    assert bundles.Report(tmp_path / "e1").images == bundles.Report(tmp_path / "e2").images
    assert predictions(tmp_path / "i1") == predictions(tmp_path / "i2")
    assert len(predictions(tmp_path / "i1")) == tiny.predictions
    assert "Train first" in bundles.run(bundle, "inference", data, tmp_path / "untrained").log


def missing_properties(bundle, mode, output):
    """MONAI builds each property to check it, so this needs data and, beyond training, a model."""
    folders = {"dataset_dir": str(output / "data"), "output_dir": str(output)}
    kind = "infer" if mode == "inference" else "train"
    workflow = monai.bundle.ConfigWorkflow(bundles.config_files(bundle, mode), workflow_type=kind, **folders)
    workflow.initialize()
    return workflow.check_properties()


def test_the_demo_and_monais_properties(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("monai_ext.cli.demo._EPOCH_LENGTH", 2)
    if bundle != "segmentation":  # a fork spares the imports
        monkeypatch.setattr("subprocess.call", lambda words: launch(1, main, words[3:]).ok().results[0])
    if bundle == bundles.RECIPE:
        train(bundle, TINY[bundle].write(tmp_path / "data"), tmp_path).ok()
        bundles.run(bundle, "evaluate", tmp_path / "data", tmp_path).ok()
    else:
        assert main(["demo", bundle, "--output-dir", str(tmp_path), "--max-epochs", "1"]) == 0
    assert bundles.scores(tmp_path) and any((tmp_path / "predictions").iterdir())
    for mode in ("train", "evaluate", "inference"):
        assert launch(1, missing_properties, bundle, mode, tmp_path).ok().results == [[]]
