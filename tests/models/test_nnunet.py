"""Folders that nnU-Net wrote, against what its predictor made of them. See `benchmarks/nnunet_fixture.py`."""

import dataclasses
import json
import re
import shlex
import shutil

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from skimage.transform import resize

from benchmarks.nnunet_fixture import LABELS, blobs
from monai_ext.errors import DataError, SettingError
from monai_ext.inference import Predictor, export
from monai_ext.io.geometry import Grid
from monai_ext.tasks.segmentation import Plan
from monai_ext.tasks.segmentation.prediction.components import keep_largest_of_union
from monai_ext.volumes.preprocessing import resampled_by_splines
from tests.support import bundles, clinic, clinical
from tests.support.data_sets import opened, read_plan, save
from tests.support.formats import FIXTURES
from tests.support.processes import ROOT

FOLDERS = FIXTURES / "nnunet"
SLICES = FOLDERS / "slices"
SCAN = SLICES / "inputs" / "case10_0000.nii.gz"


def assert_agree(ours, theirs):
    assert np.count_nonzero(np.asarray(ours) != theirs) <= 0.002 * np.count_nonzero(theirs) > 0


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDERS.iterdir()))
def test_the_labels_are_nnunets(name):
    predictor = Predictor(FOLDERS / name / "model", "cpu")
    for path in (FOLDERS / name / "expected").iterdir():
        scan = FOLDERS / name / "inputs" / path.name.replace(".", "_0000.", 1)
        assert_agree(predictor(scan)[0], clinical.load(path)[0])
        assert_agree(predictor(scan, probabilities=True)[0][0], clinical.load(path)[0])


def test_on_real_scans(real_data):
    predictor = Predictor(real_data / "nnunet_model", "cpu")
    path = real_data / "nnunet_model" / "expected" / "hippocampus_014.nii.gz"
    assert_agree(predictor(real_data / "msd_hippocampus" / "imagesTr" / path.name)[0], clinical.load(path)[0])


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("spacing", "slices", "thick_axis"), [((0.7, 0.7, 2.1), 44, -1), ((0.8, 0.8, 2.4), 50, 2), ((1, 1, 1.5), 32, -1)]
)
def test_ties_fall_as_in_nnunet(spacing, slices, thick_axis, is_turned):
    """The expected values are those of its `compute_new_shape` and `determine_do_sep_z_and_axis`."""
    turn = Rotation.from_euler("xyz", np.multiply([20, -15, 25], is_turned), degrees=True).as_matrix()
    affine = nibabel.affines.from_matvec(turn * spacing).astype(np.float32)
    grid = Grid((20, 20, 21), 1, affine.astype(np.float64))
    plan = dataclasses.replace(Plan.example(), arithmetic="nnunet", spacing=[1, 1, 1])
    assert (plan.preprocessing.shape_for(grid, "scan")[2], plan.preprocessing.thick_axis(grid)) == (slices, thick_axis)


def test_an_export_breaks_ties_alike(tmp_path):
    """An export is kept only if it gives the run's result for the scan to check."""
    turn = Rotation.from_euler("xyz", [20, -15, 25], degrees=True).as_matrix()
    (image,), _, _ = blobs(None, 0)
    scan = tmp_path / "scan.nii"
    save(scan, image, nibabel.affines.from_matvec(turn * [0.8, 0.8, 2.4]))
    folder = export(FOLDERS / "residual_regions" / "model", tmp_path / "bundle", check=scan, device="cpu")
    assert (folder / "models" / "model.ts").is_file()


