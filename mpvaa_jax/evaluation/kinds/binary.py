"""Labels that are true or false. `Kind` documents each method."""

from dataclasses import dataclass

import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import expit
from typing_extensions import override

from mpvaa_jax.evaluation.calibration import platt_line, probability_metrics
from mpvaa_jax.evaluation.kinds.base import Calibration, Examples, Expected, Kind, Scores, Truth, as_column, judge_by
from mpvaa_jax.evaluation.metrics import Replicates, Weights, mean, ranking_quality
from mpvaa_jax.evaluation.probes.boosting import boosted_probe
from mpvaa_jax.evaluation.probes.logistic import logistic_probe
from mpvaa_jax.evaluation.probes.search import Probe


@dataclass(frozen=True)
class Binary(Kind):
    """One yes or no for each case. The probe is logistic regression, with Platt's calibration."""

    name = "binary"
    primary_metric = "auroc"
    metrics_note = (
        "A lower Brier score is better. The calibration slope and the ratio of observed to expected positives are "
        "best at 1."
    )
    score_name = "log odds"

    @property
    @override
    def prediction_names(self) -> list[str]:
        return ["boolean_probability"]

    @override
    def shortage(self, truth: Truth, fewest: int) -> str:
        positives = int(truth.sum())
        negatives = len(truth) - positives
        if min(positives, negatives) >= fewest:
            return ""
        return f"{positives} positive and {negatives} negative {{part}} cases; it needs {fewest} of each"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth[:, 0].astype(int)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        is_positive = validation.truth[:, 0] == 1
        judge = judge_by(lambda scores, weights: ranking_quality(is_positive, scores, weights)[0], validation)
        fit_probe = boosted_probe if boosted else logistic_probe
        return as_column(fit_probe(train.vectors, train.truth[:, 0] == 1, judge))

    @override
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        slope, offset = platt_line(scores[:, 0], truth[:, 0] == 1)
        return Calibration(self, np.array([slope]), np.array([offset]))

    @override
    def expected(self, scores: Scores) -> Expected:
        return expit(scores)

    @override
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        return optax.sigmoid_binary_cross_entropy(scores, targets)[:, 0]

    @override
    def primary(self, truth: Truth, expected: Expected, weights: Weights) -> Replicates:
        auroc, _ = ranking_quality(truth[:, 0] == 1, expected[:, 0], weights)
        return auroc

    @override
    def other_metrics(self, truth: Truth, expected: Expected, weights: Weights) -> dict[str, np.ndarray]:
        is_positive = truth[:, 0] == 1
        _, auprc = ranking_quality(is_positive, expected[:, 0], weights)
        accuracy = mean((expected[:, 0] > 0.5) == is_positive, weights)
        return {"auprc": auprc, "accuracy": accuracy} | probability_metrics(is_positive, expected[:, 0], weights)

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return {"boolean_value": truth[:, 0] == 1}

    @override
    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        return {"predicted_boolean_value": expected[:, 0] > 0.5} | super().columns(expected)

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        return f"a probability of {expected[0]:.1%}"
