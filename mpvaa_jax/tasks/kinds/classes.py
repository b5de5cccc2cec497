"""Labels with a probability for each of several classes: one class for each case, or any number of them."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from typing_extensions import override

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.tasks.calibration import LEAST_SLOPE, calibration_slope, platt_line, spread
from mpvaa_jax.tasks.kinds.base import Calibration, Examples, Expected, FileKind, Scores, Truth
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.label_layout import INDICATOR_PREFIX
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, mean, ranking_quality, row_blocks
from mpvaa_jax.tasks.probes.boosting import boosted_probe
from mpvaa_jax.tasks.probes.linear import logistic_probe
from mpvaa_jax.tasks.probes.search import Probe, judge_by

_LEAST_PROBABILITY = 1e-15
_CONSTANT = Probe(lambda vectors: np.zeros((vectors.shape[0], 1)), "a constant")
"""The probe of a class that all or none of the training cases have."""


def _rarer_counts(truth: Truth) -> Float[np.ndarray, " columns"]:
    """Counts the cases that have each class, or that lack it if those are fewer."""
    return np.minimum(truth.sum(axis=0), (1 - truth).sum(axis=0))


def _by_class(measure: Callable[[np.ndarray, np.ndarray], np.ndarray], truth: Truth, expected: Expected) -> np.ndarray:
    """Measures each class against the rest, if some cases have it and some do not."""
    return np.array(
        [measure(truth[:, column] == 1, expected[:, column]) for column in np.flatnonzero(_rarer_counts(truth))]
    )


def _macro(replicates: Float[np.ndarray, "classes replicates"]) -> Replicates:
    """Averages a metric over the classes that each replicate has."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(replicates, axis=0)


@dataclass(frozen=True)
class _WithClasses(FileKind):
    """A kind whose probe has an output for each of some named classes."""

    classes: tuple[str, ...]

    primary_metric = "auroc"

    @classmethod
    @override
    def of(cls, classes: tuple[str, ...], training: Truth, config: EvalConfig) -> Self:
        return cls(classes)

    @property
    @override
    def prediction_names(self) -> list[str]:
        return [f"probability_{name}" for name in self.classes]

    @override
    def shortage(self, truth: Truth, fewest: int, part: str) -> str:
        if _rarer_counts(truth).max() >= fewest:
            return ""
        return f"{len(truth)} {part} cases; it needs {fewest} that have some class and {fewest} that do not"

    @override
    def primary(self, truth: Truth, expected: Expected, weights: Bootstrap) -> Replicates:
        if not _rarer_counts(truth).any():
            return np.full(weights.shape[1], np.nan)
        return _macro(_by_class(lambda has, chance: ranking_quality(has, chance, weights)[0], truth, expected))

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        precisions = _by_class(lambda has, chance: ranking_quality(has, chance, weights)[1], truth, expected)
        slopes = _by_class(lambda has, chance: calibration_slope(has, chance, weights), truth, expected)
        counts = _rarer_counts(truth)
        return super().metrics(truth, expected, weights) | {
            "auprc": _macro(precisions),
            "calibration_slope": np.average(slopes, 0, counts[counts > 0]),
        }

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        return f"a chance of {expected[output]:.1%} for {self.classes[output]}"

    @override
    def outcome_in_words(self, truth: Truth) -> str:
        commonest = Counter(dict(zip(self.classes, truth.sum(axis=0), strict=True))).most_common(3)
        return "the commonest classes were " + ", ".join(f"{name} ({count:,.0f})" for name, count in commonest)


@dataclass(frozen=True)
class Multiclass(_WithClasses):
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
            "f1": _macro(f1),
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


@dataclass(frozen=True)
class Multilabel(_WithClasses):
    """Any number of classes for each case. Each class has the probe and the calibration of a binary label."""

    name = "multilabel"
    metrics_note = (
        "AUROC and AUPRC are means over the classes, but for the pooled AUROC. A lower Brier score is better. "
        "The calibration slope is best at 1."
    )
    score_name = "log odds"

    @override
    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        return truth.sum(axis=1).astype(int)

    @override
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        probes = []
        for column, rarer in enumerate(_rarer_counts(train.truth)):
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
