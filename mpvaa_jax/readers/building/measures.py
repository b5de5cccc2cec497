"""Collects weights and heights: as events at their times, and as one value for each visit."""

from collections import defaultdict

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.readers.building.collecting import Collector
from mpvaa_jax.readers.building.sorting import Sorter
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.readers.units import PLAUSIBLE, unit_sizes
from mpvaa_jax.records import categories


class Measures:
    """Takes a data set's weights and heights, chunk by chunk."""

    def __init__(self, reading: Reading, visits: pd.DataFrame, sorter: Sorter, collector: Collector) -> None:
        self._reading = reading
        self._visits = visits
        self._sorter = sorter
        self._collector = collector
        self._in_visits: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self._carried: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def add(
        self,
        events: SourceRows,
        column: str,
        value: Float[np.ndarray, " rows"],
        unit: pd.Categorical,
        *,
        carried: bool = False,
    ) -> None:
        """Adds weights or heights. A visit without one takes the median of its own that were known by discharge.

        `carried` ones belong to no visit, and each visit takes the latest that was known by its discharge.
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
        self._collector.add_events(
            rows.for_timeline_only(), categories.constant(f"patient//{column}", len(value)), value
        )
        if carried:
            measures = pd.DataFrame({"patient": rows.patient.astype(int), "time": rows.time, "value": value})
            self._carried[column].append(measures[rows.is_kept])
            return
        in_visit = rows.is_kept & (rows.hindsight_visit >= 0)
        visit = rows.hindsight_visit[in_visit]
        late = rows.hindsight_time[in_visit] > self._visits.end.to_numpy()[visit]
        self._sorter.count(events.table, f"{column} charted after discharge", late)
        self._in_visits[column].append(pd.DataFrame({"visit": visit, "value": value[in_visit]})[~late])

    def settle(self) -> None:
        """Fills visits from the measures so far, so that later ones only fill what is still unknown."""
        visits = self._visits
        for column, frames in self._carried.items():
            measures = pd.concat(frames).groupby(["time", "patient"]).value.median().reset_index()
            discharges = visits[["end"]].assign(patient=pd.factorize(visits.patient_id)[0])
            discharges = discharges.sort_values("end").reset_index(names="visit")
            latest = pd.merge_asof(discharges, measures, left_on="end", right_on="time", by="patient")
            visits[column] = visits[column].fillna(latest.set_index("visit").value)
        for column, frames in self._in_visits.items():
            visits[column] = visits[column].fillna(pd.concat(frames).groupby("visit").value.median())
        self._carried.clear()
        self._in_visits.clear()
