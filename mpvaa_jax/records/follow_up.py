"""Says how long patients were followed, so that an outcome which nobody could have seen is not taken for a "no"."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.records.cohort import Cohort


def followed_until(
    cohort: Cohort, patient: Int[np.ndarray, " times"], time: Float[np.ndarray, " times"]
) -> Float[np.ndarray, " times"]:
    """Gives the end of the unbroken follow-up that each time lies in.

    It is -inf where the patient was not being followed. It is inf where nothing says that follow-up ended, and where
    it lasted until the patient died, after which nothing can be missed.
    """
    patients = cohort.patients
    until = patients.observed_until.fillna(np.inf).to_numpy()
    until = np.where(cohort.death <= until, np.inf, until)[patient]
    gaps = pd.DataFrame({"patient": cohort.patient_ids.get_indexer(cohort.gaps.patient_id)}).join(cohort.gaps)
    gap_ends = time_keys(gaps.patient.to_numpy(), gaps.end.to_numpy())
    next_gap = np.searchsorted(gap_ends, time_keys(patient, time), side="right")
    is_own = np.append(gaps.patient, -1)[next_gap] == patient
    until = np.where(is_own, np.append(gaps.start, np.nan)[next_gap], until)
    is_outside = (time < patients.observed_from.to_numpy()[patient]) | (time > until)
    return np.where(is_outside, -np.inf, until)
