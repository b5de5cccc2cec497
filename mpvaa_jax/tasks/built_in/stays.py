"""Three questions about a spell in hospital: is the patient readmitted, do they die in it, and is it long?

A spell is a run of inpatient stays that touch or overlap, as when a patient is transferred.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.readers.doubts import doubt_about_stays
from mpvaa_jax.readers.tables.dates import DAY, HOUR
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.follow_up import followed_until
from mpvaa_jax.tasks.label_table import LabelTable
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import NO_VISITS, Candidates, Task, Unsupported, table_task
from mpvaa_jax.views.cuts import first_visits_after

READMISSION_DAYS = 30

STAY_TASKS = {
    "in_hospital_death": "At hour {hour:g} of a spell in hospital: does the patient die before discharge?",
    "long_stay": "At hour {hour:g} of a spell in hospital: does it last over {days:g} days in all?",
}
"""The question of each."""


def _check_dated_visits(cohort: Cohort) -> None:
    if not cohort.visit_counts.any():
        raise Unsupported(NO_VISITS)
    if not cohort.dated:
        raise Unsupported("it needs dates, and the visits' `start` only gives their order")


def _inpatient_visits(cohort: Cohort) -> Bool[np.ndarray, " visits"]:
    """Marks the inpatient stays. If no visit has a type, all are."""
    no_visit_has_type = bool(cohort.visits.type.isna().all())
    return (cohort.visits.type == "inpatient").fillna(no_visit_has_type).to_numpy(bool)


def _stays_by_spell(cohort: Cohort) -> pd.DataFrame:
    """Lists the inpatient stays that began while their patient lived, with `patient`, `open` and `spell`."""
    stays = cohort.visits.assign(patient=cohort.visit_patient, open=cohort.open)
    stays = stays[_inpatient_visits(cohort) & ~cohort.after_death]
    latest_end = stays.groupby("patient").end.cummax()
    begins_spell = ~(stays.start <= latest_end.groupby(stays.patient).shift())
    return stays.assign(spell=begins_spell.cumsum())


def _goes_on(cohort: Cohort, is_inpatient: Bool[np.ndarray, " visits"]) -> Bool[np.ndarray, " visits"]:
    """Marks the stays at whose end the patient is still in hospital: a transfer begins, or another stay goes on."""
    stays = _stays_by_spell(cohort)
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
    """Asks at the end of every spell that the patient survived. The `history` floor is the number of visits so far."""
    cohort = study.cohort
    _check_dated_visits(cohort)
    if doubt_about_stays(cohort):
        raise Unsupported(doubt_about_stays(cohort).rstrip("."))
    is_inpatient = _inpatient_visits(cohort)
    is_readmitted = _is_readmitted(cohort, is_inpatient)
    dies_soon = cohort.death[cohort.visit_patient] - cohort.visits.end.to_numpy() <= READMISSION_DAYS * DAY
    candidates = Candidates.at_discharges(study)
    candidates.keep("that are inpatient stays", is_inpatient[candidates.cuts.visit])
    candidates.keep("that did not end in death", ~cohort.visits.died.to_numpy()[candidates.cuts.visit])
    candidates.keep("that did not go on as another stay", ~_goes_on(cohort, is_inpatient)[candidates.cuts.visit])
    rule = f"with no death within {READMISSION_DAYS} days, unless after a readmission"
    candidates.keep(rule, (is_readmitted | ~dies_soon)[candidates.cuts.visit])
    needs_until = candidates.cuts.time + ~is_readmitted[candidates.cuts.visit] * READMISSION_DAYS * DAY
    candidates.keep_followed(f"followed for {READMISSION_DAYS} days, or until a readmission", needs_until)
    candidates.thin()

    question = (
        f"Does an inpatient stay start within {READMISSION_DAYS} days of this one's discharge? A stay that began "
        "before the discharge, or at it, is a transfer, and the question is asked when the last such stay ends. "
        "A patient who dies or is no longer followed in that time, without a readmission, is no case."
    )
    if cohort.patients.observed_until.isna().any():
        question += (
            " Where the records do not say when follow-up ended, no later stay counts as no readmission, so the rate "
            "is understated near the end of the data."
        )
    if cohort.visits.type.isna().all():
        question += " No visit has a type, so all count as inpatient."
    return candidates.binary_task(
        "readmission", question, is_readmitted[candidates.cuts.visit], history=candidates.visits_so_far
    )


def stay_labels(cohort: Cohort, name: str, config: EvalConfig) -> tuple[LabelTable, dict[str, int]]:
    """Labels each ended spell that lasted to `eval.hour`, and counts the spells that are left after each rule."""
    _check_dated_visits(cohort)
    if name == "long_stay" and config.hour * HOUR >= config.long_stay_days * DAY:
        raise Unsupported("by eval.hour every stay is already longer than eval.long_stay_days")
    how_to_join = {
        "patient": "first",
        "patient_id": "first",
        "start": "min",
        "end": "max",
        "died": "any",
        "open": "any",
    }
    spells = _stays_by_spell(cohort).groupby("spell").agg(how_to_join)
    spells = spells.assign(time=spells.start + config.hour * HOUR, death=cohort.death[spells.patient.to_numpy(int)])
    flow = {"spells in hospital": len(spells)}
    spells = spells[~spells.open]
    flow["that have ended"] = len(spells)
    spells = spells[np.minimum(spells.end, spells.death) > spells.time]
    flow[f"with the patient alive and in hospital at hour {config.hour:g}"] = len(spells)

    is_followed = followed_until(cohort, spells.patient.to_numpy(int), spells.time.to_numpy()) >= spells.end
    if not is_followed.all():
        spells = spells[is_followed]
        flow["followed from then until discharge"] = len(spells)
    if name == "long_stay":
        truth = spells.end - spells.start > config.long_stay_days * DAY
    else:
        truth = spells.died | (spells.death <= spells.end)
    queries = pd.DataFrame({"patient_id": spells.patient_id, "time": spells.time}).reset_index(drop=True)
    return LabelTable("binary", queries, truth.to_numpy(float)[:, None]), flow


def stay_task(study: Study, name: str) -> Task:
    """Makes a task of `stay_labels`."""
    config = study.config.eval
    question = STAY_TASKS[name].format(hour=config.hour, days=config.long_stay_days)
    return table_task(study, name, question, *stay_labels(study.cohort, name, config))
