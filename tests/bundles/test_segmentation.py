import csv
import json
import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.datasets.synthetic.phantoms import PHANTOM_LABELS, write_phantoms
from monai_ext.io.volumes import list_volumes, stem
from monai_ext.utils.bfloat16 import has_bfloat16
from tests.support import bundles
from tests.support.results import table
from tests.support.scans import rewrite

QUICK = {"max_epochs": 1, "epoch_length": 3}
FULL = {"recipe": "full", "patch_size": 16, "batch_size": 2, "network_args": {"features": [4, 8]}}


def run(mode, data, output, **settings):
    return bundles.run("segmentation", mode, data, output, **settings)


def rows(output):
    with open(output / "eval" / "cases.csv", newline="") as file:
        return list(csv.DictReader(file))


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Data and the output of a model that has learned something. Its spacing is not the scans'."""
    root = tmp_path_factory.mktemp("trained")
    data = write_phantoms(root / "data", 12, (20, 20, 16))
    settings = {"max_epochs": 2, "epoch_length": 60, "spacing": 10, "network_args": {"channels": [16, 24]}}
    run("train", data, root / "out", network_name="UNet", **settings).ok()
    return data, root / "out"


def test_scores_agree_with_the_prediction_files(trained, tmp_path):
    data, output = trained
    run("inference", data, tmp_path / "infer", model_dir=str(output / "models")).ok()
    run("evaluate", data, tmp_path / "eval", model_dir=str(output / "models")).ok()
    scores, cases = bundles.scores(tmp_path / "eval"), [row["case"] for row in rows(output)]
    for folder in ("infer", "eval"):
        preds = [voxels(tmp_path / folder / "predictions" / f"{case}.nii.gz") for case in cases]
        truths = [voxels(data / "labels" / f"{case}.nii") for case in cases]
        for name, value in list(PHANTOM_LABELS.items())[1:]:
            pairs = [(p == value, t == value) for p, t in zip(preds, truths, strict=True)]
            dice = np.mean([2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs])
            assert dice == pytest.approx(scores[f"dice_{name}"]) == bundles.scores(output)[f"dice_{name}"]
    assert scores["dice_liver"] > 0.7 and scores["hd95_liver"] >= 8 and 0 < scores["surface_dice"] <= 1


@pytest.mark.parametrize("count", [5, 2])
def test_evaluation_is_the_same_on_any_number_of_ranks(trained, tmp_path, count):
    (data, output), names = trained, [f"phantom_{i:03d}" for i in range(count)]
    data = shutil.copytree(data, tmp_path / "data")
    for path in [path for path in data.rglob("*.nii") if path.stem not in names]:
        path.unlink()
    settings = {"model_dir": str(output / "models"), "split_file": "all"}
    for size in (1, 2, 3):
        run("evaluate", data, tmp_path / str(size), size=size, threads=2 if size == 1 else 1, **settings).ok()
        assert bundles.scores(tmp_path / str(size)) == bundles.scores(tmp_path / "1")
        assert rows(tmp_path / str(size)) == rows(tmp_path / "1")
    assert [row["case"] for row in rows(tmp_path / "3")] == names


def test_robustness_is_the_same_on_any_number_of_ranks(trained, tmp_path):
    data, output = trained
    settings = {"model_dir": str(output / "models"), "effects": ["noise", "all"]}
    for size in (1, 3):
        run("robustness", data, tmp_path / str(size), size=size, **settings).ok()
    table = (tmp_path / "3" / "eval" / "robustness.csv").read_text()
    assert table == (tmp_path / "1" / "eval" / "robustness.csv").read_text()
    clean, *noisy, chain = csv.DictReader(table.splitlines())
    assert float(clean["dice_liver"]) == bundles.scores(output)["dice_liver"] and chain["effect"] == "all"
    assert [row["severity"] for row in noisy] == list("12345") and float(noisy[4]["dice"]) < float(noisy[0]["dice"])
    assert (tmp_path / "3" / "eval" / "robustness.png").stat().st_size > 5000
    assert not (tmp_path / "3" / "eval" / "metrics.json").exists()


