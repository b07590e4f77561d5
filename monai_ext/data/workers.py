"""Loader workers that outlive the signals which a scheduler sends to the whole job, but not their trainer.

The trainer answers those signals by finishing a step and saving, and needs its workers for that.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

JOB_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_SERVER_SETUP = "monai_ext.data.fork_server"
_CAN_TELL_SENDER = hasattr(signal, "sigtimedwait")


def _prepare_helpers(method: str) -> None:
    """Python starts helper processes along with the first worker that is not forked from us."""
    from multiprocessing import forkserver, resource_tracker

    if method != "fork":
        resource_tracker.ensure_running()  # which unblocks signals as it starts
    preloaded: Any = getattr(forkserver._forkserver, "_preload_modules", [])
    if method == "forkserver" and _SERVER_SETUP not in preloaded:
        forkserver.set_forkserver_preload([*preloaded, _SERVER_SETUP])


@contextlib.contextmanager
def signals_held(context: Any = None) -> Iterator[None]:
    """Hold back the job's signals while workers are started, which inherit that until `follow_trainer` has run.

    Args:
        context: the workers' `multiprocessing` context, or None for the default one.
    """
    if not _CAN_TELL_SENDER:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        _prepare_helpers((context or multiprocessing).get_start_method())
        signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_trainer() -> None:
    """In a worker, ignore the job's signals, and exit when the trainer dies or terminates us."""
    for number in JOB_SIGNALS:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    trainer = multiprocessing.parent_process()  # under forkserver, the system's idea of our parent is that server
    if not _CAN_TELL_SENDER or trainer is None:
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that are older than the mask

    def watch() -> None:
        while trainer.is_alive() and os.getppid() == parent:
            received = signal.sigtimedwait({signal.SIGTERM}, 0.25)
            if received is not None and received.si_pid == trainer.pid:
                break
        os._exit(0)

    threading.Thread(target=watch, name="follow-trainer", daemon=True).start()
