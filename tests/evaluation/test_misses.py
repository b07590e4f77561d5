"""No mean may gain from a structure that is missed or invented, or from a prediction that is not a number."""

import math
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import stats

from monai_ext.handlers.progress import describe_scores
from monai_ext.metrics import DetectionScores, LabelScores, paired_p_value, verification_accuracy
from monai_ext.reports import page
from monai_ext.reports.scores import score_sections
from monai_ext.utils.files import write_csv, write_json
from tests.support.bundles import Report
from tests.support.results import command, record, table

NAMES = {name: value for value, name in enumerate("abcdef", 1)}
TRUTH = np.zeros((14, 6, 4), np.uint8)
TRUTH[1:13, 1:4, 1:3] = np.repeat(np.arange(1, 7), 2)[:, None, None]
SPACING = (1.0, 2.0, 3.0)
DIAGONAL = math.hypot(14, 12, 12)


def evaluated(pred, truth):
    metric = LabelScores(NAMES, surface_tolerance=1.0)
    maps = [torch.tensor(x)[None, None] for x in (pred, truth)]
    state = SimpleNamespace(
        batch={"spacing": [SPACING], "name": ["x"]}, output=maps, metrics={}, key_metric_name="dice"
    )
    metric.iteration_completed(engine := SimpleNamespace(state=state))
    metric.completed(engine, "dice")
    return metric, engine


def scored(folder, preds, truths):
    for side, maps in (("pred", preds), ("truth", truths)):
        (folder / side).mkdir(parents=True)
        for number, array in enumerate(maps):
            nib.save(nib.Nifti1Image(array, np.diag([*SPACING, 1])), folder / side / f"c{number}.nii")
    assert command("score", folder / "pred", folder / "truth", "--labels", NAMES, "--output", folder) == 0
    return folder


def test_five_missed_labels_of_six_count_alike_in_evaluation_and_in_score(tmp_path, capsys):
    metric, engine = evaluated(TRUTH * (TRUTH == 1), TRUTH)
    scored(tmp_path, [TRUTH * (TRUTH == 1)], [TRUTH])
    expected = {"precision": 1 / 6, "hd95": 5 * DIAGONAL / 6, "hd95_b": DIAGONAL, "missed": 5, "missed_a": 0}
    for scores in (
        metric.scores,
        metric.rows()[0],
        record(tmp_path / "metrics.json"),
        table(tmp_path / "cases.csv")[0],
    ):
        assert {key: float(scores[key]) for key in expected} == pytest.approx(expected)
    assert "5 missed, 0 invented" in describe_scores(engine)
    assert "5 missed, 0 invented" in capsys.readouterr().out
    report = Report(tmp_path)
    assert "of 6 scored structures" in report.texts
    assert [row["Missed"] for row in report.table("Label")] == list("011111")


def test_an_invented_label_counts_against_its_method_in_a_comparison(tmp_path):
    truths = [TRUTH, TRUTH * (TRUTH != 2)]
    folders = scored(tmp_path / "a", [TRUTH, TRUTH], truths), scored(tmp_path / "b", truths, truths)
    assert command("compare", *folders, "--output", tmp_path) == 0
    scores = record(tmp_path / "comparison.json")["scores"]
    assert (scores["dice_b"]["difference"], scores["hd95_b"]["difference"]) == pytest.approx((0.5, -DIAGONAL / 2))
    assert [scores["hd95_b"][key] for key in ("count", "invented_a", "invented_b", "missed_a")] == [2, 1, 0, 0]
    other = scored(tmp_path / "c", truths, [TRUTH, TRUTH])
    assert command("compare", folders[0], other) == 1


def old_rows(missed):
    """As release 0.2.0 wrote them, with the label `b` missed in the first cases."""
    found = {"dice": 0.8, "precision": 0.9, "recall": 0.7, "hd95": 2.0}
    lost = {"dice": 0.0, "precision": None, "recall": 0.0, "hd95": None}
    rows = []
    for number in range(8):
        b = lost if number < missed else found
        row = {"case": f"c{number}"}
        for score, value in found.items():
            whole = value if b[score] is None else (value + b[score]) / 2
            row |= {score: whole, f"{score}_a": value, f"{score}_b": b[score]}
        rows.append(row)
    return rows


