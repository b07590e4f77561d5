"""One job at a time in a folder."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from monai_ext.errors import ResumeError
from monai_ext.utils.files import try_lock, write_error

_held: set[tuple[int, Path]] = set()

logger = logging.getLogger(__name__)


def _acquire(descriptor: int, folder: Path, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            if try_lock(descriptor):
                return
        except OSError as error:
            return logger.warning("%s cannot be locked (%s): do not start a second job there.", folder, error)
        if time.monotonic() > deadline:
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            raise ResumeError(
                f"Another job ({holder}) is using {folder}. Wait for it, stop it, or give this one another output_dir."
            )
        time.sleep(0.1)


@contextlib.contextmanager
def locked(folder: Path, patience: float = 3.0) -> Iterator[None]:
    """Hold `folder` for this process, which may nest the lock. The kernel frees it when the process dies.

    It waits `patience` seconds, since even a job that was just killed may still be on its way out.

    Raises:
        ResumeError: when another process holds it.
    """
    key = os.getpid(), folder.resolve()
    if key in _held:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        _acquire(descriptor, folder, patience)
        _held.add(key)
        with contextlib.suppress(OSError):
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode())
        yield
    finally:
        _held.discard(key)
        os.close(descriptor)
