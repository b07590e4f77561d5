"""When checkpoints are written, by a clock on which a step takes 20 s and a checkpoint as long as the test says."""

import types

import pytest
from ignite.engine import Events
from monai.handlers import ValidationHandler

from monai_ext.engines import checkpoint_schedule, resume
from monai_ext.engines.checkpoint import CheckpointFolder
from tests.support import toy


class Idle(ValidationHandler):
    def __call__(self, engine):
        pass


@pytest.fixture
def saves(tmp_path, monkeypatch):
    """Trains in epochs of 100 s, and gives the steps that were saved, and the share of the time that this took."""

    def train(cost, epochs, stalled=None, **options):
        clock = types.SimpleNamespace(now=0.0)
        steps = []

        def save(_, content):
            steps.append(content["iteration"])
            clock.now += 180 if len(steps) == stalled else cost

        for module in (checkpoint_schedule, resume):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
        monkeypatch.setattr(CheckpointFolder, "save", save)
        engine = toy.trainer(max_epochs=epochs, epoch_length=5, checkpoint_dir=tmp_path, **options)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: setattr(clock, "now", clock.now + 20))
        engine.run()
        return steps, len(steps) * cost / clock.now

    return train


def test_a_quick_checkpoint_follows_each_epoch_and_precedes_a_validation(saves):
    assert saves(0.1, 4)[0] == [0, 5, 10, 15, 20]
    assert saves(0.1, 4, train_handlers=[Idle(2)])[0] == [0, 5, 9, 10, 15, 19, 20]


def test_a_large_one_is_written_every_ten_minutes(saves):
    assert saves(3, 15)[0] == [0, 30, 60, 75]


@pytest.mark.parametrize("cost", [0.4, 3, 20])
def test_saving_takes_under_a_fiftieth_of_the_time(saves, cost):
    steps, share = saves(cost, 60, train_handlers=[Idle(1)])
    assert share < 0.02 and len(steps) > 2


def test_a_stall_of_the_disk_does_not_hold_off_the_next_checkpoints(saves):
    assert saves(0.1, 4, stalled=2)[0] == [0, 5, 10, 15, 20]
    assert saves(0.1, 38, stalled=1)[0] == [0, 180, 185, 190]


def test_what_is_set_holds_whatever_it_costs(saves):
    assert saves(50, 2, checkpoint_seconds=55)[0] == [0, 3, 6, 9, 10]
    assert saves(50, 2, checkpoint_interval=4)[0] == [0, 4, 8, 10]
