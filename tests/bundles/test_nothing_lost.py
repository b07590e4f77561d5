"""No input, flag or earlier result goes missing without a word."""

import csv
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nibabel
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ignite.engine import Events
from PIL import Image

from monai_ext.utils.files import partial_path
from tests.support import bundles, faults, overlays
from tests.support.formats import write_table
from tests.support.overlays import BUNDLES, run
from tests.support.processes import launch

every_bundle = pytest.mark.parametrize("bundle", BUNDLES)
INPUTS = {
    "segmentation": "images/*.nii",
    "restoration": "**/*.png",
    "video_sr": "**/clip_*",
    "detection": "images/*.png",
    "embedding": "*/00.png",
}


def place(bundle, number, path):
    """Copy one of the bundle's inputs to `path`, which gets its ending."""
    source = sorted(overlays.data(bundle).glob(INPUTS[bundle]))[number]
    path.parent.mkdir(parents=True, exist_ok=True)
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, path.with_suffix(source.suffix))


def table(output):
    return {row["input"]: row["output"] for row in csv.DictReader((output / "predictions.csv").open())}


@every_bundle
def test_outputs_are_named_by_what_differs_and_no_input_is_passed_over(bundle, tmp_path):
    inputs = {n: place(bundle, n % 2, tmp_path / "in" / f"sub-{n}" / "anat" / "T1w") for n in (1, 2, 10)}
    loose = place(bundle, 0, tmp_path / "in" / "loose")
    (tmp_path / "in" / "film.wmv").touch()
    (tmp_path / "in" / "notes.txt").touch()
    log = run(bundle, "inference", tmp_path, dataset_dir=tmp_path / "in").ok().log
    assert "film.wmv" in log and "notes.txt" not in log
    outputs = table(tmp_path)
    assert outputs[str(loose)].startswith("loose")
    for number, path in inputs.items():
        expected = f"sub-{number}/anat/T1w" if bundle == "video_sr" else f"T1w_sub-{number}"
        assert outputs[str(path)].split(".")[0] == expected and (tmp_path / "predictions" / outputs[str(path)]).exists()


@every_bundle
def test_a_second_inference_keeps_the_first_ones_files(bundle, tmp_path):
    def infer(name):
        folder, model = tmp_path / name, overlays.model_dir(bundle)
        return bundles.run(bundle, "inference", folder, tmp_path / "out", model_dir=model).ok().log

    for number, name in enumerate(("alice", "bob")):
        place(bundle, number, tmp_path / name / "t1")
    infer("alice")
    first = overlays.files(tmp_path / "out" / "predictions")
    assert "Earlier results" not in infer("alice") and "Earlier results" in infer("bob")
    assert overlays.files(tmp_path / "out" / "earlier" / "1" / "predictions") == first
    assert all("alice" in name for name in table(tmp_path / "out" / "earlier" / "1"))
    assert all("bob" in name for name in table(tmp_path / "out"))
    assert overlays.files(tmp_path / "out" / "predictions").keys() == first.keys()


def test_results_in_another_precision_keep_the_first_ones(tmp_path):
    run("detection", "inference", tmp_path).ok()
    first = overlays.files(tmp_path / "predictions")
    run("detection", "inference", tmp_path, amp="bf16").ok()
    assert (
        overlays.files(tmp_path / "earlier" / "1" / "predictions") == first != overlays.files(tmp_path / "predictions")
    )


@every_bundle
@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_inference_goes_on(bundle, tmp_path, size):
    infer = partial(run, bundle, "inference", **{"dataloader#batch_size": 1})
    infer(tmp_path / "whole").ok()
    assert all(infer(tmp_path / "killed", setup=partial(faults.kill_before_case, 3)).codes)
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "killed" / "predictions").rglob("*.*")}
    assert "Going on after the 2 prediction" in infer(tmp_path / "killed", size=size).ok().log
    assert len(times) == 2 and all(path.stat().st_mtime_ns == time for path, time in times.items())
    assert overlays.files(tmp_path / "killed" / "predictions") == overlays.files(tmp_path / "whole" / "predictions")
    assert table(tmp_path / "killed") == table(tmp_path / "whole")


@every_bundle
def test_a_kill_in_a_write_leaves_no_file_behind_and_another_jobs_is_spared(bundle, tmp_path):
    run(bundle, "inference", tmp_path / "whole").ok()
    whole = overlays.files(tmp_path / "whole" / "predictions")
    kill = partial(faults.kill_in_save, Path(min(whole)).name, False)
    assert all(run(bundle, "inference", tmp_path / "killed", setup=kill).codes)
    assert list((tmp_path / "killed").rglob("*.partial"))
    theirs = partial_path(tmp_path / "killed" / "predictions" / "another.png")
    theirs.touch()
    run(bundle, "inference", tmp_path / "killed").ok()
    assert list((tmp_path / "killed").rglob("*.partial")) == [theirs]


