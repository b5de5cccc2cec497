"""Reads MIMIC-III and MIMIC-IV."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mpvaa_jax.readers.building.builder import Builder
from mpvaa_jax.readers.building.patients import People, distinct_patients, join_patients
from mpvaa_jax.readers.codes.keys import code_keys
from mpvaa_jax.readers.results import Results, read_results
from mpvaa_jax.readers.spellings import genders, one_of
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.dates import DAY, YEAR, timestamps
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.readers.tables.folder import Folder
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.timing import SourceRows
from mpvaa_jax.readers.vital_signs import IN_FAHRENHEIT, VITAL_SIGNS
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import LAB

_MASKED_AGE = 91.4
"""MIMIC-III moves the birth of anyone over 89 about 300 years back. This is their median age."""
_OLDEST_UNMASKED_AGE = 200
_MIMIC3_FOLLOW_UP = 90 * DAY
_MIMIC4_FOLLOW_UP = 365 * DAY
"""How long after a patient's last discharge each version is documented to know of a death, at the least."""
_WEIGHT_ITEMS = dict.fromkeys(("762", "763", "226512", "224639", "3580"), "kg")
_HEIGHT_ITEMS = {
    **dict.fromkeys(("920", "1394", "4187", "3486", "226707"), "in"),
    **dict.fromkeys(("3485", "4188", "226730"), "cm"),
}
_CHARTED_UNITS = {"weight_kg": _WEIGHT_ITEMS, "height_cm": _HEIGHT_ITEMS}
"""For each measure, the items that chart it, and each item's unit."""
_ICD_TABLES = {"diagnosis": "diagnoses", "procedure": "procedures"}
_NDC_DIGITS = 11
_DIED = "^(?:died|dead/expired)$"


def read_mimic3(folder: Folder) -> Cohort:
    """Reads MIMIC-III. Of its notes, only the discharge summaries are kept."""
    patients = folder.require("patients").frame(_mimic3_patients, ["subject_id", "gender", "dob"], ["dod"])
    patients = distinct_patients(patients)
    visits = _read_admissions(folder.require("admissions"), patients)
    age = (visits.start - visits.birth) / YEAR
    is_masked = age > _OLDEST_UNMASKED_AGE
    visits["age"] = age.mask(is_masked, _MASKED_AGE)
    patients["earliest_birth"] = patients.birth
    patients["birth"] = patients.birth.mask(patients.patient_id.isin(visits.patient_id[is_masked]))
    builder = Builder(folder.reading, "admissions", visits, _people(patients, visits, _MIMIC3_FOLLOW_UP))
    _add_icd_codes(builder, folder, "", ["icd9_code"])
    _add_drugs(builder, folder.find_or_warn("prescriptions"), "startdate")
    _add_labs(builder, folder.find("labevents"), folder.find("d_labitems"))
    _add_icu_measures(builder, folder.find("chartevents"), folder.find("inputevents_mv"))
    _add_mimic3_notes(builder, folder.find("noteevents"))
    return builder.finish("mimic3")


def read_mimic4(folder: Folder) -> Cohort:
    """Reads MIMIC-IV, with its tables in hosp, icu and note, or all in one folder."""
    hosp = "hosp/" if folder.find("hosp/admissions", "hosp/patients") else ""
    patient_columns = ["subject_id", "gender", "anchor_age", "anchor_year"]
    patients = folder.require(f"{hosp}patients").frame(_mimic4_patients, patient_columns, ["dod"])
    patients = distinct_patients(patients)
    visits = _read_admissions(folder.require(f"{hosp}admissions"), patients)
    admission_year = pd.DatetimeIndex(timestamps(visits.start.to_numpy())).year
    visits = visits.assign(age=admission_year - visits.birth_year)
    builder = Builder(folder.reading, "admissions", visits, _people(patients, visits, _MIMIC4_FOLLOW_UP))
    _add_icd_codes(builder, folder, hosp, ["icd_code", "icd_version"])
    _add_drugs(builder, folder.find_or_warn(f"{hosp}prescriptions"), "starttime")
    _add_labs(builder, folder.find(f"{hosp}labevents"), folder.find(f"{hosp}d_labitems"))
    _add_outpatient_measures(builder, folder.find(f"{hosp}omr"))
    charts = folder.find("icu/chartevents", "chartevents")
    inputs = folder.find("icu/inputevents", "inputevents")
    _add_icu_measures(builder, charts, inputs)
    _add_mimic4_notes(builder, folder.find("note/discharge", "discharge"))
    return builder.finish("mimic4")


