"""A bundle in the model zoo's manner, changed by exactly the lines that the manual shows."""

import json
import re
from functools import partial

import monai.bundle
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support import faults
from tests.support.formats import FIXTURES
from tests.support.gpus import on_gpus
from tests.support.processes import ROOT, launch


def documented_changes():
    changes, path = {}, []
    for line in re.search(r"```diff\n(.*?)```", (ROOT / "docs" / "drop_in.md").read_text(), re.S)[1].splitlines():
        if line.endswith("{"):
            path[line.index('"') // 4 - 1 :] = [line.split('"')[1]]
        elif line.startswith("+"):
            changes |= {"#".join([*path, key]): v for key, v in json.loads("{" + line[1:-1] + "}").items()}
    return changes


def train(data, output, changes, fault=None):
    if fault is not None:
        fault()
    config = str(FIXTURES / "zoo_bundle" / "train.json")
    monai.bundle.run(config_file=config, dataset_dir=str(data), output_dir=str(output), **changes)


def results(output):
    weights = [torch.load(output / name, "cpu", weights_only=True) for name in ("model.pt", "model_final.pt")]
    return weights, {path.name: path.read_text() for path in (output / "eval").iterdir()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), 11, (16, 16, 12))


def test_the_bundle_is_a_stock_one(data, tmp_path):
    launch(1, train, data, tmp_path, {"epochs": 1}).ok()
    assert len(documented_changes()) == 5 and "liver_dice_raw.csv" in results(tmp_path)[1]


@pytest.mark.parametrize("size", [1, 3])
def test_it_scales_logs_once_and_resumes_exactly(data, tmp_path, size):
    changes = documented_changes()
    if size == 1:
        changes["train#trainer#device"] = changes["validate#evaluator#device"] = "$get_device_list([0, 1])"
    log = launch(size, train, data, tmp_path / "whole", changes).ok().log
    assert log.count("train_loss:") == 9 and log.count("Metrics -- kidney_dice") == 3
    events = EventAccumulator(str(tmp_path / "whole" / "logs")).Reload()
    assert [event.step for event in events.Scalars("train_loss")] == list(range(1, 10))
    for fault in (partial(faults.kill_at_step, 5, rank=size - 1), partial(faults.kill_in_validation, 3)):
        assert any(launch(size, train, data, tmp_path / "killed", changes, fault).codes)
    assert "Resuming from step 6" in launch(size, train, data, tmp_path / "killed", changes).ok().log
    (weights, files), (expected_weights, expected_files) = results(tmp_path / "killed"), results(tmp_path / "whole")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert files == expected_files and len(files["kidney_dice_raw.csv"].splitlines()) == 1 + 2


def test_the_documented_shared_cache_trains_as_a_cache_dataset_does(data, tmp_path):
    snippet = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "drop_in.md").read_text(), re.S)[1]
    shared = json.loads("{" + snippet + "}")["dataset"]
    shared["dataset"]["cache_dir"] = str(tmp_path / "cache")
    changes = {**documented_changes(), "epochs": 1}
    launch(2, train, data, tmp_path / "own", {**changes, "train#dataset#data": "@cases"}).ok()
    launch(2, train, data, tmp_path / "shared", {**changes, "train#dataset": shared}).ok()
    torch.testing.assert_close(results(tmp_path / "shared")[0], results(tmp_path / "own")[0], rtol=0, atol=0)
    assert len(list((tmp_path / "cache").iterdir())) == 11


@on_gpus(1, 2)
def test_it_resumes_exactly_on_gpus(data, tmp_path, gpus):
    changes = {**documented_changes(), "train#trainer#amp": True, "validate#evaluator#amp": True, "epochs": 2}
    changes["loss"] = {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True}
    changes["initialize"] = ["$monai.utils.set_determinism(seed=123, use_deterministic_algorithms=True)"]
    gpus.launch(gpus.count, train, data, tmp_path / "whole", changes).ok()
    assert any(
        gpus.launch(gpus.count, train, data, tmp_path / "killed", changes, partial(faults.kill_at_step, 5)).codes
    )
    assert "Resuming from step 3" in gpus.launch(gpus.count, train, data, tmp_path / "killed", changes).ok().log
    (weights, files), (expected_weights, expected_files) = results(tmp_path / "killed"), results(tmp_path / "whole")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    saved = torch.load(tmp_path / "whole" / "checkpoints" / "checkpoint.pt", weights_only=True, map_location="cpu")
    assert files == expected_files and saved["scaler"]["scale"] > 1 and saved["optimizer"]["state"]


@on_gpus(2)
def test_it_runs_on_gpus_with_the_five_lines_alone(data, tmp_path, gpus):
    log = gpus.launch(2, train, data, tmp_path, {**documented_changes(), "epochs": 1}).ok().log
    assert log.count("train_loss:") == 3 and "liver_dice_raw.csv" in results(tmp_path)[1]
