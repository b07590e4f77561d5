import json
import os
import runpy
import shutil
import signal
import sys

import numpy as np
import pytest

from monai_ext.evaluation import launching
from monai_ext.evaluation.folds import find_folds
from monai_ext.evaluation.last_weights import TrainedRun
from monai_ext.inference import Predictor
from monai_ext.metrics import Threshold
from monai_ext.utils.files import write_csv, write_json
from monai_ext.workflow.thresholds import store_threshold
from tests.support import bundles
from tests.support.processes import ROOT, launch
from tests.support.results import command, record, table

STORED = ROOT / "tests" / "fixtures" / "release_1"


def run_module(arguments):
    sys.argv = arguments[1:]
    runpy.run_module(arguments[1], run_name="__main__")


@pytest.fixture
def calls(monkeypatch):
    """The commands that were started. They are forked, which saves importing torch for each."""
    started = []

    def call(arguments):
        started.append(arguments)
        print((outcome := launch(1, run_module, arguments)).log)
        return outcome.codes[0]

    monkeypatch.setattr(launching, "call", call)
    return started


def stored_run(folder, bundle="segmentation", **changes):
    """Its best weights are of a long run, and its last ones of a short one."""
    shutil.copytree(STORED / bundle / "trained", folder)
    shutil.copy(STORED / bundle / "finished" / "models" / "model_final.pt", folder / "models")
    write_json(folder / "models" / "plan.json", record(folder / "models" / "plan.json") | changes)
    write_json(folder / "run.json", {"settings": {"dataset_dir": str(STORED / bundle / "data")}})
    return folder


def test_the_last_weights_are_scored_once_and_the_run_is_left_alone(tmp_path, calls):
    run, output = stored_run(tmp_path / "run #1", largest_component=["liver"]), tmp_path / "summary #1"
    before, words = bundles.snapshot(run), ["summarize", run, "--output", output, "--device", "cpu"]
    assert command(*words) == command(*words) == 0 and len(calls) == 1
    assert bundles.snapshot(run) == before and not (output / "earlier").exists()
    plain = stored_run(tmp_path / "plain")
    weights = str(plain / "models" / "model_final.pt")
    bundles.run("segmentation", "evaluate", STORED / "segmentation" / "data", plain, weights=weights).ok()
    summary, expected = record(output / "summary.json"), bundles.scores(plain)
    assert summary["scores"]["dice_liver"]["mean"] == expected["dice_liver"] != bundles.scores(run)["dice_liver"]
    assert "no whole cross-validation" in summary["notes"][0] and "largest_component" in summary["notes"][1]
    write_csv(run / "eval" / "cases.csv", [{"case": "phantom_000", "dice": 0.0}])  # as with another overlay
    origin = {"stage": "evaluation", "weights": "models/model_final.pt"}
    write_json(run / "eval" / "metrics.json", origin | record(run / "run.json")["settings"])
    assert command(*words) == 0 and record(output / "summary.json") == summary
    shutil.copy(run / "models" / "model.pt", run / "models" / "model_final.pt")
    assert command(*words) == 0 and record(output / "earlier" / "1" / "summary.json") == summary


@pytest.mark.parametrize(
    ("bundle", "score"), [("restoration", "psnr"), ("video_sr", "psnr"), ("detection", "f1"), ("embedding", None)]
)
def test_every_bundle_is_summarized(tmp_path, calls, bundle, score):
    assert command("summarize", stored_run(tmp_path / "run", bundle), "--output", tmp_path, "--device", "cpu") == 0
    summary = record(tmp_path / "summary.json")
    assert summary["runs"][0]["scores"] and (score in summary["scores"] if score else not summary["scores"])
    if score == "psnr":  # a clip is one case
        assert (summary["cases"], summary["scores"][score]["mean"]) == (1, summary["runs"][0]["scores"][score])


