"""Each overlay on the manual's page of recipes."""

import json
import os
import re
import sqlite3
from functools import partial

import pytest

from tests.support import bundles
from tests.support.overlays import run
from tests.support.processes import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text()
RECIPES = {title: json.loads(text) for title, text in re.findall(r"## ([^\n]+)\n\n```json\n(.*?)```", PAGE, re.S)}
EXPECTED = {
    "Another network": "SegResNet(",
    "Another loss or optimizer": "momentum=0.9",
    "A transform": "RandGaussianSmoothd(",
}


def test_no_recipe_is_missed():
    assert len(RECIPES) == PAGE.count("```json")


@pytest.mark.parametrize("title", RECIPES)
def test_it_trains_and_its_model_predicts(title, tmp_path):
    if title == "A handler":
        pytest.importorskip("mlflow")
    run("segmentation", "train", tmp_path, RECIPES[title], setup=partial(os.chdir, tmp_path)).ok()
    run("segmentation", "inference", tmp_path, model_dir=str(tmp_path / "models")).ok()
    if title == "A metric":
        assert bundles.scores(tmp_path)["mean_dice"] == pytest.approx(bundles.scores(tmp_path)["dice"], abs=1e-5)
    elif title == "A handler":
        steps = sqlite3.connect(tmp_path / "mlflow.db").execute("select step from metrics where key = 'Loss'")
        assert sorted(steps) == [(step,) for step in range(1, 7)]
    else:
        assert EXPECTED[title] in str(json.loads((tmp_path / "run.json").read_text())["parts"])
