"""Tells the rows that were really timed at 00:00 from those whose 00:00 stands for a day."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import DAY, HOUR, is_midnight
from mpvaa_jax.records.timing import Events

_EVENING_FROM = 18 * HOUR
Columns = dict[str, Any]


class Midnights:
    """Holds back the rows at 00:00 until every table is read.

    One is exact if the same patient had the same item or code timed in the six hours before it, as a monitored
    patient has. So neither another patient's rows nor a later row can make it known sooner.
    """

    def __init__(self) -> None:
        self._evenings = [np.zeros(0, np.uint64)]
        self._held: list[tuple[Callable[..., None], Events, np.ndarray, Columns]] = []

    def hand_over(self, add: Callable[..., None], events: Events, item: pd.Categorical, columns: Columns) -> None:
        """Passes on some rows now, and keeps those at 00:00 for `release`.

        Args:
            add: Takes the events, and the columns by name.
            events: Whose the rows are, and when they happened.
            item: What each row is, in any unit, [rows].
            columns: The rest of what the rows say, each [rows].
        """
        time, is_day, may_be_exact = events.when
        evening = np.flatnonzero(~is_day & (time % DAY >= _EVENING_FROM))
        self._evenings.append(pd.unique(_nights(events.take(evening), item[evening])))
        is_held = may_be_exact & is_midnight(time) & np.logical_not(events.is_billing)
        if is_held.any():
            held, held_columns = _take(events, columns, np.flatnonzero(is_held))
            self._held.append((add, held, _nights(held, item[is_held]), held_columns))
            events, columns = _take(events, columns, np.flatnonzero(~is_held))
        add(events, **columns)

    def release(self) -> None:
        """Passes on the rows that were held back."""
        evenings = pd.Index(pd.unique(np.concatenate(self._evenings)))
        self._evenings.clear()
        while self._held:
            add, events, nights, columns = self._held.pop(0)
            is_day = evenings.get_indexer(nights) < 0
            add(dataclasses.replace(events, when=events.when._replace(is_day=is_day)), **columns)


def _take(events: Events, columns: Columns, rows: np.ndarray) -> tuple[Events, Columns]:
    return events.take(rows), {name: column[rows] for name, column in columns.items()}


def _nights(events: Events, item: pd.Categorical) -> UInt64[np.ndarray, " rows"]:
    """Hashes each row's patient, or else its visit, with its item and the first midnight from its time on."""
    has_patient = ~events.patient_id.isna()
    whose = text.choose(has_patient, events.patient_id, events.visit_id).remove_unused_categories()
    rows = {"has_patient": has_patient, "whose": whose, "item": item, "night": np.ceil(events.when.time / DAY)}
    return pd.util.hash_pandas_object(pd.DataFrame(rows), index=False).to_numpy()