def test_a_threshold_that_was_chosen_on_the_cases_is_left_out(tmp_path, calls, capsys):
    run = stored_run(tmp_path / "run", "detection", false_positive_rate=0.5)
    network = Predictor(run / "models" / "model_final.pt", "cpu").model.new_network()
    store_threshold(run / "models", ["model_final.pt"], network, Threshold(1.0, 0.5, 9))
    assert command("summarize", run, "--output", tmp_path, "--device", "cpu") == 0
    summary = record(tmp_path / "summary.json")
    assert "threshold" not in summary["runs"][0]["scores"] and "no threshold" not in capsys.readouterr().out
    assert any("thresholds were chosen on these cases" in note for note in summary["notes"])


def test_what_would_bias_the_summary_is_refused(tmp_path, calls, capsys):
    first, second, unfinished, extended, whole, moved = (stored_run(tmp_path / name) for name in "abcdeg")
    shutil.copy(STORED / "segmentation" / "killed" / "models" / "checkpoint.pt", extended / "models")
    (unfinished / "models" / "model_final.pt").unlink()
    write_json(whole / "run.json", {"settings": {"fold": "all"}})
    write_json(moved / "run.json", {"settings": {"dataset_dir": str(tmp_path / "gone")}})
    write_csv(first / "eval" / "cases.csv", [{"case": record(first / "models/plan.json")["validation_cases"][0]}])
    write_json(first / "eval" / "metrics.json", {"stage": "evaluation", "weights": "models/model.pt"})
    for runs, text in (
        ([first, second], "a and b both score"),
        ([first, first], "given twice"),
        ([first, stored_run(tmp_path / "f", "detection")], "differ in their task"),
        ([unfinished], "is not finished"),
        ([extended], "is not finished"),
        ([whole], "fold all"),
        ([moved], "--dataset-dir"),
        ([first / "eval"], "did best on these cases"),
    ):
        assert command("summarize", *runs, "--output", tmp_path / "out") == 1 and text in capsys.readouterr().err
    assert not calls


@pytest.mark.parametrize(
    ("case", "origin", "code", "text"),
    [
        ("phantom_000", {"weights": "run/models/model.pt"}, 1, "did best"),
        ("phantom_001", {"weights": "run/models/model_final.pt"}, 1, "was trained on phantom_001"),
        ("phantom_000", {"weights": "run/models/model.pt", "dataset_dir": "other"}, 0, "others of the same names"),
        ("new", {"weights": "run/models/model.pt"}, 0, "1 case."),
    ],
)
def test_an_evaluation_in_another_folder_is_traced_to_its_weights(tmp_path, capsys, case, origin, code, text):
    stored_run(tmp_path / "run")
    write_csv(tmp_path / "test" / "eval" / "cases.csv", [{"case": case, "dice": 0.9}])
    write_json(tmp_path / "test" / "eval" / "metrics.json", {"stage": "evaluation", **origin})
    assert command("summarize", tmp_path / "test", "--output", tmp_path / "out") == code
    assert text in "".join(capsys.readouterr())


def test_a_runs_predictions_are_traced_to_its_weights(tmp_path, capsys):
    run, truth = stored_run(tmp_path / "run"), STORED / "segmentation" / "data" / "labels"
    write_csv(run / "predictions.csv", [{"output": "phantom_000.nii.gz", "weights": "run/models/model.pt"}])
    assert command("score", run, truth, "--output", tmp_path / "scores", "--no-report") == 0
    assert command("summarize", tmp_path / "scores", "--output", tmp_path / "out") == 1
    assert "optimistic" in capsys.readouterr().err


def test_a_start_from_weights_that_know_the_validation_cases_is_noticed(tmp_path):
    run, start = stored_run(tmp_path / "run"), stored_run(tmp_path / "start", train_cases=["phantom_000"])
    assert not TrainedRun(run).head_start()
    write_json(run / "run.json", {"settings": {"init_weights": str(start / "models" / "model.pt")}})
    assert "was trained on phantom_000" in TrainedRun(run).head_start()


