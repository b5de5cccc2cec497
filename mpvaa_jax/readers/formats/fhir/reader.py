"""Builds a cohort from the tables that the resources were turned into."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.building.patients import People, join_patients
from mpvaa_jax.readers.formats.fhir.files import convert
from mpvaa_jax.readers.formats.fhir.resources import COLUMNS
from mpvaa_jax.readers.results import read_results
from mpvaa_jax.readers.spellings import genders
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.dates import YEAR
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.tables.typed import PLACE
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.readers.visit_types import visit_types
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort

_MEASURES = {"29463-7": "weight_kg", "8302-2": "height_cm"}
"""LOINC's codes."""
_DIED = "^(?:exp|died|expired|20|4[012]|371828006)$"
"""HL7's disposition, MIMIC's, those of American claims, and SNOMED's."""
_DEEPEST_NESTING = 8


def _without_copies(chunk: Chunk, seen: dict[str, int]) -> Chunk:
    """Leaves out a resource that came before, as in two bundles, and refuses one that has changed since."""
    columns = {name: chunk.strings(name).to_pandas() for name in COLUMNS[chunk.table]}
    digests = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).tolist()
    is_copy = np.zeros(len(chunk), bool)
    for row, (place, digest) in enumerate(zip(chunk.strings(PLACE).to_pylist(), digests, strict=True)):
        is_copy[row] = place in seen
        if place and seen.setdefault(place, digest) != digest:
            raise InputError(f"{place} is in the files twice, in two versions. Keep only the latest export.")
    return chunk.drop(is_copy, "repeat of a resource")


def _chunks(table: Table) -> Iterator[Chunk]:
    """Streams the rows that are to be read, and counts the others."""
    seen: dict[str, int] = {}
    for chunk in table.chunks(COLUMNS[table.name]):
        if PLACE in chunk:
            chunk = _without_copies(chunk, seen)
        for reason in chunk.text("left_out").categories:
            chunk = chunk.drop(np.asarray(chunk.text("left_out") == reason), reason)
        yield chunk


def _frame(columns: list[dict[str, object]]) -> pd.DataFrame:
    frame = pd.concat(map(pd.DataFrame, columns), ignore_index=True)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "bool"]), "string"))


def _patients(chunk: Chunk) -> dict[str, object]:
    return {
        "patient_id": chunk.required_ids("patient_id"),
        "gender": genders(chunk, "gender"),
        "birth": chunk.times("birth"),
        "death": chunk.times("death"),
    }


def _encounters(chunk: Chunk) -> dict[str, object]:
    chunk = chunk.drop(chunk.ids("patient_id").isna(), "no patient")
    start, end = map(chunk.when, ("start", "end"))
    disposition = chunk.text("disposition")
    return {
        "patient_id": chunk.ids("patient_id"),
        "visit_id": chunk.ids("visit_id"),
        "part_of": chunk.ids("part_of"),
        "start": start.time,
        "start_is_day": start.is_day,
        "end": end.time,
        "end_is_day": end.is_day,
        "written_type": chunk.text("class"),
        "died": np.where(categories.matches(disposition, _DIED), 1, np.nan),
    }


def _replaced(ids: pd.Series, others: pd.Series) -> pd.Series:
    return ids.map(others).astype("string").fillna(ids)


def _whole_visits(encounters: pd.DataFrame) -> pd.Series:
    """Gives the visit of each encounter that is part of another, as a ward's is. An emergency visit stays its own."""
    owner = encounters.part_of.map(encounters.set_index("visit_id").patient_id).astype("string")
    is_part = (owner == encounters.patient_id).fillna(False) & ~encounters.type.isin(["emergency"])
    whole = encounters[is_part].set_index("visit_id").part_of
    for _ in range(_DEEPEST_NESTING):
        whole = _replaced(whole, whole)
    if categories.is_in(whole, whole.index).any():
        raise InputError(f"Encounter/{whole[categories.is_in(whole, whole.index)].iloc[0]} is part of itself.")
    return whole


def _drugs(table: Table) -> pd.DataFrame:
    """Gives the system, code and name of each Medication, with a row for each ingredient of a mixture."""
    drugs = table.frame(lambda chunk: {name: chunk.text(name) for name in COLUMNS[table.name]}, COLUMNS[table.name])
    drugs = drugs.drop_duplicates()
    coded = drugs.dropna(subset="code").drop(columns="ingredient")
    mixtures = drugs.loc[drugs.code.isna(), ["medication", "ingredient"]]
    ingredients = mixtures.merge(coded.rename(columns={"medication": "ingredient"})).drop(columns="ingredient")
    return pd.concat([coded, ingredients])


