"""Writing one scan's labels while the next is predicted."""

import threading
import types

import pytest
from ignite.engine import Engine, Events

from monai_ext.errors import DataError
from monai_ext.workflow.saving import PredictionSaver


def run_with(save, on_predicting=lambda name: None):
    """The names that are recorded as saved, and those left out with their faults."""
    recorded, faults = [], {}
    saver = PredictionSaver("unused")
    saver.writes_in_background = saver.is_resumable = True
    saver.save = save
    saver.outputs = types.SimpleNamespace(done={}, record=recorded.extend, leave_out=faults.__setitem__)
    engine = Engine(lambda _, batch: on_predicting(batch[0]["name"]) or [{"pred": 0}])
    engine.add_event_handler(Events.ITERATION_COMPLETED, saver._add)
    engine.add_event_handler(Events.EPOCH_COMPLETED, saver._wait)
    engine.run([[{"name": name}] for name in "abc"])
    return [name for name, _ in recorded], faults


def test_a_write_overlaps_the_next_prediction_and_its_fault_is_its_own():
    next_has_begun = threading.Event()

    def save(sample):
        if sample["name"] == "a":
            assert next_has_begun.wait(60)
            raise DataError("a has no grid")

    found = run_with(save, lambda name: next_has_begun.set() if name == "b" else None)
    assert found == (["b", "c"], {"a": "a has no grid"})


def test_any_other_error_of_the_last_write_stops_the_run():
    def save(sample):
        if sample["name"] == "c":
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk is gone"):
        run_with(save)
