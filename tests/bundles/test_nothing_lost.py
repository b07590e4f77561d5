"""No input, flag or earlier result goes missing without a word."""

import csv
import os
import runpy
import shutil
import sys
from functools import partial

import pytest
from PIL import Image

from monai_ext.cli.new import BUNDLES as PRESENT
from tests.support import bundles, faults, overlays
from tests.support.formats import FIXTURES
from tests.support.overlays import BUNDLES, run
from tests.support.processes import launch

every_bundle = pytest.mark.parametrize("bundle", BUNDLES)
either_config = pytest.mark.parametrize("home", [FIXTURES / "release_1", PRESENT], ids=["released", "present"])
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
    (tmp_path / "in" / "film.mp4").touch()
    (tmp_path / "in" / "notes.txt").touch()
    log = run(bundle, "inference", tmp_path, dataset_dir=tmp_path / "in").ok().log
    assert "film.mp4" in log and "notes.txt" not in log
    outputs = table(tmp_path)
    assert outputs[str(loose)].startswith("loose")
    for number, path in inputs.items():
        expected = f"sub-{number}/anat/T1w" if bundle == "video_sr" else f"T1w_sub-{number}"
        assert outputs[str(path)].split(".")[0] == expected and (tmp_path / "predictions" / outputs[str(path)]).exists()


@every_bundle
@either_config
def test_a_second_inference_keeps_the_first_ones_files(bundle, home, tmp_path):
    def infer(name):
        folder, model = tmp_path / name, overlays.model_dir(bundle)
        return bundles.run(bundle, "inference", folder, tmp_path / "out", home=home, model_dir=model).ok().log

    for number, name in enumerate(("alice", "bob")):
        place(bundle, number, tmp_path / name / "t1")
    infer("alice")
    first = overlays.files(tmp_path / "out" / "predictions")
    assert "Earlier results" not in infer("alice") and "Earlier results" in infer("bob")
    assert overlays.files(tmp_path / "out" / "earlier" / "1" / "predictions") == first
    assert all("alice" in name for name in table(tmp_path / "out" / "earlier" / "1"))
    assert all("bob" in name for name in table(tmp_path / "out"))
    assert overlays.files(tmp_path / "out" / "predictions").keys() == first.keys()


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
@either_config
def test_paths_stay_as_typed_and_idle_flags_are_named(bundle, home, tmp_path):
    shutil.copytree(overlays.model_dir(bundle), tmp_path / "run#2" / "models")
    overlays.copy_of_data(bundle, tmp_path / "2024_01_16")
    words = ["run", "--config_file", *bundles.config_files(bundle, "inference", home), "--output_dir", "run#2"]
    words += ["--dataset_dir=2024_01_16", "--lr", "0.0001", "--max_epochs", "3", "--evaluator#non_blocking", "True"]
    log = launch(1, command, tmp_path, words).ok().log
    assert any((tmp_path / "run#2" / "predictions").iterdir()) and not (tmp_path / "run").exists()
    assert "--lr is not one of this bundle's settings" in log and "--max_epochs has no effect" in log
    assert log.count("WARNING --") == 2
