"""Reads a MEDS data set in two passes: the first finds the visits, and the second places the events in them."""

import dataclasses
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.building.patients import People
from mpvaa_jax.readers.codes.keys import code_keys
from mpvaa_jax.readers.formats.meds.meanings import SAYS_DEATH, interpreter
from mpvaa_jax.readers.formats.meds.stream import RowMeanings, interpreted_chunks, meanings_table
from mpvaa_jax.readers.formats.meds.survey import Survey, survey_events
from mpvaa_jax.readers.formats.meds.visits import find_visits
from mpvaa_jax.readers.results import Results, read_results
from mpvaa_jax.readers.splitfile import read_split
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.dates import DAY
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.reading import count_dropped
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import KINDS

_EVENT = "event/MEDS/"
_UNTIMED = (
    "Events with neither a time nor a visit are left out, as they may hold an outcome: {values}. "
    "List the prefixes of those that are known from the first in data.meds_static."
)
_MILESTONES = ["birth", "death", "gender", "admission", "discharge", "drop"]
_MEASURED_ITEMS = {"weight_kg": "29463-7", "height_cm": "8302-2"}
"""LOINC's codes. Without a unit, such a row stays a lab result."""
_NO_COLUMN = ""
"""A name that no table has, which reads as missing values."""


@dataclass(frozen=True)
class _Selection:
    """Some rows of a chunk."""

    rows: Chunk
    events: SourceRows
    code: pd.Categorical
    """Each row's `Meaning.code`."""
    unit: pd.Categorical
    """Each row's unit, from its column or else from its code."""

    def results(self) -> Results:
        return read_results(self.rows, self.rows.numbers("numeric_value"), "text_value", self.unit)


def read_folder(folder: Folder) -> Cohort:
    """Reads a MEDS data set, with its codes' descriptions and its split if it has them."""
    table = folder.require("data")
    (visit_column,) = table.pick(["hadm_id", "visit_id", "visit_occurrence_id"])
    survey = survey_events(table, visit_column)
    # The second pass counts the same rows again.
    folder.reading.rows.clear()
    folder.reading.dropped.clear()
    visits = find_visits(survey, folder.reading)
    builder = Builder(folder.reading, "visits", visits, _people(survey, folder.find("metadata/subject_splits")))
    first_visit = visits.groupby("patient_id").start.min().reindex(survey.born.index)
    births_before_care = survey.born[~(first_visit < survey.born + 2 * DAY)]
    optional = [visit_column, "numeric_value", "text_value", "unit", "note_id"]
    for chunk, meanings in interpreted_chunks(table, optional):
        events = SourceRows(
            chunk.table,
            chunk.ids(visit_column if survey.has_visit_ids else _NO_COLUMN),
            chunk.ids("subject_id"),
            chunk.when("time"),
            is_billing=meanings.is_billing,
            is_summary=meanings.is_summary,
        )
        _add_events(builder, chunk, meanings, _with_static(events, meanings, births_before_care))
    _add_names(builder, folder.find("metadata/codes"))
    return builder.finish("meds")


def _people(survey: Survey, split: Table | None) -> People:
    """Lists the patients. A gender that is recorded some time after the birth is left to the visits from then on."""
    genders = survey.with_role("gender")
    from_the_first = genders.time.isna() | (genders.time <= genders.patient_id.map(survey.born).astype(float))
    columns = {
        "birth": survey.born,
        "gender": genders[from_the_first].groupby("patient_id").code.min(),
        "part": pd.Series(read_split(split, any_name=True) if split else {}, dtype="string"),
    }
    rows = pd.DataFrame(columns).rename_axis("patient_id").reset_index().astype({"patient_id": "string"})
    return People("subjects", rows, _deaths(survey))


def _deaths(survey: Survey) -> pd.DataFrame:
    discharges = survey.with_role("discharge").dropna(subset="time")
    died_in_hospital = discharges[discharges.code.str.contains(SAYS_DEATH, case=False)]
    return pd.concat([survey.with_role("death"), died_in_hospital])[["patient_id", "time", "is_day"]]


def _with_static(events: SourceRows, meanings: RowMeanings, births: pd.Series) -> SourceRows:
    """Marks the facts about a patient. They have no time, or as in meds_etl, that of a birth long before any care."""
    born = categories.per_row(events.patient_id, births.reindex(events.patient_id.categories), np.nan)
    is_at_birth = (events.when.time == born) & (np.asarray(meanings.role == "event") | meanings.may_be_static)
    is_static = events.visit_id.isna() & (is_at_birth | (meanings.may_be_static & np.isnan(events.when.time)))
    return dataclasses.replace(events, when=events.when.without(is_static), is_static=is_static)


def _add_events(builder: Builder, chunk: Chunk, meanings: RowMeanings, events: SourceRows) -> None:
    """Hands each row to the builder as what its role makes it."""
    unit = chunk.text("unit")
    unit = categories.choose(unit.isna(), meanings.unit, unit)

    def select(mask: Bool[np.ndarray, " rows"]) -> _Selection:
        return _Selection(chunk.where(mask), events.take(np.flatnonzero(mask)), meanings.code[mask], unit[mask])

    is_untimed = np.isnan(events.when.time) & events.visit_id.isna() & np.logical_not(events.is_static)
    untimed = chunk.where(is_untimed & ~meanings.role.isin(_MILESTONES)).text("code")
    builder.reading.note_odd(
        _UNTIMED, categories.relabel(untimed, lambda codes: codes.str.replace("/.*", "", regex=True))
    )

    is_dropped = np.asarray(meanings.role == "drop")
    for reason in meanings.code[is_dropped].unique():
        count_dropped(builder.reading, chunk.table, reason, is_dropped & np.asarray(meanings.code == reason))

    is_code = meanings.role.isin(KINDS)
    codes = select(is_code)
    builder.add_codes(
        codes.events, meanings.role[is_code], meanings.system[is_code], codes.code, name=meanings.name[is_code]
    )

    is_lab = np.asarray(meanings.role == "lab")
    has_unit = ~unit.isna()
    for measure, item in _MEASURED_ITEMS.items():
        named = select(np.asarray(meanings.role == measure))
        builder.measures.add(named.events, measure, named.results().value, named.code)
        is_measured = is_lab & has_unit & meanings.code.isin([item])
        measured = select(is_measured)
        builder.measures.add(measured.events, measure, measured.results().value, measured.unit)
        is_lab = is_lab & ~is_measured

    labs = select(is_lab)
    builder.results.add_labs(labs.events, labs.code, labs.results())

    notes = select(np.asarray(meanings.role == "note"))
    note_id = notes.rows.ids("note_id") if "note_id" in chunk else notes.events.visit_id
    builder.add_notes(notes.events, note_id, notes.rows.strings("text_value"))

    is_other = np.asarray(meanings.role == "event")
    names_death = categories.matches(chunk.text("text_value", only=is_other), SAYS_DEATH)
    count_dropped(builder.reading, chunk.table, "names a death", names_death)
    is_other = is_other & ~names_death
    others = select(is_other)
    builder.results.add_other_events(others.events, _EVENT, others.code, others.results(), meanings.name[is_other])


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
