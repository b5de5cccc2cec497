"""Plain tables: visits, codes, labs and notes with the columns of docs/data.md."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table

_GENDERS = {
    **dict.fromkeys(("m", "male", "man", "8507"), "M"),
    **dict.fromkeys(("f", "female", "woman", "w", "8532"), "F"),
    **dict.fromkeys(("u", "o", "x", "?", "0", "8551", "8521", "8570", "unk", "unknown", "unknown/invalid"), None),
    **dict.fromkeys(("other", "non-binary", "nonbinary", "intersex", "undisclosed", "not specified"), None),
}
_SPREADSHEET_DAYS = (25_569, 54_789)
"""1970 to 2050."""
_TYPES: dict[str, str | None] = {name: name for name in ("inpatient", "emergency", "outpatient")}
_KINDS: dict[str, str | None] = {name: name for name in KINDS}


def one_of(chunk: Chunk, name: str, spellings: dict[str, str | None], expected: str) -> pd.Categorical:
    values = text.relabel(chunk.ids(name), lambda names: names.str.lower())
    strange = ~values.isin(list(spellings)) & ~values.isna()
    if strange.any():
        chunk.fail(name, strange, f"is not {expected}.")
    return text.relabel(values, lambda names: names.map(spellings))


def genders(chunk: Chunk, name: str) -> pd.Categorical:
    return one_of(chunk, name, _GENDERS, "M, F, male, female, other or unknown")


def read_folder(folder: Folder) -> Cohort:
    return read_tables(folder.require("visits"), folder.require("codes"), folder.find("labs"), folder.find("notes"))


def read_tables(visits: Table, codes: Table, labs: Table | None, notes: Table | None) -> Cohort:
    builder = _visits(visits)
    for chunk, events in _events(builder, codes, ["kind", "code"], ["system", "name"]):
        kind = one_of(chunk, "kind", _KINDS, "diagnosis, procedure or medication")
        if kind.isna().any():
            chunk.fail("kind", kind.isna(), "is missing. It must be diagnosis, procedure or medication.")
        builder.add_codes(events, kind, chunk.text("system"), chunk.codes("code"), name=chunk.text("name"))
    for chunk, events in _events(builder, labs, ["item", "value"], ["low", "high"]):
        item = text.relabel(chunk.text("item"), lambda items: items.str.replace(r"^(\d+)\.0$", r"\1", regex=True))
        value = chunk.numbers("value", strict=False)
        builder.add_labs(events, item, value, chunk.text("value"), chunk.numbers("low"), chunk.numbers("high"))
        named = text.labels(item)[lambda items: items.str.contains("[A-Za-z]{3}")]
        builder.add_names("lab/" + named, named)
    for chunk, events in _events(builder, notes, ["text"], ["note_id"]):
        builder.add_notes(events, chunk.ids("note_id" if "note_id" in chunk else "visit_id"), chunk.strings("text"))
    return builder.finish("plain")


def _visits(table: Table) -> Builder:
    numeric: list[bool] = []

    def convert(chunk: Chunk) -> dict[str, object]:
        if not numeric and len(chunk):
            numeric.append(chunk.holds_numbers("start"))
        when = chunk.numbers if any(numeric) else chunk.times
        return {
            "patient_id": chunk.required_ids("patient_id"),
            "visit_id": chunk.required_ids("visit_id"),
            "start": when("start"),
            "end": when("end"),
            "gender": genders(chunk, "gender"),
            "type": one_of(chunk, "type", _TYPES, "inpatient, emergency or outpatient"),
            "died": chunk.flags("died"),
        } | {name: chunk.numbers(name) for name in ("age", "weight_kg", "height_cm")}

    optional = ["end", "age", "gender", "weight_kg", "height_cm", "type", "died"]
    visits = table.frame(convert, ["patient_id", "visit_id", "start"], optional)
    if any(numeric) and visits.start.dropna().between(*_SPREADSHEET_DAYS).all():
        warn("The visits' start is read as an order. If it holds a spreadsheet's dates, set data.date_format=excel.")
    return Builder(table.reading, table.name, visits, dated=not any(numeric))


def _events(
    builder: Builder, table: Table | None, required: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[Chunk, Events]]:
    if table is None:
        return
    for chunk in table.chunks(required, [*optional, "visit_id", "patient_id", "time"]):
        if "visit_id" not in chunk and not ("patient_id" in chunk and "time" in chunk):
            raise InputError(f"The {table.name} table has no column visit_id, nor patient_id with time.")
        time: np.ndarray = chunk.times("time") if builder.dated else chunk.numbers("time")
        yield chunk, Events(table.name, chunk.ids("visit_id"), chunk.ids("patient_id"), time)
