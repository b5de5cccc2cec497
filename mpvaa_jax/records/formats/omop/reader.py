"""Reads the OMOP Common Data Model, versions 5.3 and 5.4."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.records.base import Records
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.formats.omop import concepts
from mpvaa_jax.records.notes.concepts import with_character_spans
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.chunks import Chunk, When
from mpvaa_jax.records.tables.folder import Folder
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import Table
from mpvaa_jax.records.timing import Events
from mpvaa_jax.records.visit_types import visit_types
from mpvaa_jax.records.visits import LAST_SECOND_OF_DAY, join_patients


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


def read_folder(folder: Folder) -> Records:
    """Reads an OMOP data set. A code is its standard concept, or its source value where it has none.

    Args:
        folder: A folder with at least person and visit_occurrence.

    Returns:
        The records.

    Raises:
        InputError: A table or a column is missing, or a value cannot be read.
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
    return text.relabel(chunk.ids(column), lambda ids: ids.mask(ids == concepts.NO_CONCEPT))


def _when(chunk: Chunk, stem: str) -> When:
    """Reads `<stem>_datetime`, and where it is missing, `<stem>_date`."""
    exact = chunk.when(f"{stem}_datetime")
    is_missing = np.isnan(exact.time)
    if not is_missing.any():
        return exact
    day = chunk.when(f"{stem}_date")
    return When(np.where(is_missing, day.time, exact.time), np.where(is_missing, day.is_day, exact.is_day))


def _events(chunk: Chunk, stem: str, time_stem: str, reading: Reading) -> Events:
    """Says what the rows are, by their type concept. A procedure of an unknown type may well be from a claim."""
    types = _nonzero_ids(chunk, f"{stem}_type_concept_id")
    billing_types = concepts.BILLING_TYPES.union(reading.options.billing_types)
    is_billing = types.isin(billing_types)
    is_unknown = ~types.isin(concepts.KNOWN_TYPES | billing_types) & ~types.isna()
    if stem != "condition" and chunk.table not in reading.options.trusted_times:
        is_billing |= is_unknown & (stem == "procedure")
        message = (
            f"These type concepts of {chunk.table} are not known: {{values}}. Their rows are known "
            f"{'at discharge' if stem == 'procedure' else 'at their own time'}. "
            f"List them in data.billing_types, or set data.trusted_times={chunk.table}."
        )
        reading.note_odd(message, types[is_unknown])
    return Events(
        chunk.table,
        _nonzero_ids(chunk, "visit_occurrence_id"),
        chunk.ids("person_id"),
        _when(chunk, time_stem),
        is_billing=is_billing,
        is_summary=types.isin(concepts.SUMMARY_TYPES),
    )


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
    return Builder(folder.reading, table.name, visits, _read_deaths(deaths) if deaths else None)


