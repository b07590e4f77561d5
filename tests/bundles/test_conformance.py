"""What holds for every bundle."""

import json

import monai.bundle
import pytest

from monai_ext.cli import main
from monai_ext.cli.new import BUNDLES, bundle_names
from tests.support import bundles

pytestmark = pytest.mark.parametrize("bundle", bundle_names())


@pytest.mark.parametrize(("mode", "kind"), [("train", "train"), ("evaluate", "train"), ("inference", "infer")])
def test_monais_properties(bundle, mode, kind):
    files = bundles.config_files(bundle, mode)
    assert monai.bundle.ConfigWorkflow(files, workflow_type=kind, logging_file=False).check_properties() == []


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


def test_the_demo(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main(["demo", bundle, "--output-dir", str(tmp_path), "--max-epochs", "1"]) == 0
    assert bundles.scores(tmp_path) and any((tmp_path / "predictions").iterdir())
