"""Tells the rows that were really timed at 00:00 from those whose 00:00 stands for a day."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int, UInt64

from mpvaa_jax.readers.tables.dates import DAY, HOUR, is_midnight
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories

_EVENING_FROM = 18 * HOUR
Columns = dict[str, Any]


class Midnights:
    """Holds back the rows at 00:00 until every table is read.

    One is exact if the same patient had the same item or code timed in the six hours before it, as a monitored
    patient has. So neither another patient's rows nor a later row can make it known sooner.
    """

    def __init__(self) -> None:
        self._evenings: list[UInt64[np.ndarray, " _nights"]] = []
        self._held: list[tuple[Callable[..., None], SourceRows, np.ndarray, Columns]] = []

    def hand_over(self, add: Callable[..., None], events: SourceRows, item: pd.Categorical, columns: Columns) -> None:
        """Passes on some rows now, and keeps those at 00:00 for `release`.

        `add` takes the events, and the columns by name.
        """
        time, is_day, may_be_exact = events.when
        evening = np.flatnonzero(~is_day & (time - np.floor(time / DAY) * DAY >= _EVENING_FROM))  # Quicker than %.
        self._evenings.append(pd.unique(_nights(events, item, evening)))
        is_held = may_be_exact & np.logical_not(events.is_billing)
        is_held[is_held] = is_midnight(time[is_held])
        if is_held.any():
            held, held_columns = _take(events, columns, np.flatnonzero(is_held))
            self._held.append((add, held, _nights(events, item, np.flatnonzero(is_held)), held_columns))
            events, columns = _take(events, columns, np.flatnonzero(~is_held))
        add(events, **columns)

    def release(self) -> None:
        """Passes on the rows that were held back."""
        held = pd.Index(pd.unique(np.concatenate([np.zeros(0, np.uint64), *(entry[2] for entry in self._held)])))
        is_exact = np.zeros(len(held) + 1, bool)  # The last entry is for the evenings that no held row follows.
        while self._evenings:
            is_exact[held.get_indexer(self._evenings.pop())] = True
        while self._held:
            add, events, nights, columns = self._held.pop(0)
            is_day = ~is_exact[held.get_indexer(nights)]
            add(dataclasses.replace(events, when=events.when._replace(is_day=is_day)), **columns)


def _take(events: SourceRows, columns: Columns, rows: np.ndarray) -> tuple[SourceRows, Columns]:
    return events.take(rows), {name: column[rows] for name, column in columns.items()}


def _nights(events: SourceRows, item: pd.Categorical, rows: Int[np.ndarray, " rows"]) -> UInt64[np.ndarray, " rows"]:
    """Hashes some rows' patient, or else their visit, with their item and the first midnight from their time on."""

    def hashed(column: pd.Categorical) -> np.ndarray:
        return categories.per_row(
            column[rows], pd.util.hash_array(column.categories.to_numpy(object), categorize=False), 0
        )

    whose = hashed(events.patient_id)
    if events.patient_id.isna().any():
        whose = np.where(events.patient_id.isna()[rows], ~hashed(events.visit_id), whose)
    parts = pd.DataFrame({"whose": whose, "item": hashed(item), "night": np.ceil(events.when.time[rows] / DAY)})
    return pd.util.hash_pandas_object(parts, index=False).to_numpy()
