"""Applies the rule of `timing.py` without hindsight: it looks at no later row of the files."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.readers.building.placing import Placement
from mpvaa_jax.readers.building.stays import tie_ranks
from mpvaa_jax.readers.tables.dates import LAST_MOMENT_OF_DAY
from mpvaa_jax.readers.timing import SourceRows, Timing
from mpvaa_jax.records.schema import FROM_THE_FIRST


class Known(NamedTuple):
    """When some events became known, and in which visit."""

    visit: Int[np.ndarray, " rows"]
    """Each event's row in the visits, or -1."""
    time: Float[np.ndarray, " rows"]
    """Infinite while it waits for a discharge, `FROM_THE_FIRST` if it is static, and NaN if nothing tells."""


class _Spans:
    """Stretches of patients' time, one for each visit whose `start` is not NaN. Of two alike, the higher rank wins."""

    def __init__(
        self,
        patient: Int[np.ndarray, " visits"],
        start: Float[np.ndarray, " visits"],
        end: Float[np.ndarray, " visits"],
        rank: Int[np.ndarray, " visits"],
    ) -> None:
        order = np.lexsort((rank, start, patient))
        order = order[~np.isnan(start[order])]
        self._keys = time_keys(patient[order], start[order])
        ends_last = end[order] == pd.Series(end[order]).groupby(patient[order]).cummax().to_numpy()
        last_to_end = np.maximum.accumulate(np.where(ends_last, np.arange(len(order)), 0))
        # One more span, which is nobody's, answers the searches that run off either end.
        self._last_to_end = np.append(last_to_end, -1)
        self._visit = np.append(order, -1)
        self._patient = np.append(patient[order], -1)
        self._start = np.append(start[order], np.nan)
        self._end = np.append(end[order], np.nan)

    def holding(self, patient: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        """Gives the visit that is under way at each time, or -1. The latest to start is preferred."""
        latest = np.searchsorted(self._keys, time_keys(patient, time), side="right") - 1
        span = np.where(self._end[latest] >= time, latest, self._last_to_end[latest])
        return np.where((self._patient[span] == patient) & (self._end[span] >= time), self._visit[span], -1)

    def starting(
        self, patient: Int[np.ndarray, " rows"], after: Float[np.ndarray, " rows"], by: Float[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Gives the first visit that starts between two times, or -1."""
        span = np.searchsorted(self._keys, time_keys(patient, after), side="right")
        return np.where((self._patient[span] == patient) & (self._start[span] <= by), self._visit[span], -1)


class Knowledge:
    """Says when events became known.

    `visits` has patient_id and visit_id, in history order.
    """

    def __init__(self, visits: pd.DataFrame, stays: pd.DataFrame, *, reach: float, inferred: bool) -> None:
        start = stays.start.to_numpy()
        admitted = stays.admitted.to_numpy()
        settled = stays.settled.to_numpy()
        patient, _ = pd.factorize(visits.patient_id)
        self._reach = reach
        self._stays = _Spans(patient, admitted, settled, tie_ranks(visits.visit_id, settled != admitted))
        self._starts = _Spans(patient, start, start, np.arange(len(stays)) + stays["shift"].to_numpy())
        # Visit -1 picks the last entry of each of these.
        self._start = np.append(start, np.nan)
        self._settled = np.append(settled, np.nan)
        self._open = np.append(stays.open.to_numpy(), False)
        self._bills_from = np.append(admitted if inferred else np.full(len(stays), -np.inf), np.nan)

    def of(self, events: SourceRows, timing: Timing, placement: Placement) -> Known:
        """Times some events."""
        has_visit_id = ~events.visit_id.isna()
        has_patient = ~events.patient_id.isna()
        untimed = np.isnan(timing.time)
        visit = np.where(has_visit_id, placement.visit, -1)
        stay = np.where(untimed, visit, -1)
        rows = np.flatnonzero((timing.waits | timing.is_day) & ~untimed)
        last_chance = self._last_chance(timing, rows, has_visit_id[rows])
        stay[rows] = self._stay_of(timing, placement, rows, has_visit_id[rows], last_chance)
        time = timing.known(self._settled[stay])
        has_no_stay = stay[rows] < 0
        time[rows[has_no_stay]] = np.fmax(time[rows], last_chance)[has_no_stay]
        # A row may not wait for a visit that is not there, and one that names no patient is nobody's until it starts.
        time[timing.waits & has_visit_id & (visit < 0)] = np.nan
        time = np.where(has_patient, time, np.maximum(time, self._start[visit]))
        waits = timing.waits & (stay >= 0)
        visit[waits] = stay[waits]

        by_time = np.flatnonzero(~has_visit_id & ~waits & ~np.isnan(time) & (placement.patient >= 0))
        visit[by_time] = self._visit_at(placement.patient[by_time], time[by_time], placement.visit[by_time])
        visit[(time < self._start[visit]) | (waits & self._open[visit])] = -1
        time[events.is_static & has_patient] = FROM_THE_FIRST
        time[placement.barred] = np.nan
        return Known(visit.astype(np.int32), time)

    def _last_chance(
        self, timing: Timing, rows: Int[np.ndarray, " rows"], has_visit_id: Bool[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " rows"]:
        """Gives the time by which a stay must have begun to be each row's own. Until then the row waits to see."""
        rest_of_day = np.where(timing.is_day[rows], LAST_MOMENT_OF_DAY, 0.0)
        reach = np.where(timing.waits[rows] & ~has_visit_id, self._reach, 0.0)
        return timing.time[rows] + np.maximum(rest_of_day, reach)

    def _stay_of(
        self,
        timing: Timing,
        placement: Placement,
        rows: Int[np.ndarray, " rows"],
        has_visit_id: Bool[np.ndarray, " rows"],
        last_chance: Float[np.ndarray, " rows"],
    ) -> Int[np.ndarray, " rows"]:
        """Gives the stay whose discharge bears on each row, or -1."""
        patient = placement.patient[rows]
        time = timing.time[rows]
        under_way = self._stays.holding(patient, time)
        by_time = np.where(under_way >= 0, under_way, self._stays.starting(patient, time, last_chance))
        named = placement.visit[rows]
        by_id = np.where(self._bills_from[named] <= last_chance, named, -1)
        return np.where(has_visit_id, by_id, by_time)

    def _visit_at(
        self, patient: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"], placed: Int[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Prefers a visit that starts just then, then the one that the event was placed in, then an open stay."""
        starting = self._starts.holding(patient, time)
        has_started = self._start[placed] <= time
        return np.select([starting >= 0, has_started], [starting, placed], self._stays.holding(patient, time))
