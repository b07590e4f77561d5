"""Runs that the releases since 0.2.0 stored must resume, score and predict as they did. See `fixtures/README.md`."""

import json
import shutil
from pathlib import Path

import monai.bundle
import pytest
import torch

from tests.support import bundles, faults
from tests.support.formats import FIXTURES
from tests.support.freeze import bundle_of
from tests.support.processes import launch
from tests.support.stored import assert_same_prediction, losses

RELEASES = ["release_2", "release_3"]
RUNS = [f"{release}/{path.name}" for release in RELEASES for path in sorted((FIXTURES / release).glob("*/"))]
every_run = pytest.mark.parametrize("name", RUNS)
every_segmentation = pytest.mark.parametrize("name", [f"{release}/segmentation" for release in RELEASES])


def read(path):
    return json.loads(path.read_text())


def run(name, mode, output, **settings):
    bundle = bundle_of(Path(name).name)
    return bundles.run(bundle, mode, FIXTURES / name / "data", output, setup=faults.lack_numba, **settings).ok().log


def cases(output):
    plan = read(output / "models" / "plan.json")
    return plan.get("train_cases"), plan["validation_cases"]


def assert_predicted_as_stored(name, output):
    stored = FIXTURES / name / "finished"
    files = list((stored / "predictions").rglob("*.*"))
    assert files
    for file in files:
        assert_same_prediction(output / file.relative_to(stored), file)


@every_run
def test_a_killed_run_goes_on_with_its_cases_to_the_same_weights(name, tmp_path):
    output = shutil.copytree(FIXTURES / name / "killed", tmp_path / "run")
    log = run(name, "train", output, **read(FIXTURES / name / "settings.json"))
    assert "Resuming from step" in log and "start afresh" not in log
    stored_train, stored_validation = cases(FIXTURES / name / "finished")
    assert cases(output)[1] == stored_validation
    assert stored_train in (None, cases(output)[0])
    assert losses(output) == pytest.approx(losses(FIXTURES / name / "finished"), rel=1e-4)
    weights = torch.load(output / "models" / "model_final.pt", weights_only=True)
    norms = read(FIXTURES / name / "final_norms.json")
    assert {key: float(weights[key].norm()) for key in norms} == pytest.approx(norms, rel=1e-3, abs=1e-5)


@every_segmentation
def test_a_finished_run_can_be_extended(name, tmp_path):
    output = shutil.copytree(FIXTURES / name / "finished", tmp_path / "run")
    run(name, "train", output, **read(FIXTURES / name / "settings.json") | {"max_epochs": 3})
    assert cases(output) == cases(FIXTURES / name / "finished")
    assert len(losses(output)) == 9


@every_run
def test_a_model_scores_and_predicts_as_it_did(name, tmp_path):
    models = str(FIXTURES / name / "finished" / "models")
    run(name, "evaluate", tmp_path / "evaluated", model_dir=models)
    scores, stored = bundles.scores(tmp_path / "evaluated"), read(FIXTURES / name / "scores.json")
    for score in stored.keys() & {"dice", "psnr", "ssim", "auc", "f1", "accuracy"}:
        assert scores[score] == pytest.approx(stored[score], rel=2e-3, abs=2e-3), score
    run(name, "inference", tmp_path, model_dir=models)
    assert_predicted_as_stored(name, tmp_path)


def test_fine_tuning_keeps_the_whole_network_of_a_full_plan(tmp_path):
    source = FIXTURES / "release_2/segmentation_full" / "finished"
    brief = {"max_epochs": 1, "epoch_length": 1, "batch_size": 2, "recipe": "full", "gpu_memory": 8}
    run("release_2/segmentation_full", "train", tmp_path, init_weights=str(source), fold="all", **brief)
    before, after = (torch.load(folder / "models" / "model.pt", weights_only=True) for folder in (source, tmp_path))
    torch.testing.assert_close(after, before, atol=0.01, rtol=0)
    assert read(tmp_path / "models" / "plan.json")["peak_rate"] == 0.001


@every_segmentation
def test_an_export_predicts_as_its_run_did(name, tmp_path):
    export, scan = FIXTURES / name / "export", min((FIXTURES / name / "data").glob("images*/*"))
    settings = {"bundle_root": str(export), "dataset_dir": str(scan), "output_dir": str(tmp_path)}
    launch(1, monai.bundle.run, config_file=str(export / "configs" / "inference.json"), **settings).ok()
    (written,) = tmp_path.rglob("*.nii.gz")
    assert_same_prediction(written, min((FIXTURES / name / "finished" / "predictions").iterdir()))
