"""Finds the visit that each event belongs to."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories

_NOT_FOUND = -1


class Placement(NamedTuple):
    """Where hindsight puts some events."""

    visit: Int[np.ndarray, " rows"]
    """Each event's row in the visits, or -1."""
    patient: Int[np.ndarray, " rows"]
    """The patient that it names, as a place among those with visits, or -1."""
    problems: dict[str, Bool[np.ndarray, " rows"]]
    """For each reason, which events have no visit."""
    barred: Bool[np.ndarray, " rows"]
    """Which events name a visit that had started, and is another patient's or of a type that the user excludes."""


class Placer:
    """Places events by their visit id or, where they have none, by their patient and time.

    `visits` has patient_id, visit_id, start and end, in history order. `left_out` has visit_id and barred_from of the
    visits that were left out, whose events get a reason of their own. `join_hours` says how far from a visit's start an
    event outside any visit may be, and still join it. With None, times are only an order, and an event must fall within
    a visit.
    """

    def __init__(
        self, visits: pd.DataFrame, left_out: pd.DataFrame, join_hours: float | None, earliest: pd.Series
    ) -> None:
        self._born_ids = pd.Index(earliest.index, dtype=object)
        self._earliest = np.append(earliest.to_numpy(float), np.nan)
        self._earliest_in_visit = np.append(
            visits.patient_id.map(earliest).astype(float), [np.nan] * (len(left_out) + 1)
        )
        self._visit_count = len(visits)
        self._visit_ids = pd.Index(pd.concat([visits.visit_id, left_out.visit_id]), dtype=object)
        self._barred_from = np.concatenate([visits.start, left_out.barred_from, [np.inf]])
        self._patient, patient_ids = pd.factorize(visits.patient_id)
        self._patient_ids = pd.Index(patient_ids, dtype=object)
        self._start = visits.start.to_numpy()
        self._end = visits.end.to_numpy()
        self._reach = (join_hours or 0.0) * HOUR
        self._start_keys = time_keys(self._patient, self._start)
        # Visits can nest, so each needs to know which of its patient's visits up to it ends last.
        latest_end = visits.end.groupby(self._patient).cummax().to_numpy()
        ends_last = self._end == latest_end
        self._last_to_end = np.maximum.accumulate(np.where(ends_last, np.arange(len(visits)), 0))

    def place(self, events: SourceRows) -> Placement:
        """Finds the visits of some events."""
        visit = _find(self._visit_ids, events.visit_id)
        patient = _find(self._patient_ids, events.patient_id)
        no_visit_id = events.visit_id.isna()
        came_first = events.when.time < self._barred_from[visit]
        unknown = (visit < 0) & ~no_visit_id
        left_out = visit >= self._visit_count
        visit[left_out] = _NOT_FOUND

        visit_patient = np.append(self._patient, _NOT_FOUND)[visit]
        wrong_patient = (visit >= 0) & ~events.patient_id.isna() & (visit_patient != patient)
        visit[wrong_patient] = _NOT_FOUND

        if self._visit_count:
            rows = np.flatnonzero(no_visit_id & (patient >= 0) & ~np.isnan(events.when.time))
            visit[rows] = self._by_time(patient[rows], events.when.time[rows])
        problems = {
            "unknown visit": unknown,
            "its visit was left out": left_out,
            "its visit is another patient's": wrong_patient,
            "no visit id, and no visit at its time": no_visit_id & (visit < 0),
        }
        return Placement(visit, patient, problems, (left_out | wrong_patient) & ~came_first)

    def before_birth(self, events: SourceRows) -> Bool[np.ndarray, " rows"]:
        """Finds the events whose time cannot be their own."""
        earliest = self._earliest[_find(self._born_ids, events.patient_id)]
        if events.patient_id.isna().any():
            earliest = np.fmax(earliest, self._earliest_in_visit[_find(self._visit_ids, events.visit_id)])
        return events.when.time < earliest

    def without_unknown_visits(self, events: SourceRows) -> SourceRows:
        """Takes off the visit ids that no visit has."""
        visit_id = categories.relabel(events.visit_id, lambda ids: ids.where(ids.isin(self._visit_ids)))
        return dataclasses.replace(events, visit_id=visit_id)

    def _by_time(self, patient: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        """Prefers a visit that is under way, then one that starts soon, then one that started a short while ago."""
        following = np.searchsorted(self._start_keys, time_keys(patient, time), side="right")
        previous = np.maximum(following - 1, 0)
        following = np.minimum(following, self._visit_count - 1)
        enclosing = self._last_to_end[previous]
        has_previous = (self._patient[previous] == patient) & (self._start[previous] <= time)
        has_following = (self._patient[following] == patient) & (self._start[following] > time)

        within_previous = has_previous & (self._end[previous] >= time)
        within_enclosing = has_previous & (self._end[enclosing] >= time)
        just_before = has_following & (self._start[following] - time <= self._reach)
        just_after = has_previous & (time - self._start[previous] <= self._reach)
        return np.select(
            [within_previous, within_enclosing, just_before, just_after],
            [previous, enclosing, following, previous],
            _NOT_FOUND,
        )


def _find(known: pd.Index, ids: pd.Categorical) -> Int[np.ndarray, " rows"]:
    """Gives each id's place among the known ones, or -1."""
    places = known.get_indexer(ids.categories.astype(object)).astype(np.int32)
    return categories.per_row(ids, places, _NOT_FOUND)
