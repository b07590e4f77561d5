import logging
from types import SimpleNamespace

import pytest

from monai_ext.handlers import ScoreSaver
from monai_ext.utils.files import read_json, write_json

ORIGIN = {"dataset_dir": "data", "weights": "models/model.pt"}


@pytest.mark.parametrize(
    ("earlier", "warns"),
    [({"stage": "validation"}, False), ({"stage": "validation", "dataset_dir": "old"}, True), ({}, True)],
)
def test_the_first_evaluation_keeps_the_validation_without_a_warning(tmp_path, caplog, earlier, warns):
    write_json(tmp_path / "eval" / "metrics.json", {"dice": 0.5, **ORIGIN, **earlier})
    state = SimpleNamespace(metrics={"dice": 0.6}, key_metric_name="dice")
    ScoreSaver(tmp_path / "eval", None, origin=ORIGIN)(SimpleNamespace(state=state))
    assert read_json(tmp_path / "earlier" / "1" / "eval" / "metrics.json")["dice"] == 0.5
    assert any(record.levelno == logging.WARNING for record in caplog.records) == warns