@pytest.mark.parametrize("kind", ["mri", "ct"])
def test_training_with_degradation_resumes_exactly(phantoms, tmp_path, kind):
    for name, settings in (("clean", {}), ("whole", {"degradation": kind})):
        run("train", phantoms, tmp_path / name, **settings, **QUICK).ok()
    assert run("train", phantoms, tmp_path / "cut", degradation=kind, time_limit=0.001, **QUICK).codes == [75]
    assert f"degradation: was {kind}, now None" in run("train", phantoms, tmp_path / "cut", **QUICK).log
    run("train", phantoms, tmp_path / "cut", degradation=kind, **QUICK).ok()
    assert (
        bundles.results(tmp_path / "cut") == bundles.results(tmp_path / "whole") != bundles.results(tmp_path / "clean")
    )


def test_orientation_does_not_change_a_prediction(trained, tmp_path):
    data, output = trained
    image, change = nib.load(data / "images" / "phantom_000.nii"), np.array([[2, -1], [0, -1], [1, 1]])
    (tmp_path / "in").mkdir()
    nib.save(image, tmp_path / "in" / "a.nii")
    nib.save(image.as_reoriented(change), tmp_path / "in" / "b.nii")
    run("inference", tmp_path / "in", tmp_path, model_dir=str(output / "models"), size=3).ok()
    expected, turned = (nib.load(tmp_path / "predictions" / f"{name}.nii.gz") for name in "ab")
    assert np.array_equal(turned.affine, image.as_reoriented(change).affine)
    assert np.array_equal(turned.dataobj, expected.as_reoriented(change).dataobj)


def test_every_scalar_volume_keeps_its_geometry(trained, real_data, tmp_path):
    settings = {"model_dir": str(trained[1] / "models"), "check_units": False}
    outcome = run("inference", real_data / "nifti_variety", tmp_path, **settings)
    inputs = [path for folder in (real_data / "nifti_variety").glob("*/") for path in list_volumes(folder)]
    assert outcome.codes == [1] and len(inputs) == 19 and "Traceback" not in outcome.log
    refused = [path for path in inputs if np.prod(nib.load(path).shape[3:]) > 1]
    assert len(list((tmp_path / "predictions").iterdir())) == len(inputs) - len(refused) == 15
    for path in inputs:
        if path in refused:
            assert stem(path) in outcome.log.partition("got no prediction")[2]
            continue
        name = stem(path) if stem(path) != "minimal" else path.name.replace(".", "_")
        source, pred = nib.load(path), nib.load(tmp_path / "predictions" / f"{name}.nii.gz")
        assert pred.shape == source.shape[:3] and np.array_equal(pred.affine, source.affine)
        assert np.array_equal(pred.get_qform(), source.get_qform())
        assert set(np.unique(pred.dataobj)) <= set(PHANTOM_LABELS.values())


def test_many_labels_with_gaps_and_an_lps_scan(real_data, tmp_path):
    source, data = real_data / "totalseg_abdomen", tmp_path / "data"
    for kind, suffix in (("images", ""), ("labels", "_labels")):
        (data / kind).mkdir(parents=True)
        for name in ("ct", "ct_small"):
            shutil.copy(source / f"{name}{suffix}.nii.gz", data / kind / f"{name}.nii.gz")
    run("train", data, tmp_path, spacing=9, batch_size=2, **QUICK).ok()
    plan = json.loads((tmp_path / "models" / "plan.json").read_text())
    values = {int(value) for path in (data / "labels").iterdir() for value in np.unique(voxels(path))}
    assert set(plan["labels"].values()) == values and len(values) > 61 and plan["normalization"][0]["kind"] == "ct"
    assert "other units" in run("inference", source / "mr_small.nii.gz", tmp_path).log
    run("inference", source / "mr_small.nii.gz", tmp_path, check_units=False).ok()
    scan, pred = nib.load(source / "mr_small.nii.gz"), nib.load(tmp_path / "predictions" / "mr_small.nii.gz")
    assert pred.shape == scan.shape and np.array_equal(pred.affine, scan.affine)
    assert nib.aff2axcodes(pred.affine) == ("L", "P", "S") and set(np.unique(pred.dataobj)) <= values


