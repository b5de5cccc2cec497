"""Turns a reader's visits and events into records, by the rules that every format shares."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.base import HIGH, LOW, NO_RANGE, NORMAL, Records
from mpvaa_jax.records.codes.keys import code_keys
from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.growing import GrowingTable
from mpvaa_jax.records.placing import Events, Placer
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.units import PLAUSIBLE
from mpvaa_jax.records.visits import tidy_visits

_NO_RESULT = r"_+|#[A-Za-z/0]+[!?]"
"""A masked value, or a spreadsheet's error."""
_LARGEST_VALUE = 3e38
"""About the most that a float32 holds."""
_CODE_COLUMNS = {"visit": np.int32, "code": "category", "source": "category", "time": float}
_LAB_COLUMNS = {
    "visit": np.int32,
    "item": "category",
    "value": np.float32,
    "text": "category",
    "level": np.int8,
    "time": float,
}
_NOTE_COLUMNS = {"visit": np.int32, "note_id": "category", "text": "string", "time": float}


class Builder:
    """Collects a data set's events chunk by chunk. Rows that it cannot use are counted in `reading.dropped`.

    Args:
        reading: The reading that is under way.
        table: The name of the table of visits, for messages.
        visits: patient_id, visit_id and start, and any of a cohort's other visit columns.
        dated: Whether times are seconds since 1970, and not only an order.

    Attributes:
        visits: The usable visits, in history order.

    Raises:
        InputError: A visit id occurs twice.
    """

    def __init__(self, reading: Reading, table: str, visits: pd.DataFrame, *, dated: bool = True) -> None:
        self.reading = reading
        self.dated = dated
        self.visits, left_out = tidy_visits(visits, table, reading)
        self._placer = Placer(self.visits, left_out, reading.options.join_hours if dated else None)
        self._codes = GrowingTable(_CODE_COLUMNS)
        self._labs = GrowingTable(_LAB_COLUMNS)
        self._notes = GrowingTable(_NOTE_COLUMNS)
        self._names: dict[str, str] = {}
        self._measures: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def add_codes(
        self,
        events: Events,
        kind: str | pd.Categorical,
        system: str | pd.Categorical,
        code: pd.Categorical,
        *,
        name: pd.Categorical | None = None,
        source: pd.Categorical | None = None,
    ) -> None:
        """Adds diagnoses, procedures or medications.

        Args:
            events: Whose the rows are, and when they happened.
            kind: diagnosis, procedure or medication, for all rows or for each, [rows].
            system: The coding system, such as ICD9, for all rows or for each, [rows].
            code: The codes as they were written, [rows].
            name: The codes' names, [rows].
            source: The source values behind mapped codes, [rows].
        """
        rows = len(code)
        key = text.combine([_for_each_row(kind, rows), _for_each_row(system, rows), code], code_keys)
        visit, time, kept = self._place(events, key.isna(), "no code")
        self._codes.append(visit=visit, code=key[kept], source=_for_each_row(source, rows)[kept], time=time)
        if name is not None:
            self.add_names(key, name)

    def add_names(self, keys: pd.Categorical | pd.Series, names: pd.Categorical | pd.Series) -> None:
        """Names codes or lab items. Of several names the first in the alphabet stays, whatever the rows' order.

        Args:
            keys: Code keys, or `lab/<item>`, [rows].
            names: Their names, [rows].
        """
        pairs = pd.DataFrame({"key": keys, "name": names}).drop_duplicates().dropna()
        for key, name in zip(pairs.key, pairs["name"], strict=True):
            if key.startswith("lab/"):
                key = key.lower()
            self._names[key] = min(name, self._names.get(key, name))

    def add_labs(
        self,
        events: Events,
        item: pd.Categorical,
        value: Float[np.ndarray, " rows"],
        words: pd.Categorical,
        low: Float[np.ndarray, " rows"] | None = None,
        high: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        """Adds lab results.

        Args:
            events: Whose the rows are, and when they happened.
            item: What was measured, in any letter case, [rows].
            value: The result, or NaN, [rows].
            words: The result as text, which is used where `value` is NaN, [rows].
            low: The lower end of the reference range, or NaN, [rows].
            high: Its upper end, or NaN, [rows]. The range is used only if both arrays are given.
        """
        item = text.relabel(item, lambda items: items.str.lower())
        numeric = ~np.isnan(value)
        words = _text_results(words, numeric)
        level = _levels(value, low, high)
        visit, time, kept = self._place(events, item.isna() | (~numeric & words.isna()), "no item or value")
        value = np.clip(value[kept], -_LARGEST_VALUE, _LARGEST_VALUE).astype(np.float32)
        self._labs.append(visit=visit, item=item[kept], value=value, text=words[kept], level=level[kept], time=time)

    def add_notes(self, events: Events, note_id: pd.Categorical, body: pa.Array) -> None:
        """Adds notes.

        Args:
            events: Whose the rows are, and when they happened.
            note_id: The ids by which annotations refer to the notes, [rows].
            body: The notes' text, [rows].
        """
        notes = pd.Series(body, dtype="string")
        blank = (notes.fillna("").str.strip() == "").to_numpy(bool)
        visit, time, kept = self._place(events, blank, "no text")
        self._notes.append(visit=visit, note_id=note_id[kept], text=notes[kept], time=time)

    def add_measures(self, events: Events, column: str, value: Float[np.ndarray, " rows"]) -> None:
        """Adds weights or heights. A visit without one takes the median of those known by its discharge.

        Args:
            events: Whose the rows are, and when they happened.
            column: weight_kg or height_cm.
            value: The measures in that unit, [rows].
        """
        lowest, highest = PLAUSIBLE[column]
        plausible = (value >= lowest) & (value <= highest)
        visit, time, kept = self._place(events, ~plausible, f"impossible {column}")
        late = time > self.visits.end.to_numpy()[visit]
        count_dropped(self.reading, events.table, f"{column} charted after discharge", late)
        measures = pd.DataFrame({"visit": visit, "value": value[kept]})
        self._measures[column].append(measures[~late])

    def carry_forward(self, column: str, measures: pd.DataFrame) -> None:
        """Gives each visit that lacks a weight or a height the latest that its patient had by discharge.

        Args:
            column: weight_kg or height_cm.
            measures: patient_id, time and value. Several at one time count as their median.
        """
        measures = measures.astype({"patient_id": "string"})
        measures = measures.groupby(["time", "patient_id"]).value.median().reset_index()
        discharges = self.visits[["patient_id", "end"]].sort_values("end").reset_index(names="visit")
        latest = pd.merge_asof(discharges, measures, left_on="end", right_on="time", by="patient_id")
        self.visits[column] = self.visits[column].fillna(latest.set_index("visit").value)

    def settle_measures(self) -> None:
        """Fills visits from the measures so far, so that later ones only fill what is still unknown."""
        for column, frames in self._measures.items():
            medians = pd.concat(frames).groupby("visit").value.median()
            self.visits[column] = self.visits[column].fillna(medians)
        self._measures.clear()

    def finish(self, format: str, parts: dict[str, str] | None = None) -> Records:
        """Joins everything that was added. The builder cannot be used afterwards.

        Args:
            format: The name of the data set's format.
            parts: The data set's own split, by patient id.

        Returns:
            The records, without note concepts.

        Raises:
            InputError: No visit has a code, or one has more than `data.max_codes_per_visit`.
        """
        self.settle_measures()
        pa.default_memory_pool().release_unused()
        code_rows = self._codes.pop_all()
        codes = self._distinct_codes(code_rows)
        self._check_codes(codes)
        labs = self._labs.pop_all()
        notes = self._notes.pop_all().sort_values(["visit", "time", "text"], ignore_index=True)
        if self.reading.zones == {"local", "offset"} and not self.reading.options.timezone:
            warn("Some times have a UTC offset and some have none, and those are read as UTC. Set data.timezone.")
        return Records(
            visits=self.visits,
            codes=codes,
            labs=labs,
            notes=notes,
            spans=_no_spans(),
            links=pd.DataFrame({"concept": [], "code": []}, dtype="string"),
            sources=code_rows.drop(columns="time").dropna().drop_duplicates(ignore_index=True),
            dated=self.dated,
            format=format,
            names=self._names_in_use(codes, labs),
            parts=parts or {},
            rows=dict(self.reading.rows),
            dropped=dict(sorted(self.reading.dropped.items())),
        )

    def _place(
        self, events: Events, unusable: Bool[np.ndarray, " rows"], reason: str
    ) -> tuple[Int[np.ndarray, " kept"], Float[np.ndarray, " kept"], Bool[np.ndarray, " rows"]]:
        """Gives the kept rows' visits, the times at which they became known, and which rows are kept."""
        visit, problems = self._placer.place(events)
        count_dropped(self.reading, events.table, reason, unusable)
        for problem, mask in problems.items():
            count_dropped(self.reading, events.table, problem, mask & ~unusable)
        kept = (visit >= 0) & ~unusable
        visit = visit[kept]
        discharge = self.visits.end.to_numpy()[visit]
        time = discharge if events.time is None else events.time[kept]
        at_discharge = np.broadcast_to(events.at_discharge, kept.shape)[kept]
        waits_for_discharge = np.isnan(time) | (at_discharge & (time < discharge))
        return visit, np.where(waits_for_discharge, discharge, time), kept

    def _distinct_codes(self, code_rows: pd.DataFrame) -> pd.DataFrame:
        """Keeps each code once in a visit, at the time that it was first known."""
        codes = code_rows.groupby(["visit", "code"], observed=True).time.min().reset_index()
        repeats = len(code_rows) - len(codes)
        if repeats:
            self.reading.dropped["codes: repeat of a code within its visit"] += repeats
        return codes

    def _check_codes(self, codes: pd.DataFrame) -> None:
        if codes.empty:
            message = "The cohort is empty: no visit has a code."
            reasons = [f"{reason} ({count:,})" for reason, count in self.reading.dropped.items()]
            if reasons:
                message += f" Rows left out: {'; '.join(reasons)}."
            raise InputError(message)
        counts = np.bincount(codes.visit)
        limit = self.reading.options.max_codes_per_visit
        if counts.max() > limit:
            visit_id = self.visits.visit_id.iloc[int(counts.argmax())]
            raise InputError(
                f"Visit {visit_id!r} has {counts.max():,} distinct codes, "
                f"above data.max_codes_per_visit ({limit:,}). Check the visit ids, or raise the limit."
            )

    def _names_in_use(self, codes: pd.DataFrame, labs: pd.DataFrame) -> dict[str, str]:
        used = set(codes.code.cat.categories)
        used.update(f"lab/{item}" for item in labs.item.cat.categories)
        return {key: name for key, name in sorted(self._names.items()) if key in used}


def _for_each_row(values: str | pd.Categorical | None, rows: int) -> pd.Categorical:
    """Repeats a single value, or None as a missing one, and leaves a column as it is."""
    if values is None or isinstance(values, str):
        return text.constant(values, rows)
    return values


def _text_results(words: pd.Categorical, numeric: Bool[np.ndarray, " rows"]) -> pd.Categorical:
    """Gives the results in lower case, and missing where the row has a number or the text is no result."""

    def clean(results: pd.Series) -> pd.Series:
        return text.without_missing(results.str.lower()).mask(results.str.fullmatch(_NO_RESULT))

    words = pd.Categorical.from_codes(np.where(numeric, -1, words.codes), dtype=words.dtype, validate=False)
    return text.relabel(words, clean)


def _levels(
    value: Float[np.ndarray, " rows"], low: Float[np.ndarray, " rows"] | None, high: Float[np.ndarray, " rows"] | None
) -> Int[np.ndarray, " rows"]:
    """Places each value against its reference range, of which one end may be missing."""
    level = np.full(len(value), NO_RANGE, np.int8)
    if low is None or high is None:
        return level
    has_range = ~(np.isnan(low) & np.isnan(high))
    level[~np.isnan(value) & has_range] = NORMAL
    level[value < low] = LOW
    level[value > high] = HIGH
    return level


def _no_spans() -> pd.DataFrame:
    empty = np.zeros(0, np.int32)
    return pd.DataFrame({"note": empty, "start": empty, "stop": empty, "concept": text.concatenate([])})
