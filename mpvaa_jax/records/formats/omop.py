"""OMOP CDM 5.3 and 5.4."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.formats.mimic import INCH, POUND, join_patients
from mpvaa_jax.records.notes.concepts import with_character_spans
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table

# The table, its kind of code, the stem of its columns, and the stem of its time columns.
_EVENTS = (
    ("condition_occurrence", "diagnosis", "condition", "condition_start"),
    ("procedure_occurrence", "procedure", "procedure", "procedure"),
    ("drug_exposure", "medication", "drug", "drug_exposure_start"),
)
_VISIT_TYPES = {
    **dict.fromkeys(("9201", "262", "8717"), "inpatient"),
    **dict.fromkeys(("9203", "8870"), "emergency"),
    **dict.fromkeys(("9202", "38004207", "8883", "581385", "8756"), "outpatient"),
}
_GENDERS = {"8507": "M", "8532": "F"}
_MEASURES = {"3025315": "weight_kg", "3036277": "height_cm"}
# Unit concepts that are not the kilogram or the centimetre: pound, gram, inch, metre.
_UNITS = {"8739": POUND, "8504": 0.001, "9330": INCH, "9546": 100.0}
_BILLING_TYPES = ["32821", "32810"]


def read_folder(folder: Folder) -> Cohort:
    builder = _visits(folder)
    for name, kind, stem, when in _EVENTS:
        for chunk in _rows(folder.expect(name), stem, when, [f"{stem}_concept_id"], [f"{stem}_source_value"]):
            concept, source = _concept(chunk, f"{stem}_concept_id"), chunk.codes(f"{stem}_source_value")
            mapped = ~concept.isna()
            events = _events(chunk, when)
            # A condition's date is its onset, which is often set to the admission when it is billed later.
            billed = np.full(len(chunk), kind == "diagnosis") | chunk.ids(f"{stem}_type_concept_id").isin(
                _BILLING_TYPES
            )
            system = text.categorical(np.where(mapped, 0, -1), ["OMOP"])
            code = text.choose(mapped, concept, source)
            builder.add_codes(dataclasses.replace(events, at_discharge=billed), kind, system, code, source=source)
    _measurements(builder, folder.find("measurement"))
    for chunk in _rows(folder.find("note"), "note", "note", ["note_text"], ["note_id"]):
        builder.add_notes(_events(chunk, "note"), chunk.ids("note_id"), chunk.strings("note_text"))
    cohort = builder.finish("omop")
    cohort = _with_annotations(cohort, folder.find("note_nlp"))
    return dataclasses.replace(cohort, names=_names(cohort, folder.find("concept", "2b_concept")))


def _concept(chunk: Chunk, name: str) -> pd.Categorical:
    return text.relabel(chunk.ids(name), lambda ids: ids.mask(ids == "0"))


def _time(chunk: Chunk, stem: str, *, end_of_day: bool = False) -> np.ndarray:
    exact = chunk.times(f"{stem}_datetime")
    if not np.isnan(exact).any():
        return exact
    return np.where(np.isnan(exact), chunk.times(f"{stem}_date") + end_of_day * (dates.DAY - 1), exact)


def _events(chunk: Chunk, when: str) -> Events:
    return Events(chunk.table, _concept(chunk, "visit_occurrence_id"), chunk.ids("person_id"), _time(chunk, when))


def _rows(
    table: Table | None, stem: str, when: str, required: Sequence[str], optional: Sequence[str]
) -> Iterator[Chunk]:
    if table is None:
        return
    options, type_column = table.reading.options, f"{stem}_type_concept_id"
    optional = [*optional, "visit_occurrence_id", f"{when}_datetime", f"{when}_date", type_column]
    for chunk in table.chunks(["person_id", *required], optional):
        types = chunk.ids(type_column)
        unwanted = types.isin(options.exclude_type_concepts) | (
            ~types.isin(options.type_concepts) & bool(options.type_concepts)
        )
        yield chunk.drop(unwanted, "type concept filtered out")


def _person(chunk: Chunk) -> dict[str, object]:
    parts = {unit: chunk.numbers(f"{unit}_of_birth") for unit in ("year", "month", "day")}
    # A birth known only by its year is put in the middle of it.
    day = pd.to_datetime(pd.DataFrame(parts).fillna({"month": 7, "day": 1}), errors="coerce")
    exact = chunk.times("birth_datetime")
    return {
        "patient_id": chunk.required_ids("person_id"),
        "gender": text.relabel(chunk.ids("gender_concept_id"), lambda ids: ids.map(_GENDERS)),
        "born": np.where(np.isnan(exact), dates.seconds(day), exact),
    }


def _visits(folder: Folder) -> Builder:
    births = ["month_of_birth", "day_of_birth", "birth_datetime"]
    patients = folder.require("person").frame(_person, ["person_id", "year_of_birth"], ["gender_concept_id", *births])
    table = folder.require("visit_occurrence")
    visits = table.frame(
        lambda c: {
            "patient_id": c.required_ids("person_id"),
            "visit_id": c.required_ids("visit_occurrence_id"),
            "start": _time(c, "visit_start"),
            "end": _time(c, "visit_end", end_of_day=True),
            "type": text.relabel(c.ids("visit_concept_id"), lambda ids: ids.map(_VISIT_TYPES)),
        },
        ["person_id", "visit_occurrence_id", *table.pick(["visit_start_date", "visit_start_datetime"])],
        ["visit_start_datetime", "visit_end_date", "visit_end_datetime", "visit_concept_id"],
    )
    visits = join_patients(visits, patients, table)
    visits["age"] = ((visits.start - visits.born) / dates.YEAR).mask(lambda age: age.between(-1, 0), 0)
    if deaths := folder.find("death"):
        died = deaths.frame(
            lambda c: {"patient_id": c.ids("person_id"), "time": _time(c, "death")},
            ["person_id"],
            ["death_date", "death_datetime"],
        )
        day = visits.patient_id.map(died.groupby("patient_id").time.min()).astype(float) // dates.DAY
        visits["died"] = day <= visits.end.fillna(visits.start) // dates.DAY
    return Builder(folder.reading, table.name, visits)


def _measurements(builder: Builder, table: Table | None) -> None:
    optional = [
        "value_as_number", "value_as_concept_id", "value_source_value", "range_low", "range_high",
        "measurement_source_value", "unit_concept_id",
    ]  # fmt: skip
    for chunk in _rows(table, "measurement", "measurement", ["measurement_concept_id"], optional):
        for concept_id, name in _MEASURES.items():
            rows = chunk.where(np.asarray(chunk.ids("measurement_concept_id") == concept_id))
            unit = pd.Series(rows.ids("unit_concept_id")).astype(object).map(_UNITS).fillna(1).to_numpy(float)
            builder.add_measures(_events(rows, "measurement"), name, rows.numbers("value_as_number") * unit)
        chunk = chunk.where(~chunk.ids("measurement_concept_id").isin(list(_MEASURES)))
        concept, result = _concept(chunk, "measurement_concept_id"), _concept(chunk, "value_as_concept_id")
        builder.add_labs(
            _events(chunk, "measurement"),
            text.choose(~concept.isna(), concept, chunk.text("measurement_source_value")),
            chunk.numbers("value_as_number"),
            text.choose(~result.isna(), result, chunk.text("value_source_value")),
            chunk.numbers("range_low"),
            chunk.numbers("range_high"),
        )


def _with_annotations(cohort: Cohort, table: Table | None) -> Cohort:
    if table is None or table.reading.options.lexicon or table.reading.options.annotations:
        return cohort

    def convert(chunk: Chunk) -> dict[str, object]:
        chunk = chunk.drop(text.matches(chunk.text("term_exists"), "^(?:n|no|f|false|0)$"), "negated term")
        start = pd.Series(chunk.text("offset")).astype("string").str.extract(r"(\d+)")[0].astype(float)
        length = pd.Series(chunk.text("lexical_variant")).astype("string").str.len().fillna(1).astype(float)
        return {
            "note_id": chunk.ids("note_id"),
            "start": start,
            "end": start + length,
            "concept": _concept(chunk, "note_nlp_concept_id"),
        }

    rows = table.frame(convert, ["note_id", "offset", "note_nlp_concept_id"], ["lexical_variant", "term_exists"])
    keys = pd.Series(cohort.codes.code.cat.categories, dtype="string")[lambda keys: keys.str.contains("/OMOP/")]
    links = pd.DataFrame({"concept": keys.str.replace(".*/", "", regex=True), "code": keys}).reset_index(drop=True)
    cohort = with_character_spans(cohort, rows, table.name, table.reading)
    return dataclasses.replace(cohort, links=links) if len(cohort.spans) else cohort


def _names(cohort: Cohort, table: Table | None) -> dict[str, str]:
    keys = [key for key in cohort.codes.code.cat.categories if "/OMOP/" in key]
    keys += [f"lab/{item}" for item in cohort.labs.item.cat.categories]
    wanted = {key: key.rpartition("/")[2] for key in keys}
    found: dict[str, str] = {}
    for chunk in table.chunks(["concept_id", "concept_name"]) if table else ():
        chunk = chunk.where(chunk.ids("concept_id").isin(list(wanted.values())) & ~chunk.text("concept_name").isna())
        found |= dict(zip(chunk.ids("concept_id"), chunk.text("concept_name"), strict=True))
    return {key: found[concept] for key, concept in wanted.items() if concept in found}