def test_splines_are_scikit_images():
    values = np.random.default_rng(0).normal(size=(9, 14, 5)).astype(np.float32)
    whole = resize(values, (13, 8, 7), 3, "edge", anti_aliasing=False)
    np.testing.assert_allclose(resampled_by_splines(values, (13, 8, 7), -1)[0], whole, atol=1e-4)
    slices = [resize(values[..., level // 3], (13, 8), 3, "edge", anti_aliasing=False) for level in range(15)]
    np.testing.assert_allclose(resampled_by_splines(values, (13, 8, 15), 2)[0], np.stack(slices, -1), atol=1e-4)


def test_the_postprocessing_is_read_and_keeps_the_largest_of_a_union(tmp_path):
    model = shutil.copytree(SLICES / "model", tmp_path / "model")
    (model / "crossval_results_folds_0").mkdir()
    steps = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * 3,
        "postprocessing_kwargs": [
            {"labels_or_regions": [1, 2]},
            {"labels_or_regions": [[2]]},
            {"labels_or_regions": 1},
        ],
    }
    (model / "crossval_results_folds_0" / "postprocessing.json").write_text(json.dumps(steps))
    row = np.array([[[1, 2, 0, 1, 0, 3, 2, 1]]])
    keep_largest_of_union(row, [1, 2])
    assert row.ravel().tolist() == [1, 2, 0, 0, 0, 3, 2, 1]
    image, affine = clinical.load(SCAN)
    scan = save(tmp_path / "two.nii", np.concatenate([image, image[:, :14]], 1), affine)
    expected = Predictor(SLICES / "model", "cpu")(scan)[0].numpy()
    count = np.count_nonzero(expected)
    for union in ([1, 2], [2], [1]):
        keep_largest_of_union(expected, union)
    assert np.array_equal(Predictor(model, "cpu")(scan)[0], expected) and np.count_nonzero(expected) < count


def test_a_doubt_about_the_axes_is_settled_by_an_example(tmp_path):
    scan, expected = clinical.load(SCAN), clinical.load(SLICES / "expected" / "case10.nii.gz")
    turn = (2, 0, 1), (-1, 1, -1)
    save(tmp_path / "in" / "a.nii", *scan)
    other = save(tmp_path / "in" / "b.nii", *clinical.reordered(*scan, *turn))
    clinical.write_series(tmp_path / "series", *clinical.reordered(*scan, *turn))
    with pytest.raises(DataError, match=r"is a DICOM series.*--axis_order"):
        Predictor(SLICES / "model", "cpu")(tmp_path / "series")
    refused = bundles.run("segmentation", "inference", tmp_path / "in", tmp_path, model_dir=str(SLICES / "model"))
    assert "a.nii is stored as SLA" in refused.log and any(refused.codes)
    for given, source in ((str(SCAN), other), ("sla", tmp_path / "series")):
        found = Predictor(SLICES / "model", "cpu", overrides={"axis_order": given})(source)
        ours, theirs = (nibabel.Nifti1Image(*pair) for pair in ((found[0].numpy(), found.affine), expected))
        assert_agree(*(np.asarray(nibabel.as_closest_canonical(one).dataobj) for one in (ours, theirs)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("unet.PlainConvUNet", "primus.Primus", "its network is .*Primus"),
        ("torch.nn.LeakyReLU", "os.system", "its activation is os.system"),
        ('"DefaultPreprocessor"', '"DefaultPreprocessor", "previous_stage": "3d_lowres"', "cascade"),
        ('"order": 3', '"order": 1', "resamples its data"),
        ('"transpose_forward"', '"other"', "is not as nnU-Net v2 writes"),
    ],
)
def test_what_cannot_be_run_is_named(tmp_path, old, new, message):
    plans = shutil.copytree(SLICES / "model", tmp_path / "model") / "plans.json"
    plans.write_text(plans.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        Predictor(tmp_path, "cpu")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_checkpoint_runs_no_code_and_names_an_unknown_trainer(tmp_path):
    path = shutil.copytree(SLICES / "model", tmp_path / "model") / "fold_0" / "checkpoint_final.pth"
    torch.save({"trainer_name": "nnUNetTrainerMamba", "logging": Trap(tmp_path / "sprung")}, path)
    with pytest.raises(DataError, match="its trainer nnUNetTrainerMamba"):
        Predictor(tmp_path / "model", "cpu")
    assert not (tmp_path / "sprung").exists()


def test_a_plan_puts_no_expression_into_an_export():
    steps = [{"_target_": "Spacingd"}, {"_target_": "ScaleIntensityd", "minv": "$print(1)"}]
    for fields in ({"largest_unions": [["print(1)"]]}, {"normalization": [{"kind": "none", "steps": steps}]}):
        with pytest.raises(SettingError, match=r"largest_unions|plain values"):
            dataclasses.replace(Plan.example(), **fields)


def write_raw(root, numbers, labels=LABELS):
    """A data set as `slices` was trained on, stored as SLA."""
    for number in numbers:
        (image,), label, affine = blobs(None, number)
        label[6:9, 3:6, 8:11] = max(labels.values())
        for name, array in ((f"imagesTr/case{number:02}_0000", image), (f"labelsTr/case{number:02}", label)):
            save(root / f"{name}.nii.gz", *clinical.reordered(array, affine, (2, 0, 1), (-1, 1, 1)))
    (root / "dataset.json").write_text(json.dumps({"labels": labels, "channel_names": {"0": "zscore"}}))
    return root


def test_learned_cases_are_not_scored(tmp_path):
    data = write_raw(tmp_path / "data", range(10))
    model = shutil.copytree(FOLDERS / "thick_old" / "model", tmp_path / "model")
    splits = tmp_path / "splits.json"
    splits.write_text(json.dumps([{"train": ["case00"], "val": ["case01"]}, {"train": ["case01"], "val": ["case00"]}]))
    (model / "fold_0" / "validation").mkdir()
    (model / "fold_0" / "validation" / "case02.nii.gz").touch()
    for settings in (
        {"model_dir": model},
        {"model_dir": model, "split_file": splits, "fold": 0},
        {"model_dir": model / "fold_1", "fold": 1},
        {"model_dir": model / "fold_1", "split_file": splits},
    ):
        with pytest.raises(DataError, match="does not list the cases"):
            opened("segmentation", data, tmp_path / "out", "evaluate", **settings)
    with pytest.raises(DataError, match="does not list the cases"):  # it has case02, and so perhaps the others
        opened("segmentation", data, tmp_path / "out", init_weights=model / "fold_0", split_file=splits, fold=1)
    shutil.copy(model / "dataset.json", data)
    with pytest.raises(DataError, match="does not list the cases"):
        opened("segmentation", data, tmp_path / "out", init_weights=model / "fold_1")
    for number in range(10):
        (model / f"fold_{number % 2}" / "validation").mkdir(exist_ok=True)
        (model / f"fold_{number % 2}" / "validation" / f"case{number:02}.nii.gz").touch()
    run = opened("segmentation", data, tmp_path / "out", "evaluate", model_dir=model / "fold_1")
    assert run.split.validation == ["case01", "case03", "case05", "case07", "case09"]
    with pytest.raises(DataError, match="was trained on all cases"):
        opened("segmentation", data, tmp_path / "out", "evaluate", model_dir=model)


def test_a_fold_is_not_chosen_by_a_flag(tmp_path):
    model = str(FOLDERS / "thick_old" / "model")
    assert "chooses no member" in bundles.run("segmentation", "inference", SCAN, tmp_path, model_dir=model, fold=1).log


def test_the_commands_of_the_how_to(tmp_path):
    data = write_raw(tmp_path / "DATASET", range(10))
    shutil.copytree(SLICES / "inputs", data / "imagesTs")
    shutil.copytree(SLICES / "model", tmp_path / "MODEL")
    names = [f"case{number:02}" for number in range(10)]
    (tmp_path / "SPLITS").write_text(json.dumps([{"train": names[:4], "val": names[4:]}]))
    write_raw(tmp_path / "NEW_DATA", range(20, 25), {"Core": 2, "organ": 1, "spot": 3})
    for line in re.findall(r"(?m)^monai-ext (.*)", (ROOT / "docs" / "nnunet.md").read_text()):
        line = line.replace("--train_time 600", "--max_epochs 1 --epoch_length 1 --learning_rate 1e-9")
        clinic.command(*(tmp_path / word if word[0].isupper() else word for word in shlex.split(line)))
    found = clinical.load(next((tmp_path / "RESULTS" / "predictions").iterdir()))[0]
    assert_agree(found, clinical.load(SLICES / "expected" / "case10.nii.gz")[0])
    assert any((tmp_path / "COMPARISON").iterdir()) and bundles.scores(tmp_path / "THEIRS")["dice"] > 0.6

    assert_agree(Predictor(tmp_path / "BUNDLE", "cpu")(SCAN)[0], found)
    with pytest.raises(SettingError, match="cannot change that"):
        Predictor(tmp_path / "BUNDLE", "cpu", overrides={"axis_order": "LPS"})

    plan = read_plan(tmp_path / "TUNED")
    assert (plan["network_name"], plan["axis_order"], len(plan["labels"])) == ("NnUNet", "LAS", 4)
    tuned = Predictor(tmp_path / "TUNED", "cpu")(SCAN)[0].numpy()
    assert np.count_nonzero(tuned != found) < 0.02 * np.count_nonzero(found)


def test_score_knows_the_names_of_the_labels_that_a_model_of_nnunets_predicted(tmp_path):
    clinic.command("predict", SLICES / "model", SCAN, tmp_path / "out")
    (predicted,) = (tmp_path / "out" / "predictions").iterdir()
    image = nibabel.load(predicted)
    labels = json.loads((SLICES / "model" / "dataset.json").read_text())["labels"]
    exchange = np.array([0, 2, 1, *range(3, len(labels))], np.uint8)
    save(tmp_path / "truth" / predicted.name, exchange[np.asarray(image.dataobj)], image.affine)
    exchanged = {name: int(exchange[value]) for name, value in labels.items()}
    (tmp_path / "truth" / "dataset.json").write_text(json.dumps({"labels": exchanged}))
    clinic.command("score", tmp_path / "out", tmp_path / "truth", "--output", tmp_path / "scores", "--no-report")
    assert json.loads((tmp_path / "scores" / "metrics.json").read_text())["dice"] == 1
