"""What holds for every bundle."""

import json

import monai.bundle
import pytest

from monai_ext.cli import main
from monai_ext.cli.new import BUNDLES, bundle_names
from tests.support import bundles
from tests.support.processes import launch

pytestmark = pytest.mark.parametrize("bundle", bundle_names())


def test_the_network_matches_the_metadata_before_any_training(bundle, tmp_path):
    meta_file, config_file = (
        str(BUNDLES / bundle / "configs" / "metadata.json"),
        bundles.config_files(bundle, "inference"),
    )
    monai.bundle.verify_net_in_out("network_def", meta_file, config_file, "cpu", output_dir=str(tmp_path))


def test_every_setting_is_documented(bundle):
    manual = (BUNDLES / bundle / "docs" / "README.md").read_text()
    for path in (BUNDLES / bundle / "configs").glob("*.json"):
        config = json.loads(path.read_text())
        for name in config.get("runtime#settings") or config.get("runtime", {}).get("settings", {}):
            assert f"`{name}`" in manual, (path.name, name)


def missing_properties(bundle, mode, output):
    """MONAI builds each property to check it, so this needs data and, beyond training, a model."""
    folders = {"dataset_dir": str(output / "data"), "output_dir": str(output)}
    kind = "infer" if mode == "inference" else "train"
    workflow = monai.bundle.ConfigWorkflow(bundles.config_files(bundle, mode), workflow_type=kind, **folders)
    workflow.initialize()
    return workflow.check_properties()


def test_the_demo_and_monais_properties(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main(["demo", bundle, "--output-dir", str(tmp_path), "--max-epochs", "1"]) == 0
    assert bundles.scores(tmp_path) and any((tmp_path / "predictions").iterdir())
    for mode in ("train", "evaluate", "inference"):
        assert launch(1, missing_properties, bundle, mode, tmp_path).ok().results == [[]]
