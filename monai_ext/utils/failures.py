"""How a process ends when it is asked to, or when it, another rank or its launcher fails."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, TracebackType

from monai_ext.errors import causes, find_ours
from monai_ext.utils.launcher import is_torchrun

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL communicator was aborted")
_GRACE_SECONDS = 30
_default_hook = sys.excepthook


def _lost_peer(error: BaseException) -> bool:
    return any(isinstance(c, RuntimeError) and any(text in str(c) for text in _LOST_PEER) for c in causes(error))


def _tell_launcher(error: BaseException) -> None:
    """Put the error into torchrun's closing summary, which otherwise gives only an exit code."""
    if "TORCHELASTIC_ERROR_FILE" in os.environ:
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        with contextlib.suppress(OSError):
            try:
                raise error
            except BaseException:  # the handler reads the exception in flight
                get_error_handler().record_exception(error)


def report_errors(rank: int = 0, size: int = 1) -> None:
    """Make an uncaught error of ours print its message alone. `MONAI_EXT_TRACEBACK=1` keeps the traceback.

    Among several ranks, the one that fails exits at once, and those that merely lose it say so in one line.
    """

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        ours = find_ours(error)
        where = f" (rank {rank})" if size > 1 else ""
        if size > 1 and ours is None and _lost_peer(error):
            print(f"Rank {rank} stops because another rank failed; that rank's error is the cause.", file=sys.stderr)
            time.sleep(1)  # torchrun calls the first rank that it finds dead the root cause
        else:
            if ours is None or os.environ.get("MONAI_EXT_TRACEBACK"):
                _default_hook(kind, error, traceback)
            else:
                sys.stderr.write(f"Error{where}: {ours}\n")  # in one piece, since other ranks write too
            _tell_launcher(type(ours)(str(ours)) if ours else list(causes(error))[-1])
        if size > 1:  # an orderly shutdown could wait for ranks that are waiting for us
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    sys.excepthook = hook


@contextlib.contextmanager
def catching_signals(numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Give these signals to the `handler` for a while. Only the main thread can, so any other catches none."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, handler)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def follow_launcher() -> None:
    """Stop when torchrun dies. Its workers have sessions of their own, so they would otherwise train on unseen."""
    if not is_torchrun():
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="follow-launcher", daemon=True).start()
