"""The first pass over a MEDS stream, which gathers what it tells of visits and patients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mpvaa_jax.readers.building.patients import earliest_by_birth
from mpvaa_jax.readers.formats.meds.stream import interpreted_chunks
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import KINDS

_IDS = ["patient_id", "visit_id"]
_MILESTONE_ROLES = ["birth", "death", "gender", "admission", "discharge"]
_CLINICAL_ROLES = [*KINDS, "lab", "note"]


@dataclass(frozen=True)
class Survey:
    """What one pass over the events tells."""

    milestones: pd.DataFrame
    """patient_id, visit_id, time, is_day, end, end_is_day, role and code of the rows in `_MILESTONE_ROLES`."""
    extents: pd.DataFrame
    """patient_id, visit_id, start and end (the first and the last time of each visit id), and first_seen."""
    days: list[pd.DataFrame]
    """For each chunk, patient_id, day and first_seen of the days that have a code, a lab result or a note."""
    has_visit_ids: bool
    """Whether any event of the data set has one."""

    @property
    def born(self) -> pd.Series:
        """Each patient's birth, by id."""
        return self.with_role("birth").groupby("patient_id").time.min()

    def with_role(self, role: str) -> pd.DataFrame:
        """Selects the rows of `milestones` that have a role."""
        return self.milestones[self.milestones.role == role]


def survey_events(table: Table, visit_column: str) -> Survey:
    """Reads the whole stream: once, unless an event from before its patient's birth has made or stretched a visit."""
    survey = _survey(table, visit_column, pd.Series([], dtype=float))
    earliest = earliest_by_birth(survey.born)
    starts = [(survey.extents.patient_id, survey.extents.start), *((d.patient_id, d.first_seen) for d in survey.days)]
    if any((start < patient.map(earliest).astype(float)).any() for patient, start in starts):
        return _survey(table, visit_column, earliest)
    return survey


def _survey(table: Table, visit_column: str, earliest: pd.Series) -> Survey:
    milestones = []
    extents = []
    days = []
    for chunk, meanings in interpreted_chunks(table, [visit_column, "end"]):
        patient = chunk.required_ids("subject_id")
        when = chunk.when("time")
        is_milestone = meanings.role.isin(_MILESTONE_ROLES)
        when = when.without(
            ~is_milestone & (when.time < categories.per_row(patient, earliest.reindex(patient.categories), 0))
        )
        columns = {
            "patient_id": patient,
            "visit_id": chunk.ids(visit_column),
            "time": when.time,
            "is_day": when.is_day,
            "role": meanings.role,
            "code": meanings.code,
        }
        events = pd.DataFrame(columns)
        milestones.append(_milestones(chunk, events))
        # An event that has only a date does not show its visit, nor end it, before that day is over.
        events["known"] = np.where(is_milestone, when.time, when.latest)
        extent = events.groupby(_IDS, observed=True).agg(
            start=("time", "min"), end=("known", "max"), first_seen=("known", "min")
        )
        # Each chunk has its own categories, so what is kept of it becomes plain text.
        extents.append(extent.reset_index().astype(dict.fromkeys(_IDS, "string")))
        days.append(_clinical_days(events))
    joined = pd.concat(extents).groupby(_IDS).agg({"start": "min", "end": "max", "first_seen": "min"}).reset_index()
    has_visit_ids = table.reading.findings.anywhere("visit ids", len(joined) > 0)
    return Survey(pd.concat(milestones, ignore_index=True), joined, days, has_visit_ids)


def _milestones(chunk: Chunk, events: pd.DataFrame) -> pd.DataFrame:
    """Only an admission's `end` is read. That of a drug or a condition would tell of the future."""
    is_admission = np.asarray(events.role == "admission")
    end = np.full(len(events), np.nan)
    end_is_day = np.zeros(len(events), bool)
    end[is_admission], end_is_day[is_admission], _ = chunk.where(is_admission).when("end")
    rows = events.assign(end=end, end_is_day=end_is_day)[events.role.isin(_MILESTONE_ROLES)]
    return rows.astype(dict.fromkeys([*_IDS, "role", "code"], "string"))


def _clinical_days(events: pd.DataFrame) -> pd.DataFrame:
    clinical = events[events.role.isin(_CLINICAL_ROLES)]
    days = pd.DataFrame({"patient_id": clinical.patient_id, "day": clinical.time // dates.DAY})
    days = days.assign(first_seen=clinical.time).groupby(["patient_id", "day"], observed=True).min().reset_index()
    return days.astype({"patient_id": "string"})
