"""Turns a reader's visits and events into a cohort, by the rules that every format shares."""

import dataclasses
import functools
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.building.collecting import Collector
from mpvaa_jax.readers.building.known_times import Knowledge
from mpvaa_jax.readers.building.lab_results import ResultTables
from mpvaa_jax.readers.building.measures import Measures
from mpvaa_jax.readers.building.midnights import Midnights
from mpvaa_jax.readers.building.patients import People, earliest_by_age, earliest_by_birth, settle_deaths
from mpvaa_jax.readers.building.placing import Placer
from mpvaa_jax.readers.building.sorting import Sorter
from mpvaa_jax.readers.building.stays import make_stays
from mpvaa_jax.readers.building.visits import tidy_visits, with_whole_last_days, without_stand_in_dates
from mpvaa_jax.readers.codes.checks import is_malformed, split_code_lists
from mpvaa_jax.readers.codes.keys import code_keys
from mpvaa_jax.readers.doubts import NO_RECORDS, count_signs
from mpvaa_jax.readers.item_units import without_unit
from mpvaa_jax.readers.results import item_names
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.tables.zones import ZONES
from mpvaa_jax.readers.timing import SourceRows, is_billing_code
from mpvaa_jax.records import categories
from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import CODE_PREFIXES, IN_WORDS, LAB, in_cohort_order, table_of

_REPEAT = "repeat of a code within its visit"
_MALFORMED = (
    "These codes do not have the form of their ICD version, and are kept as they are: {values}. "
    "Check their kind and system, or set data.drop_malformed_codes=true."
)


