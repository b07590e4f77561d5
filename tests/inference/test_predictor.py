"""`Predictor` against the files that the first release and the bundles write."""

import csv
import logging
import random
import sys

import nibabel
import numpy as np
import pytest
import torch
from monai.transforms import EnsureType, LoadImage, SpatialCrop, Transpose
from PIL import Image

from monai_ext.errors import DataError, SettingError
from monai_ext.inference import Predictor
from monai_ext.tasks import restoration
from tests.support import bundles
from tests.support.gpus import on_gpus
from tests.support.models import STORED, pixels, saved, segmenter, write_scan

INPUTS = {
    "segmentation": "images/phantom_001.nii",
    "restoration": "slide_002.png",
    "video_sr": "clip_001",
    "detection": "images/slide_003.png",
    "embedding": "sign_003/01.png",
}


def stored(bundle, device="cpu", **options):
    return Predictor(STORED / bundle / "trained", device, **options), STORED / bundle / "data" / INPUTS[bundle]


def rows(path):
    return {row["name"]: row for row in csv.DictReader(path.read_text().splitlines())}


def released_result(bundle):
    folder = STORED / bundle / "trained" / "predictions"
    if bundle == "segmentation":
        return nibabel.load(folder / "phantom_001.nii.gz").get_fdata()[None]
    if bundle == "embedding":
        return np.load(folder / "embeddings.npy")[int(rows(folder / "embeddings.csv")[INPUTS[bundle]]["row"])]
    if bundle == "video_sr":
        return np.stack([pixels(path) for path in sorted((folder / "clip_001").iterdir())])
    return pixels(folder / "slide_003.png") // 255 if bundle == "detection" else pixels(folder / INPUTS[bundle])


@pytest.mark.parametrize("bundle", INPUTS)
def test_a_path_and_its_values_give_what_the_first_release_wrote(bundle):
    predictor, path = stored(bundle)
    result, expected = predictor(path), released_result(bundle)
    assert result.shape == expected.shape and result.meta["filename_or_obj"] == str(path)
    assert np.abs(result.numpy() - expected.astype(float)).max() <= {"restoration": 1, "video_sr": 1}.get(bundle, 1e-4)
    if bundle == "segmentation":
        again = predictor(np.asarray(nibabel.load(path).dataobj), affine=nibabel.load(path).affine)
    else:
        again = predictor(np.stack(list(map(pixels, sorted(path.iterdir())))) if path.is_dir() else pixels(path))
    assert np.array_equal(again.numpy(), result.numpy())


@pytest.mark.parametrize("bundle", ["restoration", "detection"])
def test_a_2d_image_from_load_image_comes_back_with_its_columns_first(bundle, tmp_path):
    predictor, path = stored(bundle)
    Image.open(path).crop((0, 0, 30, 22)).save(tmp_path / "wide.png")
    loaded = LoadImage(ensure_channel_first=True)(tmp_path / "wide.png")
    assert np.array_equal(predictor(loaded).numpy(), predictor(tmp_path / "wide.png").numpy().swapaxes(1, 2))
    cut, expected = (
        SpatialCrop(roi_start=[0, 0], roi_end=[22, 21])(loaded),
        predictor(pixels(tmp_path / "wide.png")[:, :21, :22]),
    )
    assert np.array_equal(predictor(cut).mT, expected)
    assert np.array_equal(predictor(Transpose([0, 2, 1])(loaded)), predictor(tmp_path / "wide.png"))
    assert np.array_equal(predictor(LoadImage()(tmp_path / "wide.png")), predictor(loaded))  # with its colors last
    Image.open(tmp_path / "wide.png").convert("RGBA").save(tmp_path / "clear.png")
    with_alpha = predictor(LoadImage()(tmp_path / "clear.png"))
    assert np.array_equal(with_alpha[:3], predictor(loaded)) and len(with_alpha) == (
        4 if bundle == "restoration" else 1
    )


def test_detection_gives_its_score_and_probabilities():
    predictor, path = stored("detection")
    mask, probabilities = predictor(path, probabilities=True)
    expected = rows(STORED / "detection" / "trained" / "predictions" / "scores.csv")[INPUTS["detection"]]
    assert mask.meta["score"] == pytest.approx(float(expected["score"]), abs=1e-4)
    assert torch.equal(mask.bool(), probabilities > 0.5)


