"""Gives a reader's rows their patient, their visit and their time, and counts those that are left out."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.readers.building.known_times import Knowledge
from mpvaa_jax.readers.building.placing import Placer
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.timing import SourceRows, timing_of
from mpvaa_jax.records import categories

_BEFORE_BIRTH = (
    "{count} rows are dated before their patient's birth, and are read as having no time. "
    "Check the births and data.date_format, and list dates that stand for none in data.missing_dates."
)


class Placed(NamedTuple):
    """Whose the rows of a chunk are, and where they lie in that patient's record. A visit is a row, or -1."""

    is_kept: Bool[np.ndarray, " rows"]
    patient: Int[np.ndarray, " rows"]
    """A place in `Sorter.patient_ids`."""
    time: Float[np.ndarray, " rows"]
    visit: Int[np.ndarray, " rows"]
    hindsight_visit: Int[np.ndarray, " rows"]
    hindsight_time: Float[np.ndarray, " rows"]

    def for_timeline_only(self, wanted: Bool[np.ndarray, " rows"] | bool = True) -> "Placed":
        """Keeps some of the rows, as events that `paper` and `sketch` do not read."""
        nowhere = np.full(len(self.time), -1, np.int32)
        never = np.full(len(self.time), np.nan)
        return self._replace(is_kept=self.is_kept & wanted, hindsight_visit=nowhere, hindsight_time=never)


class Sorter:
    """Places and times rows, and counts those that a network does not get.

    Attributes:
        timeline_only: What becomes `Cohort.timeline_only`.
        waiting: How many rows wait for a discharge.
        lost: How many rows belong to no patient, or have no time.
        midnights: For each table, how many rows are written with the clock 00:00, and were taken for a day.
        clocks: For each table, how many rows have a time of day.
    """

    def __init__(
        self, reading: Reading, placer: Placer, knowledge: Knowledge, visits: pd.DataFrame, *, has_visits: bool
    ) -> None:
        self._has_visits = has_visits
        self._reading = reading
        self._placer = placer
        self._knowledge = knowledge
        visit_patient, with_visits = pd.factorize(visits.patient_id)
        self._with_visits = with_visits.tolist()
        self._without_visits: dict[str, int] = {}
        # Visit -1 picks the last entry of these two.
        self._ends = np.append(visits.end, np.nan)
        self._visit_patient = np.append(visit_patient, -1).astype(np.int32)
        self.midnights = Counter[str]()
        self.clocks = Counter[str]()
        self.timeline_only = Counter[str]()
        self.waiting = 0
        self.lost = 0

    @property
    def patient_ids(self) -> list[str]:
        """The patients so far: those who have a visit, and then the others as they came."""
        return [*self._with_visits, *self._without_visits]

    def sort(
        self,
        events: SourceRows,
        unusable: Bool[np.ndarray, " rows"],
        reason: str,
        *,
        counts_outside: bool = True,
    ) -> Placed:
        """Places the rows of one chunk. Those that are `unusable` are left out for this `reason`."""
        options = self._reading.options
        if options.unknown_visits == "by_time":
            events = self._placer.without_unknown_visits(events)
        before_birth = self._placer.before_birth(events)
        if before_birth.any():
            count_dropped(self._reading, events.table, "dated before birth (the time only)", before_birth)
            self._reading.findings.counted[_BEFORE_BIRTH] += int(before_birth.sum())
            events = dataclasses.replace(events, when=events.when.without(before_birth))
        timing = timing_of(events, options)
        placement = self._placer.place(events)
        known = self._knowledge.of(events, timing, placement)
        placed = (placement.visit >= 0) & ~unusable
        outside = ~placed & ~unusable & ~np.isnan(known.time)
        lost = ~(placed | outside | unusable)
        count_dropped(self._reading, events.table, reason, unusable)
        problems = placement.problems if self._has_visits else {"no patient or no time": lost, "no visits": outside}
        for problem, mask in problems.items():
            count_dropped(self._reading, events.table, problem, mask & lost)
            self.count(events.table, problem, mask & outside & counts_outside)
        self.lost += int(lost.sum())
        self.waiting += int(((known.time == np.inf) & ~unusable).sum())
        is_in_doubt = timing.is_day & events.when.may_be_exact & ~timing.waits
        self.midnights[events.table] += int(is_in_doubt.sum())
        self.clocks[events.table] += int((~np.isnan(timing.time) & ~events.when.is_day).sum())

        patient = np.where(placed, self._visit_patient[placement.visit], placement.patient)
        is_new = outside & (patient < 0)
        if is_new.any():
            patient[is_new] = self._numbers_of(events.patient_id[is_new].remove_unused_categories())
        hindsight_time = np.where(placed, timing.known(self._ends[placement.visit]), np.nan)
        return Placed(placed | outside, patient, known.time, known.visit, placement.visit, hindsight_time)

    def _numbers_of(self, patient_id: pd.Categorical) -> Int[np.ndarray, " rows"]:
        """Numbers some patients who have no visit."""
        seen = self._without_visits
        numbers = [seen.setdefault(name, len(seen)) for name in patient_id.categories.tolist()]
        return categories.per_row(patient_id, len(self._with_visits) + np.array(numbers), -1)

    def count(self, table: str, reason: str, mask: Bool[np.ndarray, " rows"] | pd.Series) -> None:
        """Adds some rows to `timeline_only`."""
        if mask.any():
            self.timeline_only[f"{table}: {reason}"] += int(mask.sum())
