"""Faults to plant in a process before it runs a bundle."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

from ignite.engine import Engine, Events

from monai_ext.degradation import compiled
from monai_ext.engines import SupervisedEvaluatorMGPU, SupervisedTrainerMGPU
from monai_ext.workflow.inputs import CheckedInputs


def _is_rank(rank):
    return int(os.environ.get("RANK", 0)) == rank


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _on_event(kind, event, condition, action):
    fire = Engine._fire_event

    def patched(self, name, *args, **kwargs):
        if isinstance(self, kind) and name == event and condition(self.state):
            action()
        return fire(self, name, *args, **kwargs)

    Engine._fire_event = patched


def use_forkserver(then=lambda: None):
    """Start loader workers as Python 3.14 does."""
    multiprocessing.set_start_method("forkserver", force=True)
    then()


def lack_numba():
    compiled.load = lambda: None
    sys.modules.pop("monai_ext.degradation.loops", None)


def kill_at_step(step, rank=0):
    if _is_rank(rank):
        _on_event(SupervisedTrainerMGPU, Events.ITERATION_COMPLETED, lambda state: state.iteration == step, _kill)


def kill_in_validation(epoch):
    if _is_rank(0):
        _on_event(SupervisedEvaluatorMGPU, Events.ITERATION_COMPLETED, lambda state: state.epoch == epoch, _kill)


def kill_before_case(number):
    """Once the cases before it are saved, which may go on in the background."""

    def kill():
        for thread in threading.enumerate():
            if thread.name.startswith("saving"):
                thread.join()
        _kill()

    _on_event(SupervisedEvaluatorMGPU, Events.ITERATION_STARTED, lambda state: state.iteration == number, kill)


def log_checked_inputs():
    examine = CheckedInputs._examine

    def patched(self, case):
        os.write(2, f"Checked {case.name}.\n".encode())
        return examine(self, case)

    CheckedInputs._examine = patched


def kill_in_save(name, half_written):
    """Die with the new file half written, or complete but not yet in place."""
    replace = os.replace

    def patched(source, target):
        if name in (Path(target).name, Path(source).name if half_written else None):
            for partial in Path(target).parent.glob(".*.partial") if half_written else ():
                os.truncate(partial, os.path.getsize(partial) // 2)
            _kill()
        replace(source, target)

    os.replace = patched


def signal_at_step(step, number, rank=0):
    """Signal the rank's whole process group, loader workers included, as schedulers and terminals do."""

    def send():  # from outside, since workers do obey their own parent
        code = f"import os; os.killpg({os.getpid()}, {int(number)})"
        subprocess.run([sys.executable, "-S", "-c", code], check=True, start_new_session=True)

    if _is_rank(rank):
        _on_event(SupervisedTrainerMGPU, Events.ITERATION_STARTED, lambda state: state.iteration == step, send)


def raise_at_step(step, rank):
    def fail():
        raise ZeroDivisionError("the real cause")

    if _is_rank(rank):
        _on_event(SupervisedTrainerMGPU, Events.ITERATION_STARTED, lambda state: state.iteration == step, fail)


def fill_disk_at_step(step, limit):
    """From this step on the kernel refuses to let any file grow past `limit` bytes."""

    def shrink():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    _on_event(SupervisedTrainerMGPU, Events.ITERATION_STARTED, lambda state: state.iteration == step, shrink)


class KillOnce:
    """A trainer handler that kills one rank at one step, the first time only."""

    def __init__(self, step, rank, marker):
        self.step, self.rank, self.marker = step, rank, Path(marker)

    def attach(self, engine):
        if _is_rank(self.rank) and not self.marker.exists():
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=self.step), lambda: (self.marker.touch(), _kill()))
