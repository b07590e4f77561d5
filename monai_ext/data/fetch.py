"""Loading one batch from its keys, the same way in a worker and in the main process."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from monai_ext.data.cases import describe_case
from monai_ext.data.sampler import Share
from monai_ext.errors import DataError, causes, find_ours
from monai_ext.seeding import Reseeder, preserved_globals, seed_globals


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """Use one thread, as workers do: sums come out differently in the last bit with more."""
    threads = torch.get_num_threads()
    with preserved_globals():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def _explain(error: Exception, what: str) -> DataError:
    root = list(causes(error))[-1]
    if ours := find_ours(error):
        reason = str(ours)
    else:
        frame = traceback.extract_tb(root.__traceback__)[-1]
        reason = f"{type(root).__name__}: {root} (raised at {frame.filename}:{frame.lineno})"
    explained = DataError(f"Cannot load {what}: {reason}")
    explained.__cause__ = error
    return explained


class BatchFetcher(torch.utils.data.Dataset):
    """Maps a `Share` to a collated batch, seeding every random source before each sample.

    It sits outside the user's data set, so that the seeds reach transforms behind a cache and in persistent workers.
    A failure is returned, not raised: torch would bury its message in the text of a worker's traceback.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self._reseed = Reseeder([dataset, collate_fn])

    def __getitem__(self, share: Share) -> Any:
        samples = []
        with _like_a_worker():
            for index, seed in zip(share.indices, share.seeds, strict=True):
                seed_globals(seed)
                self._reseed(seed)
                try:
                    samples.append(self.dataset[index])
                except Exception as error:
                    return _explain(error, describe_case(self.dataset, index))
            try:
                return self.collate_fn(samples)
            except Exception as error:
                return _explain(error, "a batch of " + ", ".join(describe_case(self.dataset, i) for i in share.indices))


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Hold back SIGTERM and Ctrl-C while workers are started, which inherit that until `start_worker` has run."""
    can_hold = hasattr(signal, "sigtimedwait")
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT}) if can_hold else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Make a worker outlive the signals that a scheduler sends to the whole job, but not its parent.

    The trainer answers those signals by finishing a step and saving, and needs its workers for that.
    """
    for number in (signal.SIGINT, getattr(signal, "SIGUSR1", signal.SIGINT)):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        parent = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that are older than the mask

        def watch() -> None:
            while os.getppid() == parent:
                received = signal.sigtimedwait({signal.SIGTERM}, 0.25)
                if received is not None and received.si_pid == parent:
                    break
            os._exit(0)

        threading.Thread(target=watch, name="follow-parent", daemon=True).start()
    if user_init is not None:
        info = torch.utils.data.get_worker_info()
        assert info is not None and isinstance(info.dataset, BatchFetcher)
        object.__setattr__(info, "dataset", info.dataset.dataset)  # what the user's function expects to find
        user_init(worker_id)
