"""Finds the visits in a MEDS stream, which has no table of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.formats.meds.stream import interpreted_chunks
from mpvaa_jax.records.knowing import LAST_MOMENT_OF_DAY
from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.tables.table import Table

_IDS = ["patient_id", "visit_id"]
_MILESTONE_ROLES = ["birth", "death", "gender", "admission", "discharge"]
_CLINICAL_ROLES = [*KINDS, "lab", "note"]
_MILLISECOND = 1e-3
_EXTENT = {"start": "min", "end": "max", "first_seen": "min"}


@dataclass(frozen=True)
class _Survey:
    """What one pass over the events tells about the visits."""

    milestones: pd.DataFrame
    """patient_id, visit_id, time, role and code of the births, deaths, genders, admissions and discharges."""
    extents: pd.DataFrame
    """patient_id, visit_id, start and end (the first and the last time of each visit id), and first_seen."""
    days: list[pd.DataFrame]
    """For each chunk, patient_id, day and first_seen of the days that have a code, a lab result or a note."""

    def with_role(self, role: str) -> pd.DataFrame:
        """Gives the milestones of one role."""
        return self.milestones[self.milestones.role == role]


def find_visits(table: Table, visit_column: str) -> tuple[pd.DataFrame, bool]:
    """Makes visits from visit ids if there are any, else from admission and discharge events, else one a day.

    Args:
        table: The events.
        visit_column: The name of the column of visit ids, which the table may lack.

    Returns:
        The visits, with `stays.INFERRED_COLUMNS`, and whether they came from visit ids. If not, each gets the id
        `<patient>@<start>`.

    Raises:
        InputError: A value cannot be read.
    """
    survey = _survey(table, visit_column)
    admissions = survey.with_role("admission").dropna(subset="time")
    discharges = survey.with_role("discharge").dropna(subset="time")
    has_visit_ids = len(survey.extents) > 0
    if has_visit_ids:
        visits = _from_ids(survey.extents, admissions, discharges)
    elif len(admissions):
        visits = _from_admissions(admissions, discharges)
    else:
        visits = _from_days(survey.days)
    if not has_visit_ids:
        starts = np.datetime_as_string(dates.timestamps(visits.start.to_numpy()), "s")
        visits["visit_id"] = visits.patient_id + "@" + pd.Series(starts, visits.index, dtype="string")
    return _with_patient_details(visits, survey), has_visit_ids


def _survey(table: Table, visit_column: str) -> _Survey:
    milestones = []
    extents = []
    days = []
    for chunk, meanings in interpreted_chunks(table, [visit_column]):
        columns = {
            "patient_id": chunk.required_ids("subject_id"),
            "visit_id": chunk.ids(visit_column),
            "time": chunk.times("time"),
            "role": meanings.role,
            "code": meanings.code,
        }
        events = pd.DataFrame(columns)
        # Each chunk has its own categories, so what is kept of it becomes plain text.
        is_milestone = events.role.isin(_MILESTONE_ROLES)
        milestones.append(events[is_milestone].astype(dict.fromkeys([*_IDS, "role", "code"], "string")))
        # A billed procedure that has only a date does not show that its stay has begun before that day is over.
        waits = meanings.billed & ~meanings.is_diagnosis & (events.time % dates.DAY == 0)
        first_seen = events.time.mask(waits, events.time + LAST_MOMENT_OF_DAY)
        times = events.assign(start=events.time, end=events.time, first_seen=first_seen)
        extent = times.groupby(_IDS, observed=True).agg(_EXTENT).reset_index()
        extents.append(extent.astype(dict.fromkeys(_IDS, "string")))
        days.append(_clinical_days(events))
    return _Survey(
        milestones=pd.concat(milestones, ignore_index=True),
        extents=pd.concat(extents).groupby(_IDS).agg(_EXTENT).reset_index(),
        days=days,
    )


def _clinical_days(events: pd.DataFrame) -> pd.DataFrame:
    clinical = events[events.role.isin(_CLINICAL_ROLES)]
    days = pd.DataFrame({"patient_id": clinical.patient_id, "day": clinical.time // dates.DAY})
    days = days.assign(first_seen=clinical.time).groupby(["patient_id", "day"], observed=True).min().reset_index()
    return days.astype({"patient_id": "string"})


def _from_ids(extents: pd.DataFrame, admissions: pd.DataFrame, discharges: pd.DataFrame) -> pd.DataFrame:
    """Bounds each visit by its admission and its discharge, or where it lacks one, by its first or last event."""
    admitted = extents.visit_id.map(admissions.groupby("visit_id").time.min()).astype(float)
    discharged = extents.visit_id.map(discharges.groupby("visit_id").time.max()).astype(float)
    visit_type = extents.visit_id.map(admissions.groupby("visit_id").code.min())
    first_discharge = extents.visit_id.map(discharges.groupby("visit_id").time.min()).astype(float)
    return extents.assign(
        start=admitted.fillna(extents.start),
        end=discharged.fillna(extents.end),
        type=visit_type,
        admitted=admitted,
        discharged=first_discharge,
        open=admitted.notna() & discharged.isna(),
        settled=first_discharge,
    )


def _from_admissions(admissions: pd.DataFrame, discharges: pd.DataFrame) -> pd.DataFrame:
    """Pairs each admission with the first discharge that follows it."""
    starts = admissions.sort_values(["time", "code"]).drop_duplicates(["patient_id", "time"])
    starts = starts.rename(columns={"time": "start", "code": "type"})[["patient_id", "start", "type"]]
    ends = discharges.sort_values("time").rename(columns={"time": "end"})[["patient_id", "end"]]
    visits = pd.merge_asof(starts, ends, left_on="start", right_on="end", by="patient_id", direction="forward")
    # Where two admissions would share a discharge, the earlier one has none of its own.
    unclosed = visits.duplicated(["patient_id", "end"], keep="last") | visits.end.isna()
    discharged = visits.end.mask(unclosed)
    return visits.assign(
        end=discharged.fillna(visits.start),
        first_seen=visits.start,
        admitted=visits.start,
        discharged=discharged,
        open=unclosed,
        settled=discharged.fillna(visits.groupby("patient_id").start.shift(-1)),
    )


def _from_days(chunk_days: list[pd.DataFrame]) -> pd.DataFrame:
    """Makes a visit of each day. It has no discharge, and its diagnoses are known when the day is over."""
    days = pd.concat(chunk_days).groupby(["patient_id", "day"]).first_seen.min().reset_index()
    visits = pd.DataFrame({"patient_id": days.patient_id, "start": days.day * dates.DAY})
    visits["end"] = visits.start + dates.DAY - _MILLISECOND
    first_seen = days.first_seen
    return visits.assign(first_seen=first_seen, admitted=first_seen, discharged=np.nan, open=False, settled=visits.end)


def _with_patient_details(visits: pd.DataFrame, survey: _Survey) -> pd.DataFrame:
    """Adds age, gender and died, and the age and the gender that were known when each visit was first seen."""

    def for_each_visit(role: str, column: str) -> pd.Series:
        by_patient = survey.with_role(role).groupby("patient_id")[column].min()
        return visits.patient_id.map(by_patient)

    birth_time = for_each_visit("birth", "time").astype(float)
    death_time = for_each_visit("death", "time").astype(float)
    genders = survey.with_role("gender").fillna({"time": -np.inf}).sort_values(["time", "code"])
    first_gender = genders.drop_duplicates("patient_id").set_index("patient_id")
    has_gender = visits.patient_id.map(first_gender.time).astype(float) <= visits.first_seen
    visits = visits.assign(
        first_age=(visits.first_seen - birth_time) / dates.YEAR,
        first_gender=visits.patient_id.map(first_gender.code).where(has_gender),
        age=(visits.start - birth_time) / dates.YEAR,
        gender=for_each_visit("gender", "code"),
        died=death_time // dates.DAY <= visits.end // dates.DAY,
    )
    return visits.reset_index(drop=True)
