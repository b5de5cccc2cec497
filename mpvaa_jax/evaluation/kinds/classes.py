"""What multiclass and multilabel labels share: a probability for each class."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from typing_extensions import override

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.evaluation.calibration import calibration_slope
from mpvaa_jax.evaluation.kinds.base import Expected, FileKind, Truth
from mpvaa_jax.evaluation.metrics import Bootstrap, Replicates, ranking_quality


def rarer_counts(truth: Truth) -> Float[np.ndarray, " columns"]:
    """Counts the cases that have each class, or that lack it if those are fewer."""
    return np.minimum(truth.sum(axis=0), (1 - truth).sum(axis=0))


def by_class(measure: Callable[[np.ndarray, np.ndarray], np.ndarray], truth: Truth, expected: Expected) -> np.ndarray:
    """Measures each class against the rest, if some cases have it and some do not.

    `measure` gives replicates, from which cases have a class and from their probabilities.
    """
    return np.array(
        [measure(truth[:, column] == 1, expected[:, column]) for column in np.flatnonzero(rarer_counts(truth))]
    )


def macro(replicates: Float[np.ndarray, "classes replicates"]) -> Replicates:
    """Averages a metric over the classes that each replicate has."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(replicates, axis=0)


@dataclass(frozen=True)
class WithClasses(FileKind):
    """A kind whose probe has an output for each class.

    Attributes:
        classes: The names of the classes.
    """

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
        if rarer_counts(truth).max() >= fewest:
            return ""
        return f"{len(truth)} {part} cases; it needs {fewest} that have some class and {fewest} that do not"

    @override
    def primary(self, truth: Truth, expected: Expected, weights: Bootstrap) -> Replicates:
        if not rarer_counts(truth).any():
            return np.full(weights.shape[1], np.nan)
        return macro(by_class(lambda has, chance: ranking_quality(has, chance, weights)[0], truth, expected))

    @override
    def metrics(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, np.ndarray]:
        precisions = by_class(lambda has, chance: ranking_quality(has, chance, weights)[1], truth, expected)
        slopes = by_class(lambda has, chance: calibration_slope(has, chance, weights), truth, expected)
        counts = rarer_counts(truth)
        return super().metrics(truth, expected, weights) | {
            "auprc": macro(precisions),
            "calibration_slope": np.average(slopes, 0, counts[counts > 0]),
        }

    @override
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        return f"a probability of {expected[output]:.1%} for {self.classes[output]}"
