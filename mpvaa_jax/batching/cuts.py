"""Where histories end. A history holds a patient's visits up to its cut's, as far as known by its cut's time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.moments import read_moments
from mpvaa_jax.records.tables import dates
from mpvaa_jax.records.tables.table import TableLike


@dataclass(frozen=True)
class Cuts:
    visit: Int[np.ndarray, " cuts"]
    """The latest visit, as a row of `cohort.visits`; -1 before the patient's first."""
    time: Float[np.ndarray, " cuts"]

    def __len__(self) -> int:
        return len(self.visit)

    def __getitem__(self, which: Any) -> "Cuts":
        return Cuts(self.visit[which], self.time[which])


def has_code(cohort: Cohort, cuts: Cuts) -> Bool[np.ndarray, " cuts"]:
    earliest = np.full(len(cohort.visits), np.inf)
    np.minimum.at(earliest, cohort.codes.visit.to_numpy(), cohort.codes.time.to_numpy())
    so_far = pd.Series(earliest).groupby(cohort.visit_patient).cummin().to_numpy()
    return (cuts.visit >= 0) & (so_far[cuts.visit] <= cuts.time)


def next_visits(cohort: Cohort) -> Int[np.ndarray, " visits"]:
    """For each visit, the patient's next one that has a code, or -1."""
    coded = np.flatnonzero(cohort.coded)
    following = np.append(coded, -1)[np.searchsorted(coded, np.arange(len(cohort.visits)), side="right")]
    return np.where(cohort.visit_patient[following] == cohort.visit_patient, following, -1)


def at_visits(cohort: Cohort) -> Cuts:
    """The end of each visit that has a code."""
    visit = np.flatnonzero(cohort.coded)
    return Cuts(visit, cohort.visits.end.to_numpy()[visit])


def at_patients(cohort: Cohort) -> Cuts:
    """Each patient's latest discharge."""
    cuts = at_visits(cohort)
    first = np.flatnonzero(np.diff(cohort.visit_patient[cuts.visit], prepend=-1))
    return Cuts(np.maximum.reduceat(cuts.visit, first), np.maximum.reduceat(cuts.time, first))


def at_moments(cohort: Cohort, moments: pd.DataFrame) -> Cuts:
    """Cuts for the rows that `read_moments` gives."""
    if "visit_id" in moments:
        visit = pd.Index(cohort.visits.visit_id).get_indexer(moments.visit_id)
        owner = cohort.visits.patient_id.to_numpy()[visit]
        foreign = (visit >= 0) & (moments.patient_id != owner).fillna(False).to_numpy(bool)
        if foreign.any():
            row = moments[foreign].iloc[0]
            raise InputError(f"Visit {row.visit_id!r} is listed for patient {row.patient_id!r}, but is another's.")
        return Cuts(visit, cohort.visits.end.to_numpy()[visit])
    patient, time = cohort.patient_ids.get_indexer(moments.patient_id), moments.time.to_numpy()
    order = cohort.visit_patient + 1j * cohort.visits.start.to_numpy()
    visit = np.searchsorted(order, patient + 1j * time, side="right") - 1
    return Cuts(np.where(cohort.visit_patient[visit] == patient, visit, -1), time)


def cuts_at(cohort: Cohort, at: TableLike) -> tuple[Cuts, pd.Index]:
    """The cuts that have a code, and their ids, for "patients", "visits" or a table of times."""
    columns = ["patient_id", "visit_id"]
    if isinstance(at, str) and at == "patients":
        cuts, columns = at_patients(cohort), ["patient_id"]
    elif isinstance(at, str) and at == "visits":
        cuts = at_visits(cohort)
    elif isinstance(at, str) and at.isalpha():
        raise InputError(f"`at` must be patients, visits or a table of times, not {at!r}.")
    else:
        moments = read_moments(at, cohort, labelled=False)
        cuts, columns = (
            at_moments(cohort, moments),
            columns if "visit_id" in moments else ["patient_id", "time"],
        )
    known = has_code(cohort, cuts)
    if not known.any():
        raise InputError(f"None of the {len(cuts):,} requested histories has a code. Check the ids and the times.")
    if not known.all():
        warn(f"{(~known).sum():,} of {len(cuts):,} histories get no vector: no such id, or no code known by then.")
    cuts = cuts[known]
    ids = cohort.visits.iloc[cuts.visit].assign(time=dates.timestamps(cuts.time) if cohort.dated else cuts.time)
    return cuts, ids.astype({"patient_id": str, "visit_id": str}).set_index(columns).index