def test_a_scan_comes_back_on_its_own_grid_however_it_is_given(tmp_path):
    predictor, path = Predictor(segmenter(tmp_path, crop=True), "cpu"), write_scan(tmp_path / "a.nii", padding=5)
    file, (labels, probabilities) = nibabel.load(path), predictor(path, probabilities=True)
    assert labels.shape == (1, *file.shape) and np.allclose(labels.affine, file.affine) and len(labels.unique()) == 3
    assert np.allclose(probabilities.sum(0), 1, atol=1e-5) and np.array_equal(probabilities.argmax(0), labels[0])
    assert np.array_equal(predictor(path), labels) and np.array_equal(predictor(LoadImage()(path)), labels)
    in_lps = LoadImage()(path)
    in_lps.affine, in_lps.meta["space"] = np.diag([-1, -1, 1, 1]) @ file.affine, "LPS"
    assert np.array_equal(predictor(in_lps), labels)
    ras = nibabel.as_closest_canonical(file)
    expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(labels.numpy()[0], file.affine)).get_fdata()
    assert np.array_equal(predictor(ras.get_fdata(), spacing=ras.header.get_zooms())[0], expected)


def test_several_runs_give_what_the_ensemble_bundle_writes_and_scores(tmp_path):
    segmenter(tmp_path / "fold_0", train_cases=["a"], validation_cases=["b", "c"], mirror_axes=[1])
    segmenter(tmp_path / "fold_1", seed=1, train_cases=["b"], validation_cases=["a", "c"], spacing=[1, 2, 2])
    for name in "abc":
        path = write_scan(tmp_path / "images" / f"{name}.nii")
    predictor = Predictor(tmp_path, "cpu")
    labels, probabilities = predictor(path, probabilities=True)
    assert np.array_equal(probabilities.argmax(0), labels[0]) and np.array_equal(predictor(path), labels)
    assert not np.array_equal(Predictor(tmp_path / "fold_0", "cpu")(path), labels)
    (tmp_path / "labels").mkdir()
    for name in "abc":
        nibabel.Nifti1Image(labels.numpy()[0], labels.affine).to_filename(tmp_path / "labels" / f"{name}.nii")
    files = [
        *bundles.config_files("segmentation", "evaluate"),
        bundles.config_files("segmentation", "evaluate_ensemble")[1],
    ]
    settings = {"dataset_dir": str(tmp_path), "output_dir": str(tmp_path / "out"), "device": "cpu", "num_workers": 0}
    bundles.Job(1, bundles.run_files, files, None, {**settings, "model_dirs": str(tmp_path / "fold_*")}).finish().ok()
    scores = bundles.scores(tmp_path / "out")
    assert scores["dice"] == 1 and scores["weights"].count("model.pt") == 2
    assert [path.name for path in (tmp_path / "out" / "predictions").iterdir()] == ["c.nii.gz"]  # that neither knows


@pytest.mark.parametrize("bundle", ["restoration", "video_sr", "detection", "embedding"])
def test_an_ensemble_of_one_model_twice_is_that_model(bundle):
    predictor, path = stored(bundle)
    alone, twice = predictor(path).numpy(), Predictor([STORED / bundle / "trained"] * 2, "cpu")(path).numpy()
    assert np.allclose(twice, np.tile(alone, 2) / 2**0.5 if bundle == "embedding" else alone, atol=1e-6)


def test_a_restored_volume_is_what_the_bundle_writes(tmp_path):
    plan = restoration.Plan(
        1, [1, 2, 3], None, 0, {}, False, [12] * 3, "ResidualUpscaler", {"features": 4, "blocks": 1}
    )
    path = write_scan(tmp_path / "scans" / "a.nii")
    bundles.run("restoration", "inference", path, saved(plan, tmp_path)).ok()
    result, written = Predictor(tmp_path, "cpu")(path), nibabel.load(next((tmp_path / "predictions").iterdir()))
    assert np.allclose(result[0], written.get_fdata(), atol=1e-3) and np.allclose(result.affine, written.affine)


