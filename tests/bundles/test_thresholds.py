"""A threshold is chosen in validation, and all that uses the model decides by it."""

import csv
import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image

from monai_ext.cli import main
from monai_ext.datasets.synthetic.drawings import write_marked_slides, write_signs
from monai_ext.engines import evaluator
from monai_ext.errors import DataError
from monai_ext.handlers import savers
from monai_ext.inference import Predictor, export
from monai_ext.utils.files import write_json
from tests.support import bundles, overlays
from tests.support.formats import FIXTURES

NARROW = {"network_args": {"channels": [4, 8], "strides": [2]}}
SHORT = {"max_epochs": 2, "epoch_length": 3, "val_interval": 1, "batch_size": 4}


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def stored(run):
    return json.loads((run / "models" / "thresholds.json").read_text())


def die_before_the_second_best_model():
    save = savers.save_weights
    evaluator._is_better = lambda *scores: True
    savers.save_weights = lambda net, path: os.kill(os.getpid(), signal.SIGKILL) if path.exists() else save(net, path)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A run whose network marks every pixel, so that only the threshold can clear a mask."""
    run = tmp_path_factory.mktemp("detector")
    write_marked_slides(run / "data" / "val", 18, 32)
    for path in write_marked_slides(run / "data" / "train", 36, 32).glob("*/*.png"):
        if path.stem < "slide_030":  # the first ones are those of the other data sets
            path.unlink()
    first = {"setup": die_before_the_second_best_model, **NARROW, **SHORT}
    assert bundles.run("detection", "train", run / "data", run / "killed", **first).codes == [-signal.SIGKILL]
    state = torch.load(run / "killed" / "models" / "model.pt", weights_only=True)
    state["mask_head.2.bias"] += 9
    torch.save(state, run / "start.pt")
    settings = {"false_positive_rate": 0.3, "init_weights": str(run / "start.pt"), **NARROW, **SHORT}
    log = bundles.run("detection", "train", run / "data", run, **settings).ok().log
    assert "negatives to choose" not in log and "This replaces" not in log
    return run


def test_validation_chooses_for_the_rate(detector):
    threshold, scores = stored(detector)["model.pt"], bundles.scores(detector)
    negatives = sorted(float(r["score"]) for r in table(detector / "eval" / "cases.csv") if not float(r["label"]))
    assert negatives[-3] < threshold["value"] == scores["threshold"] < negatives[-2]
    assert scores["false_positive_rate"] == scores["false_positive_masks"] == 2 / 9
    assert (threshold["rate"], threshold["negatives"]) == (0.3, 9)
    assert "The threshold was chosen on these same cases" in "".join(bundles.Report(detector).texts)


def test_a_kill_leaves_the_best_model_its_threshold(detector):
    assert Predictor(detector / "killed", "cpu").threshold.value == bundles.scores(detector / "killed")["threshold"]


def test_without_negatives_the_stored_threshold_stays(detector, tmp_path):
    before, data = stored(detector), write_marked_slides(tmp_path / "data", 2, 32)
    (data / "images" / "slide_000.png").unlink()
    outcome = bundles.run(
        "detection", "evaluate", data, tmp_path, model_dir=str(detector / "models"), choose_threshold=True
    )
    assert outcome.codes == [1] and "Nothing was stored" in outcome.log and stored(detector) == before


def test_a_threshold_is_chosen_only_as_inference_embeds(tmp_path):
    models = shutil.copytree(overlays.model_dir("embedding"), tmp_path / "models")
    outcome = overlays.run("embedding", "evaluate", tmp_path, model_dir=str(models), mirror=True, choose_threshold=True)
    assert outcome.codes == [1] and "the model's own mirror" in outcome.log


def test_other_data_is_decided_by_the_stored_threshold(detector, tmp_path):
    data, value = write_marked_slides(tmp_path / "data", 24, 32), stored(detector)["model.pt"]["value"]
    settings = {"model_dir": str(detector / "models"), "save_probabilities": True}
    bundles.run("detection", "evaluate", data, tmp_path / "e", **settings).ok()
    bundles.run("detection", "inference", data, tmp_path / "i", **settings).ok()
    assert bundles.scores(tmp_path / "e")["threshold"] == value
    exported = export(detector, tmp_path / "export", device="cpu")
    parser = ConfigParser(ConfigParser.load_config_file(exported / "configs" / "inference.json"))
    parser.update({"bundle_root": str(exported), "dataset_dir": str(data / "images"), "device": "cpu"})
    parser.get_parsed_content("run")
    stock = {row[0]: float(row[2]) for row in csv.reader((exported / "predictions" / "scores.csv").open())}
    predictors = [Predictor(run, "cpu") for run in (detector, exported)]
    rows = table(tmp_path / "i" / "predictions" / "scores.csv")
    assert {row["decision"] for row in rows} == {"0", "1"}
    for row in rows:
        path, decision = data / row["name"], float(row["score"]) > value
        files = [tmp_path / run / "predictions" / row["mask"] for run in "ei"]
        files.append(exported / "predictions" / f"{path.stem}_pred.png")
        assert [np.array(Image.open(file)).any() for file in files] == [decision] * 3
        assert int(row["decision"]) == stock[str(path)] == decision
        for mask, chances in (predictor(path, probabilities=True) for predictor in predictors):
            assert mask.meta["decision"] == mask.any() == decision and chances.min() > 0.5
            assert np.allclose(Image.open(files[1].with_suffix(".probability.tif")), chances[0], atol=1e-6)
    card = (exported / "docs" / "README.md").read_text()
    assert "chosen on 9 negatives" in card and "chosen on these same cases" in card


def test_a_threshold_goes_with_its_very_weights(detector, tmp_path, caplog):
    models = shutil.copytree(detector / "models", tmp_path / "models")
    for name, entry in stored(tmp_path).items():
        assert Predictor(shutil.copy(models / name, models / "copy.pt"), "cpu").threshold.value == entry["value"]
    shutil.copy(detector / "start.pt", models / "model.pt")
    with pytest.raises(DataError, match="no threshold for these very weights"):
        Predictor(models, "cpu")
    assert Predictor(models, "cpu", overrides={"decision_threshold": False}).threshold is None
    assert Predictor([detector, detector], "cpu").threshold is None and "this ensemble has none" in caplog.text
    assert Predictor([detector] * 2, "cpu", overrides={"decision_threshold": 0.25}).threshold.value == 0.25
    assert Predictor(detector, "cpu", overrides={"decision_threshold": False})(np.zeros((8, 8))).all()
    (models / "thresholds.json").write_text('{"model.pt": {"value": "high"}}')
    with pytest.raises(DataError, match="json is not as it was written"):
        Predictor(models, "cpu")


def test_a_released_model_gets_one_on_request(tmp_path):
    models = shutil.copytree(overlays.model_dir("detection"), tmp_path / "models")

    def run(mode, **settings):
        return overlays.run("detection", mode, tmp_path, model_dir=str(models), **settings)

    run("inference").ok()
    assert "decision" not in table(tmp_path / "predictions" / "scores.csv")[0]
    assert "needs a false_positive_rate" in run("evaluate", choose_threshold=True).log
    log = run("evaluate", choose_threshold=True, false_positive_rate=0.01, split_file="all").ok().log
    assert "takes 99 negatives to choose a threshold on, and there were 5" in log
    assert bundles.scores(tmp_path)["threshold"] == stored(tmp_path)["model.pt"]["value"]
    log = run("inference").ok().log
    assert "up to 1 in 6" in log and "Earlier results" in log
    assert {row["decision"] for row in table(tmp_path / "predictions" / "scores.csv")[::2]} == {"0"}


def test_a_released_run_goes_on_without_one(tmp_path):
    output = shutil.copytree(FIXTURES / "release_1" / "detection" / "killed", tmp_path / "run")
    overlays.run("detection", "train", output).ok()
    plan = json.loads((output / "models" / "plan.json").read_text())
    assert not (output / "models" / "thresholds.json").exists() and plan["empty_masks"] == "positive"


def test_verification(tmp_path):
    data = write_signs(tmp_path / "data", 20, 5, 16)
    bundles.run("embedding", "train", data, tmp_path, far=0.1, **SHORT).ok()
    value, pairs = stored(tmp_path)["model.pt"]["value"], table(tmp_path / "eval" / "cases.csv")
    bundles.run("embedding", "inference", data, tmp_path, file_per_input=False).ok()
    assert json.loads((tmp_path / "predictions" / "threshold.json").read_text())["value"] == value
    names = [row["name"] for row in table(tmp_path / "predictions" / "embeddings.csv")]
    vectors = dict(zip(names, np.load(tmp_path / "predictions" / "embeddings.npy"), strict=True))
    for kind, key in (("1", "tar_at_threshold"), ("0", "far_at_threshold")):
        accepted = [vectors[p["first"]] @ vectors[p["second"]] > value for p in pairs if p["same"] == kind]
        assert bundles.scores(tmp_path)[key] == pytest.approx(np.mean(accepted))
    assert 0 < np.mean(accepted) <= 0.1
    assert main(["neighbors", str(tmp_path), "--output", str(tmp_path / "near")]) == 0
    assert all(int(r["same"]) == (float(r["cosine"]) > value) for r in table(tmp_path / "near" / "neighbors.csv"))
    other, model = write_signs(tmp_path / "other", 6, 4, 20), {"model_dir": str(tmp_path / "models")}
    assert (
        "alone sets no threshold"
        in bundles.run("embedding", "evaluate", other, tmp_path / "e", far=0.5, **model).ok().log
    )
    assert bundles.scores(tmp_path / "e")["threshold"] == value
    write_json(tmp_path / "eval" / "metrics.json", bundles.scores(tmp_path) | {"threshold": value - 0.1})
    exported = export(tmp_path, tmp_path / "export", device="cpu")
    assert "scored with another threshold" in (exported / "docs" / "README.md").read_text()
    outputs = json.loads((exported / "configs" / "metadata.json").read_text())["network_data_format"]["outputs"]
    assert outputs["pred"]["threshold"] == Predictor(exported, "cpu").threshold.value == value
