"""Finds the visit that each event belongs to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import HOUR


@dataclass(frozen=True)
class Events:
    """Whose some rows of a table are, and when they happened."""

    table: str
    visit_id: pd.Categorical
    patient_id: pd.Categorical
    time: Float[np.ndarray, " rows"] | None = None
    at_discharge: bool | Bool[np.ndarray, " rows"] = False
    """The time only finds the visit: like a billing code, the event is not known before discharge."""


class Placer:
    def __init__(self, visits: pd.DataFrame, left_out: pd.Series, join_hours: float | None) -> None:
        """`visits` is in history order. Without `join_hours` times are only an order, and must fall in a span."""
        self._count = len(visits)
        self._visit_ids = pd.Index(pd.concat([visits.visit_id, left_out]), dtype=object)
        self._patient, patients = pd.factorize(visits.patient_id)
        self._patient_ids = pd.Index(patients, dtype=object)
        self._start, self._end = visits.start.to_numpy(), visits.end.to_numpy()
        self._reach = (join_hours or 0.0) * HOUR
        # NumPy orders complex numbers by real part, then imaginary: here by patient, then start.
        self._order = self._patient + 1j * self._start
        latest_end = visits.end.groupby(self._patient).cummax().to_numpy()
        self._longest = np.maximum.accumulate(np.where(self._end == latest_end, np.arange(len(visits)), 0))

    def place(self, events: Events) -> tuple[Int[np.ndarray, " rows"], dict[str, Bool[np.ndarray, " rows"]]]:
        """Each row's visit, or -1, and the rows without one by reason."""
        visit, patient = _find(self._visit_ids, events.visit_id), _find(self._patient_ids, events.patient_id)
        loose = events.visit_id.isna()
        left_out = visit >= self._count
        problems = {"unknown visit": (visit < 0) & ~loose, "its visit was left out": left_out}
        visit[left_out] = -1
        foreign = (visit >= 0) & ~events.patient_id.isna() & (np.append(self._patient, -1)[visit] != patient)
        visit[foreign] = -1
        if events.time is not None and self._count:
            rows = np.flatnonzero(loose & (patient >= 0) & ~np.isnan(events.time))
            visit[rows] = self._by_time(patient[rows], events.time[rows])
        problems["its visit is another patient's"] = foreign
        problems["no visit id, and no visit at its time"] = loose & (visit < 0)
        return visit, problems

    def _by_time(self, patient: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> np.ndarray:
        after = np.searchsorted(self._order, patient + 1j * time, side="right")
        before, after = np.maximum(after - 1, 0), np.minimum(after, self._count - 1)
        started = (self._patient[before] == patient) & (self._start[before] <= time)
        around = self._longest[before]
        coming = (self._patient[after] == patient) & (self._start[after] > time)
        return np.select(
            [
                started & (self._end[before] >= time),
                started & (self._end[around] >= time),
                coming & (self._start[after] - time <= self._reach),
                started & (time - self._start[before] <= self._reach),
            ],
            [before, around, after, before],
            -1,
        )


def _find(known: pd.Index, ids: pd.Categorical) -> Int[np.ndarray, " rows"]:
    return text.per_row(ids, known.get_indexer(ids.categories.astype(object)).astype(np.int32), -1)