class _Reader:
    """Adds each table's rows to one builder."""

    def __init__(self, patient_table: Table, encounter_table: Table) -> None:
        reading = patient_table.reading
        patients = _frame([_patients(chunk) for chunk in _chunks(patient_table)])
        encounters = _frame([_encounters(chunk) for chunk in _chunks(encounter_table)])
        encounters["type"] = pd.Series(visit_types(pd.Categorical(encounters.written_type), reading), dtype="string")
        self._whole_visits = _whole_visits(encounters)
        visits = encounters[~categories.is_in(encounters.visit_id, self._whole_visits.index)]
        visits = join_patients(visits, patients, encounter_table)
        age = (visits.start - visits.birth) / YEAR
        visits["age"] = age.mask(age.between(-1, 0), 0)
        deaths = patients[["patient_id"]].assign(time=patients.death, is_day=False).dropna()
        has_visits = reading.findings.anywhere("an encounter", len(visits) > 0)
        self.builder = Builder(
            reading, "encounter", visits if has_visits else None, People("patient", patients, deaths)
        )

    def _events(self, chunk: Chunk) -> SourceRows:
        visit_id = categories.relabel(chunk.ids("visit_id"), lambda ids: _replaced(ids, self._whole_visits))
        is_summary = chunk.flags("is_summary") == 1
        when, entered = map(chunk.when, ("time", "entered"))
        return SourceRows(chunk.table, visit_id, chunk.ids("patient_id"), when, entered, is_summary=is_summary)

    def add_codes(self, chunk: Chunk, kind: str) -> None:
        system, code, name = map(chunk.text, ("system", "code", "name"))
        self.builder.add_codes(self._events(chunk), kind, system, code, name=name)

    def add_drugs(self, chunk: Chunk, drugs: pd.DataFrame) -> None:
        is_referred = ~chunk.text("medication").isna()
        self.add_codes(chunk.where(~is_referred), "medication")
        chunk = chunk.where(is_referred)
        rows = pd.DataFrame({"row": np.arange(len(chunk)), "medication": chunk.text("medication").astype("string")})
        rows = rows.merge(drugs, how="left")
        system, code, name = (pd.Categorical(rows[column]) for column in ("system", "code", "name"))
        self.builder.add_codes(self._events(chunk).take(rows.row.to_numpy()), "medication", system, code, name=name)

    def add_observations(self, chunk: Chunk) -> None:
        """An item is its LOINC code, or else its system and its code."""
        for code, measure in _MEASURES.items():
            is_measure = np.asarray(chunk.text("code") == code) & ~np.isnan(chunk.numbers("number"))
            rows = chunk.where(is_measure)
            self.builder.measures.add(self._events(rows), measure, rows.numbers("number"), rows.text("unit"))
            chunk = chunk.where(~is_measure)
        columns = [chunk.text("system"), chunk.text("code")]
        item = categories.combine(columns, lambda system, code: (system + ":").replace("LOINC:", "").fillna("") + code)
        results = read_results(chunk, chunk.numbers("number"), "value", chunk.text("unit"))
        self.builder.results.add_labs(self._events(chunk), item, results, chunk.numbers("low"), chunk.numbers("high"))
        keys = categories.relabel(item, lambda items: "lab/" + items)
        self.builder.add_names(keys, chunk.text("name"), of_rows=True)

    def add_notes(self, chunk: Chunk) -> None:
        self.builder.add_notes(self._events(chunk), chunk.ids("note_id"), chunk.strings("text"))


def read_folder(folder: Folder) -> Cohort:
    """Reads every file of resources under a folder."""
    tables = folder.converted(convert)
    reader = _Reader(tables["patient"], tables["encounter"])
    for table, kind in (("condition", "diagnosis"), ("procedure", "procedure")):
        for chunk in _chunks(tables[table]):
            reader.add_codes(chunk, kind)
    drugs = _drugs(tables["medication"])
    for chunk in _chunks(tables["medications"]):
        reader.add_drugs(chunk, drugs)
    for chunk in _chunks(tables["observation"]):
        reader.add_observations(chunk)
    for chunk in _chunks(tables["documentreference"]):
        reader.add_notes(chunk)
    list(_chunks(tables["resources"]))  # They are only counted.
    return reader.builder.finish("fhir")
