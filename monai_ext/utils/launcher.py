"""What `torchrun` and SLURM tell a process through its environment."""

from __future__ import annotations

import os

import ignite.distributed as idist


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def srun_tasks() -> int:
    """How many processes `srun` started for this job step; 1 outside of one."""
    return _number("SLURM_STEP_NUM_TASKS") or 1


def local_size() -> int:
    """How many ranks the launcher started on this node."""
    return _number("LOCAL_WORLD_SIZE") or 1


def usable_cores() -> int:
    """The CPU cores that this process may run on, which under a scheduler are fewer than the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_rank() -> int | None:
    """This process's number on its node, if a launcher gave it one."""
    stated = _number("LOCAL_RANK")
    task = _number("SLURM_LOCALID")
    if stated is None:
        return task if srun_tasks() > 1 else None
    nodes_are_alike = _number("WORLD_SIZE") == local_size() * (_number("GROUP_WORLD_SIZE") or 0)
    if stated == task and nodes_are_alike:  # a metric that was built before us may have let Ignite overwrite it
        return (_number("RANK") or 0) % local_size()
    return stated


def sync_ignite() -> None:
    """Tell Ignite of the present process group, without letting it look at SLURM.

    In a SLURM job it copies SLURM_LOCALID over LOCAL_RANK. All of a node's `torchrun` ranks share that number, and an
    `salloc` shell has none.
    """
    if (rank := local_rank()) is not None:
        os.environ["LOCAL_RANK"] = str(rank)
    job = os.environ.pop("SLURM_JOB_ID", None)
    try:
        idist.sync()
    finally:
        if job is not None:
            os.environ["SLURM_JOB_ID"] = job
