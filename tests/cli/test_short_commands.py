"""`monai-ext train`, `evaluate` and `predict` give the bytes that the bundles' configs give."""

import json
import os
import re
import shutil
import sys

import pytest

from monai_ext.cli import main
from monai_ext.utils.bundles import bundle_names
from tests.support import bundles, overlays
from tests.support.processes import launch

SHORT = {"max_epochs": 1, "epoch_length": 2, "batch_size": 4, "device": "cpu", "num_workers": 0}


def command(folder, *words):
    os.chdir(folder)
    sys.argv = ["monai-ext", *map(str, words)]
    sys.exit(main(sys.argv[1:]) or None)


def short(folder, *words, size=1):
    return launch(size, command, folder, *words)


@pytest.mark.parametrize(("bundle", "size"), [("segmentation", 1), ("segmentation", 2), ("detection", 1)])
def test_the_results_are_those_of_the_configs(bundle, size, tmp_path):
    data, long = bundles.TINY[bundle].write(tmp_path / "@data#1"), tmp_path / "long"
    shutil.copytree(data, tmp_path / "data")
    for mode in ("train", "evaluate"):
        bundles.run(bundle, mode, tmp_path / "data", long, size=size, **SHORT).ok()
    bundles.run(bundle, "inference", tmp_path / "data", long / "new", size=size, model_dir=str(long)).ok()
    flags = [f"--{name}={value}" for name, value in SHORT.items()]
    short(tmp_path, "train", bundle, data.name, "2024_01_16", *flags, size=size).ok()
    (tmp_path / "elsewhere" / data.name).mkdir(parents=True)
    short(tmp_path / "elsewhere", "evaluate", "../2024_01_16", "--device", "cpu", size=size).ok()
    short(tmp_path, "predict", "2024_01_16", data.name, "$new", "--device", "cpu", size=size).ok()
    ours, theirs = bundles.results(tmp_path / "2024_01_16"), bundles.results(long)
    assert json.loads(ours.pop("eval/metrics.json"))["stage"] == "evaluation"
    assert ours.items() <= theirs.items()
    assert overlays.files(tmp_path / "$new" / "predictions") == overlays.files(long / "new" / "predictions")


def test_a_cross_validation_is_scored_by_fold_or_as_an_ensemble(tmp_path):
    data = bundles.TINY["segmentation"].write(tmp_path / "data")
    for fold in range(2):
        bundles.run("segmentation", "train", data, tmp_path / "cv" / f"fold_{fold}", fold=fold, **SHORT).ok()
    short(tmp_path, "evaluate", "cv", "--split_file", "all").ok()
    assert bundles.scores(tmp_path / "cv")["weights"].count("model.pt") == 2
    short(tmp_path, "evaluate", "cv", "--device", "cpu").ok()
    assert (tmp_path / "cv" / "summary" / "summary.md").is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "segmentaton", ".", "out"], "nor one of detection"),
        (["train", "segmentation", ".", "out", "--max_epoch", "1"], "Did you mean --max_epochs"),
        (["train", "segmentation", ".", "out", "--overlay", "mine.json"], "mine.json is missing"),
        (["predict", ".", ".", "out"], "no trained model"),
        (["predict", overlays.model_dir("segmentation"), ".", "out", "--overlay", "long.json"], "inference lacks"),
        (["evaluate", overlays.model_dir("detection")], "Give the DATA"),
        (["evaluate", overlays.model_dir("detection"), "."], "--output_dir"),
    ],
)
def test_a_mistake_is_named(words, message, tmp_path):
    outcome = short(tmp_path, *words)
    assert outcome.codes == [1] and message in outcome.log and "Traceback" not in outcome.log
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bundle", bundle_names())
def test_a_copy_of_a_bundle_has_no_dead_links(bundle, tmp_path):
    assert main(["new", bundle, str(tmp_path / "copy")]) == 0
    pages = list((tmp_path / "copy" / "docs").iterdir())
    links = [link for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links and all((tmp_path / "copy" / "docs" / link).is_file() for link in links)
