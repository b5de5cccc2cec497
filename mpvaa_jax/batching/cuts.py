"""Where histories end. A history holds a patient's visits up to its cut's, as far as known by its cut's time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.moments import read_moments
from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.views.timeline import Timeline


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
    """Says whose some histories are.

    Returns each one's place in `cohort.patient_ids`, or -1 for an id that the cohort lacks, [cuts].
    """
    if cuts.patient is not None:
        return cuts.patient
    return np.where(cuts.visit >= 0, cohort.visit_patient[cuts.visit], -1)


def has_code(cohort: Cohort, cuts: Cuts) -> Bool[np.ndarray, " cuts"]:
    """Says which histories hold a code. Only those can be built and embedded."""
    earliest_in_visit = np.full(len(cohort.visits), np.inf)
    np.minimum.at(earliest_in_visit, cohort.codes.visit.to_numpy(), cohort.codes.time.to_numpy())
    earliest_so_far = pd.Series(earliest_in_visit).groupby(cohort.visit_patient).cummin().to_numpy()
    return (cuts.visit >= 0) & (earliest_so_far[cuts.visit] <= cuts.time)


def next_visits(cohort: Cohort) -> Int[np.ndarray, " visits"]:
    """Finds the first visit with a code that starts at or after each visit's end, while the patient lives.

    Returns the next visit, as a row of `cohort.visits`, or -1, [visits].
    """
    return first_visits_after(cohort, cohort.coded)


def first_visits_after(cohort: Cohort, eligible: Bool[np.ndarray, " visits"]) -> Int[np.ndarray, " visits"]:
    """Finds each visit's next visit of some kind. One that began before its end, or after a death, is not next.

    Returns the patient's first such visit that starts at or after each one's end, or -1, [visits].
    """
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


def at_moments(cohort: Cohort, moments: pd.DataFrame) -> Cuts:
    """Cuts at the moments that a table lists.

    Returns one cut for each row. Some may have no visit or no code, which `has_code` tells.
    """
    if "visit_id" in moments:
        visit = _listed_visits(cohort, moments)
        return Cuts(visit, cohort.visits.end.to_numpy()[visit])
    return _at_listed_times(cohort, moments)


def _listed_visits(cohort: Cohort, moments: pd.DataFrame) -> Int[np.ndarray, " cuts"]:
    """Finds each row's visit, or -1. A row may leave out the patient."""
    visit = pd.Index(cohort.visits.visit_id).get_indexer(moments.visit_id)
    true_patient = np.append(cohort.visits.patient_id.to_numpy(object), "")[visit]
    patient_differs = (moments.patient_id != true_patient).fillna(False).to_numpy(bool)
    is_wrong = (visit >= 0) & patient_differs
    if is_wrong.any():
        row = moments[is_wrong].iloc[0]
        raise InputError(f"Visit {row.visit_id!r} is listed for patient {row.patient_id!r}, but is another's.")
    return visit


def _at_listed_times(cohort: Cohort, moments: pd.DataFrame) -> Cuts:
    """Cuts at each row's time, with the patient's last visit that had started by then."""
    patient = cohort.patient_ids.get_indexer(moments.patient_id)
    time = moments.time.to_numpy()
    visit_starts = time_keys(cohort.visit_patient, cohort.visits.start.to_numpy())
    visit = np.searchsorted(visit_starts, time_keys(patient, time), side="right") - 1
    is_same_patient = cohort.visit_patient[visit] == patient
    return Cuts(np.where(is_same_patient, visit, -1), time, patient)


def cuts_at(cohort: Cohort, at: TableLike) -> tuple[Cuts, pd.Index]:
    """Finds the histories that a user asks for, and warns about those that have no code.

    Returns the cuts that have a code, and an id for each: `patient_id`, along with `visit_id` or `time` unless `at` is
    "patients".

    Examples:
        >>> cuts, ids = cuts_at(mpvaa.read("data/records"), "visits")
        >>> ids[0]
        ('pt0000x', 'pt0000x-0')
    """
    cuts, id_columns = _requested_cuts(cohort, at)
    is_usable = has_code(cohort, cuts)
    if not is_usable.any():
        raise InputError(f"None of the {len(cuts):,} requested histories has a code. Check the ids and the times.")
    if not is_usable.all():
        warn(f"{(~is_usable).sum():,} of {len(cuts):,} histories get no vector: no such id, or no code known by then.")
    cuts = cuts[is_usable]
    time = dates.timestamps(cuts.time) if cohort.dated else cuts.time
    ids = cohort.visits.iloc[cuts.visit].assign(time=time)
    ids = ids.astype({"patient_id": str, "visit_id": str})
    return cuts, ids.set_index(id_columns).index


def every_cut_at(timeline: Timeline, at: TableLike) -> tuple[Cuts, pd.Index]:
    """Finds the histories that a user asks for, whether they have a code or not, and warns about unknown ids.

    Returns the cuts in the order asked for, and an id for each, as `cuts_at` gives them.
    """
    cohort = timeline.cohort
    check_word(at)
    if isinstance(at, str) and at == "patients":
        return _at_last_events(timeline), cohort.patient_ids.astype(str)
    if isinstance(at, str) and at == "visits":
        visit = np.arange(len(cohort.visits))
        return _known(cohort, _at_visit_ends(timeline, visit), "visit_id", cohort.visits.visit_id.array)
    return known_cuts_at(timeline, read_moments(at, cohort))


