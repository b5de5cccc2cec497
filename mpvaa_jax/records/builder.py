"""Turns a reader's visits and events into records, by the rules that every format shares."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.base import Records, no_spans
from mpvaa_jax.records.codes.checks import is_malformed, split_code_lists
from mpvaa_jax.records.codes.keys import code_keys
from mpvaa_jax.records.deaths import settle_deaths
from mpvaa_jax.records.doubts import count_signs
from mpvaa_jax.records.extras import Extras
from mpvaa_jax.records.growing import GrowingTable
from mpvaa_jax.records.knowing import Knowledge, Known
from mpvaa_jax.records.measures import Measures
from mpvaa_jax.records.placing import Placer
from mpvaa_jax.records.results import LabUnits, as_float32, bounded_results, lab_keys, levels, text_results
from mpvaa_jax.records.sorting import Sorter
from mpvaa_jax.records.stays import make_stays
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import HOUR
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.timing import Events, is_billing_code
from mpvaa_jax.records.visits import tidy_visits, with_whole_last_days

_KNOWN_COLUMNS = {"known_visit": np.int32, "known_time": float}
_CODE_COLUMNS = {"visit": np.int32, "code": "category", "source": "category", "time": float} | _KNOWN_COLUMNS
_LAB_COLUMNS = {
    "visit": np.int32,
    "item": "category",
    "value": np.float32,
    "text": "category",
    "level": np.int8,
    "time": float,
}
_NOTE_COLUMNS = {"visit": np.int32, "note_id": "category", "text": "string", "time": float} | _KNOWN_COLUMNS
_REPEAT = "repeat of a code within its visit"
_MALFORMED = (
    "These codes do not have the form of their ICD version, and are kept as they are: {values}. "
    "Check their kind and system, or set data.drop_malformed_codes=true."
)


class Builder:
    """Collects a data set's events chunk by chunk. Rows that it cannot use are counted in `reading.dropped`.

    Args:
        reading: The reading that is under way.
        table: The name of the table of visits, for messages.
        visits: patient_id, visit_id, start and end, and any of a cohort's other visit columns, `INFERRED_COLUMNS`,
            `end_is_day`, and `written_type`, which is the type as the records spell it.
        deaths: patient_id and time of each recorded death.
        dated: Whether times are seconds since 1970, and not only an order.

    Attributes:
        visits: The usable visits, in history order.
        measures: It takes weights and heights.

    Raises:
        InputError: A visit id occurs twice.
    """

    def __init__(
        self,
        reading: Reading,
        table: str,
        visits: pd.DataFrame,
        deaths: pd.DataFrame | None = None,
        *,
        dated: bool = True,
    ) -> None:
        self.reading = reading
        self.dated = dated
        if dated:
            visits = with_whole_last_days(visits, reading)
        self.visits, left_out = tidy_visits(visits, table, reading)
        self.visits["died"], self._deaths = settle_deaths(self.visits, deaths, reading, flagged="died" in visits)
        written_type = visits.set_index("visit_id").get("written_type")
        self._written_type = self.visits.type if written_type is None else self.visits.visit_id.map(written_type)
        self._stays = make_stays(self.visits, visits, dated=dated)
        placer = Placer(self.visits, left_out, reading.options.join_hours if dated else None)
        reach = reading.options.join_hours * HOUR if dated else 0.0
        knowledge = Knowledge(self.visits, self._stays, reach=reach, inferred="first_seen" in visits)
        self._sorter = Sorter(reading, placer, knowledge, self.visits.end.to_numpy(), dated=dated)
        self._extras = Extras(self.visits)
        self.measures = Measures(reading, self.visits, self._sorter, self._extras)
        self._lab_units = LabUnits(reading)
        self._lab_count = 0
        self._codes = GrowingTable(_CODE_COLUMNS)
        self._labs = GrowingTable(_LAB_COLUMNS)
        self._notes = GrowingTable(_NOTE_COLUMNS)
        self._names: dict[str, str] = {}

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
        kind, system, name, source = (_for_each_row(column, len(code)) for column in (kind, system, name, source))
        several = split_code_lists(code)
        if several:
            warn(f"Some cells of the {events.table} table list several codes. Each is read as a row of its own.")
            origin, code = several
            # The one name of a list is that of none of its codes.
            name = text.choose(np.bincount(origin)[origin] == 1, name[origin], text.constant(None, len(code)))
            kind, system, source = (column[origin] for column in (kind, system, source))
            events = events.take(origin)
        key = text.combine([kind, system, code], code_keys)
        events = dataclasses.replace(events, is_billing=events.is_billing | is_billing_code(key))
        reason = "no code"
        if self.reading.options.drop_malformed_codes:
            reason = "no code, or a malformed one"
            key = text.choose(is_malformed(key), text.constant(None, len(key)), key)
        self.reading.note_odd(_MALFORMED, key[is_malformed(key)])
        rows = self._sorter.sort(events, key.isna(), reason)
        placed = rows.placed
        known = _as_columns(rows.known_of(placed))
        self._codes.append(visit=rows.visit, code=key[placed], source=source[placed], time=rows.time, **known)
        outside = rows.outside
        self._extras.add_events(events.patient_id[outside], rows.known_of(outside), key[outside], None, source[outside])
        self.add_names(key, name)

    def add_names(self, keys: pd.Categorical | pd.Series, names: pd.Categorical | pd.Series) -> None:
        """Names codes or lab items. Of several names the first in the alphabet stays, whatever the rows' order.

        Args:
            keys: Code keys, or `lab/<item>`, [rows].
            names: Their names, [rows].
        """
        pairs = pd.DataFrame({"key": keys, "name": names}).drop_duplicates().dropna()
        for key, name in zip(pairs.key, pairs["name"], strict=True):
            name = name.replace("\xa0", " ")
            if key.startswith("lab/"):
                key = key.lower().replace("\xa0", " ")
            self._names[key] = min(name, self._names.get(key, name))

    def add_labs(
        self,
        events: Events,
        item: pd.Categorical,
        value: Float[np.ndarray, " rows"],
        words: pd.Categorical,
        low: Float[np.ndarray, " rows"] | None = None,
        high: Float[np.ndarray, " rows"] | None = None,
        unit: pd.Categorical | None = None,
    ) -> None:
        """Adds lab results.

        Args:
            events: Whose the rows are, and when they happened.
            item: What was measured, in any letter case, [rows].
            value: The result, or NaN, [rows].
            words: The result as text, which is used where `value` is NaN, [rows].
            low: The lower end of the reference range, or NaN, [rows].
            high: Its upper end, or NaN, [rows]. The range is used only if both arrays are given.
            unit: The result's unit, if the table says, [rows].
        """
        item = text.relabel(item, lambda items: items.str.lower().str.replace("\xa0", " "))
        if unit is not None and not unit.isna().all():
            item = self._lab_units.items(item, unit)
        numeric = ~np.isnan(value)
        words = text_results(words, numeric)
        level = levels(value, low, high)
        bounds = np.flatnonzero(text.matches(words, "^[<>≤≥]"))
        if len(bounds) and low is not None and high is not None:
            value = value.copy()
            value[bounds], level[bounds] = bounded_results(words[bounds], low[bounds], high[bounds])
        value = as_float32(value)
        rows = self._sorter.sort(events, item.isna() | (~numeric & words.isna()), "no item or value")
        kept = rows.placed
        columns = {"item": item[kept], "value": value[kept], "text": words[kept], "level": level[kept]}
        self._labs.append(visit=rows.visit, time=rows.time, **columns)
        known = rows.known_of(kept)
        self._extras.revise("labs", _differs(known, rows.visit, rows.time), known, self._lab_count)
        self._lab_count += len(rows.visit)
        if rows.outside.any():
            key = text.combine([item[rows.outside], words[rows.outside]], lab_keys)
            patient = events.patient_id[rows.outside]
            self._extras.add_events(patient, rows.known_of(rows.outside), key, value[rows.outside])

    def add_other_events(
        self, events: Events, keys: list[pd.Categorical], values: list[Float[np.ndarray, " rows"]], reason: str
    ) -> None:
        """Adds events that are neither codes, labs nor notes, which only the timeline network reads.

        Args:
            events: Whose the rows are, and when they happened. Every row names its patient.
            keys: The key of each row's event, and then of its second one, missing where it has none, each [rows].
            values: Their numbers, or NaN, each [rows].
            reason: What the rows are counted under in `Records.timeline_only`.
        """
        rows = self._sorter.sort(events, keys[0].isna(), "no code", only=reason)
        for key, value in zip(keys, values, strict=True):
            kept = (rows.placed | rows.outside) & ~key.isna()
            self._extras.add_events(events.patient_id[kept], rows.known_of(kept), key[kept], as_float32(value[kept]))

    def add_notes(self, events: Events, note_id: pd.Categorical, body: pa.Array) -> None:
        """Adds notes.

        Args:
            events: Whose the rows are, and when they happened.
            note_id: The ids by which annotations refer to the notes, [rows].
            body: The notes' text, [rows].
        """
        notes = pd.Series(body, dtype="string")
        blank = (notes.fillna("").str.strip() == "").to_numpy(bool)
        rows = self._sorter.sort(events, blank, "no text")
        placed = rows.placed
        known = _as_columns(rows.known_of(placed))
        self._notes.append(visit=rows.visit, note_id=note_id[placed], text=notes[placed], time=rows.time, **known)
        outside = rows.outside
        self._extras.add_notes(events.patient_id[outside], rows.known_of(outside), note_id[outside], notes[outside])

    def finish(self, format: str, parts: dict[str, str] | None = None) -> Records:
        """Joins everything that was added. The builder cannot be used afterwards.

        Args:
            format: The name of the data set's format.
            parts: The data set's own split, by patient id.

        Returns:
            The records, without note concepts.

        Raises:
            InputError: A visit has more than `data.max_codes_per_visit`.
        """
        self.measures.settle()
        pa.default_memory_pool().release_unused()
        code_rows = self._codes.pop_all()
        codes = self._distinct_codes(code_rows)
        self._check_codes(codes)
        labs = self._labs.pop_all()
        notes = self._notes.pop_all().sort_values(["visit", "time", "text"], ignore_index=True)
        known = _known_columns(notes)
        self._extras.revise("notes", _differs(known, notes.visit.to_numpy(), notes.time.to_numpy()), known)
        extras = self._extras.finish()
        records = Records(
            visits=self.visits,
            codes=codes,
            labs=labs,
            notes=notes.drop(columns=list(_KNOWN_COLUMNS)),
            spans=no_spans(),
            links=pd.DataFrame({"concept": [], "code": []}, dtype="string"),
            sources=code_rows[["visit", "code", "source"]].dropna().drop_duplicates(ignore_index=True),
            dated=self.dated,
            format=format,
            names=self._names_in_use(codes, labs, extras["events"]),
            parts=parts or {},
            rows=dict(self.reading.rows),
            dropped=dict(sorted(self.reading.dropped.items())),
            stays=self._stays,
            timeline_only=dict(sorted(self._sorter.timeline_only.items())),
            deaths=self._deaths,
            **extras,
        )
        count_signs(records, self.reading, self._written_type, self._sorter)
        return records

    def _distinct_codes(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Keeps each code once in a visit, at the time that it was first known. What that loses becomes events."""
        groups = rows.groupby(["visit", "code"], observed=True)
        codes = groups.time.min().reset_index()
        distinct = groups.ngroup().to_numpy()
        visit = rows.visit.to_numpy()
        known = _known_columns(rows)
        # A source value belongs to one row, and `codes` has no place for it.
        is_in_codes = ~_differs(known, visit, codes.time.to_numpy()[distinct]) & rows.source.isna().to_numpy()
        never = Known(np.full(len(codes), -1, np.int32), np.full(len(codes), np.inf))
        self._extras.revise("codes", np.bincount(distinct[is_in_codes], minlength=len(codes)) == 0, never)
        rest = ~is_in_codes
        patient = self._extras.patients_of(visit[rest])
        known_rest = Known(known.visit[rest], known.time[rest])
        self._extras.add_events(patient, known_rest, rows.code.array[rest], None, rows.source.array[rest])

        is_repeat = pd.Series(distinct).duplicated()
        is_copy = pd.DataFrame({"code": distinct, "time": known.time}).duplicated()
        self._sorter.count("codes", _REPEAT, is_repeat & ~is_copy)
        if is_copy.any():
            self.reading.dropped[f"codes: {_REPEAT}"] += int(is_copy.sum())
        return codes

    def _check_codes(self, codes: pd.DataFrame) -> None:
        counts = np.bincount(codes.visit)
        limit = self.reading.options.max_codes_per_visit
        if counts.max(initial=0) > limit:
            visit_id = self.visits.visit_id.iloc[int(counts.argmax())]
            raise InputError(
                f"Visit {visit_id!r} has {counts.max():,} distinct codes, "
                f"above data.max_codes_per_visit ({limit:,}). Check the visit ids, or raise the limit."
            )

    def _names_in_use(self, codes: pd.DataFrame, labs: pd.DataFrame, events: pd.DataFrame) -> dict[str, str]:
        used = set(codes.code.cat.categories)
        used.update(f"lab/{item}" for item in labs.item.cat.categories)
        used.update(key.replace("lab//", "lab/").partition("=text:")[0] for key in events.key.cat.categories)
        return {key: name for key, name in sorted(self._names.items()) if key in used}


def _for_each_row(values: str | pd.Categorical | None, rows: int) -> pd.Categorical:
    """Repeats a single value, or None as a missing one, and leaves a column as it is."""
    if values is None or isinstance(values, str):
        return text.constant(values, rows)
    return values


def _as_columns(known: Known) -> dict[str, np.ndarray]:
    return {"known_visit": known.visit, "known_time": known.time}


def _known_columns(table: pd.DataFrame) -> Known:
    return Known(table.known_visit.to_numpy(), table.known_time.to_numpy())


def _differs(
    known: Known, visit: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    return (known.visit != visit) | (known.time != time)