def test_a_table_that_left_its_misses_out_does_not_flatter(tmp_path, capsys):
    means = {f"{score}{end}": 0.9 for score in ("dice", "precision") for end in ("", "_a", "_b")}
    for name, missed in (("finds", 0), ("misses", 6)):
        write_csv(tmp_path / name / "cases.csv", old_rows(missed))
        write_json(tmp_path / name / "metrics.json", means)
    assert command("summarize", tmp_path / "misses", "--output", tmp_path / "summary") == 0
    summary = record(tmp_path / "summary" / "summary.json")
    scores, precision = summary["scores"], (0.9 + 0.9 * 2 / 8) / 2
    assert (scores["precision"]["mean"], summary["runs"][0]["scores"]["precision"]) == pytest.approx([precision] * 2)
    assert [(scores[key]["mean"], scores[key]["missed"]) for key in ("hd95_a", "hd95_b")] == [(2, 0), (None, 6)]
    assert scores["hd95"]["mean"] is None and "Missed" in capsys.readouterr().out
    for source in ("misses", "summary"):
        assert command("compare", tmp_path / "finds", tmp_path / source, "--output", tmp_path / "out") == 0
        entry = record(tmp_path / "out" / "comparison.json")["scores"]["hd95_b"]
        assert (entry["count"], entry["missed_b"], entry["mean_b"], entry["p"]) == (8, 6, None, 2 / 2**6)
    page.save_page(tmp_path / "report.html", "Old", score_sections(means, old_rows(6), ["a", "b"]))
    assert f"{precision:.4g}" in Report(tmp_path).texts


def test_whole_cases_of_other_labels_are_not_compared(tmp_path):
    write_csv(tmp_path / "a" / "cases.csv", [{"case": "x", "dice": 0.5, "dice_easy": 0.9, "dice_hard": 0.1}])
    write_csv(tmp_path / "b" / "cases.csv", [{"case": "x", "dice": 0.8, "dice_easy": 0.8}])
    assert command("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path) == 0
    assert list(record(tmp_path / "comparison.json")["scores"]) == ["dice_easy"]


def test_infinite_differences_rank_highest():
    finite = np.random.default_rng(0).normal(size=20)
    assert paired_p_value([*finite, math.inf]) == pytest.approx(stats.wilcoxon([*finite, 99]).pvalue)


@pytest.mark.parametrize("names", ["a b c d", "a/0 a/1 b/0 b/1"])
def test_an_undefined_or_infinite_psnr_stays_in_the_mean(tmp_path, names):
    rows = [{"case": name, "psnr": v} for name, v in zip(names.split(), (None, 30, 30, math.inf), strict=True)]
    write_csv(tmp_path / "a" / "cases.csv", rows)
    assert command("summarize", tmp_path / "a", "--output", tmp_path) == 0
    entry = record(tmp_path / "summary.json")["scores"]["psnr"]
    assert (entry["mean"], entry["missed"]) == ((0 + 30 + 30 + 100) / 4, 1)


def test_a_score_or_embedding_that_is_not_a_number_is_a_wrong_decision():
    metric = DetectionScores()
    preds = torch.tensor([[[1.0], [0.9]], [[0.0], [0.9]], [[0.0], [math.nan]]])
    metric.update((preds, torch.tensor([[[1]], [[1]], [[0]]])))
    scores = metric.compute()
    assert math.isnan(scores["overall"]) and (scores["false_positive_rate"], scores["missed"]) == (1, 1)
    pairs = np.tile([[1.0, 0], [1, 0], [1, 0], [0, 1]], (10, 1))
    pairs[3] = math.nan
    assert verification_accuracy(pairs, [True, False] * 10)[0] == pytest.approx(19 / 20)


@pytest.mark.parametrize(("true_values", "code"), [((1, 2), 0), ((2, 1), 1)])
def test_unnamed_values_that_fit_other_names_are_refused(tmp_path, capsys, true_values, code):
    pred = nib.Nifti1Image(TRUTH * (TRUTH < 3), np.eye(4))
    names = b'<Table><Label Key="1">left</Label><Label Key="2">right</Label></Table>'
    pred.header.extensions.append(nib.nifti1.Nifti1Extension(0, names))
    nib.save(pred, tmp_path / "pred.nii")
    truth = np.select([TRUTH == 1, TRUTH == 2], true_values).astype(np.uint8)
    nib.save(nib.Nifti1Image(truth, np.eye(4)), tmp_path / "truth.nii")
    assert command("score", tmp_path / "pred.nii", tmp_path / "truth.nii", "--output", tmp_path, "--no-report") == code
    assert ("no prediction overlaps left, right" in capsys.readouterr().err) == bool(code)
