"""Nothing that a run stores is evaluated, and no file that came with it is imported."""

import copy
import importlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

from monai_ext import cli
from monai_ext.errors import SettingError
from monai_ext.inference import Predictor, export, graphs
from monai_ext.models.stored_parts import as_text, rebuild
from tests.support import bundles, overlays
from tests.support.models import STORED, segmenter, untrained_export, write_scan

NAMES = ["$import this", "$import (", "@nothing", "%other.json#x", "5%" + "#" * 9, "a@" + "::" * 9, "_target_"]
OWN = """
import torch

class Net(torch.nn.Conv3d):
    def __init__(self):
        super().__init__(1, 3, 1)
"""
every_bundle = pytest.mark.parametrize("bundle", overlays.BUNDLES)


def parsed(metadata):
    """As MONAI resolves it."""
    parser = ConfigParser()
    parser.read_meta(copy.deepcopy(metadata))
    return parser.get_parsed_content("_meta_")


def with_overlays(run, **recipes):
    path = run / "models" / "plan.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"overlays": recipes}))
    return run


def places(value, above=()):
    """Of each value in JSON data, without all but the first of a list's items."""
    keys = value if isinstance(value, dict) else range(min(1, len(value))) if isinstance(value, list) else ()
    for key in keys:
        yield (*above, key)
        yield from places(value[key], (*above, key))


@pytest.fixture
def own_module():
    """Writes the module `own_net` into a folder. Nothing of it stays imported."""

    def write(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "own_net.py").write_text(OWN)
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.endswith("own_net") or name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


def own_run(folder, target="own_net.Net"):
    run = with_overlays(segmenter(folder), network_def={"_target_": target})
    torch.save(torch.nn.Conv3d(1, 3, 1).state_dict(), run / "models" / "model.pt")
    return run


@pytest.mark.parametrize("name", NAMES)
def test_monai_takes_a_name_as_text(name):
    found = parsed(as_text({"names": [name], "labels": {name: 1}}))
    assert found["names"][0].replace(" ", "") == name.replace(" ", "").replace("#", "::")
    assert list(found["labels"].values()) == [1] and "this" not in sys.modules


def test_an_export_of_any_names_to_any_folder_evaluates_none(tmp_path, monkeypatch, capsys):
    labels = {name: value for value, name in enumerate(["background", *NAMES])}
    rule = {"kind": "volume", "note": NAMES[0], "more": {"_target_": "this.s"}}
    monkeypatch.chdir(tmp_path)
    run = segmenter(Path("$import this"), labels=labels, channels=[NAMES[0]], normalization=[rule])
    scan = write_scan(Path("%scans") / "@a.nii")
    assert cli.main(["export", str(run), "@model#2", "--check", str(scan), "--device", "cpu"]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-2])
    root = DefaultParseValue(command[command.index("--bundle_root") + 1])
    assert ConfigParser({"root": root}).get_parsed_content("root") == "@model#2"
    formats = parsed(json.loads(Path("@model#2/configs/metadata.json").read_text()))["network_data_format"]
    assert formats["outputs"]["pred"]["channel_def"]["1"].strip() == NAMES[0] and "this" not in sys.modules
    assert Predictor("@model#2", "cpu").plan.labels == labels


def test_the_metadata_of_a_run_evaluates_no_label(phantoms, tmp_path):
    (phantoms / "dataset.json").write_text(json.dumps({"labels": dict(zip(NAMES, (1, 2, 5, 8), strict=False))}))
    short = {"max_epochs": 1, "epoch_length": 1}
    bundles.run("segmentation", "train", phantoms, tmp_path / "run", **short).ok()
    formats = parsed(json.loads((tmp_path / "run" / "models" / "metadata.json").read_text()))["network_data_format"]
    assert formats["outputs"]["pred"]["channel_def"]["1"].strip() == NAMES[0] and "this" not in sys.modules


