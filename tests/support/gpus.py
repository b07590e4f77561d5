"""Running one test on simulated GPUs here, and on real ones under `pytest -m gpu`."""

import sys
from dataclasses import dataclass

import pytest
import torch
from ignite.engine import Engine, Events

from monai_ext.engines import SupervisedTrainerMGPU
from tests.support import cuda
from tests.support.processes import launch


@dataclass(frozen=True)
class Gpus:
    """Call it first in each process of a job."""

    count: int
    is_real: bool = False

    def __call__(self, *then):
        """`then` are further functions to call, such as faults."""
        if not self.is_real:
            cuda.install(self.count)
        for setup in then:
            setup()

    def launch(self, size, function, *args, **kwargs):
        return launch(size, _on, self, function, *args, **kwargs)

    def command(self, module):
        """What follows `python` or `torchrun`."""
        return ["-m", module] if self.is_real else ["-m", "tests.support.cuda", str(self.count), module]


def _on(gpus, function, *args, **kwargs):
    gpus()
    return function(*args, **kwargs)


def on_gpus(*counts):
    """Give a test the argument `gpus`: each number of devices, simulated and real."""
    simulated = [pytest.param(Gpus(count), id=f"{count} simulated") for count in counts]
    real = [pytest.param(Gpus(count, True), id=f"{count} real", marks=pytest.mark.gpu(count)) for count in counts]
    return pytest.mark.parametrize("gpus", simulated + real)


def allow_one_wait_a_step():
    """Fail a step that waits for a simulated device more than once, from its loading to its last handler.

    Exempt are the first step, which sets things up, and checkpoints, which have to copy the weights.
    """
    fire, save = Engine._fire_event, torch.save
    saves = []

    def counting(engine, event, *args, **kwargs):
        is_trainer = isinstance(engine, SupervisedTrainerMGPU)
        if is_trainer and event == Events.GET_BATCH_STARTED:
            del cuda.waits[:], saves[:]
        fire(engine, event, *args, **kwargs)
        if is_trainer and event == Events.ITERATION_COMPLETED:
            counting.steps += 1
            if counting.steps > 1 and not saves:
                assert len(cuda.waits) <= 1, f"step {engine.state.iteration} waits for {cuda.waits}"
                print(f"Waits in step {engine.state.iteration}: {len(cuda.waits)}", file=sys.stderr)

    counting.steps = 0
    Engine._fire_event = counting
    torch.save = lambda *args, **kwargs: (saves.append(True), save(*args, **kwargs))[1]
