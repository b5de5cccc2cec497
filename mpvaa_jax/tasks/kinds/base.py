"""What a kind of label must provide.

A `Kind` is all that evaluation needs. A `FileKind` is one that a label file may hold, and a predictor may predict.
"""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int
from typing_extensions import override

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.tasks.curves import Outcomes, curves_of
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates
from mpvaa_jax.tasks.probes.search import Probe, Vectors

Truth = Float[np.ndarray, "cases columns"]
"""The cases' labels, as `LabelTable.truth` lays them out."""
Scores = Float[np.ndarray, "cases outputs"]
"""What a probe gives: log odds, logits, an amount or a log hazard ratio."""
Expected = Float[np.ndarray, "cases predictions"]
"""What users get: probabilities or amounts, in the order of `FileKind.prediction_names`."""

_MOST_CURVES = 8
_METRIC_WORDS = {
    "auroc": "AUROC",
    "standardised_auroc": "standardised AUROC",
    "micro_auroc": "pooled AUROC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "c_index": "C-index",
    "f1": "F1",
    "r2": "R²",
    "mae": "mean absolute error",
    "rmse": "root mean square error",
    "spearman": "rank correlation",
    "ndcg": "NDCG",
    "observed_to_expected": "observed over expected",
}


class Examples(NamedTuple):
    """Some cases to fit on, to judge by or to predict.

    Attributes:
        vectors: Their vectors, dense or sparse, [cases, width].
        truth: Their labels, as the kind lays them out.
    """

    vectors: Vectors
    truth: Any


class Split(NamedTuple):
    """A task's cases, by their part of the split.

    Attributes:
        train: The cases that a probe is fitted on.
        validation: The cases that choose among probes, and calibrate the chosen one.
        test: The cases that are predicted.
    """

    train: Examples
    validation: Examples
    test: Examples


class Predicted(NamedTuple):
    """What one method says of the test cases.

    Attributes:
        expected: The predictions, with a row for each case.
        probe: What validation chose, in words.
    """

    expected: np.ndarray
    probe: str = "none"


@dataclass(frozen=True)
class Kind(abc.ABC):
    """A kind of label: how it is predicted, and how predictions are measured. It holds no cases.

    Its methods take the cases' labels as `truth`, which is anything that a mask or an array of rows selects from.
    """

    primary_metric: ClassVar[str]
    """The metric that probes are chosen by, and verdicts are about. Higher is better in it."""
    metrics_note: ClassVar[str] = ""
    """What the metrics are, in sentences for a report."""
    supports_boosting: ClassVar[bool] = False
    """Whether the floors `counts-gbm` and `summaries-gbm` apply."""

    @abc.abstractmethod
    def shortage(self, truth: Any, fewest: int, part: str) -> str:
        """Says what a `part` has and needs, if it has under `fewest` of whatever is scarcest, and otherwise nothing."""

    @abc.abstractmethod
    def predict(self, split: Split, *, boosted: bool) -> Predicted:
        """Fits a probe and predicts the test cases. `boosted` is never set without `supports_boosting`."""

    @abc.abstractmethod
    def frequency_floor(self, split: Split) -> Predicted:
        """Predicts the test cases from the training cases' labels alone."""

    @abc.abstractmethod
    def history_floor(self, split: Split) -> Predicted:
        """Predicts the test cases from what each patient's own past says, which is `Task.history`."""

    @abc.abstractmethod
    def primary(self, truth: Any, expected: np.ndarray, weights: Bootstrap) -> Replicates:
        """Computes `primary_metric`."""

    def metrics(self, truth: Any, expected: np.ndarray, weights: Bootstrap) -> dict[str, np.ndarray]:
        """Computes every metric's replicates. Which there are depends on `truth` alone."""
        return {self.primary_metric: self.primary(truth, expected, weights)}

    @property
    def figure_metrics(self) -> tuple[str, ...]:
        """The metrics that the report draws. By default that is the primary one."""
        return (self.primary_metric,)

    def metric_in_words(self, metric: str) -> str:
        """Names a metric for a report."""
        name, _, count = metric.partition("@")
        words = _METRIC_WORDS.get(name, name.replace("_", " "))
        if not count:
            return words
        return f"{words} with {count} of each class" if name.endswith("auroc") else f"{words} of the top {count}"

    def outcome_in_words(self, truth: Any) -> str:
        """Says what some cases' labels are like, as a phrase such as "12 (4.0%) had the outcome", or nothing."""
        return ""

    def curves(self, truth: Any, expected: np.ndarray, weights: Bootstrap) -> dict[str, Any]:
        """Gives any of `roc`, `precision_recall`, and `predictions`, which has the `Curves` of each by its title."""
        return {}

    def case_counts(self, truth: Any) -> dict[str, int]:
        """Counts what metrics.json should say about the test cases, besides how many there are.

        By default there are none.
        """
        return {}

    def prediction_table(self, truth: Any, expected: np.ndarray) -> dict[str, np.ndarray]:
        """Lists labels beside their predictions, for `predictions/<task>.parquet`.

        By default there are none, and no file is written.
        """
        return {}


class Calibration(NamedTuple):
    """A line for each of a probe's outputs, which makes its scores mean what they say.

    Attributes:
        kind: The kind, with whatever else it learned from the same cases.
        slope: What each output is multiplied by, [outputs].
        offset: What is then added, [outputs].
    """

    kind: "FileKind"
    slope: Float[np.ndarray, " outputs"]
    offset: Float[np.ndarray, " outputs"]

    def expected(self, scores: Scores) -> Expected:
        """Turns a probe's scores into predictions."""
        return self.kind.expected(scores * self.slope + self.offset)


