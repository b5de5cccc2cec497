"""Asks whether a patient comes back to hospital soon after a discharge."""

import numpy as np
from jaxtyping import Bool

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.evaluation.labels.base import Unsupported
from mpvaa_jax.evaluation.labels.binary import BinaryLabels
from mpvaa_jax.evaluation.tasks.task import Cases, Task
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables.dates import DAY

READMISSION_DAYS = 30


def _is_readmitted(
    cohort: Cohort, discharges: Cuts, is_inpatient: Bool[np.ndarray, " visits"]
) -> Bool[np.ndarray, " cases"]:
    """Says whether the patient's first stay that starts at or after each discharge starts soon enough."""
    patient = cohort.visit_patient
    start = cohort.visits.start.to_numpy()
    stays = np.flatnonzero(is_inpatient)
    first_after_discharge = np.searchsorted(
        time_keys(patient[stays], start[stays]), time_keys(patient[discharges.visit], discharges.time)
    )
    # A stay that ends as it starts must not be its own readmission.
    first_after_visit = np.searchsorted(stays, discharges.visit, side="right")
    next_stay = np.append(stays, -1)[np.maximum(first_after_discharge, first_after_visit)]
    is_same_patient = (next_stay >= 0) & (patient[next_stay] == patient[discharges.visit])
    is_soon = start[next_stay] - discharges.time <= READMISSION_DAYS * DAY
    return is_same_patient & is_soon


def readmission(study: Study) -> Task:
    """Asks at the end of every inpatient stay that the patient survived.

    Args:
        study: The cohort and its split.

    Returns:
        The task. Its `history` floor is the number of visits so far.

    Raises:
        Unsupported: The records have no dates, or there are too few cases.
    """
    cohort = study.cohort
    if not cohort.dated:
        raise Unsupported("it needs dates, and the visits' `start` only gives their order")
    no_visit_has_type = bool(cohort.visits.type.isna().all())
    is_inpatient = (cohort.visits.type == "inpatient").fillna(no_visit_has_type).to_numpy(bool)
    cases = Cases.at_discharges(study)
    cases.keep("that are inpatient stays", is_inpatient[cases.cuts.visit])
    cases.keep("that did not end in death", ~cohort.visits.died.to_numpy()[cases.cuts.visit])

    question = (
        f"Does an inpatient stay start within {READMISSION_DAYS} days of this one's discharge? A stay with no later "
        "record counts as no readmission, so the rate is understated near the end of the data. A stay that began "
        "before the discharge is no readmission."
    )
    if no_visit_has_type:
        question += " No visit has a type, so all count as inpatient."
    labels = BinaryLabels(truth=_is_readmitted(cohort, cases.cuts, is_inpatient), history=cases.visits_so_far)
    return cases.task("readmission", question, labels)