def test_nnunet_channels_ignore_label_and_another_network(phantoms, tmp_path):
    data = tmp_path / "Dataset001"
    for folder in ("imagesTr", "labelsTr"):
        (data / folder).mkdir(parents=True)
    for path in (phantoms / "images").iterdir():
        rewrite(path, target=data / "imagesTr" / f"{path.stem}_0000.nii.gz")
        rewrite(path, np.abs, target=data / "imagesTr" / f"{path.stem}_0001.nii.gz")
        hide_spleen = lambda x: np.where(x == 2, 301, np.where(x == 8, 300, x.astype(np.int16)))  # noqa: E731
        rewrite(phantoms / "labels" / path.name, hide_spleen, target=data / "labelsTr" / f"{path.stem}.nii.gz")
    labels = {"background": 0, "liver": 1, "kidney": 5, "=spine": 300, "ignore": 301}
    (data / "dataset.json").write_text(json.dumps({"labels": labels, "channel_names": {"0": "CT", "1": "T2"}}))
    network = {"network_name": "SegResNet", "network_args": {"blocks_down": [1, 1], "blocks_up": [1]}}
    run("train", data, tmp_path, **network, **QUICK).ok()
    plan = json.loads((tmp_path / "models" / "plan.json").read_text())
    assert [rule["kind"] for rule in plan["normalization"]] == ["ct", "volume"] and plan["ignore_label"] == 301
    assert "dice_=spine" in bundles.scores(tmp_path) and "dice_ignore" not in bundles.scores(tmp_path)
    run("inference", data / "imagesTr", tmp_path).ok()
    (data / "dataset.json").write_text(json.dumps({"labels": labels, "channel_names": {"0": "T2", "1": "CT"}}))
    assert "in the model's order" in run("evaluate", data, tmp_path).log
    assert sorted(path.name for path in (tmp_path / "predictions").iterdir())[:1] == ["phantom_000.nii.gz"]
    assert set(np.unique(voxels(tmp_path / "predictions" / "phantom_000.nii.gz"))) <= {0, 1, 5, 300}


def test_the_cache_is_reused_and_notices_changes(phantoms, tmp_path):
    def rebuilt(name, **settings):
        before = {path: path.stat().st_mtime_ns for path in cache.glob("*.image.npy")}
        run("train", phantoms, tmp_path / name, cache_dir=str(cache), **settings, **QUICK).ok()
        return sum(before.get(path) != path.stat().st_mtime_ns for path in cache.glob("*.image.npy"))

    cache = tmp_path / "cache"
    assert rebuilt("first", normalization="volume", size=2) == 6
    assert rebuilt("same", normalization="volume") == 0
    cut_short = next(cache.glob("*.image.npy"))
    cut_short.write_bytes(cut_short.read_bytes()[:500])
    assert rebuilt("damaged", normalization="volume") == 1
    rewrite(phantoms / "images" / "phantom_003.nii", lambda x: x + 1)
    assert rebuilt("file", normalization="volume") == 1
    assert rebuilt("setting", normalization="volume", spacing=9) == 6


