"""A task, and how one is made: by narrowing a cohort's visits, or from a table of labels."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from mpvaa_jax.errors import warn
from mpvaa_jax.readers.queries import check_times, warn_of_instants
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records.follow_up import followed_until
from mpvaa_jax.tasks.cases import BEFORE_DEATH, find_cases, warn_of_lost_rows
from mpvaa_jax.tasks.kinds import kind_of
from mpvaa_jax.tasks.kinds.base import Examples, Kind, Split
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.label_table import LabelTable, read_labels
from mpvaa_jax.tasks.probes.search import Vectors
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.views.cuts import (
    Cuts,
    at_visits,
    cuts_at,
    has_code,
    hindsight_cuts,
    is_after_death,
    next_visits,
    patients_of,
    with_nested_visits,
)

NO_VISITS = "it needs visits, and the records have none"
FEWEST_TEST_CASES = 10
_FEWEST_CASES = {"test": FEWEST_TEST_CASES, "validation": 1, "train": 1}


class Unsupported(Exception):
    """The cohort cannot support a task. The message says why."""


@dataclass(frozen=True, eq=False)
class Task:
    """A question, and the cases that it is asked of. A case is one patient's history up to a cut.

    Attributes:
        name: What metrics.json calls it.
        question: What is asked, in words for the report.
        kind: Its kind of label, which decides how it is scored.
        cuts: Where each case's history ends.
        part: Whether each case is for "train", "validation" or "test", [cases].
        truth: Each case's label, as the kind lays it out.
        history: What each patient's own past says, for the `history` floor, [cases, ...].
        flow: How many cases are left after each rule.
    """

    name: str
    question: str
    kind: Kind
    cuts: Cuts
    part: Shaped[np.ndarray, " cases"]
    truth: Any
    history: Any
    flow: dict[str, int]

    def rows(self, part: str) -> Int[np.ndarray, " rows"]:
        """Finds the cases of one part of the split."""
        return np.flatnonzero(self.part == part)

    def truth_of(self, part: str) -> Any:
        """Gives the labels of one part of the split."""
        return self.truth[self.rows(part)]

    def split(self, vectors: Vectors) -> Split:
        """Divides a vector for each case among the parts of the split."""
        return Split(*(Examples(vectors[self.rows(part)], self.truth_of(part)) for part in Split._fields))

    def check_enough(self) -> None:
        """Raises Unsupported if any part of the split has too few cases."""
        for part, fewest in _FEWEST_CASES.items():
            shortage = self.kind.shortage(self.truth_of(part), fewest, part)
            if shortage:
                raise Unsupported(shortage)


class Candidates:
    """The cuts that may become a task's cases, narrowed one rule at a time. `flow` counts what each rule left."""

    def __init__(self, study: Study, cuts: Cuts, flow: dict[str, int]) -> None:
        self._study = study
        self.cuts = cuts
        self.flow = flow

    @classmethod
    def at_discharges(cls, study: Study) -> "Candidates":
        """Starts from every visit that has ended, or if the run needs codes, from those that have one by then."""
        if study.needs_codes:
            return cls._at_coded_discharges(study)
        visits = study.cohort.visits
        candidates = cls(study, Cuts(np.arange(len(visits)), visits.end.to_numpy()), {"visits": len(visits)})
        candidates.keep("that have ended", ~study.cohort.open)
        candidates._keep_living()
        return candidates

    @classmethod
    def _at_coded_discharges(cls, study: Study) -> "Candidates":
        cuts = at_visits(study.cohort)
        candidates = cls(study, cuts, {"visits with a code": len(cuts)})
        candidates.keep("with a code known by discharge", has_code(study.cohort, cuts))
        candidates._keep_living()
        return candidates

    @classmethod
    def with_next_visit(cls, study: Study) -> "Candidates":
        """Starts from the end of every visit that another follows."""
        if not len(study.cohort.visits):
            raise Unsupported(NO_VISITS)
        if not len(study.cohort.codes):
            raise Unsupported("it needs codes, and the records have none")
        candidates = cls._at_coded_discharges(study)
        candidates.keep("with a next visit", candidates.next_visit >= 0)
        candidates.keep(
            "whose next visit had not begun by discharge", ~candidates._holds_some_of(candidates.next_visit)
        )
        candidates.keep_followed(
            "followed until the next visit", study.cohort.visits.start.to_numpy()[candidates.next_visit]
        )
        return candidates

    def _holds_some_of(self, visit: Int[np.ndarray, " cases"]) -> Bool[np.ndarray, " cases"]:
        """Says whether any event of a later visit is in each case's history, as when two visits overlap."""
        stream = self._study.encoded.stream
        return self._study.first_event_of_visit[visit] < stream.stops(self.patient, self.cuts.time, self.cuts.visit)

    def keep(self, rule: str, passes: Bool[np.ndarray, " cases"]) -> None:
        """Drops the cases that fail a rule, and notes how many are left."""
        self.cuts = self.cuts[passes]
        self.flow[rule] = len(self.cuts)

    def keep_followed(self, rule: str, until: Float[np.ndarray, " cases"]) -> None:
        """Drops the cases whose patient was not followed from the cut until a time, and lists the rule if any is."""
        is_followed = followed_until(self._study.cohort, self.patient, self.cuts.time) >= until
        if not is_followed.all():
            self.keep(rule, is_followed)

    def _keep_living(self) -> None:
        is_living = ~is_after_death(self._study.cohort, self.cuts)
        if not is_living.all():
            self.keep(BEFORE_DEATH, is_living)

    def thin(self) -> Bool[np.ndarray, " cases"]:
        """Keeps a random few of each patient's cases, if their histories hold over `eval.history_events` in all.

        The floors describe each case's whole history, so their memory grows with the square of a patient's visits.
        The draw depends on the cuts alone, so tasks share their cases, and it is blind to the labels.
        """
        stream = self._study.encoded.stream
        config = self._study.config
        events = stream.stops(self.patient, self.cuts.time, self.cuts.visit) - stream.first[self.patient]
        if events.sum() <= config.eval.history_events:
            return np.ones(len(events), bool)
        cuts = pd.DataFrame({"patient": self.patient, "visit": self.cuts.visit, "time": self.cuts.time})
        turn = pd.util.hash_pandas_object(cuts, index=False).groupby(self.patient).rank(method="first").to_numpy(int)
        most = max(1, int(np.count_nonzero(np.cumsum(np.bincount(turn - 1, events)) <= config.eval.history_events)))
        if most < turn.max():
            warn(f"Histories are long, so a task takes at most {most:,} cases a patient. Raise eval.history_events.")
            self.keep(f"after drawing at most {most:,} a patient", turn <= most)
        return turn <= most

    @property
    def whole_cuts(self) -> Cuts:
        """The cuts, with the visits that are nested in their own. Floors count over these."""
        return with_nested_visits(self._study.cohort, self.cuts)

    @functools.cached_property
    def _following(self) -> Int[np.ndarray, " visits"]:
        return next_visits(self._study.cohort)

    @property
    def next_visit(self) -> Int[np.ndarray, " cases"]:
        """Each case's next visit with a code, as a row of `cohort.visits`, or -1."""
        return self._following[self.cuts.visit]

    @property
    def visit_after_next(self) -> Int[np.ndarray, " cases"]:
        """The visit that follows `next_visit`, or -1. Every case must have a next visit."""
        return self._following[self.next_visit]

    @property
    def patient(self) -> Int[np.ndarray, " cases"]:
        """The number of each case's patient."""
        return patients_of(self._study.cohort, self.cuts)

    @property
    def part(self) -> Shaped[np.ndarray, " cases"]:
        """Each case's part of the split, which is its patient's."""
        return self._study.parts[self.patient]

    @property
    def visits_so_far(self) -> Float[np.ndarray, " cases"]:
        """How many visits each case's history has, with the one that it ends at."""
        first_visit = np.searchsorted(self._study.cohort.visit_patient, self.patient)
        return np.where(self.cuts.visit >= 0, self.whole_cuts.visit - first_visit + 1.0, 0.0)

    def task(self, name: str, question: str, kind: Kind, truth: Any, history: Any) -> Task:
        """Makes a task of the cases that are left."""
        return Task(name, question, kind, self.cuts, self.part, truth, history, self.flow)

    def binary_task(
        self, name: str, question: str, is_positive: Bool[np.ndarray, " cases"], history: Float[np.ndarray, " cases"]
    ) -> Task:
        """Makes a task of one yes or no for each case. `history` is higher where a yes is more likely."""
        return self.task(name, question, Binary(), is_positive.astype(float)[:, None], history)


def label_task(study: Study, name: str, source: TableLike) -> Task:
    """Makes a task of a user's labels, and warns if some rows are no cases."""
    table = read_labels(source, study.cohort, study.config.eval.label_kind)
    warn_of_instants(check_times(table.queries, study.cohort), len(table.queries), "labels")
    task = table_task(study, name, f"Your own {table.kind} label.", table)
    warn_of_lost_rows(task.flow, name)
    return task


def table_task(study: Study, name: str, question: str, table: LabelTable, flow: dict[str, int] | None = None) -> Task:
    """Makes a task of a table's cases, whose `history` floor is the number of visits so far."""
    cohort = study.cohort
    cases = find_cases(table, cohort, flow)
    if study.needs_codes:
        cases = cases.keep("with a code known by then", has_code(cohort, hindsight_cuts(cohort, cases.queries)))
    cuts = cuts_at(study.encoded, cases.queries, needs_codes=study.needs_codes)
    candidates = Candidates(study, cuts, cases.flow)
    truth = cases.truth[candidates.thin()]
    kind = kind_of(table, truth[candidates.part == "train"], study.config.eval)
    return candidates.task(name, question, kind, truth, history=candidates.visits_so_far)
