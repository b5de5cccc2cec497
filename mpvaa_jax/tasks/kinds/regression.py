"""Labels that are amounts."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float
from scipy.stats import rankdata
from typing_extensions import override

from mpvaa_jax.tasks.calibration import spread
from mpvaa_jax.tasks.kinds.base import Calibration, Examples, Expected, FileKind, Scores, Truth
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates
from mpvaa_jax.tasks.probes.boosting import boosted_probe
from mpvaa_jax.tasks.probes.linear import ridge_probe
from mpvaa_jax.tasks.probes.search import Probe, as_column, judge_by


def _mean(values: Float[np.ndarray, " cases"], weights: Bootstrap) -> Replicates:
    """Averages in double precision, which amounts of any size need."""
    return values @ weights / weights.sum(axis=0)


def _covariance(
    first: Float[np.ndarray, " cases"], second: Float[np.ndarray, " cases"], weights: Bootstrap
) -> Replicates:
    first = first - np.median(first)
    second = second - np.median(second)
    return _mean(first * second, weights) - _mean(first, weights) * _mean(second, weights)


def _ratio(top: Replicates, bottom: Replicates) -> Replicates:
    """Divides, and gives 0 where a prediction or a label does not vary."""
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)


@dataclass(frozen=True)
class Regression(FileKind):
    """One number for each case. The probe is ridge regression, whose predictions are left as they are."""

    name = "regression"
    primary_metric = "r2"
    metrics_note = "The errors are in the label's own unit. The calibration slope is best at 1."
    score_name = "predicted value"
    gives_chances = False

    @property
    @override
    def prediction_names(self) -> list[str]:
        return ["float_value"]

    @override
    def shortage(self, truth: Truth, fewest: int, part: str) -> str:
        if len(truth) >= fewest and np.ptp(truth):
            return ""
        return f"{len(truth)} {part} cases; it needs {max(fewest, 2)}, whose labels are not all the same"

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        judge = judge_by(
            lambda amounts, weights: self.primary(validation.truth, amounts[:, None], weights), validation.vectors
        )
        if boosted:
            return as_column(boosted_probe(train.vectors, train.truth[:, 0], judge, "squared_error"))
        return as_column(ridge_probe(train.vectors, train.truth[:, 0], judge))

    @override
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        return Calibration(self, np.ones(1), np.zeros(1))

    @override
    def expected(self, scores: Scores) -> Expected:
        return scores

    @override
    def loss_targets(self, truth: Truth, scores: Scores) -> Float[np.ndarray, "cases targets"]:
        """Each label comes with the inverse of the labels' spread, so that the loss has no unit."""
        return np.column_stack([truth, np.full(len(truth), 1 / spread(truth))])

    @override
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        amount, inverse_spread = targets.T
        return ((scores[:, 0] - amount) * inverse_spread) ** 2 / 2

    @override
    def primary(self, truth: Truth, expected: Expected, weights: Bootstrap) -> Replicates:
        variance = _covariance(truth[:, 0], truth[:, 0], weights)
        return _ratio(variance - _mean((truth - expected)[:, 0] ** 2, weights), variance)

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        amount = truth[:, 0]
        guess = expected[:, 0]
        amount_rank = rankdata(amount)
        guess_rank = rankdata(guess)
        rank_variances = _covariance(amount_rank, amount_rank, weights) * _covariance(guess_rank, guess_rank, weights)
        return super().metrics(truth, expected, weights) | {
            "mae": _mean(np.abs(amount - guess), weights),
            "rmse": np.sqrt(_mean((amount - guess) ** 2, weights)),
            "spearman": _ratio(_covariance(amount_rank, guess_rank, weights), np.sqrt(rank_variances.clip(0))),
            "calibration_slope": _ratio(_covariance(amount, guess, weights), _covariance(guess, guess, weights)),
        }

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return {"float_value": truth[:, 0]}

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        return f"a value of {expected[0]:.4g}"

    @override
    def outcome_in_words(self, truth: Truth) -> str:
        return "the median was {1:.4g}, with quartiles of {0:.4g} and {2:.4g}".format(
            *np.percentile(truth, [25, 50, 75])
        )
