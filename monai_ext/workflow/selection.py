"""How every bundle picks the cases of a run, and what it does about those that have problems."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from monai_ext.cases.folders import CLEAN_FOLDERS, LOW_FOLDERS, VALIDATION_FOLDERS, first_folder
from monai_ext.cases.problems import LISTED_NAMES, Problem, list_problems
from monai_ext.cases.splits import Grouping, Split, choose_split, patient_pseudonyms, recall_split
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold, existing_path, visible
from monai_ext.workflow.run import Run

_SAMPLED_CASES = 32

logger = logging.getLogger(__name__)


def paired_folders(dataset_dir: PathLike | None, low_quality_dir: PathLike | None) -> tuple[Path, Path, Path | None]:
    """The data set's root, the folder of its clean data, and that of the low-quality data if there is one."""
    root = existing_path("dataset_dir", dataset_dir)
    clean = first_folder(root, CLEAN_FOLDERS)
    if settings.literal(low_quality_dir) is not None:
        return root, clean or root, existing_path("low_quality_dir", low_quality_dir)
    for inner in visible(root) if clean is None and root.is_dir() else ():
        if first_folder(inner, CLEAN_FOLDERS) and first_folder(inner, LOW_FOLDERS):
            raise DataError(
                f"{root} has pairs in its subfolders, such as {inner}. Give one of them as dataset_dir: the training "
                "pairs to train.json, and any others to evaluate.json."
            )
    low = clean and first_folder(root, LOW_FOLDERS)
    if clean and not low:
        logger.info("Degrading the clean data in %s. For pairs, give low_quality_dir.", clean)
    return root, clean or root, low


def in_validation_folder(path: Path, root: Path) -> bool:
    """Whether the data set itself sets this file aside, by the name of a folder between `root` and it."""
    return any(casefold(part) in VALIDATION_FOLDERS for part in path.relative_to(root).parts[:-1])


def pixel_digest(image: torch.Tensor) -> str:
    """The same for the same pixels, whatever file they came from."""
    return hashlib.blake2b(image.numpy().tobytes(), digest_size=8).hexdigest()


def namesakes(run: Run, plan: Any, names: Sequence[str], digest: Callable[[str], str]) -> set[str]:
    """Those of `names` that the model knows, but with other contents. In training, a sample is noted for that.

    Args:
        run: the bundle's run.
        plan: the model's. Cases outside its sample are judged as most of the sample is.
        names: of the data set's cases.
        digest: of a case's contents, by its name.
    """

    def try_digest(name: str) -> str:
        try:
            return digest(name)
        except DataError:  # reported if the case is used
            return ""

    is_training = run.mode == "train"
    if plan is None and not is_training:
        return set()
    sample = names[:: len(names) // _SAMPLED_CASES + 1] if is_training else sorted(plan.sample_digests.keys() & names)
    digests = {k: v for k, v in zip(sample, map_shared(try_digest, sample, run.world, "Sampling"), strict=True) if v}
    if is_training:
        run.sample_digests = digests
        return set()
    others = {name for name, found in digests.items() if found != plan.sample_digests[name]}
    if others:
        job_logger.warning(
            "Cases such as %s have other contents than the model's cases of those names, so they count as new.",
            abbreviate(sorted(others)),
        )
    return others | (set(names) - set(digests) if 2 * len(others) > len(digests) else set())


def _is_split_of(plan: Any, split: Split) -> bool:
    return set(plan.train_cases) <= set(split.train) and set(plan.validation_cases) <= set(split.validation)


def _as_it_began(plan: Any, ungrouped: Callable[[], Split]) -> Split | None:
    """A run of a release that knew neither folds nor patients goes on with the split that it had."""
    with contextlib.suppress(SettingError):
        if _is_split_of(plan, split := ungrouped()):
            return split._replace(notes=("This run began without the data set's folds and patients, and goes on so.",))
    return None


def split_for(
    run: Run,
    root: Path,
    names: Sequence[str],
    split_file: PathLike | None,
    fold: int | str | None,
    plan: Any = None,
    own: Sequence[str] = (),
    new: Collection[str] = (),
    grouping: Grouping | None = None,
) -> Split:
    """The cases of a run, for every task: `choose_split` for training, and `recall_split` for evaluation.

    Args:
        run: the bundle's run.
        root: the data set's folder.
        names: of all its cases.
        split_file: the setting.
        fold: the setting.
        plan: the model's, if it has the names of its `train_cases` and `validation_cases`.
        own: the cases that the data set itself sets aside.
        new: the `namesakes`.
        grouping: the data set's folds and patients.
    """
    run.patients = patient_pseudonyms(grouping.patients) if grouping else {}
    if run.mode == "train" and split_file == "all":
        raise SettingError("split_file all is for evaluation, since training needs two sides. Use --fold all.")
    if run.mode == "train":
        split = choose_split(root, names, split_file, fold, run.seed, own, grouping)
        if plan and grouping and any(grouping) and not _is_split_of(plan, split):
            split = _as_it_began(plan, lambda: choose_split(root, names, split_file, fold, run.seed, own)) or split
    elif plan is None and own and not settings.literal(split_file) and settings.literal(fold) is None:
        split = Split([], list(own), "the data set's own")
    else:
        sides = (plan.train_cases, plan.validation_cases) if plan else ((), ())
        trained, validated = ([name for name in side if name not in new] for side in sides)
        may_differ = validated and fold is not None and split_file != "all" and grouping and any(grouping)
        if may_differ and _as_it_began(plan, lambda: choose_split(root, names, split_file, fold, run.seed)):
            grouping = None
        split = recall_split(root, names, split_file, fold, run.seed, trained, validated, grouping)
    for note in split.notes:
        job_logger.warning(note)
    return split


def check_problems(root: Path, problems: list[Problem], skip_bad_cases: bool | None) -> None:
    """Stop with all the problems at once, unless `skip_bad_cases` is set and leaving out their cases will do."""
    skippable = all(problem.case for problem in problems)
    if problems and not (skippable and skip_bad_cases):
        hint = "\nFix them, or leave those cases out with --skip_bad_cases true." if skippable else ""
        raise DataError(f"{root} has {len(problems)} problem(s):\n{list_problems(problems, LISTED_NAMES)}{hint}")
    if problems:
        job_logger.warning("Skipping these cases, as skip_bad_cases asks:\n%s", list_problems(problems))


def announce_split(run: Run, root: Path, train: int, validation: int, source: str, unit: str = "cases") -> None:
    """Log how many cases each side has, and stop if one that is needed has none."""
    training = run.mode == "train"
    counts = f"{validation} validation {unit} ({source})"
    if training:
        counts = f"{train} training and {counts}"
    if not validation or (training and not train):
        raise DataError(f"{root} gives {counts}. Each side needs at least one: add {unit} or change the split.")
    logger.info("%s: %s.", root, counts)