@pytest.mark.parametrize("bundle", ["restoration", "detection", "embedding"])
def test_further_pages_of_a_tiff_are_not_passed_over(bundle, tmp_path):
    page = Image.open(place(bundle, 0, tmp_path / "in" / "one"))
    page.save(tmp_path / "in" / "two.tif", save_all=True, append_images=[page])
    outcome = run(bundle, "inference", tmp_path, dataset_dir=tmp_path / "in")
    assert outcome.codes == [1] and "two.tif has 2 pages" in outcome.log


def command(folder, words):
    os.chdir(folder)
    sys.argv = ["monai.bundle", *words]
    runpy.run_module("monai.bundle", run_name="__main__")


@every_bundle
def test_paths_stay_as_typed_and_idle_flags_are_named(bundle, tmp_path):
    shutil.copytree(overlays.model_dir(bundle), tmp_path / "run#2" / "models")
    overlays.copy_of_data(bundle, tmp_path / "2024_01_16")
    words = ["run", "--config_file", *bundles.config_files(bundle, "inference"), "--output_dir", "run#2"]
    words += ["--dataset_dir=2024_01_16", "--max_epochs", "3", "--evaluator#non_blocking", "True"]
    log = launch(1, command, tmp_path, words).ok().log
    assert any((tmp_path / "run#2" / "predictions").iterdir()) and not (tmp_path / "run").exists()
    assert "--max_epochs has no effect" in log
    assert log.count("WARNING --") == 1


@every_bundle
def test_what_one_evaluation_replaces_is_kept_in_one_folder(bundle, tmp_path):
    run(bundle, "evaluate", tmp_path).ok()
    before = {name: overlays.files(tmp_path / name) for name in ("eval", "predictions")}
    state = torch.load(f"{overlays.model_dir(bundle)}/model.pt", weights_only=True)
    torch.save({name: -value if value.ndim > 3 else value for name, value in state.items()}, tmp_path / "other.pt")
    run(bundle, "evaluate", tmp_path, weights=str(tmp_path / "other.pt")).ok()
    (kept,) = (tmp_path / "earlier").iterdir()
    assert {name: overlays.files(kept / name) for name in before} == before


def test_a_second_pass_in_one_call_overwrites_no_earlier_scores(tmp_path):
    run("detection", "evaluate", tmp_path).ok()
    first = (tmp_path / "eval" / "metrics.json").read_text()
    weights = shutil.copy(f"{overlays.model_dir('detection')}/model.pt", tmp_path / "other.pt")
    run("detection", "evaluate", tmp_path, {"run": ["$@validate#evaluator.run()"] * 2}, weights=str(weights)).ok()
    assert (tmp_path / "earlier" / "1" / "eval" / "metrics.json").read_text() == first


def test_a_killed_inference_goes_on_past_a_row_without_an_image(tmp_path):
    paths = [str(place("detection", number, tmp_path / "in" / str(number))) for number in range(4)]
    pq.write_table(pa.table({"image": [*paths, str(tmp_path / "gone.png")]}), tmp_path / "test.parquet")
    infer = partial(run, "detection", "inference", tmp_path, dataset_dir=tmp_path / "test.parquet", skip_bad_cases=True)
    assert all(infer(setup=partial(faults.kill_before_case, 3)).codes)
    log = infer().ok().log
    assert "Going on after the 2 prediction" in log and "gone.png" in log


def test_a_kill_after_the_last_batch_changes_no_embedding(tmp_path):
    run("embedding", "inference", tmp_path / "whole").ok()
    kill = partial(faults.kill_in_save, "embeddings.npy", False)
    assert all(run("embedding", "inference", tmp_path / "killed", setup=kill).codes)
    run("embedding", "inference", tmp_path / "killed").ok()
    assert overlays.files(tmp_path / "killed" / "predictions") == overlays.files(tmp_path / "whole" / "predictions")


def test_a_model_may_be_named_by_its_run_and_a_files_name(tmp_path):
    models = Path(overlays.model_dir("detection"))
    log = run("detection", "inference", tmp_path, model_dir=str(models.parent), weights="model.pt").ok().log
    assert f"The model: {models / 'model.pt'}" in log


def test_a_number_sign_that_reaches_monai_stays(tmp_path):
    models = shutil.copytree(overlays.model_dir("detection"), tmp_path / "model #1")
    overlays.copy_of_data("detection", tmp_path / "data #2")
    bundles.run("detection", "inference", tmp_path / "data #2", tmp_path / "run #3", model_dir=str(models)).ok()
    assert (tmp_path / "run #3" / "predictions" / "scores.csv").exists() and not list(tmp_path.glob("*::*"))