def test_bad_cases_stop_training_unless_they_are_skipped(phantoms, tmp_path):
    broken = phantoms / "images" / "phantom_001.nii"
    broken.write_bytes(broken.read_bytes()[:999])
    rewrite(phantoms / "images" / "phantom_002.nii", lambda x: x * np.nan)
    outcome = run("train", phantoms, tmp_path / "out", size=2, **QUICK)
    assert outcome.codes == [1, 1] and "Traceback" not in outcome.log and not (tmp_path / "out" / "models").exists()
    assert f"{broken} is truncated" in outcome.log and "NaN" in outcome.log and "--skip_bad_cases true" in outcome.log
    outcome = run("train", phantoms, tmp_path / "out", skip_bad_cases="true", **QUICK).ok()
    plan = json.loads((tmp_path / "out" / "models" / "plan.json").read_text())
    assert f"{broken} is truncated" in outcome.log and len(plan["train_cases"] + plan["validation_cases"]) == 4


@pytest.mark.parametrize(
    ("mode", "settings", "message"),
    [
        ("train", {"dataset_dir": None}, "Add --dataset_dir"),
        ("train", {"max_epochs": "ten"}, "max_epochs must be a whole number"),
        ("train", {"patch_size": 128}, "Lower it"),
        ("train", {"patch_size": 14, "network_args": {"features": [2, 2, 2], "strides": [2, 2]}}, "total stride"),
        ("train", {"network_name": "Unet3"}, "such as UNet"),
        ("train", {"degradation": "ct", "normalization": "volume"}, "needs Hounsfield units"),
        ("train", {"degradation": "xray"}, "one of mri, ct"),
        ("train", {"fold": 5}, "folds 0 to 4"),
        ("train", {"batch_size": 1, "size": 2}, "Raise batch_size to at least 2"),
        ("evaluate", {}, "Train first"),
        ("inference", {}, "Train first"),
    ],
)
def test_mistakes_end_in_a_short_message(phantoms, tmp_path, mode, settings, message):
    outcome = run(mode, phantoms, tmp_path / "out", **settings)
    assert all(outcome.codes) and message in outcome.logs[0] and "Traceback" not in outcome.log


def test_a_wrong_folder_and_missing_labels(phantoms, tmp_path):
    shutil.rmtree(phantoms / "labels")
    for folder, message in (
        (tmp_path / "nowhere", "Check the path"),
        (phantoms / "images", "images/"),
        (phantoms, "label"),
    ):
        outcome = run("train", folder, tmp_path / "out")
        assert message in outcome.log.partition("Error: ")[2] and "Traceback" not in outcome.log
    assert "  seed: 0" in outcome.log


def test_every_ranks_warnings_are_shown_and_common_ones_once(trained, phantoms, tmp_path):
    scans = sorted((phantoms / "images").iterdir())
    for scan in (scans[0], scans[-1]):
        rewrite(scan, lambda x: np.where(x == x.max(), np.nan, x).astype(np.float32))
    outcome = run("inference", phantoms, tmp_path, size=2, model_dir=str(trained[1] / "models"), amp=True).ok()
    assert [log.count("NaN or infinite voxels") for log in outcome.logs] == [2, 0]
    assert scans[-1].name in outcome.logs[0] and outcome.log.count("acts on CUDA only") == 1


def test_weights_are_never_used_without_their_plan(trained, tmp_path):
    weights = trained[1] / "models" / "model.pt"
    outcome = run("inference", trained[0], tmp_path, weights=shutil.copy(weights, tmp_path))
    assert outcome.codes == [1] and "--model_dir" in outcome.log and not (tmp_path / "predictions").exists()
    assert f"The model: {weights}" in run("inference", trained[0], tmp_path, weights=str(weights)).ok().log


