"""Reads the OMOP Common Data Model, versions 5.3 and 5.4."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.records.base import Records
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.notes.concepts import with_character_spans
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table
from mpvaa_jax.records.units import INCH, POUND
from mpvaa_jax.records.visits import join_patients


class _CodeTable(NamedTuple):
    """A table that holds one kind of code."""

    name: str
    kind: str
    stem: str
    """How the names of its columns start, as in `condition_concept_id`."""
    time_stem: str
    """How the names of its time columns start, as in `condition_start_date`."""


_CODE_TABLES = (
    _CodeTable("condition_occurrence", "diagnosis", "condition", "condition_start"),
    _CodeTable("procedure_occurrence", "procedure", "procedure", "procedure"),
    _CodeTable("drug_exposure", "medication", "drug", "drug_exposure_start"),
)
# The numbers below are OMOP's concept ids.
_NO_CONCEPT = "0"
_VISIT_TYPES = {
    **dict.fromkeys(("9201", "262", "8717"), "inpatient"),
    **dict.fromkeys(("9203", "8870"), "emergency"),
    **dict.fromkeys(("9202", "38004207", "8883", "581385", "8756"), "outpatient"),
}
_GENDERS = {"8507": "M", "8532": "F"}
_MEASURES = {"3025315": "weight_kg", "3036277": "height_cm"}
_UNITS = {"8739": POUND, "8504": 0.001, "9330": INCH, "9546": 100.0}
"""The pound, the gram, the inch and the metre. Any other unit is taken for the kilogram or the centimetre."""
_BILLING_TYPES = ["32821", "32810"]


def read_folder(folder: Folder) -> Records:
    """Reads an OMOP data set. A code is its standard concept, or its source value where it has none.

    Args:
        folder: A folder with at least person and visit_occurrence.

    Returns:
        The records.

    Raises:
        InputError: A table or a column is missing, a value cannot be read, or the cohort is empty.
    """
    builder = _start_builder(folder)
    for code_table in _CODE_TABLES:
        _add_codes(builder, folder.find_or_warn(code_table.name), code_table)
    _add_measurements(builder, folder.find("measurement"))
    _add_notes(builder, folder.find("note"))
    records = builder.finish("omop")
    records = _with_annotations(records, folder.find("note_nlp"))
    return dataclasses.replace(records, names=_read_names(records, folder.find("concept", "2b_concept")))


def _nonzero_ids(chunk: Chunk, column: str) -> pd.Categorical:
    """Reads ids in which 0 stands for a missing one."""
    return text.relabel(chunk.ids(column), lambda ids: ids.mask(ids == _NO_CONCEPT))


def _times(chunk: Chunk, stem: str, *, end_of_day: bool = False) -> Float[np.ndarray, " rows"]:
    """Reads `<stem>_datetime`, and where it is missing, the first or the last second of `<stem>_date`."""
    exact = chunk.times(f"{stem}_datetime")
    if not np.isnan(exact).any():
        return exact
    time_of_day = dates.DAY - 1 if end_of_day else 0.0
    return np.where(np.isnan(exact), chunk.times(f"{stem}_date") + time_of_day, exact)


def _events(chunk: Chunk, time_stem: str) -> Events:
    visit_id = _nonzero_ids(chunk, "visit_occurrence_id")
    return Events(chunk.table, visit_id, chunk.ids("person_id"), _times(chunk, time_stem))


def _event_chunks(
    table: Table | None, stem: str, time_stem: str, required: Sequence[str], optional: Sequence[str]
) -> Iterator[Chunk]:
    """Streams a table of events without the rows whose type the options exclude. A missing table has no chunks."""
    if table is None:
        return
    options = table.reading.options
    type_column = f"{stem}_type_concept_id"
    optional = [*optional, "visit_occurrence_id", f"{time_stem}_datetime", f"{time_stem}_date", type_column]
    for chunk in table.chunks(["person_id", *required], optional):
        types = chunk.ids(type_column)
        unwanted = types.isin(options.exclude_type_concepts)
        if options.type_concepts:
            unwanted = unwanted | ~types.isin(options.type_concepts)
        yield chunk.drop(unwanted, "type concept filtered out")


def _start_builder(folder: Folder) -> Builder:
    """Reads the visits, with each patient's gender, age and death."""
    patients = _read_patients(folder.require("person"))
    table = folder.require("visit_occurrence")
    visits = join_patients(_read_visits(table), patients, table)
    age = (visits.start - visits.born) / dates.YEAR
    # A guessed day of birth can fall after a newborn's first visits.
    visits["age"] = age.mask(age.between(-1, 0), 0)
    deaths = folder.find("death")
    if deaths:
        visits["died"] = _died_by_discharge(visits, deaths)
    return Builder(folder.reading, table.name, visits)


