"""Messages between ranks that get through even when their process group is broken or stuck."""

from __future__ import annotations

import contextlib
import datetime
import json
import time
from typing import Any

import torch.distributed as dist

from monai_ext.runtime import launched_size, open_store

_PARTING_SECONDS = 5


class Board:
    """JSON values by topic and rank, over a connection of its own to the launcher's store.

    Args:
        patience: the seconds to wait for another rank.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._store: dist.Store = dist.HashStore()
        self.rank = 0
        self.size = 1
        if launched_size() > 1:
            self._store, self.rank, self.size = open_store(datetime.timedelta(seconds=patience))

    def post(self, topic: str, value: Any) -> None:
        self._store.set(f"{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, rank: int, deadline: float | None = None) -> Any:
        """That rank's value, or None if it posts none in time."""
        key = f"{topic}/{rank}"
        deadline = deadline or time.monotonic() + self._patience
        while not self._store.check([key]):  # the store's own wait would shut out our other thread
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        return json.loads(self._store.get(key))

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        self.post(topic, value)
        deadline = time.monotonic() + self._patience
        return [self.read(topic, rank, deadline) for rank in range(self.size)]

    def part(self) -> None:
        """Wait briefly for all ranks: once one has exited, torchrun may kill the rest, and the store may be gone."""
        with contextlib.suppress(RuntimeError):
            self.post("parting", True)
            deadline = time.monotonic() + _PARTING_SECONDS
            for rank in range(self.size):
                self.read("parting", rank, deadline)
