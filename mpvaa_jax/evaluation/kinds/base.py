"""What a kind of label must provide: its probe, its calibration, its loss and its metrics."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.config import EvalConfig
from mpvaa_jax.evaluation.metrics import Replicates, Weights
from mpvaa_jax.evaluation.probes.search import Judge, Probe

Truth = Float[np.ndarray, "cases columns"]
"""The cases' labels, as `LabelTable.truth` lays them out."""
Scores = Float[np.ndarray, "cases outputs"]
"""What a probe gives: log odds, logits, an amount or a log hazard ratio."""
Expected = Float[np.ndarray, "cases predictions"]
"""What users get: probabilities or amounts, in the order of `Kind.prediction_names`."""

_CURVE_POINTS = 10
_FEWEST_FOR_A_POINT = 10
_MOST_CURVES = 8


class Examples(NamedTuple):
    """Some cases to fit on or to judge by.

    Attributes:
        vectors: Their vectors, dense or sparse, [cases, width].
        truth: Their labels, [cases, columns].
    """

    vectors: Vectors
    truth: Float[np.ndarray, "cases columns"]


class Calibration(NamedTuple):
    """A line for each of a probe's outputs, which makes its scores mean what they say.

    Attributes:
        kind: The kind, with whatever else it learned from the same cases.
        slope: What each output is multiplied by, [outputs].
        offset: What is then added, [outputs].
    """

    kind: "Kind"
    slope: Float[np.ndarray, " outputs"]
    offset: Float[np.ndarray, " outputs"]

    def expected(self, scores: Scores) -> Expected:
        """Turns a probe's scores into predictions.

        Args:
            scores: The scores, [cases, outputs].

        Returns:
            The predictions, [cases, predictions].
        """
        return self.kind.expected(scores * self.slope + self.offset)