def _read_patients(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        birth = pd.DataFrame({unit: chunk.numbers(f"{unit}_of_birth") for unit in ("year", "month", "day")})
        # A birth known only by its year is put in the middle of it.
        birthday = pd.to_datetime(birth.fillna({"month": 7, "day": 1}), errors="coerce")
        exact = chunk.times("birth_datetime")
        return {
            "patient_id": chunk.required_ids("person_id"),
            "gender": text.relabel(chunk.ids("gender_concept_id"), lambda ids: ids.map(_GENDERS)),
            "born": np.where(np.isnan(exact), dates.seconds(birthday), exact),
        }

    optional = ["gender_concept_id", "month_of_birth", "day_of_birth", "birth_datetime"]
    return table.frame(convert, ["person_id", "year_of_birth"], optional)


def _read_visits(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        start = _times(chunk, "visit_start")
        has_ends = "visit_end_date" in chunk or "visit_end_datetime" in chunk
        return {
            "patient_id": chunk.required_ids("person_id"),
            "visit_id": chunk.required_ids("visit_occurrence_id"),
            "start": start,
            "end": _times(chunk, "visit_end", end_of_day=True) if has_ends else start,
            "type": text.relabel(chunk.ids("visit_concept_id"), lambda ids: ids.map(_VISIT_TYPES)),
        }

    (start_column,) = table.pick(["visit_start_date", "visit_start_datetime"])
    optional = ["visit_start_datetime", "visit_end_date", "visit_end_datetime", "visit_concept_id"]
    return table.frame(convert, ["person_id", "visit_occurrence_id", start_column], optional)


def _died_by_discharge(visits: pd.DataFrame, table: Table) -> pd.Series:
    """Says for each visit whether its patient died on or before its last day."""

    def convert(chunk: Chunk) -> dict[str, object]:
        return {"patient_id": chunk.ids("person_id"), "time": _times(chunk, "death")}

    deaths = table.frame(convert, ["person_id"], ["death_date", "death_datetime"])
    death_time = visits.patient_id.map(deaths.groupby("patient_id").time.min()).astype(float)
    discharge_time = visits.end.fillna(visits.start)
    return death_time // dates.DAY <= discharge_time // dates.DAY


def _add_codes(builder: Builder, table: Table | None, code_table: _CodeTable) -> None:
    _, kind, stem, time_stem = code_table
    concept_column = f"{stem}_concept_id"
    source_column = f"{stem}_source_value"
    for chunk in _event_chunks(table, stem, time_stem, [concept_column], [source_column]):
        concept = _nonzero_ids(chunk, concept_column)
        source = chunk.codes(source_column)
        mapped = ~concept.isna()
        system = text.categorical(np.where(mapped, 0, -1), ["OMOP"])  # A source value's system is not known.
        code = text.choose(mapped, concept, source)
        events = _events(chunk, time_stem)
        if kind == "diagnosis":
            # A condition's date is its onset, which is often set to the admission when it is billed later.
            billed = np.ones(len(chunk), bool)
        else:
            billed = chunk.ids(f"{stem}_type_concept_id").isin(_BILLING_TYPES)
        builder.add_codes(dataclasses.replace(events, at_discharge=billed), kind, system, code, source=source)


def _add_measurements(builder: Builder, table: Table | None) -> None:
    """Adds weights and heights to the visits, and every other measurement as a lab result."""
    optional = [
        "value_as_number",
        "value_as_concept_id",
        "value_source_value",
        "range_low",
        "range_high",
        "measurement_source_value",
        "unit_concept_id",
    ]
    for chunk in _event_chunks(table, "measurement", "measurement", ["measurement_concept_id"], optional):
        concept_ids = chunk.ids("measurement_concept_id")
        for concept_id, measure in _MEASURES.items():
            _add_measures(builder, chunk.where(np.asarray(concept_ids == concept_id)), measure)
        chunk = chunk.where(~concept_ids.isin(list(_MEASURES)))
        _add_labs(builder, chunk)


def _add_measures(builder: Builder, chunk: Chunk, measure: str) -> None:
    unit_ids = pd.Series(chunk.ids("unit_concept_id")).astype(object)
    unit = unit_ids.map(_UNITS).fillna(1).to_numpy(float)
    builder.add_measures(_events(chunk, "measurement"), measure, chunk.numbers("value_as_number") * unit)


def _add_labs(builder: Builder, chunk: Chunk) -> None:
    item = _nonzero_ids(chunk, "measurement_concept_id")
    result = _nonzero_ids(chunk, "value_as_concept_id")
    builder.add_labs(
        _events(chunk, "measurement"),
        item=text.choose(~item.isna(), item, chunk.text("measurement_source_value")),
        value=chunk.numbers("value_as_number"),
        words=text.choose(~result.isna(), result, chunk.text("value_source_value")),
        low=chunk.numbers("range_low"),
        high=chunk.numbers("range_high"),
    )


def _add_notes(builder: Builder, table: Table | None) -> None:
    for chunk in _event_chunks(table, "note", "note", ["note_text"], ["note_id"]):
        builder.add_notes(_events(chunk, "note"), chunk.ids("note_id"), chunk.strings("note_text"))


def _with_annotations(records: Records, table: Table | None) -> Records:
    """Takes the notes' concepts from note_nlp, unless the user has given a lexicon or annotations."""
    if table is None or table.reading.options.lexicon or table.reading.options.annotations:
        return records
    required = ["note_id", "offset", "note_nlp_concept_id"]
    annotations = table.frame(_annotations, required, ["lexical_variant", "term_exists"])
    records = with_character_spans(records, annotations, table.name, table.reading)
    if not len(records.spans):
        return records
    # Notes and codes share OMOP's concept ids, so a concept names the code that has its number.
    keys = pd.Series(records.codes.code.cat.categories, dtype="string")
    keys = keys[keys.str.contains("/OMOP/")]
    links = pd.DataFrame({"concept": keys.str.replace(".*/", "", regex=True), "code": keys})
    return dataclasses.replace(records, links=links.reset_index(drop=True))


def _annotations(chunk: Chunk) -> dict[str, object]:
    """Converts rows of note_nlp. The offset is free text, of which the first number counts."""
    negated = text.matches(chunk.text("term_exists"), "^(?:n|no|f|false|0)$")
    chunk = chunk.drop(negated, "negated term")
    offset = pd.Series(chunk.text("offset")).astype("string")
    start = offset.str.extract(r"(\d+)", expand=False).astype(float)
    term = pd.Series(chunk.text("lexical_variant")).astype("string")
    length = term.str.len().fillna(1).astype(float)
    return {
        "note_id": chunk.ids("note_id"),
        "start": start,
        "end": start + length,
        "concept": _nonzero_ids(chunk, "note_nlp_concept_id"),
    }


def _read_names(records: Records, table: Table | None) -> dict[str, str]:
    """Looks up the codes and the lab items that occur in the table of concepts."""
    if table is None:
        return {}
    keys = [key for key in records.codes.code.cat.categories if "/OMOP/" in key]
    keys += [f"lab/{item}" for item in records.labs.item.cat.categories]
    keys += [key for key in records.events.key.cat.categories if "/OMOP/" in key]
    concept_by_key = {key: key.split("/")[-1] for key in keys}
    name_by_concept: dict[str, str] = {}
    for chunk in table.chunks(["concept_id", "concept_name"]):
        occurs = chunk.ids("concept_id").isin(list(concept_by_key.values()))
        chunk = chunk.where(occurs & ~chunk.text("concept_name").isna())
        name_by_concept.update(zip(chunk.ids("concept_id"), chunk.text("concept_name"), strict=True))
    return {key: name_by_concept[concept] for key, concept in concept_by_key.items() if concept in name_by_concept}
