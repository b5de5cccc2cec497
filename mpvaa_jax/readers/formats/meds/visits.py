"""Finds the visits in a MEDS stream, which has no table of them."""

import numpy as np
import pandas as pd

from mpvaa_jax.readers.formats.meds.survey import Survey
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.visit_types import visit_types


def find_visits(survey: Survey, reading: Reading) -> pd.DataFrame:
    """Makes visits from visit ids if there are any, else from admission and discharge events, else one a day.

    Returns the visits, with `stays.INFERRED_COLUMNS`. Without visit ids, each gets the id `<patient>@<start>`.
    """
    admissions = survey.with_role("admission").dropna(subset="time")
    # meds_etl writes the place that a patient leaves for as it writes the visit's type, whose code is the shorter.
    admissions = admissions.assign(length=admissions.code.str.len()).sort_values(["time", "length", "code"])
    discharges = survey.with_role("discharge").dropna(subset="time")
    if survey.has_visit_ids:
        visits = _from_ids(survey.extents, admissions, discharges)
    elif reading.findings.anywhere("admissions", len(admissions) > 0):
        visits = _from_admissions(admissions, discharges)
    else:
        visits = _from_days(survey.days)
    if not survey.has_visit_ids:
        starts = np.datetime_as_string(dates.timestamps(visits.start.to_numpy()), "s")
        visits["visit_id"] = visits.patient_id + "@" + pd.Series(starts, visits.index, dtype="string")
    milestones = survey.milestones
    days = [milestones[milestones.is_day], milestones[milestones.end_is_day].assign(time=lambda rows: rows.end)]
    day_keys = pd.MultiIndex.from_frame(pd.concat(days)[["patient_id", "time"]])

    def is_day(times: pd.Series) -> np.ndarray:
        return pd.MultiIndex.from_arrays([visits.patient_id, times.astype(float)]).isin(day_keys)

    visits["start_is_day"] = is_day(visits.start) | dates.is_midnight(visits.start.to_numpy())
    visits["end_is_day"] = is_day(visits.discharged) & visits.discharged.notna()
    return _with_patient_details(_with_types(visits, reading), survey)


def _from_ids(extents: pd.DataFrame, admissions: pd.DataFrame, discharges: pd.DataFrame) -> pd.DataFrame:
    """Bounds each visit by its admission and its discharge, or where it lacks one, by its first or last event."""
    first_admission = admissions.dropna(subset="visit_id").drop_duplicates("visit_id").set_index("visit_id")
    admitted = extents.visit_id.map(first_admission.time).astype(float)
    ends = pd.concat([discharges, admissions.assign(time=admissions.end)]).groupby("visit_id").time
    discharged = extents.visit_id.map(ends.max()).astype(float)
    first_discharge = extents.visit_id.map(ends.min()).astype(float)
    return extents.assign(
        start=admitted.fillna(extents.start),
        end=discharged.fillna(extents.end),
        written_type=extents.visit_id.map(first_admission.code),
        admitted=admitted,
        discharged=first_discharge,
        open=admitted.notna() & discharged.isna(),
        settled=first_discharge,
    )


def _from_admissions(admissions: pd.DataFrame, discharges: pd.DataFrame) -> pd.DataFrame:
    """Pairs each admission that has no end of its own with the first discharge that follows it."""
    starts = admissions.drop_duplicates(["patient_id", "time"])[["patient_id", "time", "end", "code"]]
    starts = starts.rename(columns={"time": "start", "end": "own_end", "code": "written_type"})
    ends = discharges.sort_values("time")[["patient_id", "time"]].rename(columns={"time": "end"})
    visits = pd.merge_asof(starts, ends, left_on="start", right_on="end", by="patient_id", direction="forward")
    # Where two admissions would share a discharge, the earlier one has none of its own.
    shares_discharge = visits.duplicated(["patient_id", "end"], keep="last")
    discharged = visits.own_end.fillna(visits.end.mask(shares_discharge))
    return visits.assign(
        end=discharged.fillna(visits.start),
        first_seen=visits.start,
        admitted=visits.start,
        discharged=discharged,
        open=discharged.isna(),
        settled=discharged.fillna(visits.groupby("patient_id").start.shift(-1)),
    )


def _from_days(chunk_days: list[pd.DataFrame]) -> pd.DataFrame:
    """Makes a visit of each day. It has no discharge, and its diagnoses are known when the day is over."""
    days = pd.concat(chunk_days).groupby(["patient_id", "day"]).first_seen.min().reset_index()
    visits = pd.DataFrame({"patient_id": days.patient_id, "start": days.day * dates.DAY})
    visits["end"] = visits.start + dates.LAST_MOMENT_OF_DAY
    first_seen = days.first_seen
    return visits.assign(first_seen=first_seen, admitted=first_seen, discharged=np.nan, open=False, settled=visits.end)


def _with_types(visits: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Adds each visit's type. An outpatient visit needs no discharge."""
    if "written_type" not in visits:
        return visits
    visits = visits.assign(type=visit_types(pd.Categorical(visits.written_type.astype("string")), reading))
    needs_no_end = visits.open & (visits.type == "outpatient")
    return visits.assign(open=visits.open & ~needs_no_end, settled=visits.settled.mask(needs_no_end, visits.admitted))


def _with_patient_details(visits: pd.DataFrame, survey: Survey) -> pd.DataFrame:
    """Adds age and gender, and the age and the gender that were known when each visit was first seen."""

    def for_each_visit(role: str, column: str) -> pd.Series:
        by_patient = survey.with_role(role).groupby("patient_id")[column].min()
        return visits.patient_id.map(by_patient)

    birth_time = for_each_visit("birth", "time").astype(float)
    genders = survey.with_role("gender").fillna({"time": -np.inf}).sort_values(["time", "code"])
    first_gender = genders.drop_duplicates("patient_id").set_index("patient_id")
    has_gender = visits.patient_id.map(first_gender.time).astype(float) <= visits.first_seen
    visits = visits.assign(
        first_age=(visits.first_seen - birth_time) / dates.YEAR,
        first_gender=visits.patient_id.map(first_gender.code).where(has_gender),
        age=(visits.start - birth_time) / dates.YEAR,
        gender=for_each_visit("gender", "code"),
    )
    return visits.reset_index(drop=True)
