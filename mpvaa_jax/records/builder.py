"""Turns a reader's visits and events into records, by the rules that every format shares."""

import dataclasses
import functools
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.base import Records, no_spans
from mpvaa_jax.records.births import earliest_by_age, earliest_by_birth
from mpvaa_jax.records.codes.checks import is_malformed, split_code_lists
from mpvaa_jax.records.codes.keys import code_keys
from mpvaa_jax.records.deaths import settle_deaths
from mpvaa_jax.records.doubts import count_signs
from mpvaa_jax.records.extras import Extras
from mpvaa_jax.records.growing import GrowingTable
from mpvaa_jax.records.item_units import without_unit
from mpvaa_jax.records.knowing import Knowledge, Known
from mpvaa_jax.records.measures import Measures
from mpvaa_jax.records.midnights import Midnights
from mpvaa_jax.records.placing import Placer
from mpvaa_jax.records.result_tables import LAB, ResultTables
from mpvaa_jax.records.results import item_names
from mpvaa_jax.records.sorting import Sorter
from mpvaa_jax.records.stays import make_stays
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.dates import HOUR
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.zones import ZONES
from mpvaa_jax.records.timing import Events, is_billing_code
from mpvaa_jax.records.visits import tidy_visits, with_whole_last_days, without_stand_in_dates

_KNOWN_COLUMNS = {"known_visit": np.int32, "known_time": float}
_CODE_COLUMNS = {"visit": np.int32, "code": "category", "source": "category", "time": float} | _KNOWN_COLUMNS
_NOTE_COLUMNS = {"visit": np.int32, "note_id": "category", "text": "string", "time": float} | _KNOWN_COLUMNS
_REPEAT = "repeat of a code within its visit"
_MALFORMED = (
    "These codes do not have the form of their ICD version, and are kept as they are: {values}. "
    "Check their kind and system, or set data.drop_malformed_codes=true."
)


