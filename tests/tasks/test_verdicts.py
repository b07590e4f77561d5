"""Which results are marked for review, and where that is written."""

import dataclasses
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from monai_ext.errors import DataError
from monai_ext.inference import Predictor, export
from monai_ext.io.geometry import Grid
from monai_ext.io.label_files import LABEL_FORMATS, read_structures
from monai_ext.io.planes import grid_of
from monai_ext.tasks.segmentation import Plan
from monai_ext.tasks.segmentation.review.bounds import least_score, usual_range
from monai_ext.tasks.segmentation.review.calibration import ScoredResult, choose_limits
from monai_ext.tasks.segmentation.review.findings import findings_of
from monai_ext.tasks.segmentation.review.judge import _apart
from monai_ext.tasks.segmentation.review.limits import Limits, StructureLimits, widened
from monai_ext.utils.files import write_csv
from tests.support import bundles, clinical
from tests.support.judged import BRIGHT, box_model, boxes, save, write_boxes
from tests.support.models import STORED, segmenter
from tests.support.results import table

SPOILED = {
    "empty": ({"dark": []}, "Empty, though in every labeled case: dark."),
    "small": ({"bright": [np.s_[6:9, 4:7, 5:8]]}, "bright measures 0.027 mL, where the labeled cases have 0.42"),
    "split": ({"bright": [np.s_[2:8, 4:10, 5:13], np.s_[12:17, 4:10, 5:13]]}, "bright has 2 large parts"),
    "cut": ({"bright": [np.s_[6:16, 4:10, 10:]]}, "bright is cut by the scan's superior edge"),
    "faint": ({"contrast": 0.62, "noise": 0.02}, "The result has a confidence of 0.8"),
    "noisy": ({"noise": 0.13}, "The scan is unlike the validation cases: it is of other intensities."),
}


def rows_of(output):
    return {row["stem"]: row for row in table(output / "predictions.csv")}