def test_a_summary_keeps_its_clips_units_and_notes_when_it_is_read_again(tmp_path, capsys):
    rows = [{"case": f"set/{clip}/{n}", "psnr": 30.0 + clip, "hd95": 1.0} for clip in range(3) for n in range(2)]
    write_csv(tmp_path / "a" / "cases.csv", rows)
    write_json(tmp_path / "a" / "metrics.json", {"length_unit": "px", "surface_tolerance": 2.0, "missing": ["gone"]})
    assert command("summarize", tmp_path / "a", "--output", tmp_path / "out") == 0 and capsys.readouterr()
    assert command("compare", tmp_path / "out", tmp_path / "out") == 0
    said = capsys.readouterr().out
    assert all(text in said for text in ("Paired: 3 cases", "HD95 (px)", "2.0 px", "left out: gone", "fewer than 10"))


def test_cross_validation_resumes_and_scores_each_case_once(phantoms, tmp_path, calls):
    names, patients = [f"phantom_{n:03d}" for n in range(6)], ["Doe", "Doe", "Roe", "Poe", "Poe", "Loe"]
    rows = [
        {"image": next(phantoms.glob(f"images*/{name}*")), "label": next(phantoms.glob(f"labels*/{name}*"))}
        | {"patient": patient, "fold": number // 3}
        for number, (name, patient) in enumerate(zip(names, patients, strict=True))
    ]
    write_csv(tmp_path / "list.csv", rows)
    words = ["cross-validate", "--dataset_dir", tmp_path / "list.csv", "--output_dir", output := tmp_path / "@a #1"]
    words += ["--device", "cpu", "--max_epochs", 1, "--epoch_length", 3, "--network_args", {"features": [2, 4]}]
    assert command(*words, "--time_limit", 0.001) == 75 and len(calls) == 1
    assert command(*words, "--folds", 1) == 0 and not (output / "summary").exists()
    assert command(*words) == 0
    pooled, summary = table(output / "summary" / "cases.csv"), record(output / "summary" / "summary.json")
    assert [(row["case"], row["run"]) for row in pooled] == [(name, f"fold_{n // 3}") for n, name in enumerate(names)]
    assert [names.index(row["patient"]) for row in pooled] == [0, 0, 2, 3, 3, 5]
    assert (summary["patients"], summary["notes"]) == (4, [])
    plans = [record(output / f"fold_{n}" / "models" / "plan.json") for n in range(2)]
    assert all(plans[0][name] == plans[1][name] for name in ("steps", "spacing", "patch_size", "network_args"))
    assert summary["scores"]["dice"]["mean"] == pytest.approx(np.mean([float(row["dice"]) for row in pooled]))
    texts = [path.read_text() for path in output.rglob("*") if path.suffix in (".csv", ".json", ".md")]
    assert not any(f"{patient}," in text or f'"{patient}"' in text for text in texts for patient in patients)
    started = len(calls)
    assert command("summarize", output, "--output", output / "summary", "--dataset-dir", tmp_path / "list.csv") == 0
    assert len(calls) == started and command(*words, "--fold", 0) == 1


def test_the_folds_are_the_data_sets_own_or_else_seeded(phantoms):
    fold = {"train": ["phantom_000"], "val": ["phantom_001"]}
    (phantoms / "split.json").write_text(json.dumps(fold))
    assert find_folds(phantoms, None) == ([0, 1, 2, 3, 4], "seeded")
    (phantoms / "splits_final.json").write_text(json.dumps([fold] * 3))
    assert find_folds(phantoms, None) == ([0, 1, 2], str(phantoms / "splits_final.json"))
    with pytest.raises(ValueError, match="holds one split"):
        find_folds(phantoms, "split.json")


def stop_a_child(saved):
    script = (
        "import os, signal, sys, time\n"
        f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(open({str(saved)!r}, 'w').close()))\n"
        f"time.sleep(0.2); os.kill({os.getpid()}, signal.SIGTERM); time.sleep(30)"
    )
    return launching.call(["-c", script])


def test_a_request_to_stop_reaches_the_fold(tmp_path):
    assert launch(1, stop_a_child, tmp_path / "saved").ok().results == [128 + signal.SIGTERM]
    assert (tmp_path / "saved").exists()
