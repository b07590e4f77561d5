"""Where the checkpoints of an nnU-Net v2 model lie."""

from __future__ import annotations

from pathlib import Path

from monai_ext.errors import DataError, abbreviate

FINAL_CHECKPOINT = "checkpoint_final.pth"
PLANS_FILE = "plans.json"


def is_nnunet(weights: Path) -> bool:
    """Whether a file lies in a fold of the folder that an nnU-Net trainer has written."""
    fold = weights.absolute().parent
    return fold.name.startswith("fold_") and (fold.parent / PLANS_FILE).is_file()


def nnunet_folds(path: Path) -> list[Path]:
    """The folds that `path` stands for: one fold, those of a trainer's folder, or those of a data set's only trainer.

    As in nnU-Net, `fold_all` is taken only where there is no other.
    """
    if is_nnunet(path / FINAL_CHECKPOINT):
        return [path]
    trainers = [path] if (path / PLANS_FILE).is_file() else sorted(f.parent for f in path.glob(f"*/{PLANS_FILE}"))
    if len(trainers) > 1:
        raise DataError(f"{path} holds several models: {abbreviate([one.name for one in trainers])}. Give one of them.")
    folds = [fold for trainer in trainers for fold in sorted(trainer.glob("fold_*")) if any(fold.glob("*.pth"))]
    return [fold for fold in folds if fold.name != "fold_all"] or folds