def test_it_writes_nothing_and_leaves_the_process_alone(tmp_path, monkeypatch):
    def state():
        root, generators = logging.getLogger(), (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
        flags = (
            torch.are_deterministic_algorithms_enabled(),
            torch.distributed.is_initialized(),
            torch.is_grad_enabled(),
        )
        hooks = sys.excepthook, root.level, [*root.handlers], root.manager.disable
        return generators, np.random.get_state()[2], random.getstate(), flags, hooks, sorted(STORED.rglob("*"))

    monkeypatch.chdir(tmp_path)
    before = state()
    for predictor, path in map(stored, INPUTS):
        predictor(path)
    assert state() == before and not list(tmp_path.iterdir())


def test_overrides_reach_the_bundles_parts(tmp_path):
    run, path = segmenter(tmp_path), write_scan(tmp_path / "a.nii")
    steps = [{"_target_": "monai_ext.tasks.segmentation.RestoreLabelMapd", "plan": "@plan"}]
    steps.append({"_target_": "MapLabelValued", "keys": "pred", "orig_labels": [2], "target_labels": [7]})
    assert Predictor(run, "cpu", overrides={"postprocessing#transforms": steps})(path).unique().tolist() == [0, 1, 7]
    mirrored = Predictor(run, "cpu", overrides={"inferer#axes": [1]})
    assert np.array_equal(mirrored(path), mirrored(path, probabilities=True)[0])
    assert not np.array_equal(mirrored(path), Predictor(run, "cpu")(path))
    assert (Predictor([run, run], "cpu", overrides={"inferer#axes": [1]})(path) == mirrored(path)).float().mean() > 0.97
    with pytest.raises(SettingError, match=r"tile_size has no effect on a segmentation model.*windows"):
        Predictor(run, overrides={"tile_size": 64})


def test_an_array_in_other_units_is_refused_unless_it_is_vouched_for():
    array = np.random.RandomState(0).rand(16, 16, 16)
    with pytest.raises(DataError, match="The array seems to be in other units"):
        stored("segmentation")[0](array, spacing=1)
    assert stored("segmentation", overrides={"check_units": False})[0](array, spacing=1).shape == (1, 16, 16, 16)


@pytest.mark.parametrize(
    ("bundle", "value", "options", "message"),
    [
        ("segmentation", np.ones((8, 8, 8)), {}, "Give its spacing"),
        ("segmentation", EnsureType()(np.ones((8, 8, 8))), {}, "Give its spacing"),
        ("restoration", np.ones((20, 20, 3), np.uint8), {}, "Put the colors first"),
        ("segmentation", np.ones((20, 8, 8, 1)), {"spacing": 1}, "Put its channels first"),
        ("segmentation", np.ones((8, 8, 8, 2)), {"spacing": 1}, "8 channel"),
        ("segmentation", np.ones((8, 8)), {"spacing": 1}, r"takes \(X, Y, Z\)"),
        ("segmentation", np.ones((8, 8, 8)), {"spacing": [1, 0, 1]}, "spacing must be"),
        ("segmentation", None, {"spacing": 1}, "no geometry themselves"),
        ("segmentation", "missing.nii", {}, "missing.nii does not exist"),
        ("detection", np.ones((8, 9, 3), np.uint8), {}, "1 or 3, rows, columns"),
        ("detection", np.full((8, 8), np.nan), {}, "64 NaN"),
        ("detection", np.ones((8, 8)), {"spacing": 1}, "counts in pixels"),
        ("embedding", None, {"probabilities": True}, "gives no probabilities"),
        ("embedding", {"image": 1}, {}, "got dict"),
        ("video_sr", np.full((6, 8, 8), 255.0), {}, "not in 0..1"),
        ("video_sr", STORED / "video_sr" / "data", {}, "Give one at a time"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(bundle, value, options, message):
    predictor, path = stored(bundle)
    with pytest.raises((DataError, SettingError), match=message):
        predictor(path if value is None else value, **options)


def test_runs_that_are_none_or_do_not_fit_are_refused(tmp_path):
    with pytest.raises(DataError, match="no trained model"):
        Predictor(tmp_path)
    with pytest.raises(DataError, match="different bundles"):
        Predictor([STORED / name / "trained" for name in ("detection", "embedding")])
    with pytest.raises(DataError, match="in its labels and channels"):
        Predictor([STORED / "segmentation" / "trained", segmenter(tmp_path)])


def predict_on_the_default_device():
    for bundle in INPUTS:
        on_cpu, path = stored(bundle)
        for count in (1, 2):
            predictor = Predictor([STORED / bundle / "trained"] * count)
            assert predictor.device.type == "cuda"
            result = predictor(path)
            assert result.is_cpu
            if bundle in ("segmentation", "detection"):
                assert predictor(path, probabilities=True)[1].is_cpu
            if bundle != "embedding":
                assert np.mean(np.abs(result.numpy().astype(float) - on_cpu(path).numpy())) < 0.1


@on_gpus(1)
def test_on_a_gpu_with_fp16(gpus):
    gpus.launch(1, predict_on_the_default_device).ok()