def predict(model, inputs, output, **settings):
    return bundles.run("segmentation", "inference", inputs, output, model_dir=str(model), **settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It gets its limits from an evaluation, on two ranks."""
    folder = tmp_path_factory.mktemp("judged")
    data = write_boxes(folder / "data")
    box_model(folder / "run")
    assert "Only some checks ran" in Predictor(folder / "run", "cpu")(boxes()[0], 1).meta["reason"]
    bundles.run("segmentation", "evaluate", data, folder / "run", size=2).ok()
    return folder / "run"


@pytest.mark.parametrize("kind", SPOILED)
def test_each_check_gives_its_reason(model, kind):
    changes, reason = SPOILED[kind]
    meta = Predictor(model, "cpu")(boxes(99, **changes)[0], 1).meta
    assert meta["review"] == 1 and reason in meta["reason"]


def test_a_usual_scan_is_not_marked_and_an_export_and_an_ensemble_keep_the_limits(model, tmp_path):
    other = box_model(tmp_path / "other", gain=11.0)
    for source in (model, export(model, tmp_path / "export"), [model, other]):
        predictor = Predictor(source, "cpu")
        usual = predictor(boxes(99)[0], 1).meta
        assert (usual["review"], usual["reason"]) == (0, "")
        assert [(row["label"], row["voxels"], row["parts"]) for row in usual["structures"]] == [
            ("bright", 480, 1),
            ("dark", 480, 1),
        ]
        assert predictor(boxes(99, dark=[])[0], 1).meta["review"] == 1


def test_limits_hold_only_for_their_own_weights(model, tmp_path):
    other = box_model(tmp_path, gain=3.0)
    shutil.copy(model / "models" / "limits.json", other / "models")
    assert Predictor(other, "cpu")(boxes()[0], 1).meta["reason"].startswith("Only some checks ran")
    assert Predictor(other, "cpu")(boxes(bright=[], dark=[])[0], 1).meta["reason"].startswith("No structure was found")
    (other / "models" / "limits.json").write_text('{"model.pt": {"confidence": "high"}}')
    with pytest.raises(DataError, match=r"limits\.json is not as it was written"):
        Predictor(other, "cpu")


def test_members_that_disagree_are_marked_without_limits(tmp_path):
    members = [box_model(tmp_path / "sure"), box_model(tmp_path / "inverted", gain=-1.0)]
    meta = Predictor(members, "cpu")(boxes()[0], 1).meta
    assert meta["review"] == 1 and "an agreement of 0.000 among the members" in meta["reason"]


def test_the_tables_cover_all_calls_and_lose_nothing(model, tmp_path):
    output = tmp_path / "out"
    write_csv(output / "structures.csv", [{"mine": 1}])
    save(tmp_path / "first" / "usual.nii", boxes(50)[0])
    save(tmp_path / "first" / "=half.nii", boxes(51, dark=[])[0])
    (tmp_path / "first" / "broken.nii").write_bytes(b"no scan")
    job = predict(model, tmp_path / "first", output, skip_bad_cases=True).ok()
    assert job.log.splitlines()[-1].endswith(
        f"1 of 2 results to review, and 1 input got none. See {output / 'review.html'}."
    )
    rows = rows_of(output)
    assert {stem: (row["review"], bool(row["output"])) for stem, row in rows.items()} == {
        "usual": ("0", True),
        "'=half": ("1", True),
        "broken": ("1", False),
    }
    assert rows["broken"]["input"] == str(tmp_path / "first" / "broken.nii") and not rows["usual"]["reason"]
    assert table(output / "earlier" / "1" / "structures.csv") == [{"mine": "1"}]

    write_csv(output / "predictions.csv", [row | {"seen by": "me"} for row in rows.values()])
    image = boxes(52)[0]
    image[8, 16, 8] = np.nan
    save(tmp_path / "second" / "usual.nii", image)
    predict(model, tmp_path / "second", output).ok()
    rows = rows_of(output)
    assert rows["'=half"]["seen by"] == "me" and "1 NaN or infinite" in rows["usual"]["reason"] and len(rows) == 3
    found = [(row["input"], row["label"], row["volume_ml"]) for row in table(output / "structures.csv")]
    half, usual = rows["'=half"]["input"], rows["usual"]["input"]
    assert found == [
        (half, "bright", "0.48"),
        (half, "dark", "0.0"),
        (usual, "bright", "0.48"),
        (usual, "dark", "0.48"),
    ]
    assert {row["input"] for row in table(output / "earlier" / "2" / "structures.csv")} == {
        str(tmp_path / "first" / "usual.nii")
    }


def test_a_failed_input_has_a_row_beside_its_namesake_until_it_succeeds(model, tmp_path):
    def outputs_after(folder):
        predict(model, tmp_path / folder, tmp_path, skip_bad_cases=True).ok()
        rows = table(tmp_path / "predictions.csv")
        return {row["input"][-7:]: row["output"] for row in rows if row["stem"] == "x"}

    for name in ("a/x.nii", "b/x.nii", "b/y.nii"):
        save(tmp_path / name, boxes()[0])
    (tmp_path / "b" / "x.nii").write_bytes(b"no scan")
    outputs_after("a")
    assert outputs_after("b") == {"a/x.nii": "x.nii.gz", "b/x.nii": ""}
    save(tmp_path / "b" / "x.nii", boxes()[0])
    assert outputs_after("b") == {"b/x.nii": "x.nii.gz"}


def test_a_result_that_another_evaluator_saves_is_not_said_to_have_passed(model, tmp_path):
    parts = {"network": "@network", "inferer": "@inferer", "val_data_loader": "@dataloader", "device": "cpu"}
    saver = {"_target_": "monai_ext.tasks.segmentation.SaveLabelMapd", "folder": str(tmp_path / "predictions")}
    parts["postprocessing"] = {"_target_": "Compose", "transforms": ["@postprocessing", saver]}
    scan = save(tmp_path / "scans" / "x.nii", boxes()[0])
    job = predict(model, scan, tmp_path, evaluator={"_target_": "SupervisedEvaluator", **parts}).ok()
    assert rows_of(tmp_path)["x"]["reason"].startswith("No checks ran") and "not all checks ran" in job.log


def test_a_postprocessing_of_ones_own_changes_no_confidence_and_hides_no_value(model):
    restore = {"_target_": "monai_ext.tasks.segmentation.RestoreLabelMapd", "plan": "@plan"}
    decide = {"_target_": "AsDiscreted", "keys": "pred", "argmax": True, "to_onehot": 3}
    rename = {"_target_": "MapLabelValued", "keys": "pred", "orig_labels": [2], "target_labels": [7], "dtype": "uint8"}
    faint = boxes(contrast=0.62, noise=0.02)[0]

    def rows(*steps, **overrides):
        predictor = Predictor(model, "cpu", overrides={"postprocessing#transforms": list(steps), **overrides})
        return predictor(faint, 1).meta["structures"]

    assert rows(decide, restore)[0]["confidence"] == pytest.approx(rows(restore)[0]["confidence"], abs=1e-3)
    assert np.isnan(rows(decide, restore, inferer="@windows")[0]["confidence"])
    assert {row["label"]: row["voxels"] for row in rows(restore, rename)} == {"bright": 480, "dark": 0, "label_7": 480}


def test_limits_come_from_no_learned_case_and_keep_the_ranges_of_training(tmp_path):
    names = [f"case_{number}" for number in range(6)]
    model = box_model(tmp_path / "run", train_cases=names)
    bundles.run("segmentation", "evaluate", write_boxes(tmp_path / "data"), model, split_file="all").ok()
    assert not (model / "models" / "limits.json").exists()
    trained = Limits(structures={"bright": StructureLimits([1, 9], [0.5, 12], False, 3, ["left"])})
    new = Limits(confidence=0.9, structures={"bright": StructureLimits([2, 10], [1, 20], True, 1, [], 0.8)})
    assert widened(new, trained).structures["bright"] == StructureLimits([1, 10], [0.5, 20], False, 3, ["left"], 0.8)


def test_overlapping_structures_are_measured_each_in_its_own_box(tmp_path):
    names = [f"part {number}" for number in range(26)]
    labels = {"background": 0} | {name: value for value, name in enumerate(names, 1)}
    plan = dataclasses.replace(Plan.example(), labels=labels, regions={name: [labels[name]] for name in names})
    codes = np.zeros((2, 9, 8, 7), np.int32)
    codes[0, 2:6, 3:, 1:4], codes[1, :3, 1:5, 2:4], codes[1, 7, 6, 5] = 4, 2, 2
    sample = {"pred": torch.tensor(codes), "grid": Grid((9, 8, 7), 1, np.eye(4))}
    found = findings_of(plan, sample, np.zeros((1, 4))).structures
    assert {name: (own.parts, own.edges) for name, own in found.items() if own.parts.voxels} == {
        "part 2": ((60, 1, 1), ["anterior"]),
        "part 25": ((25, 2, 1), ["left"]),
    }


def test_a_table_that_a_spreadsheet_has_saved_again_is_continued(model, tmp_path):
    for name in ("first/0007.nii", "first/Müller.nii", "second/0007.nii"):
        save(tmp_path / name, boxes()[0])
    predict(model, tmp_path / "first", tmp_path).ok()
    text = (tmp_path / "predictions.csv").read_text().replace(",0007,", ",7,").replace(",", ";")
    (tmp_path / "predictions.csv").write_text(text, encoding="cp1252")
    predict(model, tmp_path / "second", tmp_path).ok()
    found = {stem: Path(row["input"]).parent.name for stem, row in rows_of(tmp_path).items()}
    assert found == {"0007": "second", "Müller": "first"} and len(table(tmp_path / "structures.csv")) == 4


def test_mediocre_validation_cases_do_not_loosen_the_limits():
    good = [ScoredResult({}, 0.94 + case / 1000, np.nan, np.ones((1, 4)), 0.88, {}) for case in range(6)]
    poor = [good[0]._replace(confidence=0.8 + case / 100, dice=0.58 + case / 60) for case in range(10)]
    plan = dataclasses.replace(Plan.example(), labels={"background": 0, "a": 1})
    results = [result._replace(dices={"a": 0}) for result in good + poor]
    assert choose_limits(plan, [], results).confidence == choose_limits(plan, [], results[:6]).confidence > 0.9


def test_a_table_of_the_last_release_is_continued(model, tmp_path):
    earlier = {"input": "/old.nii", "output": "old.nii", "weights": "model.pt", "stem": "old", "key": "0123"}
    write_csv(tmp_path / "predictions.csv", [earlier])
    predict(model, save(tmp_path / "scans" / "new.nii", boxes()[0]), tmp_path).ok()
    rows = rows_of(tmp_path)
    assert rows["old"] == earlier | {"review": "", "reason": ""} and rows["new"]["review"] == "0"


def test_training_stores_limits_and_marks_a_scan_of_another_size_and_all_of_a_failed_model(tmp_path):
    data = write_boxes(tmp_path / "data")
    settings = {"max_epochs": 1, "epoch_length": 1, **bundles.TINY["segmentation"].settings}
    bundles.run("segmentation", "train", data, tmp_path / "run", **settings).ok()
    stored = json.loads((tmp_path / "run" / "models" / "limits.json").read_text())
    assert stored.keys() == {"model.pt", "model_final.pt"}
    assert stored["model.pt"]["structures"]["bright"]["true_volumes"] == pytest.approx([0.42, 0.576])
    save(tmp_path / "new" / "usual.nii", boxes()[0])
    save(tmp_path / "new" / "tiny.nii", boxes()[0], np.diag([0.2, 0.2, 0.2, 1]))
    predict(tmp_path / "run", tmp_path / "new", tmp_path / "out").ok()
    rows = rows_of(tmp_path / "out")
    assert "is unlike the training data" in rows["tiny"]["reason"]
    assert "training data" not in rows["usual"]["reason"] and "has a Dice under 0.5" in rows["usual"]["reason"]


@pytest.mark.parametrize("output_format", [*LABEL_FORMATS, "overlapping nifti", "overlapping rtstruct"])
def test_volumes_are_those_of_the_written_file(tmp_path, output_format):
    overlapping, _, output_format = output_format.rpartition(" ")
    regions = {"bright": [1], "dark": [2]} if overlapping else {}
    image, _ = boxes(bright=[BRIGHT, np.s_[19:22, 2:5, 2:4]])
    turn = Rotation.from_euler("xyz", [12, -9, 20], degrees=True).as_matrix()
    affine = nibabel.affines.from_matvec(turn * [0.7, 0.9, 2.5], [10, -20, 30])
    clinical.write_series(tmp_path / "in" / "scan", image, affine)
    model = box_model(tmp_path / "run", regions=regions)
    predict(model, tmp_path / "in", tmp_path, output_format=output_format, check_units=False).ok()
    rows = table(tmp_path / "structures.csv")
    assert [row["parts"] for row in rows] == ["2", "1"]
    (written,) = (tmp_path / "predictions").iterdir()
    grid = grid_of(tmp_path / "in" / "scan")
    for row, structure in zip(rows, read_structures(written, grid).items, strict=True):
        voxels = structure.mask(grid.shape).sum()
        assert float(row["volume_ml"]) == pytest.approx(voxels * 0.7 * 0.9 * 2.5 / 1000, rel=1e-5) and voxels > 400


def test_a_sheared_voxel_has_the_volume_of_its_determinant(tmp_path):
    affine = np.array([[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    bright, _ = Predictor(box_model(tmp_path), "cpu")(boxes()[0], affine=affine).meta["structures"]
    assert bright["volume_ml"] == pytest.approx(bright["voxels"] / 1000) and bright["voxels"] > 400


def test_scores_and_limits_have_the_volumes_of_sheared_voxels(tmp_path):
    affine = np.array([[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    data = write_boxes(tmp_path / "data", affine=affine)
    bundles.run("segmentation", "evaluate", data, box_model(tmp_path / "run")).ok()
    volumes = [np.sum(nibabel.load(path).get_fdata() == 1) / 1000 for path in sorted(data.glob("labelsTr/*"))]
    rows = table(tmp_path / "run" / "eval" / "cases.csv")
    assert [float(row["true_volume_bright"]) for row in rows] == pytest.approx(volumes)
    limits = json.loads((tmp_path / "run" / "models" / "limits.json").read_text())
    assert limits["model.pt"]["structures"]["bright"]["true_volumes"] == pytest.approx([min(volumes), max(volumes)])


def test_an_image_without_a_pixel_size_gets_no_milliliters(tmp_path):
    model = segmenter(tmp_path, flat_axis=2, takes_pictures=True, patch_size=[8, 8, 1], spacing=[1, 1, 1])
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30), np.uint8)).save(tmp_path / "noise.png")
    result = Predictor(model, "cpu")(tmp_path / "noise.png")
    rows = result.meta["structures"]
    assert [row["voxels"] for row in rows] == [np.sum(result.numpy() == value) for value in (1, 2)]
    assert all(np.isnan(row["volume_ml"]) for row in rows)


def test_another_bundle_keeps_a_warning_in_its_row(tmp_path):
    (tmp_path / "in").mkdir()
    colors = Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8))
    colors.save(tmp_path / "in" / "plain.png")
    colors.convert("CMYK").save(tmp_path / "in" / "print.jpg")
    model = STORED / "restoration" / "trained"
    job = bundles.run("restoration", "inference", tmp_path / "in", tmp_path / "out", model_dir=str(model)).ok()
    rows = rows_of(tmp_path / "out")
    assert (rows["plain"]["review"], rows["print"]["review"]) == ("0", "1") and "is CMYK" in rows["print"]["reason"]
    assert "1 of 2 results to review" in job.log.splitlines()[-1]
    assert Predictor(model, "cpu")(tmp_path / "in" / "print.jpg").meta["reason"] == rows["print"]["reason"]


def test_a_further_usual_value_passes_a_bound_as_often_as_asked():
    samples = np.random.default_rng(0).normal(size=(4000, 11))
    passed = [values[-1] > usual_range(values[:-1], 0.02, 0)[1] for values in samples]
    assert np.mean(passed) == pytest.approx(0.02, abs=0.007)
    assert usual_range([1, 2, np.nan], 0.02, 0) is None and 0.99 < least_score([1.0] * 5, 0.01) < 0.995


def test_a_value_just_below_its_limit_is_shown_below_it():
    assert _apart(0.9338, 0.9341) == ("0.933", "0.935") and _apart(0.9341, 0.9342) == ("0.934", "0.935")


def test_a_model_that_fails_its_evaluation_has_every_result_marked(tmp_path):
    run = box_model(tmp_path / "run", gain=-12.0)
    bundles.run("segmentation", "evaluate", write_boxes(tmp_path / "data"), run).ok()
    assert "a Dice under 0.5 on 6 of its 6" in Predictor(run, "cpu")(boxes()[0], 1).meta["reason"]
