"""Labels that are true or false."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import expit
from sklearn.metrics import precision_recall_curve, roc_curve
from typing_extensions import override

from mpvaa_jax.tasks.calibration import calibration_slope, platt_line
from mpvaa_jax.tasks.kinds.base import Calibration, Examples, Expected, FileKind, Predicted, Scores, Split, Truth
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, mean, ranking_quality
from mpvaa_jax.tasks.probes.boosting import boosted_probe
from mpvaa_jax.tasks.probes.linear import logistic_probe
from mpvaa_jax.tasks.probes.search import Probe, as_column, judge_by, threads_for

_THRESHOLD = 0.5
"""A case is called positive above this probability, which is most often right once it is calibrated."""
_CURVE_GRID = np.linspace(0, 1, 101)
"""The false positive rates and the recalls at which curves are kept."""


@dataclass(frozen=True)
class Binary(FileKind):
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
    def shortage(self, truth: Truth, fewest: int, part: str) -> str:
        positives = int(truth.sum())
        negatives = len(truth) - positives
        if min(positives, negatives) >= fewest:
            return ""
        return f"{positives} positive and {negatives} negative {part} cases; it needs {fewest} of each"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth[:, 0].astype(int)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        is_positive = validation.truth[:, 0] == 1
        judge = judge_by(lambda scores, weights: ranking_quality(is_positive, scores, weights)[0], validation.vectors)
        fit_probe = boosted_probe if boosted else logistic_probe
        with threads_for(len(train.truth)):
            return as_column(fit_probe(train.vectors, train.truth[:, 0] == 1, judge))

    @override
    def history_floor(self, split: Split) -> Predicted:
        """The history is the score itself, and is only calibrated."""
        return self._calibrated(Probe(lambda history: history[:, None], "none"), split)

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
    def primary(self, truth: Truth, expected: Expected, weights: Bootstrap) -> Replicates:
        auroc, _ = ranking_quality(truth[:, 0] == 1, expected[:, 0], weights)
        return auroc

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        is_positive = truth[:, 0] == 1
        probability = expected[:, 0]
        auroc, auprc = ranking_quality(is_positive, probability, weights)
        return {
            "auroc": auroc,
            "auprc": auprc,
            "accuracy": mean((probability > _THRESHOLD) == is_positive, weights),
            "brier": mean((probability - is_positive) ** 2, weights),
            "calibration_slope": calibration_slope(is_positive, probability, weights),
            "observed_to_expected": mean(is_positive, weights) / mean(probability, weights).clip(1e-12),
        }

    @override
    def curves(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, Any]:
        """The precision at a recall is the one where that recall is first reached."""
        false_rate, true_rate, _ = roc_curve(truth[:, 0], expected[:, 0])
        precision, falling_recall, _ = precision_recall_curve(truth[:, 0], expected[:, 0])
        recalls = _CURVE_GRID[1:]
        first_reached = np.searchsorted(falling_recall[::-1], recalls - 1e-12)
        return super().curves(truth, expected, weights) | {
            "roc": [_CURVE_GRID, np.interp(_CURVE_GRID, false_rate, true_rate)],
            "precision_recall": [recalls, precision[::-1][first_reached]],
        }

    @override
    def outcome_in_words(self, truth: Truth) -> str:
        return f"{truth.sum():,.0f} ({truth.mean():.1%}) had the outcome"

    @override
    def case_counts(self, truth: Truth) -> dict[str, int]:
        return {"test_positives": int(truth.sum())}

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return {"boolean_value": truth[:, 0] == 1}

    @override
    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        return {"predicted_boolean_value": expected[:, 0] > _THRESHOLD} | super().columns(expected)

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        return f"a chance of {expected[0]:.1%}"
