"""Awkward records in every format, and the same records as they would have been exported at an earlier time.

A data set is a dict of DataFrames by their path without a suffix. `times` is a Series of timestamps by patient id.

    tables = made_up("omop", seed=0)
    times = some_times(seed=0)
    whole = read(tables, tmp_path / "whole")
    early = read(truncate(tables, times), tmp_path / "early")
"""

import warnings

import numpy as np
import pandas as pd

import mpvaa_jax as mpvaa

FORMATS = ("plain", "mimic3", "mimic4", "meds with visit ids", "meds with admissions", "meds by day", "omop")
PATIENTS = 60
EPOCH = pd.Timestamp("2020-01-13")
STEP = pd.Timedelta(hours=6)
"""Every time is a multiple of this, so that many coincide and a quarter are midnight."""
LATE = 400
"""The step, 100 days on, at which each patient's second spell of care begins."""

_PATIENT = ("patient_id", "subject_id", "person_id")
_VISIT = ("visit_id", "hadm_id", "visit_occurrence_id")
_START = ("start", "admittime", "visit_start_datetime")
_END = ("end", "dischtime", "visit_end_datetime")
_TIME = (
    *("time", "charttime", "chartdate", "starttime", "startdate", "death_datetime", "note_datetime"),
    *("condition_start_datetime", "drug_exposure_start_datetime", "measurement_datetime"),
)
_HINDSIGHT = ("died", "hospital_expire_flag")
_BILLING_TABLES = ("condition_occurrence", "noteevents", "note/discharge")


def _column(frame, names):
    return next((name for name in names if name in frame), None)


def _values(frame, names):
    name = _column(frame, names)
    return frame[name] if name else pd.Series(np.nan, frame.index)


def truncate(tables, times, *, keep_billing=False):
    """Removes what came after each patient's time. `keep_billing` leaves in what an open stay's discharge will tell."""
    if any(name.startswith("data/") for name in tables):
        return {name: frame[~(frame.time > frame.subject_id.map(times))] for name, frame in tables.items()}
    visits = next(frame for frame in tables.values() if _column(frame, _START))
    visits = visits.set_index(_column(visits, _VISIT))
    result = {}
    for name, frame in tables.items():
        visit = _values(frame, _VISIT)
        now = _values(frame, _PATIENT).fillna(visit.map(_values(visits, _PATIENT))).map(times)
        is_later = pd.to_datetime(visit.map(_values(visits, _START))) > now
        is_unfinished = pd.to_datetime(visit.map(_values(visits, _END))) > now
        if _column(frame, _START):
            blanked = [column for column in (*_END, *_HINDSIGHT) if column in frame]
            result[name] = frame.assign(**{column: frame[column].mask(is_unfinished) for column in blanked})[~is_later]
            continue
        time = pd.to_datetime(_values(frame, _TIME))
        is_billing = time.isna() | (name in _BILLING_TABLES)
        result[name] = frame[~((time > now) | (is_billing & (is_later | is_unfinished) & (not keep_billing)))]
    return result


def read(tables, folder, **options):
    """Writes a data set as Parquet files, and reads it without the warnings."""
    for name, frame in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(folder / f"{name}.parquet", index=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mpvaa.DataWarning)
        return mpvaa.read(folder, cache=False, **options)


def as_moments(times):
    """Gives the table that asks for each patient's vector at their time."""
    return pd.DataFrame({"patient_id": times.index, "time": times.to_numpy()})


def some_times(seed):
    """Draws a time for each made-up patient, in either spell of care."""
    rng = np.random.default_rng([seed, 1])
    steps = rng.integers(2, 24, PATIENTS) + rng.choice([0, LATE], PATIENTS) + rng.choice([0, 0, 0.5], PATIENTS)
    return pd.Series(EPOCH + steps * STEP, np.arange(1, PATIENTS + 1))


