"""One method on one task: fit on training cases, choose on validation cases, score once on test cases."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.evaluation.people import people_at, sex_and_age_groups
from mpvaa_jax.tasks.kinds.base import Examples, Predicted
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, auroc_over_draws, bootstrap_weights
from mpvaa_jax.tasks.probes.few_shot import few_shot_weights
from mpvaa_jax.tasks.probes.search import Vectors, threads_for
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import FEWEST_TEST_CASES, Task
from mpvaa_jax.views.cuts import patients_of

Score = dict[str, Any]
"""How one method did on one task. It is kept as JSON, so whoever reads it later finds lists in place of arrays.

- `metrics`: each metric's bootstrap replicates, by name.
- `groups`: the primary metric's replicates in each of `Scorer.groups`.
- `probe`: what validation chose, in words.
- `curves`: what the report draws.
- `expected`: the predictions, if the kind of label has a table of them.
"""


class Draw(NamedTuple):
    """The few labelled cases that one few-shot probe is fitted on, and those that choose its settings."""

    train: Int[np.ndarray, " train"]
    validation: Int[np.ndarray, " validation"]


def _few_shot_metrics(auroc: dict[int, np.ndarray], standardised: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
    metrics = {f"auroc@{shots}": replicates for shots, replicates in auroc.items()}
    return metrics | {f"standardised_auroc@{shots}": replicates for shots, replicates in standardised.items()}


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores any method on one task. All share one bootstrap and the same few-shot draws, which pairs them."""

    study: Study
    task: Task

    def vectors(self, vectors: Vectors, *, boosted: bool = False) -> Score:
        """Scores a method's vectors through a probe."""
        split = self.task.split(vectors)
        score = self._score(self.task.kind.predict(split, boosted=boosted))
        auroc = {}
        standardised = {}
        for shots, draws in self.draws.items():
            with threads_for(shots):
                auroc[shots], standardised[shots] = self._few_shot_aurocs(vectors, draws, split.test, boosted=boosted)
        score["metrics"] |= _few_shot_metrics(auroc, standardised)
        return score

    def unfitted(self, floor: str) -> Score:
        """Scores `frequency` or `history`, the floors that have no vectors."""
        kind = self.task.kind
        predict = kind.history_floor if floor == "history" else kind.frequency_floor
        score = self._score(predict(self.task.split(self.task.history)))
        # What learns from no labels does as well with few.
        auroc = dict.fromkeys(self.draws, score["metrics"][kind.primary_metric])
        score["metrics"] |= _few_shot_metrics(auroc, standardised=auroc)
        return score

    def _score(self, predicted: Predicted) -> Score:
        kind = self.task.kind
        truth = self.task.truth_of("test")
        expected = predicted.expected
        groups = {}
        # A replicate may draw nobody from a group.
        with np.errstate(invalid="ignore"):
            for group, members in self.groups.items():
                groups[group] = kind.primary(truth[members], expected[members], self._weights[members])
        return {
            "metrics": kind.metrics(truth, expected, self._weights),
            "groups": groups,
            "probe": predicted.probe,
            "curves": kind.curves(truth, expected, self._weights),
            "expected": expected if kind.prediction_table(truth, expected) else [],
        }

    @functools.cached_property
    def _weights(self) -> Bootstrap:
        config = self.study.config
        patient = patients_of(self.study.cohort, self.task.cuts[self.task.rows("test")])
        return bootstrap_weights(patient, config.eval.bootstraps, config.split.seed)

    @functools.cached_property
    def people(self) -> pd.DataFrame:
        """Who the test cases are."""
        return people_at(self.study.cohort, self.task.cuts[self.task.rows("test")])

    @functools.cached_property
    def groups(self) -> dict[str, Bool[np.ndarray, " test"]]:
        """Which test cases are in each sex and age band that has enough of them."""
        truth = self.task.truth_of("test")
        return {
            name: members
            for name, members in sex_and_age_groups(self.people).items()
            if not self.task.kind.shortage(truth[members], FEWEST_TEST_CASES, name)
        }

    @functools.cached_property
    def draws(self) -> dict[int, list[Draw]]:
        """The draws of each few-shot size that there are enough training cases for. Only binary labels have any."""
        if not isinstance(self.task.kind, Binary):
            return {}
        config = self.study.config.eval
        training = self.task.truth_of("train")
        sizes = [shots for shots in config.shots if not self.task.kind.shortage(training, shots, "train")]
        return {shots: [self._draw(shots, number) for number in range(config.draws)] for shots in sizes}

    def _draw(self, shots: int, number: int) -> Draw:
        """Draws so many training cases of each class, and as many validation cases or all there are."""
        rng = np.random.default_rng([self.study.config.split.seed, shots, number])

        def of_each_class(rows: np.ndarray) -> np.ndarray:
            classes = [rows[self.task.truth[rows, 0] == label] for label in (1, 0)]
            return np.concatenate([rng.choice(cases, min(shots, len(cases)), replace=False) for cases in classes])

        return Draw(of_each_class(self.task.rows("train")), of_each_class(self.task.rows("validation")))

    def _few_shot_aurocs(
        self, vectors: Vectors, draws: list[Draw], test: Examples, *, boosted: bool
    ) -> tuple[Replicates, Replicates]:
        """Gives the draws' mean AUROC with the scaling that validation prefers, and with standardised vectors."""
        pairs = ([Examples(vectors[rows], self.task.truth[rows]) for rows in draw] for draw in draws)
        if boosted:
            scores = [Binary().fit(*pair, boosted=True).predict(test.vectors) for pair in pairs]
            auroc = self._mean_auroc(test, np.hstack(scores))
            # Trees split a column in the same places whatever its scale.
            return auroc, auroc
        weights = [
            few_shot_weights(train.vectors, train.truth[:, 0] == 1, validation.vectors, validation.truth[:, 0] == 1)
            for train, validation in pairs
        ]
        best, standardised = np.transpose(weights, (2, 1, 0))
        return self._mean_auroc(test, test.vectors @ best), self._mean_auroc(test, test.vectors @ standardised)

    def _mean_auroc(self, test: Examples, scores: Float[np.ndarray, "test draws"]) -> Replicates:
        config = self.study.config
        # Another seed keeps the resampling of draws apart from that of patients.
        draw_weights = bootstrap_weights(np.arange(config.eval.draws), config.eval.bootstraps, config.split.seed + 1)
        return auroc_over_draws(test.truth[:, 0] == 1, scores, self._weights, draw_weights)
