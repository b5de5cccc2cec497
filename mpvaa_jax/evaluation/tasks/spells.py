"""Spells in hospital: inpatient stays that touch or overlap, as when a patient is transferred."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.records import Cohort


def inpatient_visits(cohort: Cohort) -> Bool[np.ndarray, " visits"]:
    """Finds the inpatient stays.

    Returns which visits are, [visits]. If no visit has a type, all are.
    """
    no_visit_has_type = bool(cohort.visits.type.isna().all())
    return (cohort.visits.type == "inpatient").fillna(no_visit_has_type).to_numpy(bool)


def stays_by_spell(cohort: Cohort) -> pd.DataFrame:
    """Gives each inpatient stay that began while its patient lived the number of its spell.

    Returns those rows of `cohort.visits`, with the further columns `patient`, `open` and `spell`.
    """
    stays = cohort.visits.assign(patient=cohort.visit_patient, open=cohort.open)
    stays = stays[inpatient_visits(cohort) & ~cohort.after_death]
    latest_end = stays.groupby("patient").end.cummax()
    begins_spell = ~(stays.start <= latest_end.groupby(stays.patient).shift())
    return stays.assign(spell=begins_spell.cumsum())
