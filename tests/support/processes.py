"""Real processes for tests. They are forked from a server that has imported MONAI once, which saves seconds each."""

import logging
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
CANNOT_SIMULATE = "This torch is too old for simulated GPUs."  # a process that says so skips its test

# The server's warm-up would start CUDA's driver, which a fork cannot use.
_context = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
multiprocessing.set_forkserver_preload(["monai_ext.workflow", "tests.support.preload"])


def skip_unless_simulated(log):
    if CANNOT_SIMULATE in log:
        pytest.skip(CANNOT_SIMULATE)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment():
    """For subprocesses that must import `tests` and stay on loopback."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **LOOPBACK, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def torchrun(*words):
    """Start the real launcher. Its output and its ranks' come together on `stdout`."""
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, words)]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def torchrun_two(*words):
    """Run two ranks on this node to their end, and return the exit code and the output."""
    agent = torchrun("--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *words)
    try:
        log = agent.communicate(timeout=600)[0]
    finally:
        agent.kill()
    skip_unless_simulated(log)
    return agent.returncode, log


def _main(function, args, kwargs, env, folder, rank, threads):
    os.setsid()
    os.environ.update(env)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    torch.set_num_threads(threads)
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    logging.basicConfig(level=logging.INFO, force=True)
    try:
        result = function(*args, **kwargs)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))


@dataclass
class Outcome:
    codes: list
    logs: list
    results: list

    @property
    def log(self):
        return "\n".join(self.logs)

    def ok(self):
        assert not any(self.codes), f"exit codes {self.codes}\n{self.log}"
        return self


class Job:
    """`size` ranks that each call `function`, with the environment that a launcher would give them."""

    def __init__(self, size, function, *args, threads=1, **kwargs):
        self._folder = tempfile.TemporaryDirectory()
        self.folder, self.processes = Path(self._folder.name), []
        group = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **LOOPBACK}
        for rank in range(size):
            env = {**group, "RANK": str(rank), "LOCAL_RANK": str(rank)} if size > 1 else {}
            process = _context.Process(target=_main, args=(function, args, kwargs, env, self.folder, rank, threads))
            process.start()
            self.processes.append(process)

    def logs(self):
        paths = [self.folder / f"{rank}.log" for rank in range(len(self.processes))]
        return [path.read_text() if path.exists() else "" for path in paths]

    def wait_for(self, text, seconds=120):
        deadline = time.monotonic() + seconds
        while text not in self.logs()[0]:
            if time.monotonic() > deadline or not self.processes[0].is_alive():
                raise AssertionError(f"{text!r} never came:\n{self.finish(0).log}")
            time.sleep(0.02)

    def finish(self, seconds=180):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        skip_unless_simulated("".join(self.logs()))
        assert not hung, "the job hangs:\n" + "\n".join(self.logs())
        paths = [self.folder / f"{rank}.result" for rank in range(len(self.processes))]
        results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]  # our own children's
        return Outcome([process.exitcode for process in self.processes], self.logs(), results)


def launch(size, function, *args, **kwargs):
    return Job(size, function, *args, **kwargs).finish()