@dataclass(frozen=True)
class Kind(abc.ABC):
    """A kind of label. It holds no cases, and a predictor stores its fields as JSON."""

    name: ClassVar[str]
    primary_metric: ClassVar[str]
    """The metric that probes are chosen by, and verdicts are about. Higher is better in it."""
    metrics_note: ClassVar[str]
    """What the metrics are, in sentences for a report."""
    score_name: ClassVar[str]
    """What a calibrated score is, in words."""

    @classmethod
    def of(cls, classes: tuple[str, ...], training: Truth, config: EvalConfig) -> Self:
        """Makes the kind for some labels.

        Args:
            classes: The names of their classes, if they have any.
            training: The labels of the training cases, [cases, columns].
            config: The `eval.*` settings.

        Returns:
            The kind.
        """
        return cls()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes, if it has any. A probe then has an output for each, and otherwise one."""
        return getattr(self, "classes", ())

    @property
    @abc.abstractmethod
    def prediction_names(self) -> list[str]:
        """A name for each column of `expected`. With `predicted_` before it, it names a column of predictions."""

    @abc.abstractmethod
    def shortage(self, truth: Truth, fewest: int) -> str:
        """Says whether some cases are too few to fit or to measure anything.

        Args:
            truth: Their labels, [cases, columns].
            fewest: How many are needed of whatever is scarcest.

        Returns:
            What there is and what is needed, with {part} in place of the cases' part of the split, or "".
        """

    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        """Groups the cases that a split should share out evenly.

        Args:
            truth: Their labels, [cases, columns].

        Returns:
            A number for each case, [cases]. By default all have the same.
        """
        return np.zeros(len(truth), int)

    @abc.abstractmethod
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        """Fits a probe.

        Args:
            train: The cases to fit on.
            validation: The cases that choose its settings.
            boosted: Whether it is gradient boosting. Otherwise it is linear.

        Returns:
            A probe that predicts `Scores`.
        """

    @abc.abstractmethod
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        """Fits the map from a probe's scores to predictions.

        Args:
            scores: The scores of cases that the probe was not fitted on, [cases, outputs].
            truth: Their labels, [cases, columns].

        Returns:
            The map.
        """

    @abc.abstractmethod
    def expected(self, scores: Scores) -> Expected:
        """Turns calibrated scores into predictions.

        Args:
            scores: The scores, [cases, outputs].

        Returns:
            The predictions, [cases, predictions].
        """

    def average(self, truth: Truth) -> Float[np.ndarray, " predictions"]:
        """Computes the base rate, which is the best prediction for a case of which nothing is known.

        Args:
            truth: Some cases' labels, [cases, columns].

        Returns:
            The prediction, [predictions]. By default it is the labels' mean.
        """
        return truth.mean(axis=0)

    def loss_targets(self, truth: Truth, scores: Scores) -> Float[np.ndarray, "cases targets"]:
        """Prepares what `losses` compares scores with.

        Args:
            truth: The cases' labels, [cases, columns].
            scores: Their calibrated scores so far, [cases, outputs].

        Returns:
            The targets, [cases, targets]. By default they are the labels.
        """
        return truth

    @abc.abstractmethod
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        """Computes each case's loss, for fine-tuning. It is pure.

        Args:
            scores: The calibrated scores, [cases, outputs].
            targets: What `loss_targets` gave, [cases, targets].

        Returns:
            The losses, [cases].
        """

    @abc.abstractmethod
    def primary(self, truth: Truth, expected: Expected, weights: Weights) -> Replicates:
        """Computes `primary_metric`.

        Args:
            truth: The cases' labels, [cases, columns].
            expected: Their predictions, [cases, predictions].
            weights: The bootstrap, [cases, replicates].

        Returns:
            Its replicates.
        """

    @abc.abstractmethod
    def other_metrics(self, truth: Truth, expected: Expected, weights: Weights) -> dict[str, np.ndarray]:
        """Computes the other metrics.

        Args:
            truth: The cases' labels, [cases, columns].
            expected: Their predictions, [cases, predictions].
            weights: The bootstrap, [cases, replicates].

        Returns:
            Each one's replicates. Which there are depends on `truth` alone.
        """

    def metrics(self, truth: Truth, expected: Expected, weights: Weights) -> dict[str, np.ndarray]:
        """Computes every metric.

        Args:
            truth: The cases' labels, [cases, columns].
            expected: Their predictions, [cases, predictions].
            weights: The bootstrap, [cases, replicates].

        Returns:
            Each one's replicates, the primary one first.
        """
        primary = {self.primary_metric: self.primary(truth, expected, weights)}
        return primary | self.other_metrics(truth, expected, weights)

    @abc.abstractmethod
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        """Writes labels as a label file would have them.

        Args:
            truth: The labels, [cases, columns].

        Returns:
            The columns by name, each [cases].
        """

    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        """Writes predictions as users get them.

        Args:
            expected: The predictions, [cases, predictions].

        Returns:
            The columns by name, each [cases].
        """
        names = [f"predicted_{name}" for name in self.prediction_names]
        return dict(zip(names, expected.astype(np.float32).T, strict=True))

    @abc.abstractmethod
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        """Puts one prediction into words.

        Args:
            expected: The prediction, [predictions].
            output: The probe's output that it should speak of.

        Returns:
            A phrase such as "a probability of 12.0%".
        """

    def contrast(self, output: int) -> Float[np.ndarray, " outputs"]:
        """Says which sum of the scores stands for one output, to be explained.

        Args:
            output: The output's number.

        Returns:
            Each output's weight, [outputs]. By default the output stands for itself.
        """
        return np.eye(len(self.class_names) or 1)[output]

    @property
    def observable(self) -> range:
        """The columns of `expected` that `average` estimates from labels. By default that is all of them."""
        return range(len(self.prediction_names))

    def calibration_curves(self, truth: Truth, expected: Expected) -> dict[str, list[list[float]]]:
        """Compares predictions with what happened, in each tenth of the cases.

        Args:
            truth: The cases' labels, [cases, columns].
            expected: Their predictions, [cases, predictions].

        Returns:
            The mean predictions and the observed values, by name, for up to 8 predictions.
        """
        points = int(np.clip(len(truth) // _FEWEST_FOR_A_POINT, 1, _CURVE_POINTS))
        curves = {}
        for column in sorted(self.observable, key=lambda column: -expected[:, column].mean())[:_MOST_CURVES]:
            groups = np.array_split(np.argsort(expected[:, column], kind="stable"), points)
            predicted = [float(expected[group, column].mean()) for group in groups]
            observed = [float(self.average(truth[group])[column]) for group in groups]
            curves[self.prediction_names[column].removeprefix("probability_")] = [predicted, observed]
        return curves


def judge_by(quality: Callable[[Any, Weights], Replicates], validation: Examples) -> Judge:
    """Makes the judge of a search among probes.

    Args:
        quality: Measures a probe's scores of the validation cases under some weights.
        validation: Those cases.

    Returns:
        The judge. Where the cases cannot tell, every probe is as good as any other.
    """
    once_each = np.ones((len(validation.truth), 1), np.float32)
    return lambda probe: float(np.nan_to_num(quality(probe.predict(validation.vectors), once_each)[0]))


def as_column(probe: Probe) -> Probe:
    """Makes a probe that gives one number a case give `Scores`.

    Args:
        probe: The probe.

    Returns:
        The same probe, with one output.
    """
    return dataclasses.replace(probe, predict=lambda vectors: probe.predict(vectors).astype(float)[:, None])
