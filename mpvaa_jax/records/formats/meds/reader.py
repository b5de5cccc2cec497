"""Reads a MEDS data set in two passes: the first finds the visits, and the second places the events in them."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mpvaa_jax.records.base import Records
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.codes.keys import KINDS, code_keys
from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.formats.meds.meanings import interpreter
from mpvaa_jax.records.formats.meds.stream import RowMeanings, interpreted_chunks, meanings_table
from mpvaa_jax.records.formats.meds.survey import survey_events
from mpvaa_jax.records.formats.meds.visits import find_visits
from mpvaa_jax.records.splitfile import read_split
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk, When
from mpvaa_jax.records.tables.dates import is_midnight
from mpvaa_jax.records.tables.folder import Folder
from mpvaa_jax.records.tables.table import Table
from mpvaa_jax.records.timing import Events

_EVENT = "event/MEDS/"
_TWO_NUMBERS = r"^(\d+(?:\.\d+)?) ?/ ?(\d+(?:\.\d+)?)$"
"""A blood pressure, such as 120/80."""
_MEASURED_ITEMS = {"weight_kg": "29463-7", "height_cm": "8302-2"}
"""LOINC's codes. Without a unit, such a row stays a lab result."""
_NO_COLUMN = ""
"""A name that no table has, which reads as missing values."""


@dataclass(frozen=True)
class _Selection:
    """Some rows of a chunk."""

    rows: Chunk
    events: Events
    code: pd.Categorical
    """Each row's `Meaning.code`."""


def read_folder(folder: Folder) -> Records:
    """Reads a MEDS data set, with its codes' descriptions and its split if it has them.

    Args:
        folder: A folder with the events under data, and perhaps metadata.

    Returns:
        The records.

    Raises:
        InputError: A table or a column is missing, or a value cannot be read.
    """
    table = folder.require("data")
    (visit_column,) = table.pick(["hadm_id", "visit_id", "visit_occurrence_id"])
    survey = survey_events(table, visit_column)
    # The second pass counts the same rows again.
    folder.reading.rows.clear()
    folder.reading.dropped.clear()
    deaths = survey.with_role("death")[["patient_id", "time"]]
    builder = Builder(folder.reading, "visits", find_visits(survey, folder.reading), deaths)
    optional = [visit_column, "numeric_value", "text_value", "unit", "note_id"]
    for chunk, meanings in interpreted_chunks(table, optional):
        time, is_day = chunk.when("time")
        is_day = is_day | (meanings.family.isin(survey.dated_families) & is_midnight(time))
        events = Events(
            chunk.table,
            chunk.ids(visit_column if survey.has_visit_ids else _NO_COLUMN),
            chunk.ids("subject_id"),
            When(time, is_day),
            is_billing=meanings.is_billing,
            is_summary=meanings.is_summary,
            may_be_static=True,
        )
        _add_events(builder, chunk, meanings, events)
    _add_names(builder, folder.find("metadata/codes"))
    split = folder.find("metadata/subject_splits")
    return builder.finish("meds", parts=read_split(split, any_name=True) if split else None)


def _add_events(builder: Builder, chunk: Chunk, meanings: RowMeanings, events: Events) -> None:
    """Hands each row to the builder as what its role makes it."""

    def select(mask: Bool[np.ndarray, " rows"]) -> _Selection:
        return _Selection(chunk.where(mask), events.take(np.flatnonzero(mask)), meanings.code[mask])

    is_dropped = np.asarray(meanings.role == "drop")
    for reason in meanings.code[is_dropped].unique():
        count_dropped(builder.reading, chunk.table, reason, is_dropped & np.asarray(meanings.code == reason))

    is_code = meanings.role.isin(KINDS)
    codes = select(is_code)
    builder.add_codes(
        codes.events, meanings.role[is_code], meanings.system[is_code], codes.code, name=meanings.name[is_code]
    )

    is_lab = np.asarray(meanings.role == "lab")
    has_unit = ~chunk.text("unit").isna()
    for measure, item in _MEASURED_ITEMS.items():
        named = select(np.asarray(meanings.role == measure))
        builder.measures.add(named.events, measure, _results(named.rows)[0], named.code)
        is_measured = is_lab & has_unit & meanings.code.isin([item])
        measured = select(is_measured)
        builder.measures.add(measured.events, measure, _results(measured.rows)[0], measured.rows.text("unit"))
        is_lab = is_lab & ~is_measured

    labs = select(is_lab)
    value, words = _results(labs.rows)
    builder.add_labs(labs.events, labs.code, value, words, unit=labs.rows.text("unit"))

    notes = select(np.asarray(meanings.role == "note"))
    note_id = notes.rows.ids("note_id") if "note_id" in chunk else notes.events.visit_id
    builder.add_notes(notes.events, note_id, notes.rows.strings("text_value"))

    is_other = np.asarray(meanings.role == "event")
    for reason in meanings.name[is_other].unique():
        others = select(is_other & np.asarray(meanings.name == reason))
        _add_other_events(builder, others, reason)


def _add_other_events(builder: Builder, others: _Selection, reason: str) -> None:
    """Adds events that have no rule. One that holds two numbers becomes two, whose keys end in //1 and //2."""
    value, words = _results(others.rows)
    pairs = text.labels(words).str.extract(_TWO_NUMBERS).astype(float)
    first = text.per_row(words, pairs[0], np.nan)
    second = text.per_row(words, pairs[1], np.nan)
    is_pair = ~np.isnan(first)

    def keys(ending: str) -> pd.Categorical:
        return text.relabel(others.code, lambda codes: _EVENT + codes + ending)

    first_key = text.choose(is_pair, keys("//1"), keys(""))
    second_key = text.choose(is_pair, keys("//2"), text.constant(None, len(value)))
    builder.add_other_events(others.events, [first_key, second_key], [np.where(is_pair, first, value), second], reason)


def _results(rows: Chunk) -> tuple[Float[np.ndarray, " rows"], pd.Categorical]:
    """Gives each row's number, and its text where it has no `numeric_value`. Some pipelines leave a number there."""
    value = rows.numbers("numeric_value")
    words = rows.text("text_value", only=np.isnan(value))
    spelled = pd.to_numeric(text.labels(words), errors="coerce").to_numpy(float, na_value=np.nan)
    spelled = np.where(np.isfinite(spelled), spelled, np.nan)
    return np.where(np.isnan(value), text.per_row(words, spelled, np.nan), value), words


def _add_names(builder: Builder, table: Table | None) -> None:
    """Names codes and lab items by the first line of their description."""
    if table is None or "description" not in table.columns(["code", "description"]):
        return
    interpret = interpreter(builder.reading.options.meds_prefixes)
    for chunk in table.chunks(["code", "description"]):
        descriptions = pd.Series(chunk.text("description")).astype("string").map(_first_line, na_action="ignore")
        # This table does not say which source a code is from, so it is named as each kind that it could be.
        for source in ("", "procedure", "drug_exposure", "measurement", "observation"):
            meanings = meanings_table(interpret(str(code), source) for code in chunk.text("code"))
            keys = code_keys(meanings.role, meanings.system, meanings.code)
            keys = keys.mask(meanings.role == "lab", "lab/" + meanings.code)
            keys = keys.mask(meanings.role == "event", _EVENT + meanings.code)
            builder.add_names(keys, descriptions)


def _first_line(description: str) -> str:
    return re.sub(r"\s*\n.*", "", description, flags=re.DOTALL)
