"""Which devices a process computes on."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from monai_ext.errors import SettingError
from monai_ext.utils import launcher, settings

DeviceSpec = int | str | torch.device | Sequence[int | str | torch.device] | None
CPU = torch.device("cpu")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """What the choice of devices depends on; plain data, so that the choice can be tested without a GPU."""

    gpus: int
    mps: bool = False
    local_rank: int = 0
    shares_gpus: bool = True

    @classmethod
    def detect(cls) -> Machine:
        local_rank = launcher.local_rank()
        if local_rank is None:  # a script that starts its own processes says it with torch.cuda.set_device
            local_rank = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return cls(torch.cuda.device_count(), torch.backends.mps.is_available(), local_rank, launcher.is_torchrun())


def _devices_for_ids(ids: Sequence[int], machine: Machine) -> list[torch.device]:
    ids = [settings.integer("A GPU id", gpu, 0) for gpu in ids]
    if not ids or len(set(ids)) < len(ids):
        raise SettingError(f"GPU ids must be one or more different numbers, got {ids}.")
    if machine.gpus == 0:
        logger.warning("GPU ids %s were asked for, but there is no GPU: using the CPU.", ids)
        return [CPU]
    if max(ids) >= machine.gpus:
        present = list(range(min(len(ids), machine.gpus)))
        logger.warning("GPU ids %s were asked for, but there are %d GPUs: using %s.", ids, machine.gpus, present)
        ids = present
    return [torch.device("cuda", gpu) for gpu in ids]


def get_device_list(n_gpu: int | Sequence[int]) -> list[torch.device]:
    """Turn a GPU id, or a list of ids, into devices.

    If an id does not exist, as many devices are taken from 0 up, and that is logged. With no GPU it gives the CPU.

    Args:
        n_gpu: the id or ids, from 0; not a count.
    """
    return _devices_for_ids(n_gpu if isinstance(n_gpu, Sequence) else [n_gpu], Machine.detect())


def _parse(item: int | str | torch.device, machine: Machine) -> torch.device:
    try:
        device = torch.device("cuda", item) if isinstance(item, int) else torch.device(item)
    except (RuntimeError, TypeError) as error:
        raise SettingError(f"device must be like 'cpu', 'cuda:0', 'mps' or a GPU id, got {item!r}.") from error
    if device.type == "cuda" and (device.index or 0) >= machine.gpus:
        raise SettingError(
            f"device is {device}, but torch sees {machine.gpus} GPUs. Leave it unset to have one chosen."
        )
    if device.type == "mps" and not machine.mps:
        raise SettingError("device is mps, which this machine lacks. Leave it unset to have one chosen.")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def choose_devices(device: DeviceSpec, distributed: bool, machine: Machine | None = None) -> list[torch.device]:
    """Resolve a `device` argument to the devices of this process.

    In a distributed run `cuda` and `cuda:0`, which single-GPU configs name, mean the rank's own GPU.
    """
    machine = machine or Machine.detect()
    device = settings.literal(device)
    if device is None:
        device = "cuda" if machine.gpus else "mps" if machine.mps and not distributed else "cpu"
    items = list(device) if isinstance(device, Sequence) and not isinstance(device, str) else [device]
    if distributed and len(items) > 1:
        raise SettingError(
            f"device lists {len(items)} devices, but each process of a distributed run takes one. Leave device unset "
            "and give torchrun --nproc_per_node; choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if len(ids := [item for item in items if isinstance(item, int)]) == len(items):
        devices = _devices_for_ids(ids, machine)
    else:
        devices = [_parse(item, machine) for item in items]
    if len({device.type for device in devices}) > 1:
        raise SettingError(f"device mixes kinds of device: {items}. List GPUs only.")
    # A rank that sees one GPU may have been given it by the scheduler; torchrun's ranks all see the same ones.
    if distributed and devices[0] == torch.device("cuda", 0) and (machine.gpus > 1 or machine.shares_gpus):
        if machine.local_rank >= machine.gpus:
            raise SettingError(
                f"Local rank {machine.local_rank} has no GPU: there are {machine.gpus}. "
                "Lower --nproc_per_node, or set device to 'cpu'."
            )
        return [torch.device("cuda", machine.local_rank)]
    return devices


@contextlib.contextmanager
def tuning_cudnn() -> Iterator[None]:
    """For inputs of one shape: has cuDNN time its kernels and take the fastest, unless determinism is asked for."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = before or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before
