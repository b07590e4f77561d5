"""Scores where labels are partly drawn, overlap, have several names or other values on the two sides."""

import json
import re

import numpy as np
import pytest

from monai_ext.io import write_labels
from monai_ext.io.label_files import write_structures
from monai_ext.io.structures import Structure
from monai_ext.io.volumes import read_grid
from monai_ext.utils.paths import safe_name
from tests.support import clinical
from tests.support.data_sets import save, texture
from tests.support.results import command, record, table

SHAPE = (16, 8, 6)


def box(first, end):
    mask = np.zeros(SHAPE, np.uint8)
    mask[first:end, 2:6, 1:5] = 1
    return mask


LIVER, SPLEEN, EMPTY = box(1, 5), box(10, 14), box(0, 0)
HALF_SPLEEN = box(12, 16)  # with a Dice of 0.5
BOTH = {"liver": LIVER, "spleen": SPLEEN}


def write_masks(root, *cases):
    for number, masks in enumerate(cases):
        for name, mask in masks.items():
            save(root / f"c{number}" / f"{name}.nii", mask)


def write_maps(root, *maps, prefix="c"):
    for number, label_map in enumerate(maps):
        save(root / f"{prefix}{number}.nii", label_map)


def write_json(path, **content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_data_set(root, label_map, labels):
    write_maps(root / "imagesTr", texture(root.name, SHAPE), prefix=root.name)
    write_maps(root / "labelsTr", label_map, prefix=root.name)
    write_json(root / "dataset.json", labels=labels)


def write_run(run, labels, settings=None, **plan):
    write_json(run / "models" / "plan.json", labels=labels, network_name="ResidualUNet", **plan)
    write_json(run / "run.json", settings=settings or {})


@pytest.fixture
def score(tmp_path, capsys):
    def run(*flags, pred="pred", truth="truth", out="out", error=None, report=False):
        words = [tmp_path / pred, tmp_path / truth, "--output", tmp_path / out, *["--no-report"] * (not report)]
        code = command("score", *words, *flags)
        said = capsys.readouterr().err
        assert code == bool(error) and re.search(error or "", said), said
        return None if error else record(tmp_path / out / "metrics.json")

    return run


@pytest.fixture
def partly(tmp_path):
    write_masks(tmp_path / "truth", BOTH, {"liver": LIVER}, {"spleen": SPLEEN}, {"liver": LIVER, "spleen": EMPTY})
    write_masks(tmp_path / "pred", *[{"liver": LIVER, "spleen": HALF_SPLEEN}] * 4)


def test_a_lacking_structure_is_asked_about_and_an_unknown_one_is_not_scored(tmp_path, partly, score):
    score(error=r"spleen: c1\n +liver: c2\n.*--missing_structures unknown")
    score("--missing-structures", {"liver": "absent"}, error=r"cases:\n +spleen: c1\n +If")
    score("--threshold", 0, error="spleen: c1")
    scores = score("--missing_structures", "absent")
    assert (scores["dice_liver"], scores["dice_spleen"], scores["invented"]) == (0.75, 0.25, 3)
    assert score("--threshold", 0, "--missing_structures", "unknown")["dice"] == pytest.approx((3 / 4 + 2 / 3) / 2)
    scores = score("--missing_structures", "unknown", report=True)
    assert (scores["dice_liver"], scores["dice_spleen"], scores["invented"]) == (1, pytest.approx(1 / 3), 1)
    assert scores["missing_structures"] == "unknown" and scores["lesion_fp"] == 1
    row = table(tmp_path / "out" / "cases.csv")[1]
    assert {key for key in row if key.endswith("spleen") and row[key]} == {"missed_spleen", "invented_spleen"}
    assert "Not drawn" in (tmp_path / "out" / "report.html").read_text()


def test_an_unknown_label_is_no_error_in_the_report_and_a_case_may_have_none_drawn(tmp_path, score):
    write_masks(tmp_path / "truth", BOTH, {"liver": LIVER}, {"couch": SPLEEN})
    write_masks(tmp_path / "pred", BOTH, BOTH, {"couch": SPLEEN})
    for side in ("truth", "pred"):
        (tmp_path / side / "c0" / "couch.nii").write_text("no mask")
    assert score("--labels", {"liver": 1, "spleen": 2}, "--missing_structures", "unknown", report=True)["dice"] == 1
    assert (tmp_path / "out" / "report.html").read_text().count("No voxel is wrong") == 2
    score("--labels", {"heart": 1}, "--missing_structures", "unknown", error="none of the labels")


def test_an_roi_with_no_contour_is_not_drawn(tmp_path, score):
    pydicom = pytest.importorskip("pydicom")
    clinical.write_series(series := tmp_path / "scan", LIVER.astype(np.int16), np.eye(4))
    for name in ("pred.rtstruct.dcm", "truth.rtstruct.dcm"):
        write_labels(tmp_path / name, LIVER + 2 * SPLEEN, read_grid(series), {"liver": 1, "spleen": 2})
    file = pydicom.dcmread(tmp_path / "truth.rtstruct.dcm")
    file.Manufacturer = file.ManufacturerModelName = "a planning system"
    del file.ROIContourSequence[1].ContourSequence
    file.save_as(tmp_path / "truth.rtstruct.dcm")
    flags = "--images", series, "--labels", {"liver": 1, "spleen": 2}
    paths = {"pred": "pred.rtstruct.dcm", "truth": "truth.rtstruct.dcm"}
    score(*flags, **paths, error="spleen: truth")
    scores = score(*flags, "--missing_structures", "unknown", **paths)
    assert (scores["dice"], scores["dice_spleen"]) == (1, None)


def test_names_that_share_a_value_are_one_label_on_both_sides(tmp_path, score):
    write_masks(tmp_path / "truth", {"Parotid_L": SPLEEN}, {"Lt Parotid": SPLEEN})
    write_masks(tmp_path / "pred", *[{"parotid left": HALF_SPLEEN}] * 2)
    score("--missing_structures", "unknown", error="seem to be one structure")
    labels = {"Parotid_L": 1, "Lt Parotid": 1}
    score("--labels", labels, error="parotid left")
    assert score("--labels", labels | {"parotid left": 1})["dice_Parotid_L"] == 0.5


@pytest.mark.parametrize("ending", [".seg.nrrd", ".seg.dcm", ".rtstruct.dcm", None])
def test_a_runs_overlapping_predictions_need_no_setting_on_its_data(tmp_path, score, ending):
    clinical.write_series(series := tmp_path / "scan", LIVER.astype(np.int16), np.eye(4))
    body = box(0, 16)
    write_masks(tmp_path / "truth", {"skin": body, "spleen": SPLEEN}, {"skin": body})
    predicted = [Structure("body: all/any", 3), Structure("spleen", 7)]
    for item, mask in zip(predicted, (body, HALF_SPLEEN), strict=True):
        item.add(mask > 0)
    for stem in (tmp_path / "run" / "predictions" / case for case in ("c0", "c1")):
        if ending:
            write_structures(f"{stem}{ending}", predicted, read_grid(series))
        for item in () if ending else predicted:
            save(stem / f"{safe_name(item.name)}.nii", item.mask(SHAPE))
    labels = {item.name: item.value for item in predicted}
    plan = {"spellings": {"skin": 3}, "regions": {name: [value] for name, value in labels.items()}, "painted": None}
    for data, error in (("other", "spleen: c1"), ("truth", None)):
        settings = {"dataset_dir": str(tmp_path / data), "missing_structures": "unknown"}
        write_run(tmp_path / "run", labels, settings, **plan)
        scores = score(pred="run/predictions", error=error)
    assert (scores["dice_body: all/any"], scores["dice_spleen"]) == (1, 0.5)


def test_a_manifest_says_what_is_drawn_in_label_maps(tmp_path, score):
    write_maps(tmp_path / "scans", texture(0, SHAPE), texture(1, SHAPE))
    write_maps(tmp_path / "truth", LIVER, 5 * SPLEEN)
    write_maps(tmp_path / "pred", *[LIVER + 5 * HALF_SPLEEN] * 2)
    (tmp_path / "list.csv").write_text(
        "image,label,annotated\nscans/c0.nii,truth/c0.nii,1\nscans/c1.nii,truth/c1.nii,5"
    )
    assert score(truth="list.csv")["dice"] == 0.75
    assert score("--labels", {"liver": 1, "spleen": 5}, truth="list.csv")["dice_spleen"] == 0.5
    score("--missing_structures", "unknown", error="under annotated")


def test_a_joined_models_predictions_are_matched_by_name(tmp_path, score):
    write_data_set(tmp_path / "truth" / "a", LIVER, {"liver": 1})
    write_data_set(tmp_path / "truth" / "b", SPLEEN + 2 * box(14, 16), {"Spleen": 1, "ignore": 2})
    labels = {"liver": 4, "spleen": 9}
    for folder in (tmp_path / "run" / "predictions", tmp_path / "pred"):
        for prefix in "ab":
            write_maps(folder, 4 * LIVER + 9 * HALF_SPLEEN, prefix=prefix)
    write_run(tmp_path / "run", labels)
    score(error="have values of their own")
    for scores in (score(pred="run/predictions"), score("--labels", labels)):
        assert (scores["dice_liver"], scores["dice_spleen"], scores["invented"]) == (1, pytest.approx(2 / 3), 0)
    for scores in (score(pred="run/predictions", truth="truth/a"), score("--labels", labels, truth="truth/a")):
        assert (scores["dice"], scores["dice_spleen"]) == (1, None)
    score("--labels", {"liver": 4}, truth="truth/a", error="no prediction overlaps.*dataset.json among them")
    write_json(tmp_path / "pred" / "dataset.json", labels=labels)
    assert score(truth="truth/a")["dice"] == score("--labels", {"liver": 2}, truth="truth/a")["dice"] == 1
    assert score(truth="truth/b/labelsTr")["dice_Spleen"] == pytest.approx(2 / 3)


def test_other_names_for_one_value(tmp_path, score):
    write_data_set(tmp_path / "c", LIVER + 2 * SPLEEN, {"liver": 1, "spleen": 2})
    write_maps(tmp_path / "pred", LIVER + 2 * HALF_SPLEEN)
    assert score("--labels", {"liver": 1, "spleen": 1}, truth="c")["dice_liver"] == 0.75
    write_json(tmp_path / "pred" / "dataset.json", labels={"Leber": 1, "Milz": 2})
    assert score(truth="c")["dice_spleen"] == 0.5
    write_json(tmp_path / "pred" / "dataset.json", labels={"liver": 1, "kidney": 2})
    score(truth="c", error="one value to spleen and kidney")
    assert score("--labels", {"liver": 1, "spleen": 2, "kidney": 2}, truth="c")["dice_spleen"] == 0.5


def test_summaries_and_comparisons_leave_unknown_labels_out(tmp_path, partly, score):
    for meaning in ("unknown", "absent"):
        score("--missing_structures", meaning, out=meaning)
    assert command("summarize", tmp_path / "unknown", "--output", tmp_path / "summary") == 0
    summary = record(tmp_path / "summary" / "summary.json")
    assert "liver in 1 case, spleen in 1 case" in summary["notes"][0]
    for key, mean in (("dice_spleen", 1 / 3), ("lesion_fp_spleen", 1 / 3), ("volume_spleen", 0.064)):
        assert (summary["scores"][key]["count"], summary["scores"][key]["mean"]) == (3, pytest.approx(mean))
    for other, is_alike in (("summary", True), ("absent", False)):
        assert command("compare", tmp_path / "unknown", tmp_path / other, "--output", tmp_path / "compared") == 0
        scores = record(tmp_path / "compared" / "comparison.json")["scores"]
        assert ("dice" in scores) == is_alike
        assert [scores["dice_spleen"][key] for key in ("count", "difference", "invented_b")] == [3, 0, 1]