class Builder:
    """Collects a data set's events chunk by chunk. Rows that it cannot use are counted in `reading.dropped`.

    `visits` has patient_id, visit_id, start, end, start_is_day and end_is_day, and any of a cohort's other visit
    columns, `INFERRED_COLUMNS`, and `written_type`, which is the type as the records spell it. It is None if the data
    set has no such table, and then no row waits to see whether a stay begins.

    Attributes:
        visits: The usable visits, in history order.
        measures: It takes weights and heights.
        results: It takes lab results, and other events that may have a result.
    """

    def __init__(
        self, reading: Reading, table: str, visits: pd.DataFrame | None, people: People, *, dated: bool = True
    ) -> None:
        self.reading = reading
        self.dated = dated
        self._people = people
        has_visits = visits is not None
        reach = reading.options.join_hours * HOUR if dated and has_visits else 0.0
        if visits is None:
            visits = table_of("visits").assign(start_is_day=False, end_is_day=False)
        earliest = pd.Series([], dtype=float)
        if dated:
            born = people.rows.set_index("patient_id")
            earliest = earliest_by_birth(born.get("earliest_birth", born.birth)).combine_first(earliest_by_age(visits))
            visits = with_whole_last_days(without_stand_in_dates(visits, earliest, reading), reading)
        self.visits, left_out = tidy_visits(visits, table, reading)
        deaths = people.deaths
        if deaths is not None:
            deaths = deaths.assign(time=deaths.time.mask(deaths.time < deaths.patient_id.map(earliest).astype(float)))
        says_how_it_ended = categories.is_in(
            self.visits.visit_id, visits.visit_id[visits.reindex(columns=["died"]).died.notna()]
        )
        self.visits["died"], self._deaths = settle_deaths(self.visits, deaths, reading, ~says_how_it_ended)
        written_type = visits.set_index("visit_id").get("written_type")
        self._written_type = self.visits.type if written_type is None else self.visits.visit_id.map(written_type)
        self._stays = make_stays(self.visits, visits, dated=dated)
        placer = Placer(self.visits, left_out, reading.options.join_hours if dated else None, earliest)
        knowledge = Knowledge(self.visits, self._stays, reach=reach, inferred="first_seen" in visits)
        self._sorter = Sorter(reading, placer, knowledge, self.visits, has_visits=has_visits)
        self._collector = Collector()
        self._midnights = Midnights()
        self.measures = Measures(reading, self.visits, self._sorter, self._collector)
        self.results = ResultTables(reading, self._sorter, self._collector, self._midnights)
        self._names: dict[str, Counter[str]] = {}

    def add_codes(
        self,
        events: SourceRows,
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
            name = categories.choose(
                np.bincount(origin)[origin] == 1, name[origin], categories.constant(None, len(code))
            )
            kind, system, source = (column[origin] for column in (kind, system, source))
            events = events.take(origin)
        key = categories.combine([kind, system, code], code_keys)
        events = dataclasses.replace(events, is_billing=events.is_billing | is_billing_code(key))
        reason = "no code"
        if self.reading.options.drop_malformed_codes:
            reason = "no code, or a malformed one"
            key = categories.choose(is_malformed(key), categories.constant(None, len(key)), key)
        self.reading.note_odd(_MALFORMED, key[is_malformed(key)])
        self.add_names(key, name, of_rows=True)
        add = functools.partial(self._add_codes, reason=reason)
        self._midnights.hand_over(add, events, key, {"key": key, "source": source})

    def _add_codes(self, events: SourceRows, key: pd.Categorical, source: pd.Categorical, reason: str) -> None:
        self._collector.add_events(self._sorter.sort(events, key.isna(), reason), key, source=source)

    def add_names(
        self, keys: pd.Categorical | pd.Series, names: pd.Categorical | pd.Series, *, of_rows: bool = False
    ) -> None:
        """Names codes or lab items. Of several names, the one that most rows have stays."""
        pairs = pd.DataFrame({"key": keys, "name": names}).groupby(["key", "name"], observed=True).size()
        written = pd.Series(pairs.index.get_level_values("key"), dtype="string")
        own_keys = written.mask(written.str.startswith("lab/"), item_names(written))
        for key, name, rows in zip(own_keys, pairs.index.get_level_values("name"), pairs, strict=True):
            self._names.setdefault(key, Counter())[name.replace("\xa0", " ")] += rows * of_rows

    def add_notes(self, events: SourceRows, note_id: pd.Categorical, body: pa.Array) -> None:
        """Adds notes."""
        notes = pd.Series(body, dtype="string")
        blank = (notes.fillna("").str.strip() == "").to_numpy(bool)
        self._collector.add_documents(self._sorter.sort(events, blank, "no text"), note_id, notes)

    def add_vectors(self, events: SourceRows, view: pd.Categorical, vector: ExtensionArray) -> None:
        """Adds vectors, which only the timeline network reads."""
        self._midnights.hand_over(self._add_vectors, events, view, {"view": view, "vector": vector})

    def _add_vectors(self, events: SourceRows, view: pd.Categorical, vector: ExtensionArray) -> None:
        rows = self._sorter.sort(events, view.isna(), "no view", counts_outside=False)
        self._sorter.count(events.table, "a vector", rows.is_kept)
        self._collector.add_vectors(rows, view, vector)

    def finish(self, format: str) -> Cohort:
        """Joins everything that was added. The builder cannot be used afterwards."""
        self._midnights.release()
        self.measures.settle()
        pa.default_memory_pool().release_unused()
        units = self.results.finish()
        patients = self._patients()
        patient_ids = pd.Index(patients.patient_id.array)
        events, documents, vectors = self._collector.finish(
            self._sorter.patient_ids, patient_ids, pd.Index(self.visits.visit_id.array)
        )
        self._check_codes(events)
        findings = self.reading.findings
        findings.names = self._names_in_use(events.code.cat.categories, units)
        cohort = Cohort(
            patients=patients,
            gaps=table_of("gaps", patients[["patient_id"]].merge(self._people.gaps)),
            visits=self.visits,
            stays=self._stays,
            events=events,
            documents=documents,
            vectors=vectors,
            dated=self.dated,
            format=format,
            names=findings.commonest_names(),
            units=units,
            zones=tuple(sorted(findings.seen.get(ZONES, ()))),
            rows=dict(self.reading.rows),
            dropped=dict(sorted(self.reading.dropped.items())),
            timeline_only=dict(sorted(self._sorter.timeline_only.items())),
        )
        count_signs(cohort, self.reading, self._written_type, self._sorter)
        return cohort

    def _patients(self) -> pd.DataFrame:
        people = self._people
        with_records = pd.DataFrame({"patient_id": self._sorter.patient_ids}, dtype="string")
        if people.needs_records:
            has_none = ~categories.is_in(people.rows.patient_id, with_records.patient_id)
            count_dropped(self.reading, people.table, NO_RECORDS, has_none)
        patients = with_records.merge(people.rows, how="left" if people.needs_records else "outer")
        patients["death"] = patients.patient_id.map(self._deaths)
        return in_cohort_order(
            table_of("patients", patients), categories.is_in(patients.patient_id, self.visits.patient_id)
        )

    def _check_codes(self, events: pd.DataFrame) -> None:
        """Counts the codes that repeat within their visit, and refuses a visit that has too many."""
        rows = events.loc[starts_with(events.code, CODE_PREFIXES), ["hindsight_visit_id", "code", "time"]]
        rows = rows[rows.hindsight_visit_id.notna()]
        is_repeat = rows.duplicated(["hindsight_visit_id", "code"])
        is_copy = rows.duplicated()
        self._sorter.count("codes", _REPEAT, is_repeat & ~is_copy)
        count_dropped(self.reading, "codes", _REPEAT, is_copy)
        counts = rows.hindsight_visit_id[~is_repeat].value_counts()
        limit = self.reading.options.max_codes_per_visit
        if (counts > limit).any():
            raise InputError(
                f"Visit {counts.idxmax()!r} has {counts.max():,} distinct codes, "
                f"above data.max_codes_per_visit ({limit:,}). Check the visit ids, or raise the limit."
            )

    def _names_in_use(self, codes: pd.Index, units: dict[str, str]) -> dict[str, Counter[str]]:
        keys = {key.partition(IN_WORDS)[0] for key in codes.tolist()}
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
        return categories.constant(values, rows)
    return values
