import json
import subprocess
import sys

from monai_ext import __version__
from monai_ext.cli import main
from tests.support.processes import environment


def test_version_and_help_do_not_import_torch():
    for flag, text in (("--version", __version__), ("--help", "degrade")):
        command = [sys.executable, "-X", "importtime", "-m", "monai_ext", flag]
        result = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
        assert text in result.stdout and "torch" not in result.stderr


def test_new_copies_a_bundle_but_over_nothing(tmp_path):
    assert main(["new", "segmentation", str(tmp_path / "x")]) == 0
    assert "train" in json.loads((tmp_path / "x" / "configs" / "train.json").read_text())
    assert main(["new", "segmentation", str(tmp_path / "x")]) == 1
