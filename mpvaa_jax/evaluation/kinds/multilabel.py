"""Labels that are any number of classes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import expit
from typing_extensions import override

from mpvaa_jax.evaluation.calibration import platt_line
from mpvaa_jax.evaluation.kinds.base import Calibration, Examples, Expected, Scores, Truth
from mpvaa_jax.evaluation.kinds.binary import Binary
from mpvaa_jax.evaluation.kinds.classes import WithClasses, rarer_counts
from mpvaa_jax.evaluation.metrics import Bootstrap, mean, ranking_quality
from mpvaa_jax.evaluation.probes.components import row_blocks
from mpvaa_jax.evaluation.probes.search import Probe
from mpvaa_jax.records.labels.layout import INDICATOR_PREFIX

_CONSTANT = Probe(lambda vectors: np.zeros((vectors.shape[0], 1)), "a constant")
"""The probe of a class that all or none of the training cases have."""


@dataclass(frozen=True)
class Multilabel(WithClasses):
    """Any number of classes for each case. Each class has the probe and the calibration of a binary label."""

    name = "multilabel"
    metrics_note = (
        "AUROC and AUPRC are means over the classes, and micro_auroc pools them. A lower Brier score is better. "
        "The calibration slope is best at 1."
    )
    score_name = "log odds"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth.sum(axis=1).astype(int)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        probes = []
        for column, rarer in enumerate(rarer_counts(train.truth)):
            of_class = [Examples(vectors, truth[:, [column]]) for vectors, truth in (train, validation)]
            probes.append(Binary().fit(*of_class, boosted=boosted) if rarer else _CONSTANT)
        ((commonest, count),) = Counter(probe.choice for probe in probes).most_common(1)
        choice = f"{commonest}, for {count} of {len(probes)} classes"
        return Probe(lambda vectors: np.hstack([probe.predict(vectors) for probe in probes]), choice)

    @override
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        lines = [platt_line(of_class, has == 1) for of_class, has in zip(scores.T, truth.T, strict=True)]
        return Calibration(self, *np.transpose(lines))

    @override
    def expected(self, scores: Scores) -> Expected:
        return expit(scores)

    @override
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        return optax.sigmoid_binary_cross_entropy(scores, targets).mean(axis=1)

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        return super().metrics(truth, expected, weights) | {
            "micro_auroc": _pooled_auroc(truth, expected, weights),
            "brier": mean(((expected - truth) ** 2).mean(axis=1), weights),
        }

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return {INDICATOR_PREFIX + name: has == 1 for name, has in zip(self.classes, truth.T, strict=True)}


def _pooled_auroc(truth: Truth, expected: Expected, weights: Bootstrap) -> np.ndarray:
    """Treats every pair of a case and a class as a case, a few replicates at a time to bound the memory."""
    aurocs = []
    for replicates in row_blocks(weights.shape[1], truth.size):
        repeated = np.repeat(weights[:, replicates], truth.shape[1], axis=0)
        auroc, _ = ranking_quality(truth.ravel() == 1, expected.ravel(), repeated)
        aurocs.append(auroc)
    return np.concatenate(aurocs)
