"""Draws made-up patients, their visits, and the hidden conditions that they have at each."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.readers.synthetic.names import CONDITIONS
from mpvaa_jax.readers.tables.dates import DAY, YEAR, is_midnight, timestamps

FIRST_PATIENT_ID = 10_000
_FIRST_VISIT_ID = 100_000
_MOST_VISITS = 14
_YEAR_2100 = 130 * YEAR
"""MIMIC's dates are shifted into the next century, and so are these."""

# Places in CONDITIONS.
DIABETES = 2
_HEART_FAILURE = 0
_HEART_RISKS = [1, 2, 3, 4, 6]
"""Hypertension, diabetes, atrial fibrillation, kidney disease and coronary atherosclerosis."""

_CERTAIN_AGE = 330
"""A patient starts with each condition with a chance of their age over this."""
# The chances of getting a condition between two visits.
_ONSET_CHANCE = 0.05
_HEART_FAILURE_CHANCE = 0.03
_CHANCE_FOR_EACH_RISK = 0.13


@dataclass(frozen=True)
class MadeUpVisits:
    """The visits, patient by patient and in order of time."""

    table: pd.DataFrame
    """SUBJECT_ID, HADM_ID, and start and end in seconds."""
    active: Bool[np.ndarray, "visits conditions"]
    """The conditions that the patient has at each visit."""
    looming: Bool[np.ndarray, "visits conditions"]
    """What the next visit will have, which labs and notes hint at before any code does."""

    def __len__(self) -> int:
        return len(self.table)

    def ids(self, visit: Int[np.ndarray, " events"]) -> pd.DataFrame:
        """Starts a table of events with each one's SUBJECT_ID and HADM_ID."""
        return self.table[["SUBJECT_ID", "HADM_ID"]].iloc[visit].reset_index(drop=True)

    def draw_times(self, visit: Int[np.ndarray, " events"], rng: np.random.Generator) -> np.ndarray:
        """Draws a time for each event, evenly between admission and discharge."""
        times = np.round(rng.uniform(self.table.start.to_numpy()[visit], self.table.end.to_numpy()[visit]))
        return to_timestamps(times + is_midnight(times))  # Midnight might stand for a whole day.


def to_timestamps(seconds: Float[np.ndarray, " times"] | pd.Series) -> np.ndarray:
    """Rounds times to whole seconds, as MIMIC writes them."""
    return timestamps(np.round(np.asarray(seconds))).astype("datetime64[s]")


def draw_histories(
    patients: int, rng: np.random.Generator, subtypes: int | None = None
) -> tuple[MadeUpVisits, pd.DataFrame]:
    """Draws patients and their visits.

    Returns the visits, and the PATIENTS table.
    """
    # The paper's cohort has two or more visits each, and 2.66 on average.
    visit_counts = np.minimum(2 + rng.negative_binomial(0.4, 0.4 / 1.06, patients), _MOST_VISITS)
    patient = np.repeat(np.arange(patients), visit_counts)
    first_visit = offsets(visit_counts)[:-1]
    first_age = np.clip(rng.normal(63, 16, patients), 18, 88)
    active, looming = _draw_conditions(visit_counts, first_age, rng)
    if subtypes:
        active = np.eye(len(CONDITIONS), dtype=bool)[patient % subtypes]
        looming = active

    stay = rng.lognormal(1.7, 0.6, len(patient)) * DAY
    # The more conditions a patient has, the sooner they return.
    gap = rng.lognormal(5.6 - 0.35 * active.sum(axis=1), 1.0) * DAY
    # One clock runs through all the visits, and each patient's stretch of it is moved to their own first date.
    clock = np.cumsum(stay + gap) - (stay + gap)
    first_start = _YEAR_2100 + rng.uniform(0, 80 * YEAR, patients)
    start = first_start[patient] + clock - clock[first_visit][patient]

    visits = {
        "SUBJECT_ID": patient + FIRST_PATIENT_ID,
        "HADM_ID": rng.permutation(len(patient)) + _FIRST_VISIT_ID,
        "start": start,
        "end": start + stay,
    }
    birth_time = start[first_visit] - first_age * YEAR
    people = {
        "SUBJECT_ID": np.arange(patients) + FIRST_PATIENT_ID,
        "GENDER": rng.choice(["M", "F"], patients),
        "DOB": to_timestamps(birth_time // DAY * DAY),
    }
    return MadeUpVisits(pd.DataFrame(visits), active, looming), pd.DataFrame(people)


def _draw_conditions(
    visit_counts: Int[np.ndarray, " patients"], first_age: Float[np.ndarray, " patients"], rng: np.random.Generator
) -> tuple[Bool[np.ndarray, "visits conditions"], Bool[np.ndarray, "visits conditions"]]:
    """Gives the conditions at each visit and at the next. Patients gain conditions, and never lose one."""
    first_visit = offsets(visit_counts)[:-1]
    has_condition = rng.random((len(first_age), len(CONDITIONS))) < (first_age[:, None] / _CERTAIN_AGE)
    active = np.zeros((visit_counts.sum(), len(CONDITIONS)), bool)
    looming = np.zeros_like(active)
    for earlier_visits in range(visit_counts.max()):
        returns = visit_counts > earlier_visits
        visit = first_visit[returns] + earlier_visits
        active[visit] = has_condition[returns]
        chance = np.full(has_condition.shape, _ONSET_CHANCE)
        heart_risks = has_condition[:, _HEART_RISKS].sum(axis=1)
        chance[:, _HEART_FAILURE] = _HEART_FAILURE_CHANCE + _CHANCE_FOR_EACH_RISK * heart_risks
        has_condition = has_condition | (rng.random(has_condition.shape) < chance)
        looming[visit] = has_condition[returns]
    return active, looming
