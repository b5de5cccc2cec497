"""Sorts a reader's rows into those of the main tables, those that only the timeline reads, and those left out."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.knowing import Knowledge, Known
from mpvaa_jax.records.placing import Placer
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.timing import Events, timing_of

_BEFORE_BIRTH = (
    "{count} rows are dated before their patient's birth, and are read as having no time. "
    "Check the births and data.date_format, and list dates that stand for none in data.missing_dates."
)


class Sorted(NamedTuple):
    """Where the rows of a chunk go. No row is both `placed` and `outside`."""

    placed: Bool[np.ndarray, " rows"]
    """Which rows hindsight puts in a visit."""
    visit: Int[np.ndarray, " placed"]
    """That visit."""
    time: Float[np.ndarray, " placed"]
    """When hindsight says that they became known."""
    outside: Bool[np.ndarray, " rows"]
    """Which other rows have a patient and a time."""
    known: Known
    """Every row's visit and time without hindsight."""

    def known_of(self, rows: Bool[np.ndarray, " rows"]) -> Known:
        """Selects from `known`."""
        return Known(self.known.visit[rows], self.known.time[rows])


class Sorter:
    """Places and times rows, and counts those that the main tables do not get.

    Attributes:
        timeline_only: What becomes `Records.timeline_only`.
        waiting: How many rows wait for a discharge.
        lost: How many rows belong to no patient, or have no time.
        midnights: For each table, how many rows are written with the clock 00:00, and were taken for a day.
        clocks: For each table, how many rows have a time of day.
    """

    def __init__(
        self, reading: Reading, placer: Placer, knowledge: Knowledge, ends: Float[np.ndarray, " visits"]
    ) -> None:
        self._reading = reading
        self._placer = placer
        self._knowledge = knowledge
        self._ends = np.append(ends, np.nan)  # Visit -1 picks this last entry.
        self.midnights = Counter[str]()
        self.clocks = Counter[str]()
        self.timeline_only = Counter[str]()
        self.waiting = 0
        self.lost = 0

    def sort(
        self,
        events: Events,
        unusable: Bool[np.ndarray, " rows"],
        reason: str,
        *,
        counts_outside: bool = True,
    ) -> Sorted:
        """Sorts the rows of one chunk."""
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
        for problem, mask in placement.problems.items():
            count_dropped(self._reading, events.table, problem, mask & lost)
            self.count(events.table, problem, mask & outside & counts_outside)
        self.lost += int(lost.sum())
        self.waiting += int(((known.time == np.inf) & ~unusable).sum())
        is_in_doubt = timing.is_day & events.when.may_be_exact & ~timing.waits
        self.midnights[events.table] += int(is_in_doubt.sum())
        self.clocks[events.table] += int((~np.isnan(timing.time) & ~events.when.is_day).sum())

        time = timing.known(self._ends[placement.visit])
        return Sorted(placed, placement.visit[placed], time[placed], outside, known)

    def count(self, table: str, reason: str, mask: Bool[np.ndarray, " rows"] | pd.Series) -> None:
        """Adds some rows to `timeline_only`."""
        if mask.any():
            self.timeline_only[f"{table}: {reason}"] += int(mask.sum())
