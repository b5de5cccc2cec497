"""Where histories end. A history holds a patient's visits up to its cut's, as far as known by its cut's time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.encoded import EncodedCohort


@dataclass(frozen=True)
class Cuts:
    """The ends of some histories. A slice, a mask or an array of places selects from them, as from an array.

    Attributes:
        visit: Each history's latest visit, as a row of `cohort.visits`, [cuts]. It is -1 before the patient's
            first visit, and for an id that the cohort lacks.
        time: Each history holds only what was known by this time, [cuts].
        patient: Each history's place in `cohort.patient_ids`, or -1 for an id that the cohort lacks, [cuts]. It may
            be None if every history has a visit. Read it through `patients_of`.

    Examples:
        >>> cuts = Cuts(visit=np.array([0, -1, 4]), time=np.array([10.0, 3.0, 25.0]))
        >>> cuts[cuts.visit >= 0].time
        array([10., 25.])
    """

    visit: Int[np.ndarray, " cuts"]
    time: Float[np.ndarray, " cuts"]
    patient: Int[np.ndarray, " cuts"] | None = None

    def __len__(self) -> int:
        return len(self.visit)

    def __getitem__(self, which: Any) -> "Cuts":
        patient = None if self.patient is None else self.patient[which]
        return Cuts(self.visit[which], self.time[which], patient)


def patients_of(cohort: Cohort, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
    """Gives the place of each history's patient in `cohort.patient_ids`, or -1 for an id that the cohort lacks."""
    if cuts.patient is not None:
        return cuts.patient
    return np.append(cohort.visit_patient, -1)[cuts.visit]


def has_code(cohort: Cohort, cuts: Cuts) -> Bool[np.ndarray, " cuts"]:
    """Says which histories hold a code. Only those can be built and embedded."""
    earliest_in_visit = np.full(len(cohort.visits), np.inf)
    np.minimum.at(earliest_in_visit, cohort.codes.visit.to_numpy(), cohort.codes.time.to_numpy())
    earliest_so_far = pd.Series(earliest_in_visit).groupby(cohort.visit_patient).cummin().to_numpy()
    return np.append(earliest_so_far, np.nan)[cuts.visit] <= cuts.time


def next_visits(cohort: Cohort) -> Int[np.ndarray, " visits"]:
    """Gives the row of the first coded visit that starts at or after each visit's end and before death, or -1."""
    return first_visits_after(cohort, cohort.coded)


def first_visits_after(cohort: Cohort, eligible: Bool[np.ndarray, " visits"]) -> Int[np.ndarray, " visits"]:
    """Gives the row of the first eligible visit that starts at or after each visit's end and before death, or -1."""
    patient = cohort.visit_patient
    candidates = np.flatnonzero(eligible & ~cohort.after_death)
    starts = time_keys(patient[candidates], cohort.visits.start.to_numpy()[candidates])
    after_end = np.searchsorted(starts, time_keys(patient, cohort.visits.end.to_numpy()))
    # A visit that ends as it starts must not be its own next visit.
    after_itself = np.searchsorted(candidates, np.arange(len(patient)), side="right")
    following = np.append(candidates, -1)[np.maximum(after_end, after_itself)]
    return np.where(patient[following] == patient, following, -1)


def with_nested_visits(cohort: Cohort, cuts: Cuts) -> Cuts:
    """Extends histories to the visits that began before their cut's time, though after their cut's visit did."""
    patient = patients_of(cohort, cuts)
    starts = time_keys(cohort.visit_patient, cohort.visits.start.to_numpy())
    last_begun = np.searchsorted(starts, time_keys(patient, cuts.time)) - 1
    return Cuts(np.where(cuts.visit >= 0, np.maximum(cuts.visit, last_begun), -1), cuts.time, patient)


def is_after_death(cohort: Cohort, cuts: Cuts) -> Bool[np.ndarray, " cuts"]:
    """Says which histories are cut after their patient died, and after the end of the visit that they died in."""
    last_moment = np.append(cohort.death, np.inf)
    while_alive = ~cohort.after_death
    np.maximum.at(last_moment, cohort.visit_patient[while_alive], cohort.visits.end.to_numpy()[while_alive])
    return np.append(cohort.after_death, False)[cuts.visit] | (cuts.time > last_moment[patients_of(cohort, cuts)])


def at_visits(cohort: Cohort) -> Cuts:
    """Cuts at the end of each visit that has a code."""
    visit = np.flatnonzero(cohort.coded)
    return Cuts(visit, cohort.visits.end.to_numpy()[visit])