@every_bundle
def test_no_value_of_a_plan_reaches_an_exported_config(bundle, tmp_path):
    task = importlib.import_module(f"monai_ext.tasks.{bundle}")
    task.Plan.load(overlays.model_dir(bundle)).save(tmp_path)
    stored = json.loads((tmp_path / "plan.json").read_text())
    if bundle == "segmentation":
        stored |= {"regions": {"a": [1, 2], "b": [2]}, "painted": [1, 2]}
        stored["normalization"][0].setdefault("levels", [0, 1])
    for *above, key in places(stored):
        parent = content = copy.deepcopy(stored)
        for step in above:
            parent = parent[step]
        parent[key] = NAMES[0]
        (tmp_path / "plan.json").write_text(json.dumps(content))
        try:
            config = untrained_export(task.Plan.load(tmp_path)).config()
        except (ValueError, TypeError, LookupError, AttributeError):  # the export stops
            continue
        assert "import this" not in json.dumps(config), (*above, key)


@pytest.mark.parametrize("argument", [{"keys": "%other.json#x"}, {"keys": ["@files"]}, {"_mode_": "debug"}])
def test_a_recorded_transform_brings_no_macro_into_an_export(argument, tmp_path):
    recipe = {"_target_": "monai.transforms.Identityd", "keys": "image", **argument}
    with pytest.raises(SettingError, match="cannot be built from the plan"):
        export(with_overlays(segmenter(tmp_path / "run"), preprocessing=[recipe]), tmp_path / "export", device="cpu")


@pytest.mark.parametrize("target", [".this.s", "monai.transforms.SaveClassificationd"])
def test_a_plan_names_no_program_and_no_writer(target):
    with pytest.raises(SettingError, match="cannot be built from the plan"):
        rebuild("preprocessing", {"_target_": target}, object)
    assert "this" not in sys.modules


@every_bundle
@pytest.mark.parametrize("part", ["network_def", "preprocessing"])
def test_a_file_in_a_runs_folder_is_not_imported(bundle, part, own_module, tmp_path, monkeypatch):
    shutil.copytree(STORED / bundle / "trained" / "models", tmp_path / "models")
    own_module(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SettingError, match="If you trust own_net"):
        Predictor(with_overlays(tmp_path, **{part: {"_target_": "own_net.Net"}}), "cpu")
    assert "own_net" not in sys.modules


@pytest.mark.parametrize(
    ("code", "searched", "target"),
    [
        (".", ".", "own_net.Net"),
        ("theirs", ".", "theirs.own_net.Net"),
        ("theirs/run/code", "theirs/run/code", "own_net.Net"),
        ("theirs/run", "theirs", "run.own_net.Net"),
    ],
)
def test_a_file_that_came_with_a_run_is_not_imported(code, searched, target, own_module, tmp_path, monkeypatch):
    run = own_run(tmp_path / "theirs" / "run", target)
    own_module(tmp_path / code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / searched)
    with pytest.raises(SettingError, match="cannot be built from the plan"):
        export(run, tmp_path / "export", device="cpu")
    assert not [name for name in sys.modules if name.endswith("own_net")]
    sys.modules.pop("run", None)


@pytest.mark.parametrize("way", ["on the path", "imported", "overlay"])
def test_a_class_of_ones_own_is_found(way, own_module, tmp_path, monkeypatch):
    run = own_run(tmp_path / "run")
    own_module(tmp_path / "code")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path if way == "on the path" else tmp_path / "code")
    if way == "imported":
        importlib.import_module("own_net")
    if way == "overlay":
        Path("own.json").write_text(json.dumps({"+imports": ["$import own_net"]}))
        export(run, tmp_path / "export", overlay="own.json", device="cpu")
    assert type(Predictor(run, "cpu").model.new_network()).__name__ == "Net"


def test_onnx_runtime_is_loaded_with_its_telemetry_off(monkeypatch):
    runtime = mock.Mock()
    switches = {}

    def require(name, *_):
        switches[name] = os.environ["ORT_DISABLE_TELEMETRY"]
        return runtime

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(graphs, "require", require)
    graphs.onnx_runtime()
    assert switches["onnxruntime"] == "1" and runtime.disable_telemetry_events.called
