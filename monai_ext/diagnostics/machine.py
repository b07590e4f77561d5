"""Checks of what each rank runs on."""

from __future__ import annotations

import math
import os
import platform
import shutil
import socket
from pathlib import Path

import ignite
import monai
import torch

from monai_ext import __version__
from monai_ext.data import KeyedLoader
from monai_ext.diagnostics.findings import FAILED, OK, SKIPPED, WARNING, Finding
from monai_ext.diagnostics.site import Site
from monai_ext.utils import launcher
from monai_ext.utils.devices import choose_devices
from monai_ext.utils.memory import GB, host_bytes

_SHARED_MEMORY = Path("/dev/shm")
_WORKERS = 4  # the bundles' default with CUDA
_LARGE_BATCH_BYTES = [240 * 2**20, 16 * 2**20]  # the images and labels of a plan for 24 GB, with four channels
_SENT_VALUES = 2**22
_BATCHES_PER_WORKER = 2
PINNED_MEMORY_FIX = "Train with fewer --num_workers or a lower --gpu_memory, or ask for more main memory."
SHARED_MEMORY_FIX = "Start the container with --shm-size 8g or --ipc host, or train with --num_workers 0."


def check_versions(site: Site) -> Finding:
    text = (
        f"monai_ext {__version__}, MONAI {monai.__version__}, Ignite {ignite.__version__}, "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )
    if torch.version.cuda:
        text += f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        if torch.distributed.is_nccl_available():
            text += ", NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    if len(set(site.board.exchange("own versions", text))) > 1:
        return Finding(FAILED, text, "Give every node the same environment.")
    return Finding(OK, text)


def check_launcher(site: Site) -> Finding:
    size = site.board.size
    tasks = launcher.srun_tasks()
    if size == 1 and tasks > 1:
        return Finding(
            FAILED,
            f"srun started {tasks} tasks that know nothing of each other, and each would train alone.",
            "Start one task on each node, and in it torchrun: srun --ntasks-per-node 1 torchrun ...",
        )
    nodes = len(set(site.board.exchange("host", socket.gethostname())))
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return Finding(OK, f"processes: {size}, nodes: {nodes}{job}")


def _hidden_gpus() -> Finding:
    found = "There is an NVIDIA driver, but torch sees no GPU, and would train on the CPU."
    if torch.version.cuda is None:
        return Finding(WARNING, found, "This torch is built for CPUs only. Install a build with CUDA.")
    fix = "Ask the scheduler for a GPU, check CUDA_VISIBLE_DEVICES, and see that the driver supports CUDA"
    return Finding(WARNING, found, f"{fix} {torch.version.cuda}.")


def check_device(site: Site) -> Finding:
    device = choose_devices(site.wanted, site.board.size > 1)[0]
    site.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    square = torch.ones(64, 64, device=device)
    if (square @ square).mean().item() != 64:
        return Finding(FAILED, f"{device} multiplies matrices wrongly.", "Have the device and its driver looked at.")
    if device.type != "cuda":
        is_missed = site.wanted is None and device.type == "cpu" and shutil.which("nvidia-smi")
        return _hidden_gpus() if is_missed else Finding(OK, str(device))
    gpu = torch.cuda.get_device_properties(device)
    free, total = torch.cuda.mem_get_info(device)
    text = f"{device}, {gpu.name}, {free / 2**30:.0f} of {total / 2**30:.0f} GiB free"
    if site.board.size == 1 and (count := torch.cuda.device_count()) > 1:
        fix = f"To use them all, start doctor and training with: torchrun --standalone --nproc_per_node {count} -m ..."
        return Finding(WARNING, f"{text}. It is one of {count} GPUs.", fix)
    if free < total / 2:
        return Finding(WARNING, text, "Another program holds this GPU. Stop it, or set CUDA_VISIBLE_DEVICES.")
    return Finding(OK, text)


def check_cores(site: Site) -> Finding:
    cores = launcher.usable_cores()
    ranks = launcher.local_size()
    workers = _WORKERS if site.device.type == "cuda" else 0
    needed = ranks * (1 + workers)
    text = f"{cores}, and this node's ranks and their loader workers need {needed}"
    if cores >= needed:
        return Finding(OK, text)
    return Finding(
        WARNING,
        text,
        f"Ask for {needed}, or training is slow. Under SLURM, give --cpus-per-task to both sbatch and srun.",
    )


def _batch_bytes(site: Site) -> list[int]:
    return _LARGE_BATCH_BYTES if site.step is None else site.step.batch_bytes


def _batches_in_flight() -> int:
    """On this node."""
    return launcher.local_size() * _WORKERS * _BATCHES_PER_WORKER


def check_pinned_memory(site: Site) -> Finding:
    """Batches wait in it for the GPU. Torch rounds each block up to a power of two, and none can be swapped out."""
    if site.device.type != "cuda":
        return Finding(SKIPPED, "only CUDA uses it")
    blocks = [2 ** math.ceil(math.log2(size)) for size in _batch_bytes(site)]
    needed = (_batches_in_flight() + launcher.local_size()) * sum(blocks)  # each rank also has one in use
    total = host_bytes() or math.inf
    text = f"this node's batches take about {needed / GB:.1f} of its {total / GB:.0f} GiB"
    if needed > total / 2:
        return Finding(FAILED, text, PINNED_MEMORY_FIX)
    torch.empty(max(blocks), dtype=torch.uint8).pin_memory()  # which raises if the driver refuses
    return Finding(OK, text)


def check_shared_memory(site: Site) -> Finding:
    """Loader workers hand over their batches through it."""
    text = "a loader worker hands over a batch"
    if _SHARED_MEMORY.is_dir():
        free = shutil.disk_usage(_SHARED_MEMORY).free
        needed = _batches_in_flight() * sum(_batch_bytes(site))
        if free < needed:
            text = f"{_SHARED_MEMORY} has {free >> 20} MiB free, and loader workers need about {needed >> 20}"
            text += " for this plan." if site.step else " for a large plan. Give DATA to check for your own."
            return Finding(FAILED if site.device.type == "cuda" else WARNING, text, SHARED_MEMORY_FIX)
        text += f"; {free / 2**30:.1f} GiB free"
    sent = torch.arange(_SENT_VALUES, dtype=torch.float32)
    (batch,) = KeyedLoader([sent] * site.board.size, site.board.size, num_workers=1, persistent_workers=False)
    if not torch.equal(batch[0], sent):
        return Finding(FAILED, "A batch changed on its way from a loader worker.", SHARED_MEMORY_FIX)
    return Finding(OK, text)
