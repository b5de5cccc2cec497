"""Which histories each step trains on, and how large they are."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.history.layouts import HistoryProfile
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.cuts import Cuts, at_patients, at_visits, has_code, next_visits
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import token_bounds

_TYPICAL_SAMPLE = 2048
"""How many histories the typical sizes are measured on."""
_LARGEST_SAMPLE = 256
"""How many histories with the most visits, and how many with the most tokens, the largest sizes are measured on."""


def _usable_cuts(cohort: Cohort, patients: Bool[np.ndarray, " patients"], config: Config) -> Cuts:
    """Lists every cut of these patients that training may draw, patient by patient."""
    visit_counts = np.bincount(cohort.visit_patient[cohort.coded], minlength=len(patients))
    eligible = patients & (visit_counts >= config.train.min_visits)
    cuts = at_patients(cohort) if config.train.cuts == "whole" else at_visits(cohort)
    cuts = cuts[eligible[cohort.visit_patient[cuts.visit]] & has_code(cohort, cuts)]
    if not config.model.predicts_next_visit:
        return cuts
    # A last visit has nothing to predict, so it is a cut only for a patient who has no other.
    patient = cohort.visit_patient[cuts.visit]
    has_next_visit = next_visits(cohort)[cuts.visit] >= 0
    is_only_cut = np.bincount(patient)[patient] == 1
    return cuts[has_next_visit | is_only_cut]


class Sampler:
    """Draws the cuts of each step, as a pure function of the seed and the step.

    Attributes:
        cuts: Every cut that may be drawn.
        patients: How many patients have one.
        size: How many cuts an epoch has.
        steps: How many steps an epoch has.
    """

    def __init__(self, encoded: EncodedCohort, patients: Bool[np.ndarray, " patients"], config: Config) -> None:
        self._config = config
        self.cuts = _usable_cuts(encoded.cohort, patients, config)
        patient = encoded.cohort.visit_patient[self.cuts.visit]
        self._first_cuts = np.flatnonzero(np.diff(patient, prepend=-1))
        self.patients = len(self._first_cuts)
        self.size = len(self.cuts) if config.train.cuts == "all" else self.patients
        self.steps = math.ceil(self.size / config.train.batch_size)
        self._latest_epoch: tuple[int, Cuts] | None = None

    def epoch(self, number: int) -> Cuts:
        """Draws one epoch."""
        if self._latest_epoch is None or self._latest_epoch[0] != number:
            rng = np.random.default_rng([self._config.seed, number])
            if self._config.train.cuts == "random":
                stops = np.append(self._first_cuts[1:], len(self.cuts))
                chosen = rng.integers(self._first_cuts, stops)
            else:
                chosen = np.arange(len(self.cuts))
            self._latest_epoch = (number, self.cuts[rng.permutation(chosen)])
        return self._latest_epoch[1]

    def step(self, number: int) -> Cuts:
        """Draws one step's cuts. The last step of an epoch may have fewer than `train.batch_size`."""
        epoch, place = divmod(number, self.steps)
        batch_size = self._config.train.batch_size
        return self.epoch(epoch)[place * batch_size : (place + 1) * batch_size]


def _largest_histories(encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> Cuts:
    cohort = encoded.cohort
    whole = at_patients(cohort)
    whole = whole[training[cohort.visit_patient[whole.visit]] & has_code(cohort, whole)]
    earlier_visits = whole.visit - encoded.first_visit[whole.visit]
    most_visits = np.argsort(-earlier_visits, kind="stable")[:_LARGEST_SAMPLE]
    most_tokens = np.argsort(-token_bounds(encoded, whole), kind="stable")[:_LARGEST_SAMPLE]
    return whole[np.union1d(most_visits, most_tokens)]


def measure_profile(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> HistoryProfile:
    """Measures typical sizes on a sample of what training draws, and the largest on whole training histories."""
    sampler = Sampler(encoded, training, config)
    if not sampler.size:
        raise InputError(
            f"No training patient has {config.train.min_visits} or more visits with codes. Lower train.min_visits."
        )
    graphs = config.graph.scope == "patient"
    typical = HistoryProfile.measure(encoded, sampler.epoch(0)[:_TYPICAL_SAMPLE], training, graphs=graphs)
    extreme = HistoryProfile.measure(encoded, _largest_histories(encoded, training), training, graphs=graphs)
    return dataclasses.replace(typical, largest=np.maximum(typical.largest, extreme.largest).tolist())
