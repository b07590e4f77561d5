"""A task's declarations, its configs and its manual agree."""

import json
import re

import pytest

from docs import make_settings
from monai_ext.errors import SettingError
from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.workflow import Run
from monai_ext.workflow.schema import find_task


@pytest.mark.parametrize("bundle", bundle_names())
@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_config_lists_its_modes_settings_with_their_defaults(bundle, mode):
    config = json.loads((BUNDLES / bundle / "configs" / f"{mode}.json").read_text())
    declared = find_task(config["runtime"]["task"]).declared
    assert {name for name in config if name in declared} == {name for name in declared if mode in declared[name].modes}
    for name in declared.keys() & config:
        assert config[name] == declared[name].default or str(config[name])[0] in "$@", name


def test_the_manuals_tables_are_current():
    for path, text in make_settings.pages():
        assert path.read_text(encoding="utf-8") == text, "Write the tables anew with: python -m docs.make_settings"


def test_a_script_gets_the_declared_defaults_and_checks(tmp_path):
    task = "monai_ext.tasks.segmentation.TASK"
    assert Run(task, "inference").settings["skip_bad_cases"] is False
    given = {"output_dir": tmp_path, "normalization": "none", "fold": "null", "compile": "false"}
    assert Run(task, "inference", given).settings.items() >= {**given, "fold": None, "compile": False}.items()
    with pytest.raises(SettingError, match="max_epochs must be a whole number"):
        Run(task, "train", {"output_dir": tmp_path, "max_epochs": 0})
    with pytest.raises(SettingError, match="task must name"):
        Run("monai_ext.tasks.nothing.TASK")


@pytest.mark.parametrize("bundle", bundle_names())
def test_a_config_has_one_setting_a_line_and_names_only_what_is_documented(bundle):
    reference = "".join(path.read_text() for path in (BUNDLES.parent / "docs").glob("*api.md"))
    for path in set((BUNDLES / bundle / "configs").glob("*.json")) - {BUNDLES / bundle / "configs" / "metadata.json"}:
        text = path.read_text()
        assert len(re.findall(r'^    "', text, re.M)) == len(json.loads(text)), path
        assert all(f"### {name}\n" in reference for name in re.findall(r'"monai_ext[\w.]*\.(\w+)"', text)), path
