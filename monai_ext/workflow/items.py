"""The items of a bundle's run, and their loader."""

from __future__ import annotations

from typing import Any

from monai_ext.data import KeyedLoader
from monai_ext.models.plan import StoredPlan
from monai_ext.utils.settings import choice
from monai_ext.workflow.run import Run


def make_items(run: Run, plan: StoredPlan, kind: str, **options: Any) -> Any:
    """The items of a `run`, as its `plan` prepares them.

    The `kind` is "train", "validation", or "inputs" for inference. The `options` go to the task's class for those.
    """
    return run.task.items[choice("kind", kind, run.task.items)](run, plan, **options)


def make_loader(run: Run, dataset: Any, training: bool = False, **options: Any) -> KeyedLoader:
    """A `KeyedLoader` by the run's settings.

    Args:
        run: the bundle's run.
        dataset: what it loads.
        training: it serves the trainer. Otherwise it has one case in a batch and, for validation, one worker at most.
        options: for `KeyedLoader`, in place of those.
    """
    workers = run.settings["num_workers"]
    usual: dict[str, Any] = {"num_workers": workers if training or run.mode == "inference" else min(workers, 1)}
    if training:
        usual |= {"batch_size": run.batch_size, "seed": run.seed, "drop_last": True}
        usual["pin_memory"] = run.device.type == "cuda"
    return KeyedLoader(dataset, **{**usual, **options})