def _read_patients(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        birth = pd.DataFrame({unit: chunk.numbers(f"{unit}_of_birth") for unit in ("year", "month", "day")})
        # A birth known only by its year is put in the middle of it.
        birthday = pd.to_datetime(birth.fillna({"month": 7, "day": 1}), errors="coerce")
        exact = chunk.times("birth_datetime")
        gender = chunk.ids("gender_concept_id")
        message = "These gender concepts are read as unknown: {values}. Map them to 8507 or 8532 in the person table."
        table.reading.note_odd(message, gender[~gender.isin(list(concepts.GENDERS)) & ~gender.isna()])
        return {
            "patient_id": chunk.required_ids("person_id"),
            "gender": text.relabel(gender, lambda ids: ids.map(concepts.GENDERS)),
            "born": np.where(np.isnan(exact), dates.seconds(birthday), exact),
        }

    optional = ["gender_concept_id", "month_of_birth", "day_of_birth", "birth_datetime"]
    return table.frame(convert, ["person_id", "year_of_birth"], optional)


def _read_visits(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        start = _when(chunk, "visit_start").time
        exact_end = chunk.when("visit_end_datetime")
        end = exact_end.time
        if "visit_end_date" not in chunk and "visit_end_datetime" not in chunk:
            end = start
        elif np.isnan(end).any():
            end = np.where(np.isnan(end), chunk.times("visit_end_date") + LAST_SECOND_OF_DAY, end)
        concept = _nonzero_ids(chunk, "visit_concept_id")
        return {
            "patient_id": chunk.required_ids("person_id"),
            "visit_id": chunk.required_ids("visit_occurrence_id"),
            "start": start,
            "end": end,
            "end_is_day": exact_end.is_day,
            "type": visit_types(concept, table.reading),
            "written_type": concept,
        }

    (start_column,) = table.pick(["visit_start_date", "visit_start_datetime"])
    optional = ["visit_start_datetime", "visit_end_date", "visit_end_datetime", "visit_concept_id"]
    return table.frame(convert, ["person_id", "visit_occurrence_id", start_column], optional)


def _read_deaths(table: Table) -> pd.DataFrame:
    def convert(chunk: Chunk) -> dict[str, object]:
        return {"patient_id": chunk.ids("person_id"), "time": _when(chunk, "death").time}

    return table.frame(convert, ["person_id"], ["death_date", "death_datetime"])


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
        builder.add_codes(_events(chunk, stem, time_stem, builder.reading), kind, system, code, source=source)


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
        "unit_source_value",
        "operator_concept_id",
    ]
    for chunk in _event_chunks(table, "measurement", "measurement", ["measurement_concept_id"], optional):
        concept_ids = chunk.ids("measurement_concept_id")
        for concept_id, measure in concepts.MEASURES.items():
            _add_measures(builder, chunk.where(np.asarray(concept_ids == concept_id)), measure)
        chunk = chunk.where(~concept_ids.isin(list(concepts.MEASURES)))
        _add_labs(builder, chunk)


def _units(chunk: Chunk) -> pd.Categorical:
    """Gives each row's unit as a concept, or as the source wrote it if it has none."""
    concept = _nonzero_ids(chunk, "unit_concept_id")
    return text.choose(concept.isna(), chunk.text("unit_source_value"), concept)


def _add_measures(builder: Builder, chunk: Chunk, measure: str) -> None:
    events = _events(chunk, "measurement", "measurement", builder.reading)
    builder.measures.add(events, measure, chunk.numbers("value_as_number"), _units(chunk))


def _add_labs(builder: Builder, chunk: Chunk) -> None:
    item = _nonzero_ids(chunk, "measurement_concept_id")
    result = _nonzero_ids(chunk, "value_as_concept_id")
    words = text.choose(~result.isna(), result, chunk.text("value_source_value"))
    value = chunk.numbers("value_as_number")
    bounds = _bounds(chunk, value, builder.reading)
    builder.add_labs(
        _events(chunk, "measurement", "measurement", builder.reading),
        item=text.choose(~item.isna(), item, chunk.text("measurement_source_value")),
        value=np.where(bounds.isna(), value, np.nan),
        words=text.choose(bounds.isna(), words, bounds),
        low=chunk.bounds("range_low"),
        high=chunk.bounds("range_high"),
        unit=_units(chunk),
    )


def _bounds(chunk: Chunk, value: Float[np.ndarray, " rows"], reading: Reading) -> pd.Categorical:
    """Spells each result that has an operator as the other formats do, such as >6. The rest are missing."""
    operator = _nonzero_ids(chunk, "operator_concept_id")
    is_unknown = ~operator.isin([concepts.EQUALS, *concepts.OPERATORS]) & ~operator.isna()
    message = "These operator concepts are not known, and are read as =: {values}. Map them in the measurement table."
    reading.note_odd(message, operator[is_unknown])
    rows = np.flatnonzero(operator.isin(list(concepts.OPERATORS)) & ~np.isnan(value))
    numbers = [np.format_float_positional(number, trim="-") for number in value[rows]]
    spelled = [concepts.OPERATORS[sign] + number for sign, number in zip(operator[rows], numbers, strict=True)]
    place = np.full(len(value), -1)
    place[rows] = np.arange(len(rows))
    return text.categorical(place, spelled)


def _add_notes(builder: Builder, table: Table | None) -> None:
    for chunk in _event_chunks(table, "note", "note", ["note_text"], ["note_id"]):
        events = _events(chunk, "note", "note", builder.reading)
        builder.add_notes(events, chunk.ids("note_id"), chunk.strings("note_text"))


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
