"""A task's declarations, its configs and its manual agree."""

import json
from pydoc import locate

import pytest

from docs import make_settings
from monai_ext.errors import SettingError
from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.workflow import Run


@pytest.mark.parametrize("bundle", bundle_names())
@pytest.mark.parametrize("mode", ["train", "inference"])
def test_a_config_lists_its_modes_settings_with_their_defaults(bundle, mode):
    config = json.loads((BUNDLES / bundle / "configs" / f"{mode}.json").read_text())
    declared = locate(config["runtime"]["task"]).declared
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
    assert Run(task, "inference", given).settings == {**given, "fold": None, "compile": False}
    with pytest.raises(SettingError, match="max_epochs must be a whole number"):
        Run(task, "train", {"output_dir": tmp_path, "max_epochs": 0})
    with pytest.raises(SettingError, match="task must name"):
        Run("monai_ext.tasks.nothing.TASK")