class Builder:
    """Collects a data set's events chunk by chunk. Rows that it cannot use are counted in `reading.dropped`.

    `visits` has patient_id, visit_id, start, end, start_is_day and end_is_day, and any of a cohort's other visit
    columns, `INFERRED_COLUMNS`, and `written_type`, which is the type as the records spell it. `deaths` has patient_id,
    time and is_day of each recorded death.

    Attributes:
        visits: The usable visits, in history order.
        measures: It takes weights and heights.
        results: It takes lab results, and other events that may have a result.
    """

    def __init__(
        self,
        reading: Reading,
        table: str,
        visits: pd.DataFrame,
        deaths: pd.DataFrame | None = None,
        born: pd.Series | None = None,
        *,
        dated: bool = True,
    ) -> None:
        self.reading = reading
        self.dated = dated
        earliest = pd.Series([], dtype=float)
        if dated:
            earliest = earliest_by_age(visits) if born is None else earliest_by_birth(born)
            visits = with_whole_last_days(without_stand_in_dates(visits, earliest, reading), reading)
        self.visits, left_out = tidy_visits(visits, table, reading)
        if deaths is not None:
            deaths = deaths.assign(time=deaths.time.mask(deaths.time < deaths.patient_id.map(earliest).astype(float)))
        says_how_it_ended = self.visits.visit_id.isin(visits.visit_id[visits.died.notna()] if "died" in visits else [])
        self.visits["died"], self._deaths = settle_deaths(self.visits, deaths, reading, ~says_how_it_ended)
        written_type = visits.set_index("visit_id").get("written_type")
        self._written_type = self.visits.type if written_type is None else self.visits.visit_id.map(written_type)
        self._stays = make_stays(self.visits, visits, dated=dated)
        placer = Placer(self.visits, left_out, reading.options.join_hours if dated else None, earliest)
        reach = reading.options.join_hours * HOUR if dated else 0.0
        knowledge = Knowledge(self.visits, self._stays, reach=reach, inferred="first_seen" in visits)
        self._sorter = Sorter(reading, placer, knowledge, self.visits.end.to_numpy())
        self._extras = Extras(self.visits)
        self.measures = Measures(reading, self.visits, self._sorter, self._extras)
        self._midnights = Midnights()
        self.results = ResultTables(reading, self._sorter, self._extras, self._midnights)
        self._codes = GrowingTable(_CODE_COLUMNS)
        self._notes = GrowingTable(_NOTE_COLUMNS)
        self._names: dict[str, Counter[str]] = {}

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
        """Adds diagnoses, procedures or medications."""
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
        self.add_names(key, name, of_rows=True)
        add = functools.partial(self._add_codes, reason=reason)
        self._midnights.hand_over(add, events, key, {"key": key, "source": source})

    def _add_codes(self, events: Events, key: pd.Categorical, source: pd.Categorical, reason: str) -> None:
        rows = self._sorter.sort(events, key.isna(), reason)
        placed = rows.placed
        known = _as_columns(rows.known_of(placed))
        self._codes.append(visit=rows.visit, code=key[placed], source=source[placed], time=rows.time, **known)
        outside = rows.outside
        self._extras.add_events(events.patient_id[outside], rows.known_of(outside), key[outside], None, source[outside])

    def add_names(
        self, keys: pd.Categorical | pd.Series, names: pd.Categorical | pd.Series, *, of_rows: bool = False
    ) -> None:
        """Names codes or lab items. Of several names, the one that most rows have stays."""
        pairs = pd.DataFrame({"key": keys, "name": names}).groupby(["key", "name"], observed=True).size()
        written = pd.Series(pairs.index.get_level_values("key"), dtype="string")
        own_keys = written.mask(written.str.startswith("lab/"), item_names(written))
        for key, name, rows in zip(own_keys, pairs.index.get_level_values("name"), pairs, strict=True):
            self._names.setdefault(key, Counter())[name.replace("\xa0", " ")] += rows * of_rows

    def add_notes(self, events: Events, note_id: pd.Categorical, body: pa.Array) -> None:
        """Adds notes."""
        notes = pd.Series(body, dtype="string")
        blank = (notes.fillna("").str.strip() == "").to_numpy(bool)
        rows = self._sorter.sort(events, blank, "no text")
        placed = rows.placed
        known = _as_columns(rows.known_of(placed))
        self._notes.append(visit=rows.visit, note_id=note_id[placed], text=notes[placed], time=rows.time, **known)
        outside = rows.outside
        self._extras.add_notes(events.patient_id[outside], rows.known_of(outside), note_id[outside], notes[outside])

    def finish(self, format: str, parts: dict[str, str] | None = None) -> Records:
        """Joins everything that was added. The builder cannot be used afterwards."""
        self._midnights.release()
        self.measures.settle()
        pa.default_memory_pool().release_unused()
        code_rows = self._codes.pop_all()
        codes = self._distinct_codes(code_rows)
        self._check_codes(codes)
        labs, units = self.results.finish()
        notes = self._notes.pop_all().sort_values(["visit", "time", "text"], ignore_index=True)
        known = _known_columns(notes)
        self._extras.revise("notes", known.differs(notes.visit.to_numpy(), notes.time.to_numpy()), known)
        extras = self._extras.finish()
        findings = self.reading.findings
        findings.names = self._names_in_use(codes, labs, extras["events"], units)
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
            names=findings.commonest_names(),
            units=units,
            zones=tuple(sorted(findings.seen.get(ZONES, ()))),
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
        is_in_codes = ~known.differs(visit, codes.time.to_numpy()[distinct]) & rows.source.isna().to_numpy()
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

    def _names_in_use(
        self, codes: pd.DataFrame, labs: pd.DataFrame, events: pd.DataFrame, units: dict[str, str]
    ) -> dict[str, Counter[str]]:
        keys = {*codes.code.cat.categories, *(LAB + item for item in labs.item.cat.categories)}
        keys.update(key.partition("=text:")[0] for key in events.key.cat.categories)
        names = {}
        for key in keys:
            item = without_unit(key, units)
            counts = self._names.get(item.replace(LAB, "lab/", 1))
            if counts:
                with_unit = {name + key.removeprefix(item): int(rows) for name, rows in counts.items()}
                names[key.replace(LAB, "lab/", 1)] = Counter(with_unit)
        return names


def _for_each_row(values: str | pd.Categorical | None, rows: int) -> pd.Categorical:
    """Repeats a single value, or None as a missing one, and leaves a column as it is."""
    if values is None or isinstance(values, str):
        return text.constant(values, rows)
    return values


def _as_columns(known: Known) -> dict[str, np.ndarray]:
    return {"known_visit": known.visit, "known_time": known.time}


def _known_columns(table: pd.DataFrame) -> Known:
    return Known(table.known_visit.to_numpy(), table.known_time.to_numpy())
