"""Asks whether a patient comes back to hospital soon after a discharge."""

import numpy as np
from jaxtyping import Bool

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import first_visits_after
from mpvaa_jax.evaluation.tasks.spells import inpatient_visits, stays_by_spell
from mpvaa_jax.evaluation.tasks.task import Candidates, Task, Unsupported
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.doubts import doubt_about_stays
from mpvaa_jax.records.tables.dates import DAY

READMISSION_DAYS = 30


def _goes_on(cohort: Cohort, is_inpatient: Bool[np.ndarray, " visits"]) -> Bool[np.ndarray, " visits"]:
    """Marks the stays at whose end the patient is still in hospital: a transfer begins, or another stay goes on."""
    stays = stays_by_spell(cohort)
    last_of_spell = stays[::-1].groupby("spell").end.idxmax()
    goes_on = is_inpatient.copy()
    goes_on[last_of_spell.to_numpy(int)] = False
    return goes_on


def _is_readmitted(cohort: Cohort, is_inpatient: Bool[np.ndarray, " visits"]) -> Bool[np.ndarray, " visits"]:
    """Says whether the patient's next stay starts soon enough after each visit."""
    next_stay = first_visits_after(cohort, is_inpatient)
    wait = cohort.visits.start.to_numpy()[next_stay] - cohort.visits.end.to_numpy()
    return (next_stay >= 0) & (wait <= READMISSION_DAYS * DAY)


def readmission(study: Study) -> Task:
    """Asks at the end of every spell of inpatient stays that the patient survived.

    Returns the task. Its `history` floor is the number of visits so far.
    """
    cohort = study.cohort
    if not cohort.dated:
        raise Unsupported("it needs dates, and the visits' `start` only gives their order")
    if doubt_about_stays(cohort):
        raise Unsupported(doubt_about_stays(cohort).rstrip("."))
    is_inpatient = inpatient_visits(cohort)
    is_readmitted = _is_readmitted(cohort, is_inpatient)
    dies_soon = cohort.death[cohort.visit_patient] - cohort.visits.end.to_numpy() <= READMISSION_DAYS * DAY
    cases = Candidates.at_discharges(study)
    cases.keep("that are inpatient stays", is_inpatient[cases.cuts.visit])
    cases.keep("that did not end in death", ~cohort.visits.died.to_numpy()[cases.cuts.visit])
    cases.keep("that did not go on as another stay", ~_goes_on(cohort, is_inpatient)[cases.cuts.visit])
    rule = f"with no death within {READMISSION_DAYS} days, unless after a readmission"
    cases.keep(rule, (is_readmitted | ~dies_soon)[cases.cuts.visit])
    cases.thin()

    question = (
        f"Does an inpatient stay start within {READMISSION_DAYS} days of this one's discharge? A stay with no later "
        "record counts as no readmission, so the rate is understated near the end of the data. A stay that began "
        "before the discharge, or at it, is a transfer, and the question is asked when the last such stay ends. "
        "A patient who dies in that time without a readmission is no case."
    )
    if cohort.visits.type.isna().all():
        question += " No visit has a type, so all count as inpatient."
    return cases.binary_task("readmission", question, is_readmitted[cases.cuts.visit], history=cases.visits_so_far)
