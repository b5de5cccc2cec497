"""Collects what the timeline network reads beyond a cohort's tables of codes, labs and notes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.records.base import EVENT_COLUMNS, revisions_table
from mpvaa_jax.records.growing import GrowingTable
from mpvaa_jax.records.knowing import Known
from mpvaa_jax.records.tables import text

_WHOSE = {"patient": "category", "visit": np.int32, "time": float}


class Extras:
    """Gathers `Records.events`, `other_notes`, `other_patients` and `revisions`, chunk by chunk."""

    def __init__(self, visits: pd.DataFrame) -> None:
        self._visit_patient = text.categorical(np.arange(len(visits)), visits.patient_id)
        self._events = GrowingTable(EVENT_COLUMNS | _WHOSE)
        self._notes = GrowingTable(_WHOSE | {"note_id": "category", "text": "string"})
        self._revisions: dict[str, list[pd.DataFrame]] = {}

    def patients_of(self, visit: Int[np.ndarray, " rows"]) -> pd.Categorical:
        """Says whose some visits are.

        Returns the patients' ids, missing for -1, [rows].
        """
        return self._visit_patient.take(visit, allow_fill=True)

    def add_events(
        self,
        patient: pd.Categorical,
        known: Known,
        key: pd.Categorical,
        value: Float[np.ndarray, " rows"] | None = None,
        source: pd.Categorical | None = None,
    ) -> None:
        """Adds rows to `Records.events`."""
        self._events.append(
            patient=patient,
            visit=known.visit,
            time=known.time,
            key=key,
            value=np.full(len(key), np.nan, np.float32) if value is None else value.astype(np.float32),
            source=text.constant(None, len(key)) if source is None else source,
        )

    def add_notes(self, patient: pd.Categorical, known: Known, note_id: pd.Categorical, body: pd.Series) -> None:
        """Adds rows to `Records.other_notes`."""
        self._notes.append(patient=patient, visit=known.visit, time=known.time, note_id=note_id, text=body)

    def rename_events(self, change: Callable[[pd.Series], pd.Series]) -> None:
        """Changes the keys of the events so far.

        `change` gives a new key for each distinct one.
        """
        self._events.relabel("key", change)

    def revise(self, table: str, differs: Bool[np.ndarray, " rows"], known: Known, first_row: int = 0) -> None:
        """Notes the rows of a main table whose visit or time there comes from hindsight."""
        if differs.any():
            rows = np.flatnonzero(differs)
            revisions = revisions_table(rows + first_row, known.visit[rows], known.time[rows])
            self._revisions.setdefault(table, []).append(revisions)

    def finish(self) -> dict[str, Any]:
        """Joins what was added, and numbers its patients.

        Returns the fields of `Records`, by name.
        """
        events = self._events.pop_all()
        notes = self._notes.pop_all()
        with_visits = list(self._visit_patient.categories)
        others = sorted({*events.patient.cat.categories, *notes.patient.cat.categories}.difference(with_visits))
        patient_ids = pd.Index(with_visits + others, dtype=object)
        for table in (events, notes):
            places = patient_ids.get_indexer(table.patient.cat.categories.astype(object)).astype(np.int32)
            table["patient"] = text.per_row(table.patient.array, places, -1)
        return {
            "events": events,
            "other_notes": notes.sort_values(["patient", "time", "text"], ignore_index=True),
            "other_patients": tuple(others),
            "revisions": {table: pd.concat(parts, ignore_index=True) for table, parts in self._revisions.items()},
        }
