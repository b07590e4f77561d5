"""What `summarize` and `cross-validate` hand to a bundle, and when. The bundle itself is a stand-in."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from monai.bundle import ConfigParser

from monai_ext.errors import ResumeError
from monai_ext.evaluation import folds, launching
from monai_ext.evaluation.data_stamp import data_stamp
from monai_ext.tasks.segmentation import TASK
from monai_ext.tasks.segmentation.planning import device
from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.utils.files import write_csv, write_json, write_text
from monai_ext.workflow import Run, make_plan
from tests.support.results import command, record

every_bundle = pytest.mark.parametrize("bundle", bundle_names())
SIZES = {"recipe": "short", "spacing": [9.0] * 3, "patch_size": [8] * 3, "network_name": "ResidualUNet"}
SIZES |= {"network_args": {"features": [4, 8]}, "max_epochs": 7}


def stored_run(folder, bundle="segmentation", plan=(), **settings):
    write_text(folder.parent / "data" / "labels" / "a.png", "truth")
    write_text(folder / "models" / "model_final.pt", "weights")
    write_json(folder / "models" / "plan.json", {"task": bundle, **dict(plan)})
    write_json(folder / "run.json", {"settings": {"dataset_dir": str(folder.parent / "data"), **settings}})
    return folder


@pytest.fixture
def evaluations(monkeypatch):
    """For each evaluation, its command and its settings as MONAI resolves them."""
    started = []

    def call(arguments):
        parser = ConfigParser(record(Path(json.loads(arguments[-1])[-1])))
        started.append((arguments, settings := parser.get_parsed_content()))
        folder = Path(settings["output_dir"])
        write_csv(folder / "eval" / "cases.csv", [{"case": folder.name, "patient": settings.get("seed"), "dice": 1.0}])
        return 0

    monkeypatch.setattr(launching, "call", call)
    return started


@every_bundle
def test_a_runs_settings_stay_data_and_its_other_entries_stay_out(tmp_path, evaluations, bundle):
    texts = ["$1 / 0", "@runtime", "%other.json#id", "\\#@é\n'", {"_target_": "os.getcwd"}]
    ids = ["run", "imports", "mode", "planned_loss", "network_def", "loss#_target_", "+run", "_meta_", "bundle_root"]
    run = stored_run(tmp_path / "run", bundle, seed=texts[0], network_args=texts, cache_dir=str(tmp_path))
    write_json(run / "run.json", {"settings": record(run / "run.json")["settings"] | dict.fromkeys(ids, "os.getcwd")})
    assert command("summarize", run, "--output", tmp_path / "out") == 0
    settings = evaluations[0][1]
    assert (settings["seed"], list(settings["network_args"])) == (texts[0], texts)
    assert not {*ids, "cache_dir"} & set(settings)


def test_no_file_that_came_with_a_run_is_run(tmp_path, evaluations, monkeypatch, capsys):
    run = stored_run(tmp_path / "run")
    shutil.copytree(BUNDLES / "segmentation" / "configs", run / "segmentation" / "configs")
    write_text(run / "json.py", "raise SystemExit(9)")
    monkeypatch.chdir(run)
    assert command("summarize", ".", "--output", tmp_path / "out") == 0
    arguments = evaluations[0][0]
    assert Path(json.loads(arguments[-1])[0]).is_relative_to(BUNDLES)
    assert subprocess.run([sys.executable, *arguments[: arguments.index("-m")], "-c", "import json"]).returncode == 0
    write_json(run / "models" / "plan.json", {"task": str(run / "segmentation")})
    assert command("summarize", ".", "--output", tmp_path / "out") == 1 and "--bundle" in capsys.readouterr().err


@every_bundle
def test_scores_are_kept_only_while_their_data_is(tmp_path, evaluations, bundle):
    words = ["summarize", stored_run(tmp_path / "run", bundle), "--output", tmp_path / "data" / "summary"]
    assert command(*words) == command(*words) == 0 and len(evaluations) == 1
    write_text(tmp_path / "data" / "labels" / "a.png", "fixed")
    assert command(*words) == command(*words) == 0 and len(evaluations) == 2


@pytest.mark.parametrize("place", ["eval", "earlier/1/eval"])
def test_other_cases_are_refused_where_the_plan_does_not_name_its_own(tmp_path, evaluations, capsys, place):
    run = stored_run(tmp_path / "run", "detection", {"data_digest": "abc", "validation_cases": ["0f3a"]})
    write_json(run / place / "metrics.json", {"stage": "validation"})
    for validated, code in (("run", 0), ("other", 1)):
        write_csv(run / place / "cases.csv", [{"case": validated, "f1": 1.0}])
        assert command("summarize", run, "--output", tmp_path / "out") == code
    assert "is not of the cases" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("list.csv", "image;label\n../far/a.mhd;x y\n", {"dataset_dir": "data/list.csv"}),
        ("dataset.json", '{"training": [{"image": "..\\\\far\\\\a.mhd"}]}', {"dataset_dir": "data"}),
        ("pairs.txt", "../far/a.mhd b.png 1\n", {"pairs": {"mine": "data/pairs.txt"}}),
        ("other", "", {"dataset_dir": "data", "validation_dir": "far"}),
        ("link", None, {"dataset_dir": "data"}),
    ],
)
def test_files_outside_the_data_sets_folder_are_watched(tmp_path, monkeypatch, name, text, settings):
    monkeypatch.chdir(tmp_path)
    for path in ("far/a.mhd", "far/a.raw", "data/empty"):
        write_text(tmp_path / path, "old")
    if text is None:
        (tmp_path / "data" / name).symlink_to(tmp_path / "far")
    else:
        write_text(tmp_path / "data" / name, text)
    before, status = data_stamp(settings, []), os.stat("far/a.raw")
    assert before is not None and data_stamp(settings, []) == before
    while os.stat("far/a.raw").st_ctime_ns == status.st_ctime_ns:
        Path("far/a.raw").write_text("new")
        os.utime("far/a.raw", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert data_stamp(settings, []) != before


@pytest.mark.parametrize("name", ["table.parquet", "names.txt"])
def test_data_whose_files_cannot_be_told_has_no_stamp(tmp_path, name):
    write_text(tmp_path / name, "Some_Name 1 2\n")
    assert data_stamp({"dataset_dir": str(tmp_path / name)}, []) is None


@pytest.mark.parametrize(
    ("first", "second", "code", "text"),
    [
        ({"epoch_length": 5, "train_time": 60}, {"epoch_length": 2}, 1, "100 in a, 40 in b"),
        ({"epoch_length": 5}, {"epoch_length": 2}, 0, "100 in a, 40 in b"),
        ({"seed": "one patient"}, {"seed": "one patient"}, 1, "in several folds"),
        ({}, {"init_weights": "a/models/model_final.pt"}, 1, "trained on its validation cases b"),
    ],
)
def test_runs_that_are_no_fair_folds_are_named(tmp_path, evaluations, capsys, monkeypatch, first, second, code, text):
    monkeypatch.chdir(tmp_path)
    a = stored_run(tmp_path / "a", plan={"train_cases": ["b"], "validation_cases": ["a"]}, max_epochs=20, **first)
    b = stored_run(tmp_path / "b", plan={"train_cases": ["a"], "validation_cases": ["b"]}, max_epochs=20, **second)
    assert command("summarize", a, b, "--output", tmp_path / "out") == code and text in capsys.readouterr()[code]


@pytest.fixture
def trainings(monkeypatch):
    """Each training's settings. Left to itself, a fold gets an epoch of 10 steps more than its number."""
    started = []

    def call(arguments):
        flags = dict(word[2:].split("=", 1) for word in arguments if word.startswith("--") and "=" in word)
        started.append(given := dict(ConfigParser(flags).get_parsed_content()))
        folder, task = Path(given["output_dir"]), Path(json.loads(arguments[4])[0]).parents[1].name
        write_json(folder / "models" / "plan.json", {"task": task, "format_version": 3, **SIZES})
        write_json(
            folder / "run.json", {"settings": {"epoch_length": 10 + int(given["fold"]), "batch_size": 3} | given}
        )
        return 0

    monkeypatch.setattr(launching, "call", call)
    monkeypatch.setattr(folds, "find_folds", lambda data, split_file: ([0, 1, 2], "seeded"))
    return started


