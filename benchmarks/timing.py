"""Timing that treats all contestants alike."""

import platform
import time
from pathlib import Path

import numpy as np
import torch


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    print(f"{cpu}, torch {torch.__version__}, {torch.get_num_threads()} thread(s)")


def interleaved(contestants, rounds, device="cpu", average=np.median):
    """Seconds per call of each function. They take turns, so that a busy moment of the machine hits them all."""
    times = {name: [] for name in contestants}
    for number in range(-1, rounds):  # the first round warms up
        for name, function in contestants.items():
            start = time.perf_counter()
            function()
            if torch.device(device).type != "cpu":
                torch.accelerator.synchronize()
            if number >= 0:
                times[name].append(time.perf_counter() - start)
    return {name: float(average(values)) for name, values in times.items()}


def _status_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def extra_memory(function):
    """How many MB the process's resident memory rises during the call, at its peak (Linux with glibc)."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mb("VmRSS")
    function()
    return _status_mb("VmHWM") - before
