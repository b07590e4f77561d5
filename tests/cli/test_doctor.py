"""`monai-ext doctor` on sound jobs, and with one thing broken at a time."""

import errno
import fcntl
import os
import re
import shutil
import sys
import time
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist

from monai_ext.cli import main
from monai_ext.diagnostics import machine
from monai_ext.diagnostics.examination import Examination
from monai_ext.diagnostics.site import PlannedStep, Site
from monai_ext.engines import resume
from monai_ext.runtime import Runtime
from tests.support.gpus import Gpus, on_gpus
from tests.support.processes import launch, torchrun_two


def is_second():
    return os.environ.get("RANK") == "1"


def refuse_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def small_shared_memory(usage=shutil.disk_usage):
    shutil.disk_usage = lambda path: namedtuple("Usage", "free")(2**26) if str(path) == "/dev/shm" else usage(path)


def own_disk_on_each_node():
    os.mkdir(os.environ["RANK"])
    os.chdir(os.environ["RANK"])


def fail(*_, **__):
    raise RuntimeError("the link is down")


def forget_the_optimizer(load=resume.Resumer._restore):
    resume.Resumer._restore = lambda self, saved: (load(self, saved), self.trainer.optimizer.state.clear())


def break_all_reduce(replacement, run=Examination._run):
    """On the second rank. The ranks join their group first, so that only the broken call has a short deadline."""

    def hurry(self, check):
        if check.name == "collectives":
            Runtime("cpu")
            self._site.timeout = 3
            if is_second():
                dist.all_reduce = replacement
        run(self, check)

    Examination._run = hurry


FAULTS = {
    None: lambda: None,
    "other version": lambda: is_second() and setattr(torch, "__version__", "2.0.0"),
    "srun alone": lambda: os.environ.update(SLURM_STEP_NUM_TASKS="4"),
    "few GPUs": lambda: (Gpus(1)(), os.environ.update(TORCHELASTIC_RUN_ID="x")),
    "idle GPUs": Gpus(2),
    "small shm": lambda: (Gpus(1)(), small_shared_memory()),
    "a file": lambda: open("runs", "w").close(),
    "broken link": lambda: os.symlink("purged", "runs"),
    "own disks": own_disk_on_each_node,
    "no locks": lambda: setattr(fcntl, "lockf", refuse_locks),
    "locks that hold nothing": lambda: setattr(fcntl, "lockf", lambda *_: None),
    "hang": lambda: break_all_reduce(lambda *_, **__: time.sleep(600)),
    "one rank fails": lambda: break_all_reduce(fail),
    "inexact": forget_the_optimizer,
}


def doctor(folder, fault=None, timeout=60, *words):
    os.chdir(folder)
    FAULTS[fault]()
    sys.exit(main(["doctor", "--output-dir", "runs/é 1", "--timeout", str(timeout), *map(str, words)]))


def rows(log):
    """Each check's result and text."""
    (table,) = re.findall(r"^Check +Result +Found\n(.*?)\n\n", log, re.M | re.S)
    found = re.findall(r"^(\S.{14})(\w+) +(.*(?:\n .*)*)", table, re.M)
    return {name.strip(): (result, " ".join(text.split())) for name, result, text in found}


def test_under_torchrun(tmp_path):
    code, log = torchrun_two("-m", "monai_ext", "doctor", "--device", "cpu", "--output-dir", tmp_path / "new")
    found = rows(log)
    assert code == 0 and "Ready to train." in log and not any(tmp_path.iterdir())
    assert [found[name][0] for name in ("output folder", "locks", "collectives", "training")] == ["ok"] * 4
    assert torch.__version__ in found["versions"][1] and "bf16" in found["training"][1]


@on_gpus(1, 2)
def test_on_gpus(tmp_path, gpus):
    found = rows(gpus.launch(gpus.count, doctor, tmp_path).ok().log)
    assert found["training"][0] == "ok" and "fp16" in found["training"][1] and "cuda:0" in found["device"][1]
    assert ("nccl" in found["collectives"][1]) == (gpus.count == 2)


def test_a_data_set_gets_its_planned_step_and_its_own_need_of_memory(tmp_path, phantoms):
    found = rows(launch(1, doctor, tmp_path, "small shm", 60, phantoms, "--gpu-memory", 2).ok().log)
    assert found["planned step"][0] == "ok" and "the full recipe, on 2 patches" in found["planned step"][1]
    assert found["shared memory"][0] == found["pinned memory"][0] == "ok"


def test_the_planned_step_on_two_ranks(tmp_path, phantoms):
    found = rows(launch(2, doctor, tmp_path, None, 60, phantoms).ok().log)
    assert found["planned step"][0] == "ok" and "the short recipe" in found["planned step"][1]


@pytest.mark.parametrize("words", [["--gpu_memory=8"], [".", "--gpu_memroy", "8"]])
def test_a_flag_that_would_do_nothing_is_refused(words, capsys):
    assert main(["doctor", *words]) == 1 and "doctor has no --gpu_mem" in capsys.readouterr().err


def test_pinned_blocks_count_as_powers_of_two(monkeypatch):
    step = PlannedStep("", 1, [2**30 + 1, 2**27])
    site = Site(None, None, None, 1, step=step, device=torch.device("cuda"))
    monkeypatch.setattr(machine, "host_bytes", lambda: 32 * 2**30)
    assert machine.check_pinned_memory(site)[:2] == ("FAILED", "this node's batches take about 19.1 of its 32 GiB")


@pytest.mark.parametrize(
    ("fault", "size", "check", "result", "text"),
    [
        ("other version", 2, "versions", "FAILED", r"rank 1: .* torch 2\.0\.0.* Fix: Give every node the same"),
        ("srun alone", 1, "launcher", "FAILED", "4 tasks .* Fix: .* torchrun"),
        ("few GPUs", 2, "device", "FAILED", "rank 1: Local rank 1 has no GPU.* Fix: "),
        ("idle GPUs", 1, "device", "warning", "Fix: .* --nproc_per_node 2"),
        ("small shm", 1, "shared memory", "FAILED", "64 MiB free.* Fix: .* --shm-size"),
        ("a file", 1, "output folder", "FAILED", "runs is a file. Fix: "),
        ("broken link", 1, "output folder", "FAILED", "runs is a link to nothing. Fix: "),
        ("own disks", 2, "output folder", "FAILED", "is not seen here. Fix: .* all nodes share"),
        ("no locks", 1, "locks", "warning", "Function not implemented.* Fix: "),
        ("locks that hold nothing", 2, "locks", "warning", "it got the lock. Fix: "),
        ("hang", 2, "collectives", "FAILED", "Not done after 3 seconds. Fix: .*NCCL_SOCKET_IFNAME"),
        ("one rank fails", 2, "collectives", "FAILED", "rank 1: RuntimeError: the link is down Fix: "),
        ("inexact", 1, "training", "FAILED", "a resumed run differs.* Fix: "),
    ],
)
def test_each_fault_gets_its_row_and_a_fix(tmp_path, fault, size, check, result, text):
    outcome = launch(size, doctor, tmp_path, fault, 10 if fault == "own disks" else 60)
    found = rows(outcome.log)
    assert found[check][0] == result and re.search(text, found[check][1]), outcome.log
    assert outcome.codes == [int(result == "FAILED")] * size and "Traceback" not in outcome.log
    assert [name for name, (own, _) in found.items() if own == "FAILED"] == [check] * (result == "FAILED")
    assert not list(tmp_path.rglob(".doctor*"))
