"""Reads the OMOP Common Data Model, versions 5.3 and 5.4."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.formats.omop import concepts
from mpvaa_jax.readers.formats.omop.people import nonzero_ids, read_when, start_builder
from mpvaa_jax.readers.formats.omop.vocabulary import ConceptTable
from mpvaa_jax.readers.notes.concepts import with_character_spans
from mpvaa_jax.readers.results import Results, read_results
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort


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


def read_folder(folder: Folder) -> Cohort:
    """Reads an OMOP data set. A code is its standard concept, or its source value where it has none."""
    builder = start_builder(folder)
    vocabulary = ConceptTable(folder.find("concept", "2b_concept"))
    for code_table in _CODE_TABLES:
        _add_codes(builder, folder.find_or_warn(code_table.name), code_table, vocabulary)
    _add_measurements(builder, folder.find("measurement"))
    _add_notes(builder, folder.find("note"))
    records = builder.finish("omop")
    return vocabulary.with_names(_with_annotations(records, folder.find("note_nlp")))


def _events(chunk: Chunk, stem: str, time_stem: str, reading: Reading) -> SourceRows:
    """Says what the rows are, by their type concept. A row of an unknown type may well be from a claim."""
    types = nonzero_ids(chunk, f"{stem}_type_concept_id")
    billing_types = concepts.BILLING_TYPES.union(reading.options.billing_types)
    is_billing = types.isin(billing_types)
    is_unknown = ~types.isin(concepts.KNOWN_TYPES | billing_types) & ~types.isna()
    if stem != "condition" and chunk.table not in reading.options.trusted_times:
        is_billing |= is_unknown
        message = (
            f"These type concepts of {chunk.table} are not known: {{values}}. Their rows are known at discharge. "
            f"List them in data.billing_types, or set data.trusted_times={chunk.table}."
        )
        reading.note_odd(message, types[is_unknown])
    return SourceRows(
        chunk.table,
        nonzero_ids(chunk, "visit_occurrence_id"),
        chunk.ids("person_id"),
        read_when(chunk, time_stem, reading),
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
    times = [f"{time_stem}_{ending}" for ending in ("datetime", "date", "time")]
    optional = [*optional, "visit_occurrence_id", *times, type_column]
    for chunk in table.chunks(["person_id", *required], optional):
        types = chunk.ids(type_column)
        unwanted = types.isin(options.exclude_type_concepts)
        if options.type_concepts:
            unwanted = unwanted | ~types.isin(options.type_concepts)
        yield chunk.drop(unwanted, "type concept filtered out")


def _add_codes(builder: Builder, table: Table | None, code_table: _CodeTable, vocabulary: ConceptTable) -> None:
    _, kind, stem, time_stem = code_table
    concept_column = f"{stem}_concept_id"
    source_column = f"{stem}_source_value"
    source_concept_column = f"{stem}_source_concept_id"
    for chunk in _event_chunks(table, stem, time_stem, [concept_column], [source_column, source_concept_column]):
        concept = nonzero_ids(chunk, concept_column)
        source = chunk.codes(source_column)
        mapped = ~concept.isna()
        system = categories.categorical(np.where(mapped, 0, -1), ["OMOP"])  # A source value's system is not known.
        code = categories.choose(mapped, concept, source)
        events = _events(chunk, stem, time_stem, builder.reading)
        is_billed = vocabulary.is_billing(concept) | vocabulary.is_billing(nonzero_ids(chunk, source_concept_column))
        events = dataclasses.replace(events, is_billing=events.is_billing | is_billed)
        builder.add_codes(events, kind, system, code, source=source)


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
    concept = nonzero_ids(chunk, "unit_concept_id")
    return categories.choose(concept.isna(), chunk.text("unit_source_value"), concept)


def _add_measures(builder: Builder, chunk: Chunk, measure: str) -> None:
    events = _events(chunk, "measurement", "measurement", builder.reading)
    builder.measures.add(events, measure, chunk.numbers("value_as_number"), _units(chunk))


def _add_labs(builder: Builder, chunk: Chunk) -> None:
    item = nonzero_ids(chunk, "measurement_concept_id")
    result = nonzero_ids(chunk, "value_as_concept_id")
    value = chunk.numbers("value_as_number")
    # A source value that has been mapped to a concept is a code, even if it is written as a number.
    is_coded = np.isnan(value) & ~result.isna()
    value, words, unit = read_results(chunk, value, "value_source_value", _units(chunk))
    value = np.where(is_coded, np.nan, value)
    words = categories.choose(is_coded, result, words)
    bounds = _bounds(chunk, value, builder.reading)
    builder.results.add_labs(
        _events(chunk, "measurement", "measurement", builder.reading),
        categories.choose(~item.isna(), item, chunk.text("measurement_source_value")),
        Results(np.where(bounds.isna(), value, np.nan), categories.choose(bounds.isna(), words, bounds), unit),
        chunk.bounds("range_low"),
        chunk.bounds("range_high"),
    )


def _bounds(chunk: Chunk, value: Float[np.ndarray, " rows"], reading: Reading) -> pd.Categorical:
    """Spells each result that has an operator as the other formats do, such as >6. The rest are missing."""
    operator = nonzero_ids(chunk, "operator_concept_id")
    has_operator = ~operator.isin([concepts.EQUALS]) & ~operator.isna() & ~np.isnan(value)
    message = "These operator concepts are not known, so their results are text: {values}. Map them to known ones."
    reading.note_odd(message, operator[has_operator & ~operator.isin(list(concepts.OPERATORS))])
    rows = np.flatnonzero(has_operator)
    numbers = [np.format_float_positional(number, trim="-") for number in value[rows]]
    signs = [concepts.OPERATORS.get(sign, f"{sign} ") for sign in operator[rows]]
    spelled = [sign + number for sign, number in zip(signs, numbers, strict=True)]
    place = np.full(len(value), -1)
    place[rows] = np.arange(len(rows))
    return categories.categorical(place, spelled)


def _add_notes(builder: Builder, table: Table | None) -> None:
    for chunk in _event_chunks(table, "note", "note", ["note_text"], ["note_id"]):
        events = _events(chunk, "note", "note", builder.reading)
        builder.add_notes(events, chunk.ids("note_id"), chunk.strings("note_text"))


def _with_annotations(records: Cohort, table: Table | None) -> Cohort:
    """Takes the notes' concepts from note_nlp, unless the user has given a lexicon or annotations."""
    if table is None or table.reading.options.lexicon or table.reading.options.annotations:
        return records
    required = ["note_id", "offset", "note_nlp_concept_id"]
    annotations = table.frame(_annotations, required, ["lexical_variant", "term_exists"])
    records = with_character_spans(records, annotations, table.name, table.reading)
    if not len(records.spans):
        return records
    # Notes and codes share OMOP's concept ids, so a concept names the code that has its number.
    keys = pd.Series(records.events.code.cat.categories, dtype="string")
    keys = keys[keys.str.contains("/OMOP/")]
    links = pd.DataFrame({"concept": keys.str.replace(".*/", "", regex=True), "code": keys})
    return dataclasses.replace(records, links=links.reset_index(drop=True))


def _annotations(chunk: Chunk) -> dict[str, object]:
    """Converts rows of note_nlp. The offset is free text, of which the first number counts."""
    negated = categories.matches(chunk.text("term_exists"), "^(?:n|no|f|false|0)$")
    chunk = chunk.drop(negated, "negated term")
    offset = pd.Series(chunk.text("offset")).astype("string")
    start = offset.str.extract(r"(\d+)", expand=False).astype(float)
    term = pd.Series(chunk.text("lexical_variant")).astype("string")
    length = term.str.len().fillna(1).astype(float)
    return {
        "note_id": chunk.ids("note_id"),
        "start": start,
        "end": start + length,
        "concept": nonzero_ids(chunk, "note_nlp_concept_id"),
    }
