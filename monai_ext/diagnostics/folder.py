"""Checks of the output folder."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
import uuid

from monai_ext.diagnostics.findings import FAILED, OK, WARNING, Finding
from monai_ext.diagnostics.site import Site
from monai_ext.utils.files import atomic_write, try_lock

_LITTLE_ROOM = 5 * 2**30
_RIVAL = "import os, sys; from monai_ext.utils.files import try_lock; print(try_lock(os.open(sys.argv[1], os.O_RDWR)))"
LOCK_FIX = "Do not start two jobs in one folder, or choose a file system with fcntl locks (Lustre: mount with flock)."


def check_folder(site: Site) -> Finding:
    """Every rank writes a file, and reads all the others'."""
    board = site.board
    output = site.output_dir.expanduser().absolute()
    existing = next(folder for folder in (output, *output.parents) if os.path.lexists(folder))
    scratch = board.exchange("scratch", f".doctor-{uuid.uuid4().hex[:12]}")[0]
    try:
        if not existing.is_dir():
            kind = "a file" if existing.exists() else "a link to nothing"
            return Finding(FAILED, f"{existing} is {kind}.", "Choose another --output-dir.")
        site.scratch = existing / scratch
        with atomic_write(site.scratch / str(board.rank)) as file:
            file.write(bytes(2**20))
    finally:
        board.exchange("written", True)
    deadline = time.monotonic() + site.timeout / 6  # a network file system may show new files late
    while unseen := [rank for rank in range(board.size) if not (site.scratch / str(rank)).exists()]:
        if time.monotonic() > deadline:
            fix = "Choose an --output-dir on a file system that all nodes share."
            return Finding(FAILED, f"What rank {unseen[0]} writes in {existing} is not seen here.", fix)
        time.sleep(0.2)
    free = shutil.disk_usage(existing).free
    text = f"{output} can be written and read by every rank; {free / 2**30:.0f} GiB free"
    if free < _LITTLE_ROOM:
        return Finding(WARNING, text, "Make room for the checkpoints and the cache, or choose another --output-dir.")
    return Finding(OK, text)


def check_locks(site: Site) -> Finding:
    """While rank 0 holds a lock, a second job that is started beside any rank must be refused it."""
    path = site.scratch / "0"
    refusal = None
    with open(path, "r+b") as file:
        try:
            if site.board.rank == 0:
                try_lock(file.fileno())
        except OSError as error:
            refusal = str(error)
        if refusal := site.board.exchange("locked", refusal)[0]:
            return Finding(WARNING, f"There are no locks ({refusal}), so a second job would not be refused.", LOCK_FIX)
        rival = subprocess.run([sys.executable, "-c", _RIVAL, str(path)], capture_output=True, text=True)
        site.board.exchange("tried", True)
    if rival.stdout.strip() != "False":
        reason = rival.stderr.strip().rpartition("\n")[2] or "it got the lock"
        return Finding(WARNING, f"A second job in this folder would not be refused: {reason}.", LOCK_FIX)
    return Finding(OK, "a second job in this folder would be refused")
