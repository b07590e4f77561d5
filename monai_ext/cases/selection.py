"""How every bundle picks the cases of a run from its table, and what it does about those that have problems."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.copies import Fingerprint
from monai_ext.cases.history import Record, Selecting, namesakes, other_contents
from monai_ext.cases.leaks import Relations
from monai_ext.cases.patients import patient_in_name
from monai_ext.cases.problems import LISTED_NAMES, Problem, list_problems, warn_of
from monai_ext.cases.splits import Split, fold_number, given_split, seeded_split
from monai_ext.cases.table import Case, Table
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.shared_work import map_shared
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger

logger = logging.getLogger(__name__)


class Selection:
    """The split of a table for a run of any task, without a leak.

    Call `split`, add to the table's problems what the task finds in those cases, and then call `accept`.

    Args:
        run: the bundle's run.
        table: its data set.
        plan: of the model that is resumed or evaluated.
        fingerprint: reads a case. It raises `DataError` if it cannot.
        digest: of a case's contents, for the plan's `sample_digests`. Without it, the task notes those itself.
        keys: by case, its name in `sample_digests`, if that is another.
        as_listed: turns such a key into the entry of the plan's `train_cases` and `validation_cases`.

    Attributes:
        new: the keys of the cases that only have the names of the model's.
        relations: among the cases, once any have been read.
        learned: the cases that the `init_weights`, or the evaluated model, were trained on, with their relatives.
    """

    def __init__(
        self,
        run: Selecting,
        table: Table,
        plan: Any,
        fingerprint: Callable[[Case], Fingerprint],
        digest: Callable[[Case], str] | None = None,
        keys: Mapping[str, str] | None = None,
        as_listed: Callable[[str], str] = str,
    ) -> None:
        self.run = run
        self.table = table
        self.record = None if plan is None else Record.of(plan)
        self.relations = Relations(table, {})
        self.learned: set[str] = set()
        self._fingerprint = fingerprint
        self._as_listed = as_listed
        faulty = {problem.case for problem in table.problems}
        self._readable = [case for case in table.cases if case.name not in faulty]
        self._keys = keys or {name: name for name in table.names}
        self._by_key = {self._keys[case.name]: case for case in self._readable}
        self._digest = lambda key: digest(self._by_key[key]) if digest else ""
        self._source = Record()
        self.new = namesakes(run, plan, list(self._by_key), self._digest) if digest else set()
        run.table = table
        run.patients = table.patients if len(set(table.patients.values())) > 1 else {}

    def _named_in(self, listed: Collection[str], others: Collection[str]) -> list[str]:
        """The cases that are on a list of a plan, apart from those whose keys are among the `others`."""
        entries = set(listed)
        return [name for name, key in self._keys.items() if self._as_listed(key) in entries and key not in others]

    def _sides_of(self, record: Record, others: Collection[str]) -> tuple[list[str], list[str]]:
        """The cases that a model was trained and validated on. If it lists only the latter, all others trained."""
        validated = self._named_in(record.validation_cases, others)
        if record.train_cases or not validated:
            return self._named_in(record.train_cases, others), validated
        held_out = set(validated)
        return [
            name for name in self.table.usable if name not in held_out and self._keys[name] not in others
        ], validated

    def _try_fingerprint(self, case: Case) -> Fingerprint | Problem:
        try:
            return self._fingerprint(case)
        except DataError as error:
            return Problem(case.name, str(error))

    def read(self, names: Collection[str] | None = None) -> Relations:
        """Take the fingerprints of these cases, by default of all. Those that cannot be read get problems."""
        prints = dict(self.relations.prints)
        cases = [case for case in self._readable if case.name not in prints and (names is None or case.name in names)]
        found = map_shared(self._try_fingerprint, cases, self.run.world, "Reading")
        for case, result in zip(cases, found, strict=True):
            if isinstance(result, Problem):
                self.table.problems.append(result)
            prints[case.name] = Fingerprint() if isinstance(result, Problem) else result
        if cases:
            self.relations = Relations(self.table, prints)
        return self.relations

    def _find_learned(self, record: Record, others: Collection[str]) -> None:
        digests = set(record.trained_digests)
        by_contents = [name for name, own in self.relations.prints.items() if not digests.isdisjoint(own.digests)]
        self.learned = self.relations.with_relatives([*self._sides_of(record, others)[0], *by_contents])

    def stored(self) -> Split | None:
        """The cases that the plan lists, if they are all there and the settings that choose them are as they were."""
        if self.record is None or not self.run.chooses_as_stored():
            return None
        train, validation = self._sides_of(self.record, self.new)
        if len(validation) < len(set(self.record.validation_cases)) or not (train or validation):
            return None
        return self._as_stored(Split(train, validation, "those that the run began with"))

    def _as_stored(self, split: Split) -> Split:
        """Mark a split that a run already has, and note what is wrong with it."""
        if tests := sorted(set(self.table.test).intersection(split.train + split.validation)):
            split = split.noting(f"This run began with the test cases {abbreviate(tests)}, and keeps them.")
        if self.relations.leaks(split):
            split = split.noting("This run began with one patient on two sides, so its scores are optimistic.")
        return split._replace(is_stored=True)

    def _chosen(self, split_file: PathLike | None, fold: int | None, trained: Collection[str] = ()) -> Split:
        given = given_split(self.table, split_file, fold)
        return given or seeded_split(self.table, fold, self.run.seed, self.read().groups(), trained)

    def split(
        self, split_file: PathLike | None = None, fold: int | str | None = None, given: Split | None = None
    ) -> Split:
        """The cases that train and validate, or those that an evaluation scores.

        Args:
            split_file: the setting.
            fold: the setting.
            given: a split that the task's own settings make, which is checked as any other.
        """
        split_file = settings.literal(split_file) or None
        fold = None if settings.literal(fold) in (None, "") else fold_number("fold", fold)
        if self.run.mode == "train":
            self.run.split = self._for_training(split_file, fold, given)
        else:
            self.run.split = self._for_evaluation(split_file, fold, given)._replace(train=[])
        return self.run.split

    def _for_training(self, split_file: PathLike | None, fold: Any, given: Split | None) -> Split:
        if split_file == "all":
            raise SettingError("split_file all is for evaluation, since training needs two sides. Use --fold all.")
        if split_file == "test":
            raise SettingError("split_file test scores a data set's labeled test cases; it is not for training.")
        if self.table.test:
            logger.info(
                "%d test case(s) are set aside. To score them, evaluate with --split_file test.", len(self.table.test)
            )
        if fold == "all":
            if split_file not in (None, "seeded"):
                raise SettingError("fold all trains on every case, so it takes no split_file. Leave one of them out.")
            watched = seeded_split(self.table, 0, self.run.seed).validation
            note = "With fold all, the validation cases are trained on too. Their scores say nothing of new data."
            given = Split(self.table.usable, watched, "fold all", notes=(note,))
        if self.record is not None:  # if these are not the run's cases, the checkpoint refuses them
            return (self.stored() or given or self._chosen(split_file, fold))._replace(is_stored=True)
        self.read()
        self._source = Record.of(self.run.source_plan)
        self._find_learned(self._source, other_contents(self.run, self._source, list(self._by_key), self._digest))
        split = given or self._chosen(split_file, fold, self._perhaps_learned())
        self.table.notes += self.relations.similar_across(split)
        return split._replace(problems=[*split.problems, *self.relations.leaks(split)])

    def _perhaps_learned(self) -> set[str]:
        """The `learned` cases, with those whose names or patients' names the source has, if that leaves any others."""

        def owner(key: str) -> str:
            identity = key.rpartition("/")[0] if self.table.splits_by_place else ""
            return patient_in_name(key) or identity or key

        owners = set(map(owner, self._source.train_cases))
        named = [name for name, key in self._keys.items() if owner(self._as_listed(key)) in owners]
        perhaps = self.learned | self.relations.with_relatives(named)
        return self.learned if perhaps.issuperset(self.table.usable) else perhaps

    def _for_evaluation(self, split_file: PathLike | None, fold: Any, given: Split | None) -> Split:
        table = self.table
        if "all" in (split_file, fold):
            return Split([], table.names, "all")
        record = self.record or Record()
        trained, validated = self._sides_of(record, self.new)
        if given is None and set(validated) <= set(trained):  # as with fold all, which holds nothing out
            validated = []
        if split_file == "test":
            if not table.test:
                raise SettingError("split_file test scores a data set's labeled test cases; this one has none.")
            given = Split([], table.test, "its test cases")
        elif given is None and (split_file or fold is not None):
            stored = self.stored() if split_file in (None, "seeded") and validated else None
            given = stored or self._chosen(split_file, fold)
        elif given is None and validated:
            self._mention_unscored(record, validated)
            given = Split([], validated, "those that the model was validated on")
        elif given is None and record == Record() and table.validation:
            given = Split([], table.validation, "the data set's own")
        if given is not None and set(given.validation) <= set(validated):
            return self._as_stored(given._replace(train=trained, notes=[]))
        names = given.validation if given else table.usable or table.names
        if record.trained_digests:
            self.read(set(names))
        self._find_learned(record, self.new)
        if given is not None:
            self.learned -= set(validated)
            return given
        left_out = [name for name in names if name in self.learned]
        if len(left_out) == len(names):
            raise DataError(
                f"The model was trained on all cases of {table.root}, or on their patients. Give other data, or "
                "--split_file test for its test cases. To score them all the same, use --split_file all."
            )
        if left_out:
            job_logger.warning(
                "These are not scored, since the model was trained on them or on their patients: %s. --split_file all "
                "scores every case.",
                abbreviate(left_out),
            )
        if record == Record():
            note = "The model does not list the cases that it was trained on. Make sure that none of these is one."
            return Split([], names, "all").noting(note)
        return Split([], [name for name in names if name not in self.learned], "all that the model was not trained on")

    def _mention_unscored(self, record: Record, validated: Sequence[str]) -> None:
        known = {*self._sides_of(record, self.new)[0], *validated}
        if unknown := [name for name in self.table.usable if name not in known]:
            job_logger.warning(
                "The model's own validation cases are scored, and not those that it has never seen: %s. To score "
                "these, list them in a split_file. --split_file all adds its training cases too.",
                abbreviate(unknown),
            )

    def _scored_though_learned(self, split: Split) -> list[Problem]:
        """A case that the split itself has on both sides, as with fold all, is not held out in the first place."""
        training = set(split.train)
        leaked = [name for name in split.validation if name in self.learned and name not in training]
        if self.run.mode == "train":
            text = (
                "It would validate, but init_weights were trained on it or on its patient. Give a split without it, "
                "leave fold unset, or train with --fold all."
            )
        else:
            text = "The model was trained on it or on its patient. To score it all the same, use --split_file all."
        return [Problem(name, text) for name in leaked]

    def accept(self, split: Split, unit: str = "cases") -> Split:
        """Stop with all the problems of the split's cases at once, or return it without those that are skipped."""
        run = self.run
        table = self.table
        run.split = split
        table.problems += [
            *split.problems,
            *self._scored_though_learned(split),
            *(() if split.is_stored else table.doubts),
        ]
        table.notes += [Problem(None, text) for text in split.notes]
        used = {None, *split.train, *split.validation}
        problems = [problem for problem in dict.fromkeys(table.problems) if problem.case in used]
        check_problems(table.root, problems, run.settings.get("skip_bad_cases"))
        if not run.checks_only:
            warn_of([note for note in table.notes if note.case in used])
        faulty = {problem.case for problem in problems}
        train = [name for name in split.train if name not in faulty]
        validation = [name for name in split.validation if name not in faulty]
        run.trained_digests = self._trained_digests(train)
        if unit:
            announce_split(run, table.root, len(train), len(validation), split.source, unit)
        return split._replace(train=train, validation=validation)

    def _trained_digests(self, train: Sequence[str]) -> list[str]:
        """For the plan: of all that this run and its sources have learned."""
        if self.record is not None:
            return list(self.record.trained_digests)
        prints = self.relations.prints
        own = {digest for name in (*train, *self.learned) if name in prints for digest in prints[name].digests}
        return sorted(own.union(self._source.trained_digests))


def check_problems(root: Path, problems: list[Problem], skip_bad_cases: bool | None) -> None:
    """Stop with all the problems at once, unless `skip_bad_cases` is set and leaving out their cases will do."""
    skippable = all(problem.case for problem in problems)
    if problems and not (skippable and skip_bad_cases):
        hint = "\nFix them, or leave those cases out with --skip_bad_cases true." if skippable else ""
        raise DataError(f"{root} has {len(problems)} problem(s):\n{list_problems(problems, LISTED_NAMES)}{hint}")
    if problems:
        job_logger.warning("Skipping these cases, as skip_bad_cases asks:\n%s", list_problems(problems))


def announce_split(run: Selecting, root: Path, train: int, validation: int, source: str, unit: str = "cases") -> None:
    """Log how many cases each side has, and stop if one that is needed has none."""
    training = run.mode == "train"
    counts = f"{validation} validation {unit} ({source})"
    if training:
        counts = f"{train} training and {counts}"
    if not validation or (training and not train):
        raise DataError(f"{root} gives {counts}. Each side needs at least one: add {unit} or change the split.")
    logger.info("%s: %s.", root, counts)