def _chunks(table: Table | None, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
    """Streams a table with subject_id and storetime where it has them. A missing table has no chunks."""
    if table is not None:
        yield from table.chunks(required, [*optional, "subject_id", "storetime"])


def _events(chunk: Chunk, time_column: str = "", *, is_summary: bool = False) -> SourceRows:
    """Says whose the rows are, when they happened, and when they were stored."""
    entered = chunk.when("storetime") if "storetime" in chunk else None
    when = chunk.when(time_column)
    return SourceRows(chunk.table, chunk.ids("hadm_id"), chunk.ids("subject_id"), when, entered, is_summary=is_summary)


def _people(patients: pd.DataFrame, visits: pd.DataFrame, follow_up: float) -> People:
    """Follows each patient from their first admission until some time after their last discharge."""
    seen = visits.assign(last=np.fmax(visits.start, visits.end)).groupby("patient_id")
    rows = patients.assign(
        observed_from=patients.patient_id.map(seen.start.min()).astype(float),
        observed_until=patients.patient_id.map(seen["last"].max()).astype(float) + follow_up,
    )
    deaths = patients[["patient_id", "death"]].dropna().rename(columns={"death": "time"})
    return People("patients", rows, deaths.assign(is_day=False))


def _mimic3_patients(chunk: Chunk) -> dict[str, object]:
    return {
        "patient_id": chunk.required_ids("subject_id"),
        "gender": genders(chunk, "gender"),
        "birth": chunk.times("dob"),
        "death": chunk.times("dod"),
    }


def _mimic4_patients(chunk: Chunk) -> dict[str, object]:
    birth_year = chunk.numbers("anchor_year") - chunk.numbers("anchor_age")
    return {
        "patient_id": chunk.required_ids("subject_id"),
        "gender": genders(chunk, "gender"),
        "birth_year": birth_year,
        "birth": (birth_year + 0.5 - 1970) * YEAR,
        "earliest_birth": (birth_year - 1971) * YEAR,  # The year before is as likely.
        "death": chunk.times("dod"),
    }


def _read_admissions(table: Table, patients: pd.DataFrame) -> pd.DataFrame:
    """Gives the visits, each with its patient's columns."""

    def convert(chunk: Chunk) -> dict[str, object]:
        start = chunk.when("admittime")
        end = chunk.when("dischtime")
        says_death = ~np.isnan(chunk.times("deathtime")) | categories.matches(chunk.text("discharge_location"), _DIED)
        return {
            "patient_id": chunk.required_ids("subject_id"),
            "visit_id": chunk.required_ids("hadm_id"),
            "start": start.time,
            "start_is_day": start.is_day,
            "end": end.time,
            "end_is_day": end.is_day,
            "died": np.where(says_death, 1, chunk.flags("hospital_expire_flag")),
        }

    optional = ["hospital_expire_flag", "deathtime", "discharge_location"]
    visits = table.frame(convert, ["subject_id", "hadm_id", "admittime", "dischtime"], optional)
    return join_patients(visits.assign(type="inpatient"), patients, table)


def _icd_system(chunk: Chunk) -> pd.Categorical:
    """Gives ICD9 or ICD10 for each row. MIMIC-III has only the first, and no column for it."""
    if "icd_version" not in chunk:
        return categories.constant("ICD9", len(chunk))
    system = one_of(chunk, "icd_version", {"9": "ICD9", "10": "ICD10"}, "9 or 10")
    unversioned = system.isna() & ~chunk.codes("icd_code").isna()
    if unversioned.any():
        chunk.fail("icd_version", unversioned, "is missing, and the same code can be in both ICD-9 and ICD-10.")
    return system


def _add_icd_codes(builder: Builder, folder: Folder, subfolder: str, columns: list[str]) -> None:
    """Adds diagnoses and procedures with their names. The first of `columns` holds the code."""
    code_column = columns[0]
    for kind, plural in _ICD_TABLES.items():
        name = f"{subfolder}{plural}_icd"
        table = folder.require(name) if kind == "diagnosis" else folder.find_or_warn(name)
        dictionary = folder.find(f"{subfolder}d_icd_{plural}")

        listed: set[str] = set()
        for chunk in _chunks(dictionary, [*columns, "long_title"]):
            system = _icd_system(chunk)
            code = chunk.codes(code_column)
            keys = categories.combine([categories.constant(kind, len(chunk)), system, code], code_keys)
            builder.add_names(keys, chunk.text("long_title"))
            listed.update(code.categories)

        used: set[str] = set()
        for chunk in _chunks(table, ["hadm_id", *columns]):
            events = _events(chunk)
            system = _icd_system(chunk)
            code = chunk.codes(code_column)
            builder.add_codes(events, kind, system, code)
            used.update(code.categories)
        _check_leading_zeros(f"{plural}_icd", used, listed, folder.reading.findings)


def _check_leading_zeros(table: str, used: set[str], listed: set[str], findings: Findings) -> None:
    """Refuses a table in which no code starts with a zero, if the dictionary shows that some should."""
    stripped = sorted(code for code in used - listed if f"0{code}" in listed or f"00{code}" in listed)
    message = ""
    if stripped:
        message = (
            f"The {table} table has lost its codes' leading zeros ({stripped[0]} is in the dictionary only "
            "with them), probably in a spreadsheet. Export the column as text."
        )
    findings.refuse_unless(f"a leading zero in {table}", any(code.startswith("0") for code in used), message)


def _add_drugs(builder: Builder, table: Table | None, time_column: str) -> None:
    for chunk in _chunks(table, ["hadm_id", "ndc"], [time_column, "drug"]):
        ndc = chunk.ids("ndc")
        chunk = chunk.drop(ndc.isna() | categories.matches(ndc, "^0+$"), "no NDC")
        padded = categories.relabel(chunk.ids("ndc"), lambda codes: codes.str.zfill(_NDC_DIGITS))
        builder.add_codes(_events(chunk, time_column), "medication", "NDC", padded, name=chunk.text("drug"))


def _add_labs(builder: Builder, results: Table | None, items: Table | None) -> None:
    for chunk in _chunks(items, ["itemid", "label"]):
        keys = categories.relabel(chunk.ids("itemid"), lambda ids: "lab/" + ids)
        builder.add_names(keys, chunk.text("label"))
    optional = ["value", "valueuom", "ref_range_lower", "ref_range_upper"]
    for chunk in _chunks(results, ["hadm_id", "itemid", "charttime", "valuenum"], optional):
        found = read_results(chunk, chunk.numbers("valuenum"), "value", chunk.text("valueuom"))
        low, high = (chunk.bounds(f"ref_range_{end}") for end in ("lower", "upper"))
        builder.results.add_labs(_events(chunk, "charttime"), chunk.ids("itemid"), found, low, high)


def _add_icu_measures(builder: Builder, charts: Table | None, inputs: Table | None) -> None:
    """Adds what was charted, and then, for visits that have no weight yet, the weights noted with infusions."""
    if builder.reading.options.chart_weights:
        _add_charts(builder, charts)
    builder.measures.settle()
    for chunk in _chunks(inputs, ["hadm_id", "patientweight"], ["starttime"]):
        unit = categories.constant("kg", len(chunk))
        builder.measures.add(_events(chunk, "starttime"), "weight_kg", chunk.numbers("patientweight"), unit)


def _add_charts(builder: Builder, table: Table | None) -> None:
    signs = list(VITAL_SIGNS.index) if builder.reading.options.chart_vitals else []
    for chunk in _chunks(table, ["hadm_id", "itemid", "valuenum"], ["charttime", "error"]):
        is_wanted = chunk.ids("itemid").isin([*_WEIGHT_ITEMS, *_HEIGHT_ITEMS, *signs])
        chunk = chunk.drop(
            ~is_wanted, "not a weight, a height or a vital sign" if signs else "not a weight or a height"
        )
        chunk = chunk.drop(chunk.flags("error") == 1, "marked as an error")
        for measure, units in _CHARTED_UNITS.items():
            rows = chunk.where(chunk.ids("itemid").isin(list(units)))
            unit = categories.categorical(rows.ids("itemid").codes, categories.labels(rows.ids("itemid")).map(units))
            builder.measures.add(_events(rows, "charttime"), measure, rows.numbers("valuenum"), unit)
        _add_vital_signs(builder, chunk.where(chunk.ids("itemid").isin(signs)))


def _add_vital_signs(builder: Builder, chunk: Chunk) -> None:
    """The paper's lab view has no vital signs, so only the timeline network reads them."""
    item = chunk.ids("itemid")
    sign, unit = (categories.relabel(item, VITAL_SIGNS[column].reindex) for column in ("sign", "unit"))
    value = chunk.numbers("valuenum")
    value = np.where(item.isin(IN_FAHRENHEIT), (value - 32) / 1.8, value)
    results = Results(value, categories.constant(None, len(chunk)), unit)
    reason = categories.constant("a vital sign", len(chunk))
    builder.results.add_other_events(_events(chunk, "charttime"), LAB, sign, results, reason)
    builder.add_names("lab/" + categories.labels(sign), categories.labels(sign))


def _add_outpatient_measures(builder: Builder, table: Table | None) -> None:
    """Adds the weights and heights in MIMIC-IV's omr table, which belong to no admission. A name holds its unit."""
    for chunk in _chunks(table, ["subject_id", "chartdate", "result_name", "result_value"]):
        is_measure = categories.matches(chunk.text("result_name"), "^(?:weight|height)")
        chunk = chunk.drop(~is_measure, "not a weight or a height")
        for measure, pattern in (("weight_kg", "^weight"), ("height_cm", "^height")):
            rows = chunk.where(categories.matches(chunk.text("result_name"), pattern))
            unit = categories.relabel(
                rows.text("result_name"), lambda names: names.str.extract(r"\((.*)\)", expand=False)
            )
            value = rows.numbers("result_value", strict=False)
            builder.measures.add(_events(rows, "chartdate"), measure, value, unit, carried=True)


def _add_mimic3_notes(builder: Builder, table: Table | None) -> None:
    for chunk in _chunks(table, ["hadm_id", "category", "text"], ["iserror", "chartdate", "row_id"]):
        is_summary = categories.matches(chunk.text("category"), "^discharge summary$")
        chunk = chunk.drop(~is_summary, "not a discharge summary")
        chunk = chunk.drop(chunk.flags("iserror") == 1, "marked as an error")
        builder.add_notes(_events(chunk, "chartdate", is_summary=True), chunk.ids("row_id"), chunk.strings("text"))


def _add_mimic4_notes(builder: Builder, table: Table | None) -> None:
    for chunk in _chunks(table, ["hadm_id", "text"], ["charttime", "note_id"]):
        builder.add_notes(_events(chunk, "charttime", is_summary=True), chunk.ids("note_id"), chunk.strings("text"))