def known_cuts_at(timeline: Timeline, moments: pd.DataFrame) -> tuple[Cuts, pd.Index]:
    """Does what `every_cut_at` does, for a table that has been read.

    Returns the cuts in the table's order, and an id for each.
    """
    name = "visit_id" if "visit_id" in moments else "time"
    return _known(timeline.cohort, every_cut_at_moments(timeline, moments), name, moments[name].array)


def check_known(is_known: Bool[np.ndarray, " cuts"]) -> None:
    """Warns of the requested histories whose ids the cohort lacks."""
    if not is_known.any():
        raise InputError(f"None of the {len(is_known):,} requested histories is in the cohort. Check the ids.")
    if not is_known.all():
        warn(f"{(~is_known).sum():,} of {len(is_known):,} histories get no vector: no such id.")


def _known(cohort: Cohort, cuts: Cuts, name: str, moment: Any) -> tuple[Cuts, pd.Index]:
    """Keeps the cuts of known ids, and names each by its patient and its `moment`."""
    patient = patients_of(cohort, cuts)
    is_known = patient >= 0
    check_known(is_known)
    cuts = cuts[is_known]
    if name == "visit_id":
        level = pd.Index(moment[is_known]).astype(str)
    else:
        level = pd.Index(dates.timestamps(cuts.time) if cohort.dated else cuts.time)
    patient_ids = cohort.patient_ids[patient[is_known]].astype(str)
    return cuts, pd.MultiIndex.from_arrays([patient_ids, level], names=["patient_id", name])


def every_cut_at_moments(timeline: Timeline, moments: pd.DataFrame) -> Cuts:
    """Cuts at the moments that a table lists. An open visit is cut at its last event.

    Returns one cut for each row, whose patient is -1 if the cohort lacks the id.
    """
    cohort = timeline.cohort
    if "visit_id" in moments:
        return _at_visit_ends(timeline, _listed_visits(cohort, moments))
    patient = cohort.patient_ids.get_indexer(moments.patient_id)
    time = moments.time.to_numpy(float)
    return Cuts(_latest_visits(cohort, patient, time), time, patient)


def _latest_visits(
    cohort: Cohort, patient: Int[np.ndarray, " cuts"], time: Float[np.ndarray, " cuts"]
) -> Int[np.ndarray, " cuts"]:
    """Gives each patient's last visit that was known by a time, or -1."""
    starts = time_keys(cohort.visit_patient, cohort.stays["start"].to_numpy())
    order = np.argsort(starts, kind="stable")
    latest = np.append(np.maximum.accumulate(order), -1)
    visit = latest[np.searchsorted(starts[order], time_keys(patient, time), side="right") - 1]
    return np.where(np.append(cohort.visit_patient, -1)[visit] == patient, visit, -1)


def _at_last_events(timeline: Timeline) -> Cuts:
    """Cuts after all of each patient's events. The time of a patient who has none is 0."""
    stream = timeline.stream
    patient = np.arange(stream.patients)
    has_events = np.diff(stream.first) > 0
    time = np.zeros(stream.patients)
    time[has_events] = stream.time[stream.first[1:][has_events] - 1]
    return Cuts(_latest_visits(timeline.cohort, patient, time), time, patient)


def _at_visit_ends(timeline: Timeline, visit: Int[np.ndarray, " cuts"]) -> Cuts:
    """Cuts at the end of some visits, or at the last event of an open one. Visit -1 is nobody's."""
    cohort = timeline.cohort
    start = cohort.stays["start"].to_numpy()
    end = np.where(cohort.open, start, np.maximum(start, cohort.visits["end"].to_numpy()))
    if cohort.open.any():
        stream = timeline.stream
        in_open_visit = np.append(cohort.open, False)[stream.visit]
        np.maximum.at(end, stream.visit[in_open_visit], stream.time[in_open_visit])
    # A history that ends as its visit starts is bounded by the number that the visit has in `Stream.tie`.
    bound = np.arange(len(end)) + np.where(end == start, cohort.stays["shift"].to_numpy(), 0)
    return Cuts(np.append(bound, -1)[visit], np.append(end, 0.0)[visit], np.append(cohort.visit_patient, -1)[visit])


def check_word(at: TableLike) -> None:
    """Refuses a word that is neither "patients" nor "visits", and is unlikely to be a file's name."""
    if isinstance(at, str) and at.isalpha() and at not in ("patients", "visits"):
        raise InputError(f"`at` must be patients, visits or a table of times, not {at!r}.")


def _requested_cuts(cohort: Cohort, at: TableLike) -> tuple[Cuts, list[str]]:
    """Gives every cut that `at` asks for, and the columns that tell them apart."""
    if isinstance(at, str):
        if at == "patients":
            return at_patients(cohort), ["patient_id"]
        if at == "visits":
            return at_visits(cohort), ["patient_id", "visit_id"]
    check_word(at)
    moments = read_moments(at, cohort)
    moment_column = "visit_id" if "visit_id" in moments else "time"
    return at_moments(cohort, moments), ["patient_id", moment_column]
