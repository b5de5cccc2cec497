"""Collects weights and heights: as events at their times, and as one value for each visit."""

from collections import defaultdict

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.extras import Extras
from mpvaa_jax.records.knowing import Known
from mpvaa_jax.records.sorting import Sorter
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.timing import Events
from mpvaa_jax.records.units import PLAUSIBLE, unit_sizes


class Measures:
    """Takes a data set's weights and heights, chunk by chunk."""

    def __init__(self, reading: Reading, visits: pd.DataFrame, sorter: Sorter, extras: Extras) -> None:
        self._reading = reading
        self._visits = visits
        self._sorter = sorter
        self._extras = extras
        self._in_visits: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self._carried: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def add(
        self,
        events: Events,
        column: str,
        value: Float[np.ndarray, " rows"],
        unit: pd.Categorical,
        *,
        carried: bool = False,
    ) -> None:
        """Adds weights or heights. A visit without one takes the median of its own that were known by discharge.

        `unit` is their units, [rows]. A row is left out if its unit is not known. `carried` says whether they belong to
        no visit. Each visit then takes the latest that was known by discharge.
        """
        size = np.ones(len(value))
        has_value = ~np.isnan(value)
        size[has_value] = unit_sizes(unit[has_value], column, self._reading)
        count_dropped(self._reading, events.table, f"{column} in an unknown unit", np.isnan(size))
        converted = np.flatnonzero(~np.isnan(size))
        events = events.take(converted)
        value = (value * size)[converted]

        lowest, highest = PLAUSIBLE[column]
        plausible = (value >= lowest) & (value <= highest)
        rows = self._sorter.sort(events, ~plausible, f"impossible {column}", counts_outside=not carried)
        whose = ((rows.placed, self._extras.patients_of(rows.visit)), (rows.outside, events.patient_id[rows.outside]))
        for kept, patient in whose:
            known = rows.known_of(kept)
            self._extras.add_events(patient, known, text.constant(f"patient//{column}", len(patient)), value[kept])
            if carried:
                self._carry(column, patient, known, value[kept])
        if not carried:
            late = rows.time > self._visits.end.to_numpy()[rows.visit]
            self._sorter.count(events.table, f"{column} charted after discharge", late)
            self._in_visits[column].append(pd.DataFrame({"visit": rows.visit, "value": value[rows.placed]})[~late])

    def _carry(self, column: str, patient: pd.Categorical, known: Known, value: Float[np.ndarray, " rows"]) -> None:
        measures = pd.DataFrame({"patient_id": patient, "time": known.time, "value": value})
        self._carried[column].append(measures.astype({"patient_id": "string"}))

    def settle(self) -> None:
        """Fills visits from the measures so far, so that later ones only fill what is still unknown."""
        visits = self._visits
        for column, frames in self._carried.items():
            measures = pd.concat(frames).groupby(["time", "patient_id"]).value.median().reset_index()
            discharges = visits[["patient_id", "end"]].sort_values("end").reset_index(names="visit")
            latest = pd.merge_asof(discharges, measures, left_on="end", right_on="time", by="patient_id")
            visits[column] = visits[column].fillna(latest.set_index("visit").value)
        for column, frames in self._in_visits.items():
            visits[column] = visits[column].fillna(pd.concat(frames).groupby("visit").value.median())
        self._carried.clear()
        self._in_visits.clear()
