"""Imported by Python's fork server alone, to make it outlive the job's signals: its workers would die with it.

It still ends when the trainer and the workers are gone. Having loaded this package, it also starts workers at once.
"""

import multiprocessing
import os
import signal
import sys

from monai_ext.data.workers import JOB_SIGNALS


def _shield() -> None:
    server = [os.getpid()]
    signals = [number for number in JOB_SIGNALS if number != signal.SIGINT]  # that one the server ignores by itself
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)

    def restore() -> None:  # the server may also start processes that are not ours
        for number in signals if server else ():
            signal.signal(number, signal.SIG_DFL)
        server.clear()

    os.register_at_fork(after_in_child=restore)


if multiprocessing.parent_process() is None and "multiprocessing.forkserver" in " ".join(sys.orig_argv):
    _shield()
