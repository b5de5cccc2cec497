"""Reads plain tables: visits, codes, labs and notes with the columns of docs/data.md."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.results import read_results
from mpvaa_jax.records.spellings import genders, one_of
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk, When
from mpvaa_jax.records.tables.folder import Folder, some_of
from mpvaa_jax.records.tables.table import Table
from mpvaa_jax.records.timing import Events
from mpvaa_jax.records.visit_types import visit_type_spellings

_SPREADSHEET_DAYS = (25_569, 54_789)
"""The years 1970 to 2050, as a spreadsheet counts days."""
_VISIT_COLUMNS = ["patient_id", "visit_id", "start"]
_OPTIONAL_VISIT_COLUMNS = ["end", "age", "gender", "weight_kg", "height_cm", "type", "died"]
_EVENT_COLUMNS = ["visit_id", "patient_id", "time"]
_VISIT_TYPES = "inpatient, emergency or outpatient. Say which it is, as in data.visit_type_rules=TYPE=inpatient"
_ONLY_VISITS = "There is no codes table, no labs table and no notes table. The visits need at least one."
_INDEX_COLUMNS = ("unnamed:", "__index_level_")
"""How pandas names a row number that it has saved."""
_NEAR_NAME = 0.75
_WHEN = r"(?:_?(?:date|time|dt|dttm|at|ts))*"
_OTHER_NAMES = {
    "end": rf"(?:(?:visit|encounter|enc|stay|admission|hospital|hosp)_?)?(?:end|stop|disch(?:arged?)?|out){_WHEN}",
    "unit": r"(?:(?:value|result|lab|item)_?)?(?:units?|uom|unit_of_measure(?:ment)?|unit_name)",
}
"""Without these columns the rest of a table is misread, so one that is there under another name is not passed over."""
_ONLY_AN_ORDER = "starts that are plain numbers"
_KINDS = {name: name for name in KINDS}


def read_folder(folder: Folder) -> Records:
    """Reads a folder of plain tables."""
    visits = folder.require("visits")
    events = [folder.find(name) for name in ("codes", "labs", "notes")]
    if not any(events):
        raise InputError(_ONLY_VISITS + folder.passed_over())
    return read_tables(visits, *events)


def read_tables(visits: Table, codes: Table | None, labs: Table | None, notes: Table | None) -> Records:
    """Reads plain tables, from files or from DataFrames. They must share one `Reading`.

    `visits` is the table of visits. If its starts are plain numbers, all times only give an order.
    """
    if codes is None and labs is None and notes is None:
        raise InputError(_ONLY_VISITS)
    builder = _start_builder(visits)
    if codes is not None:
        _add_codes(builder, codes)
    if labs is not None:
        _add_labs(builder, labs)
    if notes is not None:
        _add_notes(builder, notes)
    return builder.finish("plain")


def _start_builder(table: Table) -> Builder:
    """Reads the visits. The first chunk that has rows settles whether times are dates or only an order."""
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
            "died": chunk.flags("died") == 1,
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
    return Builder(table.reading, table.name, visits, dated=not only_an_order)


def _ages(chunk: Chunk) -> Float[np.ndarray, " rows"]:
    """Reads ages, with 90+ and >89 both as 90, and <1 as 0."""
    age = chunk.text("age")
    return chunk.bounds("age") + text.matches(age, "^>[^=]") - text.matches(age, "^<[^=]")


def _measures(chunk: Chunk, column: str) -> Float[np.ndarray, " rows"]:
    """Keeps an infinite value, so that it is counted as impossible and not taken for a missing one."""
    return np.where(text.matches(chunk.text(column), "^[-+]?inf"), np.inf, chunk.numbers(column))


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
) -> Iterator[tuple[Chunk, Events]]:
    """Yields each chunk of a table of events, with whose its rows are and when they happened."""
    for chunk in table.chunks(required, [*optional, *_EVENT_COLUMNS]):
        if "visit_id" not in chunk and not ("patient_id" in chunk and "time" in chunk):
            raise InputError(f"The {table.name} table has no column visit_id, nor patient_id with time.")
        when = _when(chunk, "time", dated=builder.dated)
        yield chunk, Events(table.name, chunk.ids("visit_id"), chunk.ids("patient_id"), when)
    _name_unused_columns(table, [*required, *optional, *_EVENT_COLUMNS])


def _add_codes(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["kind", "code"], ["system", "name"]):
        kind = one_of(chunk, "kind", _KINDS, "diagnosis, procedure or medication")
        if kind.isna().any():
            chunk.fail("kind", kind.isna(), "is missing. It must be diagnosis, procedure or medication.")
        builder.add_codes(events, kind, chunk.text("system"), chunk.codes("code"), name=chunk.text("name"))


def _add_labs(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["item", "value"], ["low", "high", "unit"]):
        item = text.relabel(chunk.text("item"), _without_decimal_zero)
        results = read_results(chunk, chunk.numbers("value", strict=False), "value", chunk.text("unit"))
        builder.results.add_labs(events, item, results, chunk.bounds("low"), chunk.bounds("high"))
        # An item that is written in words, and not as a number, is its own name.
        items = text.labels(item)
        worded = items[items.str.contains("[A-Za-z]{3}")]
        builder.add_names("lab/" + worded, worded)


def _without_decimal_zero(items: pd.Series) -> pd.Series:
    """Item 50868.0 is item 50868, saved as a float."""
    return items.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def _add_notes(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["text"], ["note_id"]):
        id_column = "note_id" if "note_id" in chunk else "visit_id"
        builder.add_notes(events, chunk.ids(id_column), chunk.strings("text"))
