"""Weights are used with their own meaning, and in the same way by every command."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from monai_ext.errors import ExportError, SettingError
from monai_ext.inference import Predictor, export
from monai_ext.models.config import Config
from monai_ext.tasks import restoration, segmentation
from monai_ext.workflow.model_choice import open_model
from tests.support import bundles, overlays
from tests.support.models import saved, segmenter, write_scan
from tests.support.processes import ROOT, launch
from tests.support.stored import assert_same_prediction

LARGEST = {"_target_": "KeepLargestConnectedComponentd", "keys": "pred"}


def labels_in(output):
    return nibabel.load(next((output / "predictions").iterdir())).get_fdata()


def test_another_runs_weights_bring_their_plan(tmp_path):
    liver = segmenter(tmp_path / "liver", labels={"liver": 1, "tumor": 2})
    spleen = segmenter(tmp_path / "spleen", labels={"spleen": 7, "cyst": 9})
    scan = write_scan(tmp_path / "in" / "a.nii")
    bundles.run("segmentation", "inference", scan, liver, weights=str(spleen / "models" / "model.pt")).ok()
    assert set(np.unique(labels_in(liver))) == {0, 7, 9}
    alone = shutil.copy(spleen / "models" / "model.pt", tmp_path / "in")
    assert "has no plan.json beside it" in bundles.run("segmentation", "inference", scan, liver, weights=alone).log


def parts(label_map):
    return max(ndimage.label(label_map == value, np.ones((3, 3, 3)))[1] for value in np.unique(label_map)[1:])


def test_the_validated_postprocessing_is_repeated_everywhere(tmp_path):
    overlays.run(
        "segmentation",
        "train",
        tmp_path / "trained",
        {"+validate#postprocessing#transforms": [LARGEST | {"keys": ["pred", "label"]}]},
    ).ok()
    recorded = json.loads((tmp_path / "trained" / "models" / "plan.json").read_text())["overlays"]
    scan = write_scan(tmp_path / "in" / "a.nii")
    assert parts(Predictor(segmenter(tmp_path / "plain"), "cpu")(scan).numpy()[0]) > 1
    run = segmenter(tmp_path / "run", overlays=recorded)
    bundles.run("segmentation", "inference", scan, run).ok()
    assert parts(labels_in(run)) == 1
    assert np.array_equal(Predictor(run, "cpu")(scan)[0], labels_in(run))
    exported = export(run, tmp_path / "export", device="cpu", check=scan)
    assert "KeepLargestConnectedComponentd" in (exported / "configs" / "inference.json").read_text()


def test_a_postprocessing_that_cannot_be_repeated_is_asked_for(tmp_path):
    run = segmenter(tmp_path / "run", overlays={"postprocessing": [{"_target_": "planned"}, "$lambda item: item"]})
    with pytest.raises(SettingError, match="Give this command that postprocessing too"):
        Predictor(run, "cpu")
    clip = {"_target_": "monai.transforms.ThresholdIntensityd", "keys": "pred", "threshold": 1, "above": False}
    plan = restoration.Plan.example()
    plan.overlays = {"postprocessing": [{"_target_": "planned"}, clip]}
    with pytest.raises(SettingError, match=r"on values in 0\.\.1"):
        Predictor(saved(plan, tmp_path / "restoration"), "cpu")


def test_a_stored_model_whose_plan_only_names_its_postprocessing_predicts_as_it_did(tmp_path, caplog):
    stored = shutil.copytree(overlays.model_dir("detection"), tmp_path / "detection")
    plan = json.loads((stored / "plan.json").read_text())
    (stored / "plan.json").write_text(json.dumps(plan | {"overlays": {"postprocessing": [LARGEST["_target_"]]}}))
    image = overlays.data("detection") / "images" / "slide_003.png"
    assert np.array_equal(Predictor(stored, "cpu")(image), Predictor(overlays.model_dir("detection"), "cpu")(image))
    assert "validated with KeepLargestConnectedComponentd" in caplog.text


def test_a_name_that_is_also_a_file_here_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(segmenter(tmp_path / "run") / "models" / "model.pt", tmp_path)
    with pytest.raises(SettingError, match="Give its whole path"):
        open_model(segmentation.Plan, Config(), {"model_dir": "run", "weights": "model.pt"}, tmp_path / "out")


def test_an_export_that_would_lack_the_postprocessing_is_refused(tmp_path):
    steps = [{"_target_": "monai.transforms.Identityd", "keys": "pred"}, {"_target_": "planned"}]
    with pytest.raises(ExportError, match="Use Predictor"):
        export(segmenter(tmp_path / "run", overlays={"postprocessing": steps}), tmp_path / "export", device="cpu")


@pytest.mark.parametrize("bundle", overlays.BUNDLES)
def test_a_cross_validations_folder_is_its_ensemble(bundle, tmp_path):
    for fold in range(2):
        shutil.copytree(overlays.model_dir(bundle), tmp_path / f"fold_{fold}" / "models")
    stored = overlays.data(bundle).parent / "trained"
    bundles.run(bundle, "inference", overlays.data(bundle), tmp_path).ok()
    assert (tmp_path / "predictions.csv").read_text().count("fold_1")
    if bundle == "embedding":
        alone, twice = (np.load(folder / "predictions" / "embeddings.npy") for folder in (stored, tmp_path))
        np.testing.assert_allclose(twice, np.tile(alone, 2) / 2**0.5, atol=1e-4)
    else:
        for file in (stored / "predictions").rglob("*.*"):
            assert_same_prediction(tmp_path / file.relative_to(stored), file)
    bundles.run(bundle, "evaluate", overlays.data(bundle), tmp_path).ok()
    name = bundles.TINY[bundle].scores[0]
    assert bundles.scores(tmp_path)[name] == pytest.approx(bundles.scores(stored)[name], abs=2e-3)


def test_an_ensemble_builds_each_member_from_a_network_def_that_is_given_again(tmp_path):
    overlay = {"network_def": "$torch.nn.Conv3d(1, 5, 3, padding=1)"}
    overlays.run("segmentation", "train", tmp_path / "fold_0", overlay).ok()
    shutil.copytree(tmp_path / "fold_0", tmp_path / "fold_1")
    overlays.run("segmentation", "ensemble", tmp_path, overlay).ok()
    assert len(list((tmp_path / "predictions").iterdir())) == 4


def test_evaluate_json_works_alone_as_it_does_after_train_json(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"validate#handlers": [{"_target_": "StatsHandler"}]}))
    files = [bundles.config_files("segmentation", "evaluate")[1], str(tmp_path / "mine.json")]
    settings = {"dataset_dir": str(overlays.data("segmentation")), "model_dir": overlays.model_dir("segmentation")}
    launch(1, bundles.run_files, files, None, {**settings, "output_dir": str(tmp_path / "alone")}).ok()
    overlays.run("segmentation", "evaluate", tmp_path / "after").ok()
    assert bundles.scores(tmp_path / "alone") == bundles.scores(tmp_path / "after")


def use_own_task(run, image, target):
    bundle = ROOT / "docs" / bundles.RECIPE
    export(run, target, device="cpu", check=image, bundle=bundle)
    return [Predictor(model, "cpu", bundle=bundle)(image).tolist() for model in (run, [run, run], target)]


def test_a_task_of_ones_own_has_a_predictor_and_an_export(tmp_path):
    data = bundles.TINY[bundles.RECIPE].write(tmp_path / "data")
    bundles.run(bundles.RECIPE, "train", data, tmp_path / "run", image_size=12, max_epochs=1).ok()
    bundles.run(bundles.RECIPE, "inference", data, tmp_path / "run").ok()
    image = data / "sign_001" / "01.png"
    alone, twice, exported = launch(1, use_own_task, tmp_path / "run", image, tmp_path / "export").ok().results[0]
    assert alone == pytest.approx(twice) == exported
    assert f"sign_001/01.png,sign_00{np.argmax(alone)}" in (tmp_path / "run/predictions/classes.csv").read_text()
    with pytest.raises(SettingError, match="--bundle"):
        Predictor(tmp_path / "run")