def meds_demo(data, hours=24):
    """Gives the MEDS demo's events, and for each patient the time that is `hours` into their last stay."""
    files = sorted((data / "mimic-iv-demo-meds" / "data").rglob("*.parquet"))
    columns = ["subject_id", "time", "code", "numeric_value", "text_value", "unit", "hadm_id"]
    events = pd.concat([pd.read_parquet(file, columns=columns) for file in files], ignore_index=True)
    admissions = events[events.code.str.startswith("HOSPITAL_ADMISSION")]
    return {"data/0": events}, admissions.groupby("subject_id").time.max() + pd.Timedelta(hours=hours)


def _visits(rng):
    """Visits overlap, start together, and some never get an end. The last five patients have none."""
    count = 4 * PATIENTS
    patient = rng.integers(1, PATIENTS - 4, count)
    start = EPOCH + (2 * rng.integers(2, 9, count) + rng.choice([0, LATE], count)) * STEP
    kind = rng.choice(["inpatient", "emergency", "outpatient"], count)
    end = start + np.where(kind == "outpatient", 0, rng.integers(0, 9, count)) * STEP
    columns = {"patient_id": patient, "visit_id": 1 + rng.permutation(count), "start": start, "end": end, "type": kind}
    visits = pd.DataFrame(columns).assign(age=40.0 + patient, gender=np.where(patient % 2, "F", "M"))
    visits["weight_kg"] = rng.integers(50, 90, count).astype(float)
    return visits.assign(end=visits.end.mask(rng.random(count) < 0.1), died=(rng.random(count) < 0.1).astype(float))


def _events(rng, visits):
    """Events fall before, in and after their visits. Some have no visit id, and some no time."""
    count = 12 * PATIENTS
    near = visits.sample(count, replace=True, random_state=rng).reset_index(drop=True)
    is_loose = rng.random(count) < 0.35
    anyone = rng.integers(1, PATIENTS + 1, count)
    time = near.start + rng.integers(-4, 10, count) * STEP
    columns = {
        "patient_id": near.patient_id.mask(is_loose & (rng.random(count) < 0.3), anyone),
        "visit_id": near.visit_id.mask(is_loose),
        "time": time.mask(~is_loose & (rng.random(count) < 0.15)),
        "code": rng.choice(["4280", "4019", "25000"], count),
        "value": rng.integers(55, 60, count).astype(float),
        "text": rng.choice(["cough and fever", "fever settled", "walking well"], count),
    }
    return pd.DataFrame(columns)


def made_up(format, seed):
    """Makes up a small data set in one of `FORMATS`."""
    rng = np.random.default_rng(seed)
    visits = _visits(rng)
    events = [_events(rng, visits) for _ in range(5)]
    if format == "plain":
        return _as_plain(visits, *events[:3])
    if format.startswith("mimic"):
        return _as_mimic(format, visits, *events)
    if format == "omop":
        return _as_omop(visits, *events)
    return _as_meds(format, visits, *events)


def _as_plain(visits, codes, labs, notes):
    labs = labs.assign(item=labs.code, patient_id=labs.patient_id.mask(labs.visit_id % 2 == 0))
    return {"visits": visits, "codes": codes.assign(kind="diagnosis", system="ICD9"), "labs": labs, "notes": notes}


def _as_mimic(format, visits, *events):
    names = {"patient_id": "subject_id", "visit_id": "hadm_id", "start": "admittime", "end": "dischtime"}
    codes, drugs, labs, weights, notes = (frame.rename(columns=names | {"time": "charttime"}) for frame in events)
    codes = codes.dropna(subset="hadm_id").drop(columns="charttime")
    drugs = drugs.assign(ndc=drugs.code)
    people = pd.DataFrame({"subject_id": np.arange(1, PATIENTS + 1), "gender": "F"})
    tables = {
        "admissions": visits.rename(columns=names | {"died": "hospital_expire_flag"}),
        "labevents": labs.assign(itemid=labs.code, valuenum=labs.value),
        "chartevents": weights.assign(itemid=226512, valuenum=weights.value),
    }
    if format == "mimic3":
        return tables | {
            "patients": people.assign(dob="1950-01-01"),
            "diagnoses_icd": codes.assign(icd9_code=codes.code),
            "prescriptions": drugs.rename(columns={"charttime": "startdate"}),
            "noteevents": notes.rename(columns={"charttime": "chartdate"}).assign(category="Discharge summary"),
        }
    omr = weights.dropna(subset="charttime").rename(columns={"charttime": "chartdate", "value": "result_value"})
    return tables | {
        "patients": people.assign(anchor_age=70, anchor_year=2020),
        "diagnoses_icd": codes.assign(icd_code=codes.code, icd_version=9),
        "prescriptions": drugs.rename(columns={"charttime": "starttime"}),
        "omr": omr.drop(columns="hadm_id").assign(result_name="Weight (Lbs)"),
        "note/discharge": notes,
    }


