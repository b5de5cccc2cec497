"""Reads plain tables: visits, codes, labs and notes with the columns of docs/data.md."""

from collections.abc import Iterator, Sequence

import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.spellings import genders, one_of
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table

_SPREADSHEET_DAYS = (25_569, 54_789)
"""The years 1970 to 2050, as a spreadsheet counts days."""
_VISIT_TYPES = {name: name for name in ("inpatient", "emergency", "outpatient")}
_KINDS = {name: name for name in KINDS}


def read_folder(folder: Folder) -> Records:
    """Reads a folder of plain tables.

    Args:
        folder: A folder with visits, and at least one of codes, labs and notes.

    Returns:
        The records.

    Raises:
        InputError: A table or a column is missing, a value cannot be read, or the cohort is empty.
    """
    return read_tables(folder.require("visits"), folder.find("codes"), folder.find("labs"), folder.find("notes"))


def read_tables(visits: Table, codes: Table | None, labs: Table | None, notes: Table | None) -> Records:
    """Reads plain tables, from files or from DataFrames. They must share one `Reading`.

    Args:
        visits: The table of visits. If its starts are plain numbers, all times only give an order.
        codes: The table of codes, if there is one.
        labs: The table of lab results, if there is one.
        notes: The table of notes, if there is one.

    Returns:
        The records.

    Raises:
        InputError: There are only visits, a column is missing, a value cannot be read, or the cohort is empty.
    """
    if codes is None and labs is None and notes is None:
        raise InputError("There is no codes table, no labs table and no notes table. The visits need at least one.")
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
    only_an_order: bool | None = None

    def convert(chunk: Chunk) -> dict[str, object]:
        nonlocal only_an_order
        if only_an_order is None and len(chunk):
            only_an_order = chunk.holds_numbers("start")
        read_times = chunk.numbers if only_an_order else chunk.times
        return {
            "patient_id": chunk.required_ids("patient_id"),
            "visit_id": chunk.required_ids("visit_id"),
            "start": read_times("start"),
            "end": read_times("end" if "end" in chunk else "start"),
            "gender": genders(chunk, "gender"),
            "type": one_of(chunk, "type", _VISIT_TYPES, "inpatient, emergency or outpatient"),
            "died": chunk.flags("died"),
            "age": chunk.numbers("age"),
            "weight_kg": chunk.numbers("weight_kg"),
            "height_cm": chunk.numbers("height_cm"),
        }

    optional = ["end", "age", "gender", "weight_kg", "height_cm", "type", "died"]
    visits = table.frame(convert, ["patient_id", "visit_id", "start"], optional)
    if only_an_order and visits.start.dropna().between(*_SPREADSHEET_DAYS).all():
        warn("The visits' start is read as an order. If it holds a spreadsheet's dates, set data.date_format=excel.")
    return Builder(table.reading, table.name, visits, dated=not only_an_order)


def _event_chunks(
    builder: Builder, table: Table, required: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[Chunk, Events]]:
    """Yields each chunk of a table of events, with whose its rows are and when they happened."""
    for chunk in table.chunks(required, [*optional, "visit_id", "patient_id", "time"]):
        if "visit_id" not in chunk and not ("patient_id" in chunk and "time" in chunk):
            raise InputError(f"The {table.name} table has no column visit_id, nor patient_id with time.")
        time = chunk.times("time") if builder.dated else chunk.numbers("time")
        yield chunk, Events(table.name, chunk.ids("visit_id"), chunk.ids("patient_id"), time)


def _add_codes(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["kind", "code"], ["system", "name"]):
        kind = one_of(chunk, "kind", _KINDS, "diagnosis, procedure or medication")
        if kind.isna().any():
            chunk.fail("kind", kind.isna(), "is missing. It must be diagnosis, procedure or medication.")
        builder.add_codes(events, kind, chunk.text("system"), chunk.codes("code"), name=chunk.text("name"))


def _add_labs(builder: Builder, table: Table) -> None:
    for chunk, events in _event_chunks(builder, table, ["item", "value"], ["low", "high"]):
        item = text.relabel(chunk.text("item"), _without_decimal_zero)
        value = chunk.numbers("value", strict=False)
        builder.add_labs(events, item, value, chunk.text("value"), chunk.numbers("low"), chunk.numbers("high"))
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