def test_the_long_preset_and_an_ensemble_of_folds(trained, tmp_path):
    data, output = trained
    data = shutil.copytree(data, tmp_path / "data")
    (data / "split.json").write_text(json.dumps({"train": ["phantom_000"], "val": ["phantom_001"]}))
    assert "--split_file seeded" in run("long", data, tmp_path / "refused", fold=1).log
    for fold, size in ((0, 1), (1, 2)):
        run(
            "long",
            data,
            tmp_path / f"fold_{fold}",
            fold=fold,
            split_file="seeded",
            size=size,
            patch_size=[24, 24, 16],
            **QUICK,
        ).ok()
    plan = json.loads((tmp_path / "fold_1" / "models" / "plan.json").read_text())
    assert plan["mirror_axes"] == [] and plan["network_args"]["deep_supervision"]
    run("evaluate", data, tmp_path / "fold_1").ok()
    assert "An ensemble of 2" in run("ensemble", data, tmp_path, size=2).ok().log
    assert len(list((tmp_path / "predictions").iterdir())) == 12
    good, untrained, scan = (
        str(output / "models"),
        str(tmp_path / "fold_0" / "models"),
        data / "images" / "phantom_000.nii",
    )
    run("inference", scan, tmp_path / "alone", model_dir=good).ok()
    run("ensemble", scan, tmp_path / "mixed", model_dirs=[untrained, good, good, good]).ok()
    alone, mixed = (voxels(tmp_path / name / "predictions" / "phantom_000.nii.gz") for name in ("alone", "mixed"))
    assert 0.97 < (alone == mixed).mean() < 1 and (mixed == 1).sum() > 0.8 * (alone == 1).sum()


def test_a_trained_model_exports(trained, tmp_path):
    models, config = trained[1] / "models", bundles.config_files("segmentation", "inference")
    common = {"meta_file": str(models / "metadata.json"), "config_file": config, "output_dir": str(trained[1])}
    monai.bundle.verify_net_in_out("network_def", device="cpu", **common)
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), str(models / "model.pt"), **common)
    assert torch.jit.load(tmp_path / "model.ts")(torch.zeros(1, 1, 8, 8, 8)).shape == (1, 5, 8, 8, 8)


def test_names_stay_text_in_the_report(phantoms, tmp_path):
    name = "<img src=x onerror=alert(1)>$\\frac$&"
    for path in list(phantoms.glob("*/*.nii")):
        path.rename(path.with_name(f"=<b>{path.name}"))
    run(
        "train", phantoms, tmp_path, labels={**{k: v for k, v in PHANTOM_LABELS.items() if v != 1}, name: 1}, **QUICK
    ).ok()
    run("robustness", phantoms, tmp_path, effects="noise").ok()
    report = bundles.Report(tmp_path)
    assert report.texts.count(name) >= 2 and any(text.startswith("=<b>phantom") for text in report.texts)
    assert "Dice against severity" in report.images and rows(tmp_path)[0]["case"].startswith("'=<b>")


@pytest.mark.skipif(not has_bfloat16(), reason="this processor has no bfloat16")
def test_a_short_run_takes_bfloat16_unless_amp_is_off_and_resumes_exactly(phantoms, tmp_path):
    def plan(name):
        return json.loads((tmp_path / name / "models" / "plan.json").read_text())

    for name, settings in (("whole", {}), ("plain", {"amp": False}), ("full", FULL)):
        run("train", phantoms, tmp_path / name, threads=2, **settings, **QUICK).ok()
    assert plan("whole")["bfloat16"] and not plan("plain")["bfloat16"] and not plan("full")["bfloat16"]
    assert run("train", phantoms, tmp_path / "cut", threads=2, time_limit=0.001, **QUICK).codes == [75]
    run("train", phantoms, tmp_path / "cut", threads=2, amp=True, **QUICK).ok()
    assert bundles.results(tmp_path / "cut") == bundles.results(tmp_path / "whole")
    losses = [[float(row["loss"]) for row in table(tmp_path / name / "logs/train.csv")] for name in ("whole", "plain")]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_run_that_was_planned_in_bfloat16_says_when_amp_ends_that(phantoms, tmp_path):
    assert run("train", phantoms, tmp_path, time_limit=0.001, **QUICK).codes == [75]
    file = tmp_path / "models" / "plan.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"bfloat16": True}))
    assert "was planned in bfloat16" in run("train", phantoms, tmp_path, amp=False, **QUICK).ok().log
    assert not json.loads(file.read_text())["bfloat16"]