def _as_omop(visits, *events):
    names = {"patient_id": "person_id", "visit_id": "visit_occurrence_id"}
    conditions, drugs, labs, weights, notes = (frame.rename(columns=names) for frame in events)
    visits = visits.rename(columns=names | {"start": "visit_start_datetime", "end": "visit_end_datetime"})
    concepts = visits.type.map({"inpatient": 9201, "emergency": 9203, "outpatient": 9202})
    measurements = pd.concat([labs, weights.assign(code="3025315", unit_concept_id=9529)], ignore_index=True)
    conditions = conditions.rename(columns={"time": "condition_start_datetime", "code": "condition_source_value"})
    measurement_names = {"time": "measurement_datetime", "code": "measurement_concept_id", "value": "value_as_number"}
    people = pd.DataFrame({"person_id": np.arange(1, PATIENTS + 1)})
    return {
        "person": people.assign(year_of_birth=1950, gender_concept_id=8532),
        "visit_occurrence": visits.assign(visit_concept_id=concepts),
        "condition_occurrence": conditions.assign(condition_concept_id=conditions.value.astype(int)),
        "drug_exposure": drugs.rename(columns={"time": "drug_exposure_start_datetime", "code": "drug_concept_id"}),
        "measurement": measurements.rename(columns=measurement_names),
        "note": notes.rename(columns={"time": "note_datetime", "text": "note_text"}),
        "death": people.assign(death_datetime=EPOCH + (LATE + 20) * STEP),
    }


def _as_meds(format, visits, codes, drugs, labs, others, notes):
    people = pd.DataFrame({"patient_id": np.arange(1, PATIENTS + 1)})
    billing = np.where(codes.value % 2, "DIAGNOSIS//ICD//9//", "PROCEDURE//ICD//9//")
    other_codes = others.code.map({"4280": "Blood Pressure", "4019": "DRG//1", "25000": "Weight (Lbs)"})
    frames = [
        people.assign(code="MEDS_BIRTH", time=pd.Timestamp("1950-01-01")),
        people.assign(code="MEDS_DEATH", time=EPOCH + (LATE + 20) * STEP),
        people.assign(code="GENDER//F", time=pd.Series(EPOCH + 12 * STEP, people.index).mask(people.index % 2 == 0)),
        people.assign(code="RACE//UNKNOWN"),
        codes.assign(code=billing + codes.code),
        drugs.assign(code="NDC/" + drugs.code),
        labs.assign(code="LAB//" + labs.code, numeric_value=labs.value),
        others.assign(code=other_codes, text_value=np.where(others.code == "4280", "120/80", "150")),
        notes.assign(code="NOTE", text_value=notes.text),
    ]
    if format != "meds by day":
        stays = visits[visits.type != "outpatient"]
        frames.append(stays.assign(code="HOSPITAL_ADMISSION//URGENT", time=stays.start))
        frames.append(stays.assign(code="HOSPITAL_DISCHARGE//DIED", time=stays.end).dropna(subset="time"))
    events = pd.concat(frames, ignore_index=True).rename(columns={"patient_id": "subject_id"})
    columns = ["subject_id", "time", "code", "numeric_value", "text_value"]
    return {"data/0": events[[*columns, "visit_id"] if format == "meds with visit ids" else columns]}
