"""MIMIC-III and MIMIC-IV."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.builder import PLAUSIBLE, Builder
from mpvaa_jax.records.codes.keys import code_keys
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.formats.plain import genders, one_of
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.dates import YEAR, timestamps
from mpvaa_jax.records.tables.table import Folder, Table

POUND, INCH = 0.45359237, 2.54
_MASKED_AGE = 91.4
"""MIMIC-III moves the birth of anyone over 89 about 300 years back. This is their median age."""
_CHARTED = {
    "weight_kg": dict.fromkeys(("762", "763", "226512", "224639", "3580"), 1.0),
    "height_cm": dict.fromkeys(("920", "1394", "4187", "3486", "226707"), INCH)
    | dict.fromkeys(("3485", "4188", "226730"), 1.0),
}
_ICD_TABLES = {"diagnosis": "diagnoses", "procedure": "procedures"}


def read_mimic3(folder: Folder) -> Cohort:
    patients = folder.require("patients").frame(
        lambda c: {
            "patient_id": c.required_ids("subject_id"),
            "gender": genders(c, "gender"),
            "born": c.times("dob"),
        },
        ["subject_id", "gender", "dob"],
    )
    visits = _admissions(folder.require("admissions"), patients)
    age = (visits.start - visits.born) / YEAR
    builder = Builder(folder.reading, "admissions", visits.assign(age=age.mask(age > 200, _MASKED_AGE)))
    _add_icd(builder, folder, "", ["icd9_code"])
    _add_drugs(builder, folder.expect("prescriptions"), "startdate")
    _add_labs(builder, folder.find("labevents"), folder.find("d_labitems"))
    _add_weights(builder, folder.find("chartevents"), folder.find("inputevents_mv"))
    for chunk in _chunks(
        folder.find("noteevents"), ["hadm_id", "category", "text"], ["iserror", "chartdate", "row_id"]
    ):
        chunk = chunk.drop(~text.matches(chunk.text("category"), "^discharge summary$"), "not a discharge summary")
        chunk = chunk.drop(chunk.flags("iserror") == 1, "marked as an error")
        builder.add_notes(_events(chunk, "chartdate", at_discharge=True), chunk.ids("row_id"), chunk.strings("text"))
    return builder.finish("mimic3")


def read_mimic4(folder: Folder) -> Cohort:
    hosp = "hosp/" if folder.find("hosp/admissions", "hosp/patients") else ""
    patients = folder.require(f"{hosp}patients").frame(
        lambda c: {
            "patient_id": c.required_ids("subject_id"),
            "gender": genders(c, "gender"),
            "born": c.numbers("anchor_year") - c.numbers("anchor_age"),
        },
        ["subject_id", "gender", "anchor_age", "anchor_year"],
    )
    visits = _admissions(folder.require(f"{hosp}admissions"), patients)
    age = pd.DatetimeIndex(timestamps(visits.start.to_numpy())).year - visits.born
    builder = Builder(folder.reading, "admissions", visits.assign(age=age))
    _add_icd(builder, folder, hosp, ["icd_code", "icd_version"])
    _add_drugs(builder, folder.expect(f"{hosp}prescriptions"), "starttime")
    _add_labs(builder, folder.find(f"{hosp}labevents"), folder.find(f"{hosp}d_labitems"))
    _add_outpatient_measures(builder, folder.find(f"{hosp}omr"))
    _add_weights(builder, folder.find("icu/chartevents", "chartevents"), folder.find("icu/inputevents", "inputevents"))
    for chunk in _chunks(folder.find("note/discharge", "discharge"), ["hadm_id", "text"], ["charttime", "note_id"]):
        builder.add_notes(_events(chunk, "charttime", at_discharge=True), chunk.ids("note_id"), chunk.strings("text"))
    return builder.finish("mimic4")


def _chunks(table: Table | None, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
    return table.chunks(required, [*optional, "subject_id"]) if table else iter(())


def _events(chunk: Chunk, time: str = "", *, at_discharge: bool = False) -> Events:
    return Events(chunk.table, chunk.ids("hadm_id"), chunk.ids("subject_id"), chunk.times(time), at_discharge)


def _admissions(table: Table, patients: pd.DataFrame) -> pd.DataFrame:
    visits = table.frame(
        lambda c: {
            "patient_id": c.required_ids("subject_id"),
            "visit_id": c.required_ids("hadm_id"),
            "start": c.times("admittime"),
            "end": c.times("dischtime"),
            "died": c.flags("hospital_expire_flag"),
        },
        ["subject_id", "hadm_id", "admittime", "dischtime"],
        ["hospital_expire_flag"],
    )
    return join_patients(visits.assign(type="inpatient"), patients, table)


def join_patients(visits: pd.DataFrame, patients: pd.DataFrame, table: Table) -> pd.DataFrame:
    patients = patients.drop_duplicates()
    repeated = patients.patient_id[patients.patient_id.duplicated()]
    if len(repeated):
        raise InputError(f"Patient {repeated.iloc[0]!r} has two rows that disagree in the table of patients.")
    if strangers := int((~visits.patient_id.isin(patients.patient_id)).sum()):
        table.reading.dropped[f"{table.name}: unknown patient (age and gender only)"] += strangers
    return visits.merge(patients, on="patient_id", how="left")


def _system(chunk: Chunk) -> pd.Categorical:
    if "icd_version" not in chunk:
        return text.constant("ICD9", len(chunk))
    system = one_of(chunk, "icd_version", {"9": "ICD9", "10": "ICD10"}, "9 or 10")
    unversioned = system.isna() & ~chunk.codes("icd_code").isna()
    if unversioned.any():
        chunk.fail("icd_version", unversioned, "is missing, and the same code can be in both ICD-9 and ICD-10.")
    return system


def _add_icd(builder: Builder, folder: Folder, prefix: str, columns: list[str]) -> None:
    for kind, plural in _ICD_TABLES.items():
        name = f"{prefix}{plural}_icd"
        table = folder.require(name) if kind == "diagnosis" else folder.expect(name)
        listed, used = set(), set()
        for chunk in _chunks(folder.find(f"{prefix}d_icd_{plural}"), [*columns, "long_title"]):
            keys = text.combine([text.constant(kind, len(chunk)), _system(chunk), chunk.codes(columns[0])], code_keys)
            builder.add_names(keys, chunk.text("long_title"))
            listed |= set(chunk.codes(columns[0]).categories)
        for chunk in _chunks(table, ["hadm_id", *columns]):
            builder.add_codes(_events(chunk), kind, _system(chunk), chunk.codes(columns[0]))
            used |= set(chunk.codes(columns[0]).categories)
        stripped = sorted(code for code in used - listed if {f"0{code}", f"00{code}"} & listed)
        if stripped and not any(code.startswith("0") for code in used):
            raise InputError(
                f"The {plural}_icd table has lost its codes' leading zeros ({stripped[0]} is in the dictionary only "
                "with them), probably in a spreadsheet. Export the column as text."
            )


def _add_drugs(builder: Builder, table: Table | None, time: str) -> None:
    for chunk in _chunks(table, ["hadm_id", "ndc"], [time, "drug"]):
        chunk = chunk.drop(chunk.ids("ndc").isna() | text.matches(chunk.ids("ndc"), "^0+$"), "no NDC")
        ndc = text.relabel(chunk.ids("ndc"), lambda codes: codes.str.zfill(11))
        builder.add_codes(_events(chunk, time), "medication", "NDC", ndc, name=chunk.text("drug"))


def _add_labs(builder: Builder, table: Table | None, items: Table | None) -> None:
    for chunk in _chunks(items, ["itemid", "label"]):
        builder.add_names(text.relabel(chunk.ids("itemid"), lambda ids: "lab/" + ids), chunk.text("label"))
    limits = ["ref_range_lower", "ref_range_upper"]
    for chunk in _chunks(table, ["hadm_id", "itemid", "charttime", "valuenum"], ["value", *limits]):
        value = chunk.numbers("valuenum")
        low, high = (chunk.numbers(name) if name in chunk else None for name in limits)
        words = chunk.text("value", only=np.isnan(value))
        builder.add_labs(_events(chunk, "charttime"), chunk.ids("itemid"), value, words, low, high)


def _add_weights(builder: Builder, charts: Table | None, inputs: Table | None) -> None:
    charts = charts if builder.reading.options.chart_weights else None
    for chunk in _chunks(charts, ["hadm_id", "itemid", "valuenum"], ["charttime", "error"]):
        wanted = chunk.ids("itemid").isin([item for items in _CHARTED.values() for item in items])
        chunk = chunk.drop(~wanted, "not a weight or a height")
        chunk = chunk.drop(chunk.flags("error") == 1, "marked as an error")
        for name, units in _CHARTED.items():
            rows = chunk.where(chunk.ids("itemid").isin(list(units)))
            unit = pd.Series(rows.ids("itemid")).astype(object).map(units).to_numpy(float)
            builder.add_measures(_events(rows, "charttime"), name, rows.numbers("valuenum") * unit)
    builder.settle_measures()
    for chunk in _chunks(inputs, ["hadm_id", "patientweight"], ["starttime"]):
        builder.add_measures(_events(chunk, "starttime"), "weight_kg", chunk.numbers("patientweight"))


def _add_outpatient_measures(builder: Builder, table: Table | None) -> None:
    frames = []
    for chunk in _chunks(table, ["subject_id", "chartdate", "result_name", "result_value"]):
        chunk = chunk.drop(~text.matches(chunk.text("result_name"), "^(?:weight|height)"), "not a weight or a height")
        weight = text.matches(chunk.text("result_name"), "^weight")
        value = chunk.numbers("result_value", strict=False) * np.where(weight, POUND, INCH)
        rows = {"patient_id": chunk.ids("subject_id"), "time": chunk.times("chartdate"), "value": value}
        frames.append(pd.DataFrame(rows).assign(name=np.where(weight, "weight_kg", "height_cm")))
    for name, rows in pd.concat(frames).groupby("name") if frames else ():
        usable = rows.value.between(*PLAUSIBLE[name]) & rows.time.notna()
        builder.count("omr", f"impossible {name}", ~usable)
        builder.carry_forward(name, rows[usable])
