"""Labels that are one of several classes."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from typing_extensions import override

from mpvaa_jax.evaluation.calibration import LEAST_SLOPE, spread
from mpvaa_jax.evaluation.kinds.base import Calibration, Examples, Expected, Scores, Truth
from mpvaa_jax.evaluation.kinds.classes import WithClasses, macro
from mpvaa_jax.evaluation.metrics import Bootstrap, mean
from mpvaa_jax.evaluation.probes.boosting import boosted_probe
from mpvaa_jax.evaluation.probes.logistic import logistic_probe
from mpvaa_jax.evaluation.probes.search import Probe, judge_by

_LEAST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Multiclass(WithClasses):
    """One class for each case. The probe is softmax regression, calibrated by a temperature and each class's offset."""

    name = "multiclass"
    metrics_note = (
        "AUROC, AUPRC and F1 are means over the classes, each against the rest. A lower Brier score or log loss is "
        "better. The calibration slope is best at 1."
    )
    score_name = "relative log odds"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth.argmax(axis=1)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        present = np.flatnonzero(train.truth.any(axis=0))

        def of_every_class(logits: np.ndarray) -> np.ndarray:
            """A class that training lacks gets the logit 0, and its probability from calibration."""
            scores = np.zeros((len(logits), len(self.classes)))
            scores[:, present] = logits if logits.ndim == 2 else np.outer(logits, [-0.5, 0.5])
            return scores

        def auroc(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return self.primary(validation.truth, self.expected(of_every_class(logits)), weights)

        fit_probe = boosted_probe if boosted else logistic_probe
        probe = fit_probe(train.vectors, train.truth.argmax(axis=1), judge_by(auroc, validation.vectors))
        return dataclasses.replace(probe, predict=lambda vectors: of_every_class(probe.predict(vectors)))

    @override
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        scale = spread(scores)
        centred = (scores - scores.mean(axis=0)) / scale
        # As in Platt's calibration, about one case of each class is shared among all the classes.
        doubt = truth @ (1 / (truth.sum(axis=0) + 2))
        targets = truth * (1 - doubt[:, None]) + (1 - truth) * doubt[:, None] / (len(self.classes) - 1)

        def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
            log_chances = log_softmax(line[0] * centred + line[1:], axis=1)
            errors = (np.exp(log_chances) - targets) / len(truth)
            return -(targets * log_chances).sum() / len(truth), np.append((errors * centred).sum(), errors.sum(axis=0))

        bounds = [(LEAST_SLOPE, None)] + [(None, None)] * len(self.classes)
        line = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-12).x
        slope = np.full(len(self.classes), line[0] / scale)
        return Calibration(self, slope, line[1:] - slope * scores.mean(axis=0))

    @override
    def expected(self, scores: Scores) -> Expected:
        return softmax(scores, axis=1)

    @override
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        return optax.softmax_cross_entropy(scores, targets)

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        called = np.eye(len(self.classes))[expected.argmax(axis=1)]
        with np.errstate(invalid="ignore"):
            f1 = 2 * ((called * truth).T @ weights) / ((called + truth).T @ weights)
        return super().metrics(truth, expected, weights) | {
            "accuracy": mean((called * truth).sum(axis=1), weights),
            "f1": macro(f1),
            "brier": mean(((expected - truth) ** 2).sum(axis=1), weights),
            "log_loss": mean(-np.log((expected * truth).sum(axis=1).clip(_LEAST_PROBABILITY)), weights),
        }

    @override
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        return {"categorical_value": np.array(self.classes, object)[truth.argmax(axis=1)]}

    @override
    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        likeliest = np.array(self.classes, object)[expected.argmax(axis=1)]
        return {"predicted_categorical_value": likeliest} | super().columns(expected)

    @override
    def contrast(self, output: int) -> Float[np.ndarray, " outputs"]:
        return np.where(np.arange(len(self.classes)) == output, 1, -1 / (len(self.classes) - 1))
