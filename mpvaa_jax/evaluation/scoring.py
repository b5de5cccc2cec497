"""One method on one task: fit on training cases, choose on validation cases, score once on test cases."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.baselines.study import Study, Vectors
from mpvaa_jax.batching.cuts import patients_of
from mpvaa_jax.evaluation.labels.base import Score, Trial
from mpvaa_jax.evaluation.metrics import bootstrap_weights
from mpvaa_jax.evaluation.tasks.task import FEWEST_TEST_CASES, Task

_SEX_GROUPS = ("female", "male", "sex unknown")
_AGE_EDGES = (40, 65, 80)
_AGE_GROUPS = ("age under 40", "age 40 to 64", "age 65 to 79", "age 80 and over", "age unknown")


def _sex_and_age_groups(visits: pd.DataFrame) -> dict[str, Bool[np.ndarray, " visits"]]:
    """Says which of these visits are in each group."""
    sex = visits.gender.map({"F": "female", "M": "male"}).fillna("sex unknown").to_numpy(str)
    age_band = np.searchsorted(_AGE_EDGES, visits.age, side="right")
    age_band = np.where(pd.isna(visits.age), _AGE_GROUPS.index("age unknown"), age_band)
    groups = {name: sex == name for name in _SEX_GROUPS}
    for band, name in enumerate(_AGE_GROUPS):
        groups[name] = age_band == band
    return groups


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores any method on one task.

    All methods share one bootstrap and the same few-shot draws, so their differences are paired.

    Attributes:
        study: The cohort, its split and the settings.
        task: The cases and their labels.
    """

    study: Study
    task: Task

    @functools.cached_property
    def groups(self) -> dict[str, Bool[np.ndarray, " test"]]:
        """Which test cases are in each sex and age band that has enough of them."""
        test = self.task.rows("test")
        # A history without a visit gets a row of missing values.
        visits = self.study.cohort.visits.reindex(self.task.cuts.visit[test])
        return {
            name: members
            for name, members in _sex_and_age_groups(visits).items()
            if self.task.labels.can_report_group(test[members], FEWEST_TEST_CASES)
        }

    @functools.cached_property
    def trial(self) -> Trial:
        """The split, the bootstrap, the groups and the few-shot draws that every method gets."""
        config = self.study.config
        train = self.task.rows("train")
        test = self.task.rows("test")
        validation = self.task.rows("validation")
        test_patient = patients_of(self.study.cohort, self.task.cuts[test])
        # Another seed keeps the resampling of draws apart from that of patients.
        draw_weights = bootstrap_weights(np.arange(config.eval.draws), config.eval.bootstraps, config.split.seed + 1)
        return Trial(
            train=train,
            validation=validation,
            test=test,
            weights=bootstrap_weights(test_patient, config.eval.bootstraps, config.split.seed),
            groups=self.groups,
            draws=self.task.labels.few_shot_draws(train, validation, config),
            draw_weights=draw_weights,
        )

    def vectors(self, vectors: Vectors, *, boosted: bool = False) -> Score:
        """Scores a method's vectors through a probe."""
        return self.task.labels.score_vectors(vectors, self.trial, boosted=boosted)

    def unfitted(self, floor: str) -> Score:
        """Scores a floor that has no vectors."""
        if floor == "history":
            return self.task.labels.score_history(self.trial)
        return self.task.labels.score_frequency(self.trial)
