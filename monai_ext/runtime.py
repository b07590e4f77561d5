"""The process's place in a job: its devices, the launcher's process group, and collectives over it."""

from __future__ import annotations

import atexit
import datetime
import functools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_ext.errors import MonaiExtError, SettingError
from monai_ext.seeding import seed_globals
from monai_ext.utils import failures, launcher, logs, settings
from monai_ext.utils.devices import DeviceSpec, choose_devices

T = TypeVar("T")
DEFAULT_TIMEOUT = 1800.0
_GLOO_SETTLING_SECONDS = 0.2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class World:
    """The processes that work together. Each method is a collective: all ranks must call it, in the same order.

    Python values travel over gloo even when tensors use NCCL, so that agreeing on a flag never waits for a GPU.
    """

    rank: int = 0
    size: int = 1
    host_group: Any = None
    timeout: float = DEFAULT_TIMEOUT

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add up each value over the ranks."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Like `gather` on rank 0, without the memory for it elsewhere: other ranks get an empty list."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(value, values, dst=0, group=self.host_group)
        return values or []

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        self._in_place(functools.partial(dist.broadcast, src=0), tensors)

    def sum_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite each tensor with its sum over the ranks."""
        self._in_place(dist.all_reduce, tensors)

    def _in_place(self, collective: Callable[..., Any], tensors: Iterable[torch.Tensor]) -> None:
        """NCCL takes only contiguous tensors on a GPU. So others go as a copy, or over gloo."""
        for tensor in tensors if self.size > 1 else ():
            packed = tensor.detach() if tensor.is_sparse else tensor.detach().contiguous()
            collective(packed, group=self.host_group if tensor.is_cpu else None)
            if not tensor.is_sparse and not tensor.is_contiguous():
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
                tensor.detach()[once].copy_(packed[once])

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give every rank its result, or end every rank with its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except MonaiExtError as error:
                self.broadcast(error)
                raise
        outcome = self.broadcast(outcome)
        if isinstance(outcome, MonaiExtError):
            raise outcome
        return outcome


SOLO = World()
_joined: dict[Any, World] = {}


def launched_size() -> int:
    """The number of processes in the job: the process group's if there is one, else the launcher's."""
    return dist.get_world_size() if _has_group() else int(os.environ.get("WORLD_SIZE", 1))


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_world(timeout: float = DEFAULT_TIMEOUT) -> World:
    """The world of the present process group, or a world of one. The first call for a group is a collective."""
    if not _has_group():
        return SOLO
    group = dist.group.WORLD
    if group not in _joined:
        patience = datetime.timedelta(seconds=timeout)
        host_group = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=patience)
        _joined.clear()
        _joined[group] = World(dist.get_rank(), dist.get_world_size(), host_group, timeout)
        launcher.sync_ignite()  # or Ignite's first get_rank() is a collective, and hangs if one rank calls it alone
        if dist.get_rank() > 0:
            logs.leave_progress_to_first_rank()
        if dist.get_world_size() > 1:
            failures.report_errors(dist.get_rank(), dist.get_world_size())
    return _joined[group]


def _fresh_store(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> dist.Store:
    """Agree on a key prefix that no earlier attempt has used.

    torchrun keeps its store when it restarts the workers, so they would read the dead workers' addresses from it.
    The restart count cannot serve as the prefix, because it differs between nodes.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"monai_ext/hello/{rank}", token)
        prefix = store.get(f"monai_ext/reply/{token}").decode()
        store.set(f"{prefix}/ready/{rank}", "")
        return dist.PrefixStore(prefix, store)
    deadline = datetime.datetime.now() + timeout
    waiting = set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"{token}/ready/{other}"])}:
        if datetime.datetime.now() > deadline:
            raise SettingError(f"Ranks {sorted(waiting)} did not join within {timeout}. See their nodes' logs.")
        for other in waiting:
            store.set(f"monai_ext/reply/{store.get(f'monai_ext/hello/{other}').decode()}", token)
        time.sleep(0.02)
    return dist.PrefixStore(token, store)


def open_store(timeout: datetime.timedelta) -> tuple[dist.Store, int, int]:
    """Meet the launcher's other ranks. Returns an empty store that they share, this rank, and their number."""
    missing = [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise SettingError(
            f"A distributed run needs a launcher, but {', '.join(missing)} is not set. "
            "Start it with `torchrun --standalone --nproc_per_node N ...`, or leave `distributed` unset."
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return _fresh_store(store, rank, size, timeout), rank, size


def _join_group(device: torch.device, seconds: float) -> None:
    failures.follow_launcher()
    timeout = datetime.timedelta(seconds=seconds)
    store, rank, size = open_store(timeout)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(leave)


def leave() -> None:
    """Leave the process group, if there is one. A group that we joined is left at exit anyway."""
    if _has_group():
        dist.destroy_process_group()
        _joined.clear()
        launcher.sync_ignite()
        # DDP keeps gloo's threads alive. One that frees its last tensor while Python shuts down aborts the process.
        time.sleep(_GLOO_SETTLING_SECONDS)


@functools.cache
def _suggest_torchrun(gpus: int) -> None:
    logger.warning(
        "This run uses one of %d GPUs. To use them all, put `torchrun --standalone --nproc_per_node %d` in place of "
        "`python`. To keep to one without this message, set CUDA_VISIBLE_DEVICES.",
        *(gpus, gpus),
    )


class Runtime:
    """Picks this process's devices, joins the launcher's process group and seeds the global generators.

    Building it again is harmless, and a process group that already exists is used as it is.

    Args:
        device: nothing (CUDA, else MPS, else the CPU), one device, or a list of ids, strings or devices.
        distributed: nothing (follow the launcher), true or false.
        seed: the same on every rank; None leaves the generators alone.
        timeout: seconds that a rank waits for the others before it gives up.
        deterministic: ask torch for deterministic kernels, which exact resume on a GPU needs. False lets cuDNN time
            its kernels and take the fastest. None leaves torch's settings alone.

    Attributes:
        devices: several mean DataParallel.
        device: the first of them.
        world: the ranks, and collectives over them.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        distributed: bool | None = None,
        seed: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        deterministic: bool | None = None,
    ) -> None:
        if settings.literal(distributed) is None:
            self.distributed = launched_size() > 1
        else:
            self.distributed = settings.flag("distributed", distributed)
            if not self.distributed and launched_size() > 1:
                logger.warning(
                    "distributed is false in a job of %d processes: each works alone, on all the data.", launched_size()
                )
        self.devices = choose_devices(device, self.distributed)
        self.device = self.devices[0]
        if settings.literal(deterministic) is not None:
            deterministic = settings.flag("deterministic", deterministic)
            torch.backends.cudnn.benchmark = not deterministic
        if deterministic is True:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.backends.cudnn.deterministic = True
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        timeout = settings.positive("timeout", timeout)
        if self.distributed and not _has_group():
            _join_group(self.device, timeout)
        self.world = current_world(timeout) if self.distributed else SOLO
        if seed is not None:
            seed_globals(settings.integer("seed", seed, 0) % 2**63, self.device)

    def mention_idle_gpus(self) -> None:
        """Say how to use all GPUs, once, if this process works alone on the first of several."""
        is_alone = launched_size() == 1 and self.devices == [torch.device("cuda", 0)]
        if is_alone and torch.cuda.device_count() > 1:
            _suggest_torchrun(torch.cuda.device_count())
