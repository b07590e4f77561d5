"""Running the checks on all ranks, each under a deadline."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.diagnostics import folder, machine, training
from monai_ext.diagnostics.board import Board
from monai_ext.diagnostics.findings import FAILED, SKIPPED, Finding, table, worst
from monai_ext.diagnostics.site import PlannedStep, Site
from monai_ext.errors import causes, find_ours
from monai_ext.utils.devices import DeviceSpec


class Check(NamedTuple):
    """A row of the table. `fix` is for when `run` raises or hangs, and `needs` names the checks that must not fail.

    It may take `patience` times the usual timeout.
    """

    name: str
    run: Callable[[Site], Finding]
    fix: str
    needs: tuple[str, ...] = ()
    patience: float = 1


_PARTING_SECONDS = 5
_DEVICE_FIX = (
    "Check --device. Use no more ranks than there are GPUs, and a torch that is built for them and the driver."
)
_FOLDER_FIX = "Choose an --output-dir that every node can write."
_TRAINING_FIX = "Run again with MONAI_EXT_TRACEBACK=1 to see where it fails."
_STEP_FIX = "Check the data set with monai-ext check. If memory ran out, lower --gpu-memory."
CHECKS = (
    Check("versions", machine.check_versions, "Install the versions in constraints.txt."),
    Check("launcher", machine.check_launcher, "Start the job with torchrun."),
    Check("device", machine.check_device, _DEVICE_FIX),
    Check("CPU cores", machine.check_cores, "Ask the scheduler for more cores."),
    Check("output folder", folder.check_folder, _FOLDER_FIX),
    Check("locks", folder.check_locks, folder.LOCK_FIX, ("output folder",)),
    Check("collectives", training.check_collectives, training.NETWORK_FIX, ("versions", "device")),
    Check("training", training.check_training, _TRAINING_FIX, ("versions", "device", "output folder", "collectives")),
    Check("planned step", training.check_planned_step, _STEP_FIX, ("versions", "device", "collectives"), patience=60),
    Check("shared memory", machine.check_shared_memory, machine.SHARED_MEMORY_FIX),
    Check("pinned memory", machine.check_pinned_memory, machine.PINNED_MEMORY_FIX, ("device",)),
)


def _attempt(check: Check, site: Site) -> Finding:
    try:
        return check.run(site)
    except Exception as error:
        if os.environ.get("MONAI_EXT_TRACEBACK"):
            traceback.print_exc()
        root = list(causes(error))[-1]
        return Finding(FAILED, str(find_ours(error) or f"{type(root).__name__}: {root}"), check.fix)


class Examination:
    """All checks, and their table on rank 0.

    Args:
        output_dir: where a run would write. Nothing is left there.
        device: as for the trainer.
        timeout: the seconds after which a check counts as hung. That ends the process.
        make_step: plans a data set, and makes a step of that plan.
    """

    def __init__(
        self, output_dir: Path, device: DeviceSpec, timeout: float, make_step: Callable[[], PlannedStep] | None = None
    ) -> None:
        self._site = Site(Board(timeout + 10), output_dir, device, timeout, make_step)
        self._findings: dict[str, list[Finding]] = {}
        self._turn = threading.Lock()  # a check is recorded by the main thread or by its timer, and never by both

    def _record(self, check: Check, own: Finding, is_hung: bool = False) -> None:
        """Note all ranks' findings, and end the process if the check hangs on any."""
        silent: Any = [Finding(FAILED, "This rank does not answer.", "See its node's log."), True]
        with self._turn:
            if check.name in self._findings:
                return
            answers = [answer or silent for answer in self._site.board.exchange(check.name, [own, is_hung])]
            self._findings[check.name] = [Finding(*finding) for finding, _ in answers]
            if any(hung for _, hung in answers):
                os._exit(self._finish())  # nothing interrupts a stuck thread, and leaving the group would wait for it

    def _run(self, check: Check) -> None:
        if unmet := [name for name in check.needs if worst(self._findings[name]) == FAILED]:
            self._findings[check.name] = [Finding(SKIPPED, f"needs {unmet[0]}")]
            return
        seconds = check.patience * self._site.timeout
        late = Finding(
            FAILED, f"Not done after {seconds:g} seconds.", f"On a slow machine, raise --timeout. {check.fix}"
        )
        timer = threading.Timer(seconds, self._record, [check, late, True])
        timer.start()
        try:
            finding = _attempt(check, self._site)
        finally:
            timer.cancel()
        self._record(check, finding)

    def _clean_up(self) -> None:
        if self._site.scratch.name:
            shutil.rmtree(self._site.scratch, ignore_errors=True)

    def _finish(self) -> int:
        board = self._site.board
        self._clean_up()
        if board.rank == 0:
            skipped = [Finding(SKIPPED, "an earlier check hangs")]
            print(table({check.name: self._findings.get(check.name, skipped) for check in CHECKS}), flush=True)
        with contextlib.suppress(RuntimeError):  # once a rank has exited, torchrun may kill the rest and the store
            board.exchange("parting", True, _PARTING_SECONDS)
        sys.stderr.flush()
        return int(any(worst(findings) == FAILED for findings in self._findings.values()))

    def run(self) -> int:
        """Print the table, and return 1 if a check failed."""
        logging.disable(logging.WARNING)  # the stop that we cause is no news
        try:
            for check in CHECKS:
                self._run(check)
            return self._finish()
        finally:
            self._clean_up()  # also after Ctrl-C
            logging.disable(logging.NOTSET)