def halve(path):
    """Change an input in place, under a folder whose own times stay."""
    path = sorted(path.iterdir())[-1] if path.is_dir() else path
    if path.suffix == ".png":
        return Image.open(path).point(lambda value: value // 2).save(path)
    scan = nibabel.load(path, mmap=False)
    nibabel.save(nibabel.Nifti1Image(scan.get_fdata() // 2, scan.affine), path)


@every_bundle
def test_an_input_that_changed_in_place_and_a_table_of_the_users_are_kept(bundle, tmp_path):
    source = place(bundle, 0, tmp_path / "in" / "t1")
    (tmp_path / "predictions.csv").write_text("patient,guess\n1,2\n")
    run(bundle, "inference", tmp_path, dataset_dir=tmp_path / "in").ok()
    assert (tmp_path / "earlier" / "1" / "predictions.csv").read_text() == "patient,guess\n1,2\n"
    first = overlays.files(tmp_path / "predictions")
    halve(source)
    run(bundle, "inference", tmp_path, dataset_dir=tmp_path / "in").ok()
    assert overlays.files(tmp_path / "earlier" / "2" / "predictions") == first


def test_a_table_that_changed_in_place_keeps_its_scores(tmp_path):
    path = tmp_path / "test.parquet"
    for count in (4, 5, None):
        if count:
            write_table(path, count)
        run("detection", "inference", tmp_path, dataset_dir=path).ok()
    assert [len(list(folder.rglob("*.png"))) for folder in (tmp_path / "earlier").iterdir()] == [4]


@every_bundle
def test_a_killed_inference_goes_on_among_new_inputs_and_deleted_outputs(bundle, tmp_path):
    infer = partial(run, bundle, "inference", dataset_dir=tmp_path / "in", **{"dataloader#batch_size": 1})
    for name in "abcd":
        place(bundle, 0, tmp_path / "in" / name)
    assert all(infer(tmp_path / "killed", setup=partial(faults.kill_before_case, 4)).codes)
    sorted((tmp_path / "killed" / "predictions").rglob("*.*"))[0].unlink()
    place(bundle, 1, tmp_path / "in" / "e")
    log = infer(tmp_path / "killed", setup=faults.log_checked_inputs).ok().log
    assert "Going on after the 2 prediction" in log
    assert bundle == "video_sr" or sorted(re.findall(r"Checked (\w)", log)) == ["a", "d", "e"]
    infer(tmp_path / "whole").ok()
    assert overlays.files(tmp_path / "killed" / "predictions") == overlays.files(tmp_path / "whole" / "predictions")


@every_bundle
def test_building_a_config_moves_nothing(bundle, tmp_path):
    run(bundle, "inference", tmp_path).ok()
    before = overlays.files(tmp_path)
    run(bundle, "inference", tmp_path, {"run": ["$@evaluator"], "inferer#_desc_": "another config"}).ok()
    assert {name: content for name, content in overlays.files(tmp_path).items() if name in before} == before


class Meanwhile:
    """A handler that runs a whole other job in the same output folder, after the first item."""

    def __init__(self, words):
        self.words = words

    def attach(self, engine):
        command = [sys.executable, "-m", "monai.bundle", *self.words]
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: subprocess.run(command, check=True))


@pytest.mark.parametrize("name", ["t1", "t2"])
def test_two_inferences_at_once_lose_nothing_silently(tmp_path, name):
    place("detection", 0, tmp_path / "alice" / "t1")
    place("detection", 1, tmp_path / "bob" / name)
    model = {"model_dir": overlays.model_dir("detection")}
    words = bundles.arguments("detection", "inference", tmp_path / "bob", tmp_path, **model)
    other = {"handlers": [{"_target_": f"{__name__}.Meanwhile", "words": words}]}
    outcome = run("detection", "inference", tmp_path, other, tmp_path / "alice")
    assert ("Another job has claimed t1" in outcome.log) == (name == "t1") == bool(outcome.codes[0])
    scores = [path.read_text() for path in sorted(tmp_path.rglob("scores.csv"))]
    assert len(scores) == 2 and f"{name}.png" in scores[0] and "t1.png" in scores[1] and scores[0] != scores[1]


def test_other_robustness_scores_are_kept(tmp_path):
    for effects in ("all", "all", "noise"):
        run("segmentation", "robustness", tmp_path, effects=effects).ok()
    assert [path.read_text().count("\n") for path in sorted(tmp_path.rglob("robustness.csv"))] == [3, 7]


def test_a_stock_saver_that_would_overwrite_its_files_is_refused(tmp_path):
    for name in "ab":
        place("segmentation", 0, tmp_path / "in" / name / "T1w")
    save = {"_target_": "SaveImaged", "keys": "pred", "output_dir": str(tmp_path / "stock")}
    for root in ("", str(tmp_path / "in")):
        overlay = {"+postprocessing#transforms": [{**save, "data_root_dir": root}]}
        outcome = run("segmentation", "inference", tmp_path, overlay, tmp_path / "in")
        assert ("Give it a data_root_dir" in outcome.log) == any(outcome.codes) == (not root)