def at_patients(cohort: Cohort) -> Cuts:
    """Cuts at each patient's latest discharge from a visit that has a code."""
    cuts = at_visits(cohort)
    first_of_patient = np.flatnonzero(np.diff(cohort.visit_patient[cuts.visit], prepend=-1))
    last_visit = np.maximum.reduceat(cuts.visit, first_of_patient)
    # Visits may overlap, so the last to start need not be the last to end.
    last_end = np.maximum.reduceat(cuts.time, first_of_patient)
    return Cuts(last_visit, last_end)


def cuts_at(encoded: EncodedCohort, queries: pd.DataFrame, *, needs_codes: bool) -> Cuts:
    """Cuts a history for each query, as a network that needs codes reads it, or as one that reads the stream does.

    For the second, an open visit is cut at its last event. A cut's patient is -1 if the cohort lacks the id.
    """
    cohort = encoded.cohort
    if needs_codes:
        return hindsight_cuts(cohort, queries)
    if "visit_id" in queries:
        return _at_visit_ends(encoded, _listed_visits(cohort, queries))
    patient = cohort.patient_ids.get_indexer(queries["patient_id"])
    time = queries["time"].to_numpy(float) if "time" in queries else _last_event_times(encoded)[patient]
    return Cuts(_latest_visits(cohort, cohort.stays["start"], patient, time), time, patient)


def hindsight_cuts(cohort: Cohort, queries: pd.DataFrame) -> Cuts:
    """Cuts a history for each query by `cohort.visits`. Some may have no visit or no code, which `has_code` tells."""
    if "visit_id" in queries:
        visit = _listed_visits(cohort, queries)
        return Cuts(visit, np.append(cohort.visits.end, 0.0)[visit])
    patient = cohort.patient_ids.get_indexer(queries.patient_id)
    if "time" in queries:
        time = queries.time.to_numpy(float)
        return Cuts(_latest_visits(cohort, cohort.visits.start, patient, time), time, patient)
    whole = at_patients(cohort)
    place = pd.Index(patients_of(cohort, whole)).get_indexer(patient)
    return Cuts(np.append(whole.visit, -1)[place], np.append(whole.time, 0.0)[place], patient)


def _listed_visits(cohort: Cohort, queries: pd.DataFrame) -> Int[np.ndarray, " cuts"]:
    """Finds each row's visit, or -1. A row may leave out the patient."""
    visit = pd.Index(cohort.visits.visit_id).get_indexer(queries.visit_id)
    true_patient = np.append(cohort.visits.patient_id.to_numpy(object), "")[visit]
    patient_differs = (queries.patient_id != true_patient).fillna(False).to_numpy(bool)
    is_wrong = (visit >= 0) & patient_differs
    if is_wrong.any():
        row = queries[is_wrong].iloc[0]
        raise InputError(f"Visit {row.visit_id!r} is listed for patient {row.patient_id!r}, but is another's.")
    return visit


def _latest_visits(
    cohort: Cohort, start: pd.Series, patient: Int[np.ndarray, " cuts"], time: Float[np.ndarray, " cuts"]
) -> Int[np.ndarray, " cuts"]:
    """Gives each patient's last visit whose `start` had come by a time, or -1."""
    starts = time_keys(cohort.visit_patient, start.to_numpy())
    order = np.argsort(starts, kind="stable")
    latest = np.append(np.maximum.accumulate(order), -1)
    visit = latest[np.searchsorted(starts[order], time_keys(patient, time), side="right") - 1]
    return np.where(np.append(cohort.visit_patient, -1)[visit] == patient, visit, -1)


def _last_event_times(encoded: EncodedCohort) -> Float[np.ndarray, " patients"]:
    """Gives the time of each patient's last event, or 0 for one who has none."""
    stream = encoded.stream
    has_events = np.diff(stream.first) > 0
    time = np.zeros(stream.patients)
    time[has_events] = stream.time[stream.first[1:][has_events] - 1]
    return time


def _at_visit_ends(encoded: EncodedCohort, visit: Int[np.ndarray, " cuts"]) -> Cuts:
    """Cuts at the end of some visits, or at the last event of an open one. Visit -1 is nobody's."""
    cohort = encoded.cohort
    start = cohort.stays["start"].to_numpy()
    end = np.where(cohort.open, start, np.maximum(start, cohort.visits["end"].to_numpy()))
    if cohort.open.any():
        stream = encoded.stream
        in_open_visit = np.append(cohort.open, False)[stream.visit]
        np.maximum.at(end, stream.visit[in_open_visit], stream.time[in_open_visit])
    # A history that ends as its visit starts is bounded by the number that the visit has in `Stream.tie`.
    bound = np.arange(len(end)) + np.where(end == start, cohort.stays["shift"].to_numpy(), 0)
    return Cuts(np.append(bound, -1)[visit], np.append(end, 0.0)[visit], np.append(cohort.visit_patient, -1)[visit])
