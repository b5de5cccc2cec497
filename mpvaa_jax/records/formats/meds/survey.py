"""The first pass over a MEDS stream, which gathers what it tells of visits, patients and clocks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.formats.meds.stream import RowMeanings, interpreted_chunks
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.chunks import Chunk, When
from mpvaa_jax.records.tables.table import Table
from mpvaa_jax.records.timing import LAST_MOMENT_OF_DAY, Events, is_billing_code, timing_of

_IDS = ["patient_id", "visit_id"]
_MILESTONE_ROLES = ["birth", "death", "gender", "admission", "discharge"]
_CLINICAL_ROLES = [*KINDS, "lab", "note"]
_EXACT = "exact"
_WHOLE_DAY = "whole day"
"""These two stand in for the family of a row whose time is settled without it."""


@dataclass(frozen=True)
class Survey:
    """What one pass over the events tells."""

    milestones: pd.DataFrame
    """patient_id, visit_id, time, end, role and code of the births, deaths, genders, admissions and discharges."""
    extents: pd.DataFrame
    """patient_id, visit_id, start and end (the first and the last time of each visit id), and first_seen."""
    days: list[pd.DataFrame]
    """For each chunk, patient_id, day and first_seen of the days that have a code, a lab result or a note."""
    dated_families: set[str]
    """The families of events that have no time but midnight, and so have only dates."""
    has_visit_ids: bool
    """Whether any event of the data set has one."""

    def with_role(self, role: str) -> pd.DataFrame:
        """Selects milestones.

        Args:
            role: Which kind to take.

        Returns:
            Those rows of `milestones`.
        """
        return self.milestones[self.milestones.role == role]


def survey_events(table: Table, visit_column: str) -> Survey:
    """Reads the whole stream once.

    Args:
        table: The events.
        visit_column: The name of the column of visit ids, which the table may lack.

    Returns:
        What it tells.

    Raises:
        InputError: A value cannot be read.
    """
    milestones = []
    extents = []
    days = []
    families: set[str] = set()
    clocked: set[str] = set()
    for chunk, meanings in interpreted_chunks(table, [visit_column, "end"]):
        when = chunk.when("time")
        columns = {
            "patient_id": chunk.required_ids("subject_id"),
            "visit_id": chunk.ids(visit_column),
            "time": when.time,
            "role": meanings.role,
            "code": meanings.code,
        }
        events = pd.DataFrame(columns)
        milestones.append(_milestones(chunk, events))
        families.update(meanings.family.categories)
        clocked.update(meanings.family[~dates.is_midnight(when.time) & ~np.isnan(when.time)].unique())
        events["family"] = _open_families(table, chunk, meanings, when)
        extent = events.groupby([*_IDS, "family"], observed=True).time.agg(start="min", end="max").reset_index()
        # Each chunk has its own categories, so what is kept of it becomes plain text.
        extents.append(extent.astype(dict.fromkeys([*_IDS, "family"], "string")))
        days.append(_clinical_days(events))
    findings = table.reading.findings
    dated_families = {family for family in families if not findings.anywhere(f"a clock in {family}", family in clocked)}
    if table.reading.options.midnight == "exact":
        dated_families = set()
    joined = _join_extents(pd.concat(extents), dated_families)
    has_visit_ids = findings.anywhere("visit ids", len(joined) > 0)
    return Survey(pd.concat(milestones, ignore_index=True), joined, days, dated_families, has_visit_ids)


def _milestones(chunk: Chunk, events: pd.DataFrame) -> pd.DataFrame:
    """Only an admission's `end` is read. That of a drug or a condition would tell of the future."""
    is_admission = np.asarray(events.role == "admission")
    end = np.full(len(events), np.nan)
    end[is_admission] = chunk.where(is_admission).times("end")
    rows = events.assign(end=end)[events.role.isin(_MILESTONE_ROLES)]
    return rows.astype(dict.fromkeys([*_IDS, "role", "code"], "string"))


def _open_families(table: Table, chunk: Chunk, meanings: RowMeanings, when: When) -> pd.Categorical:
    """Gives the family of each row whose midnight may yet turn out to be a date, and else `_EXACT` or `_WHOLE_DAY`."""
    keys = text.combine([meanings.role, meanings.system], lambda role, system: role + "/" + system.fillna("") + "/")
    nobody = text.constant(None, len(chunk))
    is_billing = meanings.is_billing | is_billing_code(keys)
    events = Events(table.name, nobody, nobody, when, is_billing=is_billing, is_summary=meanings.is_summary)
    is_day = timing_of(events, table.reading.options, dated=True).is_day
    is_exact = ~dates.is_midnight(when.time) | meanings.role.isin(_MILESTONE_ROLES)
    settled = text.categorical(is_exact.astype(int), [_WHOLE_DAY, _EXACT])
    return text.choose(is_exact | is_day, settled, meanings.family)


def _join_extents(extents: pd.DataFrame, dated_families: set[str]) -> pd.DataFrame:
    """An event that has only a date does not show its visit, nor end it, before that day is over."""
    rest_of_day = extents.family.isin([_WHOLE_DAY, *dated_families]) * LAST_MOMENT_OF_DAY
    extents = extents.assign(first_seen=extents.start + rest_of_day, end=extents.end + rest_of_day)
    return extents.groupby(_IDS).agg({"start": "min", "end": "max", "first_seen": "min"}).reset_index()


def _clinical_days(events: pd.DataFrame) -> pd.DataFrame:
    clinical = events[events.role.isin(_CLINICAL_ROLES)]
    days = pd.DataFrame({"patient_id": clinical.patient_id, "day": clinical.time // dates.DAY})
    days = days.assign(first_seen=clinical.time).groupby(["patient_id", "day"], observed=True).min().reset_index()
    return days.astype({"patient_id": "string"})
