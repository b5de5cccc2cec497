"""Reads plain tables: patients, visits, codes, labs, notes, events and vectors."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.building.patients import People, distinct_patients
from mpvaa_jax.readers.formats.plain.own_views import read_vectors, read_views, vector_columns
from mpvaa_jax.readers.results import Results, read_results
from mpvaa_jax.readers.spellings import genders, one_of
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk, When
from mpvaa_jax.readers.tables.folder import Folder, some_of
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.readers.visit_types import visit_type_spellings
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import IN_VIEW, KINDS

_SPREADSHEET_DAYS = (25_569, 54_789)
"""The years 1970 to 2050, as a spreadsheet counts days."""
_VISIT_COLUMNS = ["patient_id", "visit_id", "start"]
_OPTIONAL_VISIT_COLUMNS = ["end", "age", "gender", "weight_kg", "height_cm", "type", "died"]
_PATIENT_FACTS = ["birth", "gender", "death", "observed_from", "observed_until", "hospital"]
_EVENT_COLUMNS = ["visit_id", "patient_id", "time"]
_VISIT_TYPES = "inpatient, emergency or outpatient. Say which it is, as in data.visit_type_rules=TYPE=inpatient"
_NO_EVENTS = "There is no codes table, no labs table and no notes table, nor events or vectors. A cohort needs one."
_INDEX_COLUMNS = ("unnamed:", "__index_level_")
"""How pandas names a row number that it has saved."""
_NEAR_NAME = 0.75
_MEANT_AS_VISITS = r"visits?[^a-z].*"
_WHEN = r"(?:_?(?:date|time|dt|dttm|at|ts))*"
_OTHER_NAMES = {
    "end": rf"(?:(?:visit|encounter|enc|stay|admission|hospital|hosp)_?)?(?:end|stop|disch(?:arged?)?|out){_WHEN}",
    "unit": r"(?:(?:value|result|lab|item)_?)?(?:units?|uom|unit_of_measure(?:ment)?|unit_name)",
    "birth": rf"dob|born|birthday|(?:(?:date|year)_?of_?)?birth(?:_?year)?{_WHEN}",
    "death": rf"dod|(?:date_?of_?)?(?:death|died|dead|deceased){_WHEN}",
    "observed_from": rf"(?:obs(?:ervation)?(?:_period)?|follow_?up|enroll?(?:ment)?)_?(?:start|from){_WHEN}",
    "observed_until": rf"(?:(?:obs(?:erv(?:ation|ed))?(?:_period)?|follow_?up|enroll?(?:ment)?)_?(?:end|until|to)"
    rf"|(?:last|end_of)_?(?:seen|contact|follow_?up)|censor(?:ed|ing)?){_WHEN}",
}
"""Without these columns the rest of a table is misread, so one that is there under another name is not passed over."""
_ONLY_AN_ORDER = "starts that are plain numbers"
_KINDS = {name: name for name in KINDS}


def read_folder(folder: Folder) -> Cohort:
    """Reads a folder of plain tables."""
    found = {name: folder.find(name) for name in ("patients", "visits", *EVENT_TABLES)}
    tables = {name: table for name, table in found.items() if table}
    if "vectors" in tables and all(
        "e0" in names and "view" not in names for names in tables["vectors"].headers(["e0"])
    ):
        del tables["vectors"]  # It is what `mpvaa embed` wrote beside the records.
    if tables.keys().isdisjoint(EVENT_TABLES):
        raise InputError(_NO_EVENTS + folder.passed_over())
    if any(re.fullmatch(_MEANT_AS_VISITS, name.lower()) for name in folder.unread()):
        tables["visits"] = folder.require("visits")
    return read_tables(tables)


def read_tables(tables: Mapping[str, Table]) -> Cohort:
    """Reads plain tables by name, from files or from DataFrames. They must share one `Reading`."""
    with_events = [tables[name] for name in EVENT_TABLES if name in tables]
    if not with_events:
        raise InputError(_NO_EVENTS)
    visits = None
    dated = True
    if "visits" in tables:
        visits, dated = _read_visits(tables["visits"])
    else:
        for table in with_events:
            _check_needs_no_visits(table)
    people = _read_patients(tables["patients"], dated=dated) if "patients" in tables else People()
    if visits is not None:
        visits = _with_patient_facts(visits, people)
    builder = Builder(with_events[0].reading, "visits", visits, people, dated=dated)
    for table in with_events:
        EVENT_TABLES[table.name](builder, table)
    return builder.finish("plain")


def _check_needs_no_visits(table: Table) -> None:
    """Refuses rows that name their visits when there are none, since a discharge decides when they are known."""
    for header in table.headers(_EVENT_COLUMNS):
        if not {"patient_id", "time"} <= set(header):
            raise InputError(f"There is no visits table, so the {table.name} table needs patient_id and time.")
        if "visit_id" in header:
            raise InputError(
                f"The {table.name} table has a column visit_id, and there is no visits table. Add that table, "
                f"or place the rows by their times alone with data.columns={table.name}.visit_id="
            )


def _read_patients(table: Table, *, dated: bool) -> People:
    def convert(chunk: Chunk) -> dict[str, object]:
        death = _when(chunk, "death", dated=dated)
        start = _when(chunk, "observed_from", dated=dated).time
        end = _when(chunk, "observed_until", dated=dated).latest
        if (end < start).any():
            chunk.fail("observed_until", end < start, "is before observed_from.")
        return {
            "patient_id": chunk.required_ids("patient_id"),
            "birth": _births(chunk, dated=dated),
            "gender": genders(chunk, "gender"),
            "observed_from": start,
            "observed_until": end,
            "hospital": chunk.ids("hospital"),
            "time": death.time,
            "is_day": death.is_day,
        }

    rows = distinct_patients(table.frame(convert, ["patient_id"], _PATIENT_FACTS))
    _name_unused_columns(table, ["patient_id", *_PATIENT_FACTS])
    deaths = rows[["patient_id", "time", "is_day"]].dropna()
    return People(table.name, rows.drop(columns=["time", "is_day"]), deaths, needs_records=False)


def _births(chunk: Chunk, *, dated: bool) -> Float[np.ndarray, " rows"]:
    """Reads dates of birth. One that is only a year is put in the middle of it."""
    written = categories.relabel(chunk.text("birth"), categories.without_missing)
    if not dated and not written.isna().all():
        chunk.fail("birth", ~written.isna(), "gives no age, as the visits' start is only an order. Give visits an age.")
    is_year = categories.matches(written, r"^\d{4}(?:[.,]0)?$")
    birth = np.full(len(chunk), np.nan)
    birth[~is_year] = chunk.where(~is_year).when("birth").time
    years = (chunk.where(is_year).numbers("birth") - 1970).astype(int).astype("datetime64[Y]")
    birth[is_year] = dates.seconds(years + np.timedelta64(6, "M"))
    return birth


def _with_patient_facts(visits: pd.DataFrame, people: People) -> pd.DataFrame:
    """Fills in each age and gender that a visit lacks. A date of death settles a blank `died`."""
    facts = visits[["patient_id"]].merge(people.rows, how="left")
    age = (visits.start - facts.birth) / dates.YEAR
    age = age.mask(age.between(-1, 0), 0)  # A guessed day of birth can fall after a newborn's first visits.
    has_death = people.deaths is not None and categories.is_in(visits.patient_id, people.deaths.patient_id)
    died = np.where(has_death, visits.died, visits.died.fillna(0))
    return visits.assign(age=visits.age.fillna(age), gender=visits.gender.fillna(facts.gender), died=died)


def _read_visits(table: Table) -> tuple[pd.DataFrame, bool]:
    """Reads the visits. The first chunk that has rows settles whether times are dates, or only an order."""
    findings = table.reading.findings
    only_an_order: bool | None = None

    def convert(chunk: Chunk) -> dict[str, object]:
        nonlocal only_an_order
        if only_an_order is None and len(chunk):
            only_an_order = findings.anywhere(_ONLY_AN_ORDER, chunk.holds_numbers("start"))
        start = _when(chunk, "start", dated=not only_an_order)
        end = _when(chunk, "end", dated=not only_an_order) if "end" in chunk else start
        return {
            "patient_id": chunk.required_ids("patient_id"),
            "visit_id": chunk.required_ids("visit_id"),
            "start": start.time,
            "start_is_day": start.is_day,
            "end": end.time,
            "end_is_day": end.is_day,
            "gender": genders(chunk, "gender"),
            "type": one_of(chunk, "type", visit_type_spellings(table.reading), _VISIT_TYPES),
            "written_type": chunk.ids("type"),
            "died": chunk.flags("died"),
            "age": _ages(chunk),
            "weight_kg": _measures(chunk, "weight_kg"),
            "height_cm": _measures(chunk, "height_cm"),
        }

    visits = table.frame(convert, _VISIT_COLUMNS, _OPTIONAL_VISIT_COLUMNS)
    _name_unused_columns(table, _VISIT_COLUMNS + _OPTIONAL_VISIT_COLUMNS)
    only_an_order = findings.anywhere(_ONLY_AN_ORDER, bool(only_an_order))
    if only_an_order:
        like_days = visits.start.dropna().between(*_SPREADSHEET_DAYS)
        findings.signs["starts like a spreadsheet's"] += int(like_days.sum())
        findings.signs["other starts"] += int((~like_days).sum())
    return visits, not only_an_order


def _ages(chunk: Chunk) -> Float[np.ndarray, " rows"]:
    """Reads ages, with 90+ and >89 both as 90, and <1 as 0."""
    age = chunk.text("age")
    return chunk.bounds("age") + categories.matches(age, "^>[^=]") - categories.matches(age, "^<[^=]")


def _measures(chunk: Chunk, column: str) -> Float[np.ndarray, " rows"]:
    """Keeps an infinite value, so that it is counted as impossible and not taken for a missing one."""
    return np.where(categories.matches(chunk.text(column), "^[-+]?inf"), np.inf, chunk.numbers(column))


def _when(chunk: Chunk, column: str, *, dated: bool) -> When:
    never = np.zeros(len(chunk), bool)
    return chunk.when(column) if dated else When(chunk.numbers(column), never, never)


def _name_unused_columns(table: Table, known: list[str]) -> None:
    """Warns of the columns that are not read, each with the nearest of those that the table lacks."""
    for header in table.headers(known):
        absent = [name for name in known if name not in header]
        unused = [name for name in header if name and name not in known and not name.startswith(_INDEX_COLUMNS)]
        for name, wanted in itertools.product(unused, _OTHER_NAMES):
            if wanted in absent and re.fullmatch(_OTHER_NAMES[wanted], name):
                raise InputError(
                    f"The {table.name} table has a column {name}, and none named {wanted}. Read it as that with "
                    f"data.columns={table.name}.{name}={wanted}, or ignore it with data.columns={table.name}.{name}="
                )
        nearest = {name: _nearest(name, absent) for name in unused}
        if not unused:
            continue
        listed = [f"{name} (nearest: {near})" if near else name for name, near in nearest.items()]
        example = max(unused, key=lambda name: bool(nearest[name]))
        warn(
            f"These columns of {table.name} are not read: {some_of(listed)}. Rename one, or ignore it by giving no "
            f"name, as in data.columns={table.name}.{example}={nearest[example]}"
        )


def _nearest(name: str, known: list[str]) -> str:
    """Gives the known name that another starts with, is held by, or nearly is; or nothing."""
    related = [other for other in known if name.startswith(other) or name in other]
    related += ["time"] * ("time" in known and name.endswith(("time", "date")))
    return next(iter(related + difflib.get_close_matches(name, known, n=1, cutoff=_NEAR_NAME)), "")


def _event_chunks(
    builder: Builder, table: Table, required: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[Chunk, SourceRows]]:
    """Yields each chunk of a table of events, with whose its rows are and when they happened."""
    for chunk in table.chunks(required, [*optional, *_EVENT_COLUMNS]):
        if "visit_id" not in chunk and not ("patient_id" in chunk and "time" in chunk):
            raise InputError(f"The {table.name} table has no column visit_id, nor patient_id with time.")
        when = _when(chunk, "time", dated=builder.dated)
        yield chunk, SourceRows(table.name, chunk.ids("visit_id"), chunk.ids("patient_id"), when)
    _name_unused_columns(table, [*required, *optional, *_EVENT_COLUMNS])


def _add_codes(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["kind", "code"], ["system", "name"]):
        kind = one_of(chunk, "kind", _KINDS, "diagnosis, procedure or medication")
        if kind.isna().any():
            chunk.fail("kind", kind.isna(), "is missing. It must be diagnosis, procedure or medication.")
        builder.add_codes(events, kind, chunk.text("system"), chunk.codes("code"), name=chunk.text("name"))


def _add_labs(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["item", "value"], ["low", "high", "unit"]):
        _add_results(builder, chunk, events, chunk.text("item"))


def _results(chunk: Chunk) -> Results:
    return read_results(chunk, chunk.numbers("value", strict=False), "value", chunk.text("unit"))


def _add_results(builder: Builder, chunk: Chunk, events: SourceRows, item: pd.Categorical) -> None:
    item = categories.relabel(item, _without_decimal_zero)
    builder.results.add_labs(events, item, _results(chunk), chunk.bounds("low"), chunk.bounds("high"))
    # An item that is written in words, and not as a number, is its own name.
    items = categories.labels(item)
    worded = items[items.str.contains("[A-Za-z]{3}")]
    builder.add_names("lab/" + worded, worded)


def _without_decimal_zero(items: pd.Series) -> pd.Series:
    """Item 50868.0 is item 50868, saved as a float."""
    return items.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def _add_notes(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["text"], ["note_id"]):
        id_column = "note_id" if "note_id" in chunk else "visit_id"
        builder.add_notes(events, chunk.ids(id_column), chunk.strings("text"))


def _add_events(builder: Builder, table: Table) -> None:
    """A row of the view `lab` is a lab result like any other."""
    for chunk, events in _event_chunks(builder, table, ["view", "code"], ["value", "unit", "name"]):
        view = read_views(chunk)
        code = chunk.ids("code")
        is_lab = np.asarray(view == "lab")
        _add_results(builder, chunk.where(is_lab), events.take(np.flatnonzero(is_lab)), code[is_lab])
        key = categories.combine([view, code], lambda view, code: view + "/" + code)
        named = categories.choose(is_lab, key, categories.relabel(key, lambda keys: IN_VIEW + keys))
        builder.add_names(named, chunk.text("name"), of_rows=True)
        reason = categories.constant("an event of a view", int((~is_lab).sum()))
        others = events.take(np.flatnonzero(~is_lab))
        builder.results.add_other_events(others, IN_VIEW, key[~is_lab], _results(chunk.where(~is_lab)), reason)


def _add_vectors(builder: Builder, table: Table) -> None:
    columns = vector_columns(table)
    for chunk, events in _event_chunks(builder, table, ["view"], columns):
        view = read_views(chunk)
        builder.add_vectors(events, view, read_vectors(chunk, columns, view, table.reading.findings))


EVENT_TABLES = {
    "codes": _add_codes,
    "labs": _add_labs,
    "notes": _add_notes,
    "events": _add_events,
    "vectors": _add_vectors,
}
"""The reader of each table of events."""
