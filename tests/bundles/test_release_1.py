"""Runs that release 0.1.0 stored must resume, score and predict as they did. See `fixtures/release_1/README.md`."""

import importlib.metadata
import json
import shutil

import pytest
import torch

from tests.support import bundles, faults
from tests.support.formats import FIXTURES
from tests.support.stored import assert_same_prediction, losses

RELEASE = FIXTURES / "release_1"
every_bundle = pytest.mark.parametrize("bundle", ["segmentation", "restoration", "video_sr", "detection", "embedding"])


def run(bundle, mode, output, **settings):
    return bundles.run(bundle, mode, RELEASE / bundle / "data", output, **settings).ok().log


def train(bundle, output, setup=faults.lack_numba, **changes):
    """By default with torch's operators alone, as the release degraded."""
    settings = json.loads((RELEASE / bundle / "settings.json").read_text()) | changes
    return run(bundle, "train", output, setup=setup, **settings)


def kernels(output):
    """A bias in front of batch normalization has only rounding noise for a gradient, which Adam magnifies."""
    state = torch.load(output / "models" / "model_final.pt", weights_only=True)
    return {name: value for name, value in state.items() if name.endswith("weight")}


def assert_trained_as_released(bundle, output, atol=1e-4):
    expected = RELEASE / bundle / "finished"
    assert losses(output) == pytest.approx(losses(expected), rel=1e-4)
    torch.testing.assert_close(kernels(output), kernels(expected), atol=atol, rtol=1e-3)


def test_a_resume_says_that_numba_came(tmp_path):
    output = shutil.copytree(RELEASE / "restoration" / "killed", tmp_path / "run")
    train("restoration", output)
    log = train("restoration", output, setup=None, max_epochs=3)
    assert f"other software: numba was not in use and is {importlib.metadata.version('numba')}. It may" in log


@pytest.mark.parametrize("text", ["", '{"versions": null}'])
def test_a_damaged_record_does_not_stop_a_resume(text, tmp_path):
    output = shutil.copytree(RELEASE / "embedding" / "killed", tmp_path / "run")
    (output / "run.json").write_text(text)
    assert "run.json is damaged" in train("embedding", output)


@every_bundle
def test_its_killed_run_resumes(bundle, tmp_path):
    output = shutil.copytree(RELEASE / bundle / "killed", tmp_path / "run")
    log = train(bundle, output)
    assert "Resuming from step 4" in log and "start afresh" not in log
    assert_trained_as_released(bundle, output)


@every_bundle
def test_its_model_scores_and_predicts_as_before(bundle, tmp_path):
    released = RELEASE / bundle / "trained"
    run(bundle, "evaluate", tmp_path / "evaluated", model_dir=str(released / "models"))
    scores, expected = bundles.scores(tmp_path / "evaluated"), bundles.scores(released)
    for name, value in expected.items():
        assert scores[name] == (value and pytest.approx(value, rel=2e-3, abs=2e-3)), name
    run(bundle, "inference", tmp_path, model_dir=str(released / "models"))
    files = list((released / "predictions").rglob("*.*"))
    assert files
    for file in files:
        assert_same_prediction(tmp_path / file.relative_to(released), file)


def test_its_further_segmentation_configs_run(tmp_path):
    released = RELEASE / "segmentation" / "trained"
    run("segmentation", "ensemble", tmp_path, model_dirs=[str(released / "models")] * 2)
    assert_same_prediction(*(folder / "predictions" / "phantom_000.nii.gz" for folder in (tmp_path, released)))
    run("segmentation", "long", tmp_path / "long", max_epochs=1, epoch_length=1, spacing=[4, 4, 4])
    assert len(losses(tmp_path / "long")) == 1
    run("segmentation", "robustness", tmp_path / "robustness", model_dir=str(released / "models"))
    assert (tmp_path / "robustness" / "eval" / "robustness.csv").stat().st_size
