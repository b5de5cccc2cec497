"""Collects lab results, and the other events that may have a result."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.readers.building.collecting import Collector
from mpvaa_jax.readers.building.midnights import Midnights
from mpvaa_jax.readers.building.sorting import Sorter
from mpvaa_jax.readers.item_units import ItemUnits
from mpvaa_jax.readers.results import Results, as_float32, bounded_results, item_names, levels, text_results
from mpvaa_jax.readers.stand_ins import find_stand_ins
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import IN_WORDS, LAB

_TWO_NUMBERS = r"^(\d+(?:\.\d+)?) ?/ ?(\d+(?:\.\d+)?)$"


class ResultTables:
    """Takes a data set's results, chunk by chunk."""

    def __init__(self, reading: Reading, sorter: Sorter, collector: Collector, midnights: Midnights) -> None:
        self._reading = reading
        self._sorter = sorter
        self._collector = collector
        self._midnights = midnights
        self._units = ItemUnits(reading)

    def add_labs(
        self,
        events: SourceRows,
        item: pd.Categorical,
        results: Results,
        low: Float[np.ndarray, " rows"] | None = None,
        high: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        """Adds lab results. A row without one is kept, since the order is an event."""
        item = categories.relabel(item, item_names)
        low, high = (np.full(len(item), np.nan) if end is None else end for end in (low, high))
        words = text_results(results.words, ~np.isnan(results.value))
        key, value = self._numbers(events.table, LAB, item, results, low, high)
        level = levels(value, low, high)
        bounds = np.flatnonzero(categories.matches(words, "^[<>≤≥]"))
        if len(bounds):
            value[bounds], level[bounds] = bounded_results(words[bounds], low[bounds], high[bounds])
        columns = {"key": key, "value": value, "words": words, "level": level}
        self._midnights.hand_over(self._add_labs, events, item, columns)

    def _numbers(
        self, table: str, prefix: str, item: pd.Categorical, results: Results, low: np.ndarray, high: np.ndarray
    ) -> tuple[pd.Categorical, Float[np.ndarray, " rows"]]:
        """Gives each result's key, with the unit of its number, and that number unless it is a stand-in."""
        is_stand_in = find_stand_ins(item, results.value, low, high, self._reading)
        count_dropped(self._reading, table, "a number that stands for none (the value only)", is_stand_in)
        value = np.where(is_stand_in, np.nan, results.value)
        needs_unit = ~np.isnan(value) | self._reading.options.split_units
        unit = categories.choose(needs_unit, results.unit, categories.constant(None, len(item)))
        return self._units.keys(categories.relabel(item, lambda items: prefix + items), unit), as_float32(value)

    def _add_labs(
        self, events: SourceRows, key: pd.Categorical, value: np.ndarray, words: pd.Categorical, level: np.ndarray
    ) -> None:
        rows = self._sorter.sort(events, key.isna(), "no item")
        code = key if words.isna().all() else categories.combine([key, words], _with_words)
        self._collector.add_events(rows, code, value, level=level)

    def add_other_events(
        self, events: SourceRows, prefix: str, code: pd.Categorical, results: Results, reason: pd.Categorical
    ) -> None:
        """Adds events that are neither codes, labs nor notes, which only the timeline network reads.

        A result in words is a second event. One such as 120/80 is two numbers, whose keys end in //1 and //2.

        """
        no_range = np.full(len(code), np.nan)
        key, value = self._numbers(events.table, prefix, code, results, no_range, no_range)
        columns = {"key": key, "value": value, "words": text_results(results.words, ~np.isnan(results.value))}
        self._midnights.hand_over(self._add_other_events, events, code, columns | {"reason": reason})

    def _add_other_events(
        self, events: SourceRows, key: pd.Categorical, value: np.ndarray, words: pd.Categorical, reason: pd.Categorical
    ) -> None:
        rows = self._sorter.sort(events, key.isna(), "no code", counts_outside=False)
        for name in reason.unique():
            self._sorter.count(events.table, name, rows.is_kept & np.asarray(reason == name))
        pairs = categories.labels(words).str.extract(_TWO_NUMBERS).astype(float)
        first, second = (categories.per_row(words, pairs[side], np.nan) for side in (0, 1))
        is_pair = ~np.isnan(first)
        for wanted, keys, numbers in (
            (~is_pair, key, value),
            (is_pair, categories.relabel(key, lambda keys: keys + "//1"), first),
            (is_pair, categories.relabel(key, lambda keys: keys + "//2"), second),
            (~is_pair & ~words.isna(), categories.combine([key, words], _with_words), value),
        ):
            self._collector.add_events(rows.for_timeline_only(wanted), keys, numbers)

    def finish(self) -> dict[str, str]:
        """Gives the items their final names, and returns what becomes `Cohort.units`."""
        final = self._units.settle()
        if final:
            self._collector.rename_events(lambda keys: pd.Series([final.get(key, key) for key in keys.tolist()]))
        return {name: self._units.unit_of(key) for key, name in sorted(final.items())}


def _with_words(key: pd.Series, words: pd.Series) -> pd.Series:
    """Makes keys such as `lab//urine=text:cloudy`, where there are words."""
    return key + (IN_WORDS + words).fillna("")
