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
from mpvaa_jax.records.formats.meds.visits import find_visits
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.splitfile import read_split
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table

_EVENT = "event/MEDS/"
_TWO_NUMBERS = r"^(\d+(?:\.\d+)?) ?/ ?(\d+(?:\.\d+)?)$"
"""A blood pressure, such as 120/80."""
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
        InputError: A table or a column is missing, a value cannot be read, or the cohort is empty.
    """
    table = folder.require("data")
    (visit_column,) = table.pick(["hadm_id", "visit_id", "visit_occurrence_id"])
    visits, has_visit_ids = find_visits(table, visit_column)
    # The second pass counts the same rows again.
    folder.reading.rows.clear()
    folder.reading.dropped.clear()
    builder = Builder(folder.reading, "visits", visits)
    for chunk, meanings in interpreted_chunks(table, [visit_column, "numeric_value", "text_value"]):
        _add_events(builder, chunk, meanings, visit_column if has_visit_ids else _NO_COLUMN)
    _add_names(builder, folder.find("metadata/codes"))
    split = folder.find("metadata/subject_splits")
    return builder.finish("meds", parts=read_split(split) if split else None)


def _add_events(builder: Builder, chunk: Chunk, meanings: RowMeanings, visit_column: str) -> None:
    """Hands each row to the builder as what its role makes it."""

    def with_role(role: str) -> _Selection:
        return _select(chunk, meanings, np.asarray(meanings.role == role), visit_column)

    is_dropped = np.asarray(meanings.role == "drop")
    for reason in meanings.code[is_dropped].unique():
        count_dropped(builder.reading, chunk.table, reason, is_dropped & np.asarray(meanings.code == reason))

    is_code = meanings.role.isin(KINDS)
    codes = _select(chunk, meanings, is_code, visit_column)
    builder.add_codes(
        codes.events, meanings.role[is_code], meanings.system[is_code], codes.code, name=meanings.name[is_code]
    )

    labs = with_role("lab")
    value, words = _results(labs.rows)
    builder.add_labs(labs.events, labs.code, value, words)

    for measure in ("weight_kg", "height_cm"):
        measures = with_role(measure)
        value, _ = _results(measures.rows)
        unit = np.asarray(measures.code, float)
        builder.add_measures(measures.events, measure, value * unit)

    notes = with_role("note")
    builder.add_notes(notes.events, notes.events.visit_id, notes.rows.strings("text_value"))

    is_other = np.asarray(meanings.role == "event")
    for reason in meanings.name[is_other].unique():
        others = _select(chunk, meanings, is_other & np.asarray(meanings.name == reason), visit_column)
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


def _select(chunk: Chunk, meanings: RowMeanings, mask: Bool[np.ndarray, " rows"], visit_column: str) -> _Selection:
    """Takes the masked rows. A diagnosis with a visit id and no admission yet is an outpatient's, and does not wait."""
    rows = chunk.where(mask)
    visit_id = rows.ids(visit_column)
    events = Events(
        rows.table,
        visit_id,
        rows.ids("subject_id"),
        rows.times("time"),
        at_discharge=meanings.billed[mask],
        awaits_admission=~meanings.is_diagnosis[mask] | visit_id.isna(),
        may_be_static=True,
    )
    return _Selection(rows, events, meanings.code[mask])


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
        meanings = meanings_table(interpret(str(code)) for code in chunk.text("code"))
        keys = code_keys(meanings.role, meanings.system, meanings.code)
        keys = keys.mask(meanings.role == "lab", "lab/" + meanings.code)
        keys = keys.mask(meanings.role == "event", _EVENT + meanings.code)
        descriptions = pd.Series(chunk.text("description")).astype("string")
        builder.add_names(keys, descriptions.map(_first_line, na_action="ignore"))


def _first_line(description: str) -> str:
    return re.sub(r"\s*\n.*", "", description, flags=re.DOTALL)