@dataclass(frozen=True)
class FileKind(Kind):
    """A kind of label that a file may hold, whose probe is calibrated. A predictor stores its fields as JSON."""

    supports_boosting = True
    name: ClassVar[str]
    """What `eval.label_kind` calls it."""
    score_name: ClassVar[str]
    """What a calibrated score is, in words."""
    gives_chances: ClassVar[bool] = True
    """Whether its predictions are probabilities."""

    @classmethod
    def of(cls, classes: tuple[str, ...], training: Truth, config: EvalConfig) -> Self:
        """Makes the kind, given the names of any classes, the training cases' labels and the settings."""
        return cls()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes, if it has any. A probe then has an output for each, and otherwise one."""
        return getattr(self, "classes", ())

    @property
    @abc.abstractmethod
    def prediction_names(self) -> list[str]:
        """A name for each column of `expected`. With `predicted_` before it, it names a column of predictions."""

    def strata(self, truth: Truth) -> Int[np.ndarray, " cases"]:
        """Groups the cases that a split should share out evenly. By default all have the same."""
        return np.zeros(len(truth), int)

    @abc.abstractmethod
    def fit(self, train: Examples, validation: Examples, *, boosted: bool) -> Probe:
        """Fits a probe that predicts `Scores`: gradient boosting, or else a linear one."""

    @abc.abstractmethod
    def calibrate(self, scores: Scores, truth: Truth) -> Calibration:
        """Fits the map from a probe's scores to predictions, on cases that the probe was not fitted on."""

    @abc.abstractmethod
    def expected(self, scores: Scores) -> Expected:
        """Turns calibrated scores into predictions."""

    def average(self, truth: Truth) -> Float[np.ndarray, " predictions"]:
        """Computes the base rate, which is the best prediction for a case of which nothing is known.

        By default it is the labels' mean.
        """
        return truth.mean(axis=0)

    def loss_targets(self, truth: Truth, scores: Scores) -> Float[np.ndarray, "cases targets"]:
        """Prepares what `losses` compares scores with. By default they are the labels."""
        return truth

    @abc.abstractmethod
    def losses(
        self, scores: Float[Array, "cases outputs"], targets: Float[Array, "cases targets"]
    ) -> Float[Array, " cases"]:
        """Computes each case's loss, for fine-tuning. It is pure."""

    @override
    def predict(self, split: Split, *, boosted: bool) -> Predicted:
        return self._calibrated(self.fit(split.train, split.validation, boosted=boosted), split)

    def _calibrated(self, probe: Probe, split: Split) -> Predicted:
        calibration = self.calibrate(probe.predict(split.validation.vectors), split.validation.truth)
        return Predicted(calibration.expected(probe.predict(split.test.vectors)), probe.choice)

    @override
    def frequency_floor(self, split: Split) -> Predicted:
        """Every case gets the base rate of the training cases."""
        return Predicted(np.tile(self.average(split.train.truth), (len(split.test.truth), 1)))

    @override
    def history_floor(self, split: Split) -> Predicted:
        """The usual probe is fitted on log(1 + x) of the history."""
        logged = [Examples(np.log1p(history)[:, None].astype(np.float32), truth) for history, truth in split]
        return self.predict(Split(*logged), boosted=False)

    @override
    def curves(self, truth: Truth, expected: Expected, weights: Bootstrap) -> dict[str, Any]:
        """Only the highest few predictions are drawn, in their own order."""
        columns = sorted(sorted(self.observable, key=lambda column: -expected[:, column].mean())[:_MOST_CURVES])
        curves = (
            curves_of(expected[:, column], self.outcomes(truth, column), weights, is_chance=self.gives_chances)
            for column in columns
        )
        return {"predictions": dict(zip(map(self.title_of, columns), curves, strict=True))}

    @override
    def prediction_table(self, truth: Truth, expected: Expected) -> dict[str, np.ndarray]:
        return self.truth_columns(truth) | self.columns(expected)

    @abc.abstractmethod
    def truth_columns(self, truth: Truth) -> dict[str, np.ndarray]:
        """Writes labels as a label file would have them."""

    def columns(self, expected: Expected) -> dict[str, np.ndarray]:
        """Writes predictions as users get them."""
        names = [f"predicted_{name}" for name in self.prediction_names]
        return dict(zip(names, expected.astype(np.float32).T, strict=True))

    @abc.abstractmethod
    def in_words(self, expected: Float[np.ndarray, " predictions"], output: int) -> str:
        """Puts one prediction into a phrase such as "a chance of 12.0%", about one of the probe's outputs."""

    def contrast(self, output: int) -> Float[np.ndarray, " outputs"]:
        """Says which sum of the scores stands for one output, to be explained.

        By default the output stands for itself.
        """
        return np.eye(len(self.class_names) or 1)[output]

    @property
    def observable(self) -> range:
        """The columns of `expected` that `average` estimates from labels. By default that is all of them."""
        return range(len(self.prediction_names))

    def outcomes(self, truth: Truth, column: int) -> Outcomes:
        """Gives what one of the `observable` columns predicts. By default it is the same column of the labels."""
        return Outcomes.untimed(truth[:, column])

    def title_of(self, column: int) -> str:
        """Names one of the `observable` columns for a reader."""
        return self.class_names[column] if self.class_names else "the chance" if self.gives_chances else "the value"