@every_bundle
def test_every_fold_follows_the_first_to_begin(tmp_path, trainings, bundle):
    words = ["cross-validate", "--bundle", bundle, "--dataset_dir", tmp_path, "--output_dir", tmp_path / "out"]
    assert command(*words, "--folds", 2) == command(*words, "--folds", 2) == command(*words) == 0
    assert [given.get("epoch_length") for given in trainings] == [None, 12, 12, 12, 12]
    sizes = SIZES | {"keeps_overlaps": False, "network_args": SIZES["network_args"] | {"norm_shortcuts": False}}
    assert trainings[-1].get("plan_sizes") == (sizes if bundle == "segmentation" else None)
    write_text(tmp_path / "out" / "fold_0" / "models" / "checkpoint.pt", "damaged")
    folds.CrossValidation(launching.Bundle(BUNDLES / bundle), tmp_path, tmp_path / "out").train([0])
    assert "epoch_length" not in trainings[-1]  # its checkpoint has that


def test_a_job_waits_for_the_one_that_is_planning(tmp_path, trainings, monkeypatch):
    attempts = []

    @contextlib.contextmanager
    def held_by_another(folder):
        attempts.append(folder)
        if len(attempts) == 2:
            write_json(tmp_path / "fold_0" / "models" / "plan.json", {"task": "segmentation", "format_version": 3})
            write_json(tmp_path / "fold_0" / "run.json", {"settings": {"epoch_length": "$1 / 0"}})
        raise ResumeError("Another job")
        yield

    monkeypatch.setattr(folds, "locked", held_by_another)
    assert command("cross-validate", "--dataset_dir", tmp_path, "--output_dir", tmp_path, "--folds", 1) == 0
    assert [given["epoch_length"] for given in trainings] == ["$1 / 0"]


@pytest.mark.parametrize("recipe", ["short", "full"])
def test_a_fold_that_is_given_sizes_times_nothing(phantoms, tmp_path, monkeypatch, recipe):
    monkeypatch.delattr(device, "real_step_seconds")
    given = {name: setting.default for name, setting in TASK.declared.items() if "train" in setting.modes}
    given |= {"dataset_dir": phantoms, "output_dir": tmp_path / "out", "device": "cpu", "gpu_memory": 8}
    given |= {"train_time": 60, "epoch_length": 5, "batch_size": 3, "network_args": {"norm": "batch"}}
    run = Run(TASK, "train", given | {"plan_sizes": SIZES | {"recipe": recipe, "keeps_overlaps": True}})
    plan = make_plan(run)
    run.close()
    assert (plan.recipe, plan.spacing, plan.patch_size, plan.steps) == (recipe, [9] * 3, [8] * 3, 35)
    assert (plan.network_args["features"], plan.network_args["norm"], plan.batch_share) == ([4, 8], "batch", 3)
    assert plan.keeps_overlaps
