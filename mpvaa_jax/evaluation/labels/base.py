"""What a kind of label must provide, and what it is given to work with."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from matplotlib.figure import Figure

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.config import Config
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.floors import FLOORS

Rows = Int[np.ndarray, " rows"]
"""Some of a task's cases, by their numbers."""
Score = dict[str, Any]
"""How one method did on one task. It is kept as JSON, so whoever reads it later finds lists in place of arrays.

- `metrics`: each metric's bootstrap replicates, by name. `Labels.merit` says which way is better.
- `groups`: the primary metric's replicates in each of `Trial.groups`.
- `probe`: what validation chose, in words.
- Anything else that the kind's own `figure` and `prediction_columns` need.
"""
_ERRORS = ("brier", "log_loss", "mae", "rmse")
_BEST_AT_ONE = ("calibration_slope", "observed_to_expected")


class Draw(NamedTuple):
    """The few labelled cases that one few-shot probe gets.

    Attributes:
        train: The training cases that it is fitted on, [train].
        validation: The validation cases that choose its settings, [validation].
    """

    train: Int[np.ndarray, " train"]
    validation: Int[np.ndarray, " validation"]


Draws = dict[int, list[Draw]]
"""The draws of each few-shot size."""


class Unsupported(Exception):
    """The cohort cannot support a task. The message says why."""


@dataclass(frozen=True, eq=False)
class Trial:
    """The conditions under which every method is scored on one task. Sharing them is what pairs the differences.

    Attributes:
        train: The cases that a probe is fitted on, [train].
        validation: The cases that choose among probes, [validation].
        test: The cases that are scored, [test].
        weights: How many times each test case counts in each bootstrap replicate, [test, replicates].
        groups: Which test cases are in each sex and age group that is large enough to report, each [test].
        draws: What the labels' `few_shot_draws` gave.
        draw_weights: How many times each draw counts in each bootstrap replicate, [draws, replicates].
    """

    train: Int[np.ndarray, " train"]
    validation: Int[np.ndarray, " validation"]
    test: Int[np.ndarray, " test"]
    weights: Float[np.ndarray, "test replicates"]
    groups: dict[str, Bool[np.ndarray, " test"]]
    draws: Draws
    draw_weights: Float[np.ndarray, "draws replicates"]


class Labels(abc.ABC):
    """The labels of all of a task's cases, and how methods are scored on them.

    A kind sets `primary_metric` and writes the abstract methods. The rest have defaults.
    """

    primary_metric: str
    """The metric that verdicts and groups are about. Higher must be better in it."""
    supports_boosting: ClassVar[bool] = False
    """Whether the floors `counts-gbm` and `summaries-gbm` apply."""
    metrics_note: str = ""
    """A sentence for the report, under the table of metrics."""
    figure_width: ClassVar[int | None] = 900
    """How many pixels wide the report shows `figure`. None lets it fill the page."""

    @abc.abstractmethod
    def identity(self) -> Shaped[np.ndarray, "..."]:
        """Tells these labels from others of the same cases, so that a kept score is not reused for those.

        Returns:
            An array of numbers or booleans that changes when the labels do.
        """

    @abc.abstractmethod
    def score_vectors(self, vectors: Vectors, trial: Trial, *, boosted: bool) -> Score:
        """Fits a probe on training cases, chooses it on validation cases, and scores it on test cases.

        Args:
            vectors: A method's vector for every case, dense or sparse, [cases, width].
            trial: The split, the bootstrap, the groups and the few-shot draws.
            boosted: Whether the probe is gradient boosting. It is never set without `supports_boosting`.

        Returns:
            The score.
        """

    @abc.abstractmethod
    def score_frequency(self, trial: Trial) -> Score:
        """Scores the `frequency` floor, which knows nothing about the patient.

        Args:
            trial: The split, the bootstrap, the groups and the few-shot draws.

        Returns:
            A score with the same metrics as `score_vectors` gives.
        """

    @abc.abstractmethod
    def score_history(self, trial: Trial) -> Score:
        """Scores the `history` floor, which repeats what the patient's own past says.

        Args:
            trial: The split, the bootstrap, the groups and the few-shot draws.

        Returns:
            A score with the same metrics as `score_vectors` gives.
        """

    def merit(self, metric: str, value: float) -> float:
        """Orders the values of a metric, so that the best floor can be picked.

        Args:
            metric: The metric's name.
            value: One method's value.

        Returns:
            A number that is higher for a better value.
        """
        if metric.startswith(_BEST_AT_ONE):
            return -abs(value - 1)
        return -value if metric.startswith(_ERRORS) else value

    def check_enough(self, rows: Rows, part: str, fewest: int) -> None:
        """Checks that one part of the split has enough cases.

        Args:
            rows: The part's cases, [rows].
            part: Its name, for the message.
            fewest: How many it needs.

        Raises:
            Unsupported: There are too few.
        """
        if len(rows) < fewest:
            raise Unsupported(f"{len(rows)} {part} cases; it needs {fewest}")

    def can_report_group(self, rows: Rows, fewest: int) -> bool:
        """Says whether a sex or age group has enough test cases for a result of its own.

        Args:
            rows: The group's test cases, [rows].
            fewest: How many it needs.

        Returns:
            Whether it has them.
        """
        return len(rows) >= fewest

    def few_shot_draws(self, train: Rows, validation: Int[np.ndarray, " validation"], config: Config) -> Draws:
        """Draws small sets of labelled cases, to show how a method does with few labels.

        Args:
            train: The cases to draw training cases from, [rows].
            validation: The cases to draw validation cases from, [validation].
            config: The settings, of which `eval.shots`, `eval.draws` and `split.seed` matter.

        Returns:
            The draws of each size that there are enough cases for. By default there are none.
        """
        return {}

    def case_counts(self, test: Rows) -> dict[str, int]:
        """Counts what metrics.json should say about the test cases, besides how many there are.

        Args:
            test: The test cases, [rows].

        Returns:
            The counts by name. By default there are none.
        """
        return {}

    def describe_cases(self, cases: dict[str, Any]) -> str:
        """Puts the number of test cases into words for the report.

        Args:
            cases: The task's entry under `cases` in metrics.json, which includes `case_counts`.

        Returns:
            A phrase with no full stop.
        """
        return f"{cases['test']:,} test cases"

    def prediction_columns(self, test: Rows, score: Score) -> dict[str, Shaped[np.ndarray, " rows"]]:
        """Lists the labels and the predictions of the test cases, for `predictions/<task>.parquet`.

        Args:
            test: The test cases, [rows].
            score: What `score_vectors` gave for the run's own vectors.

        Returns:
            The columns that follow the patient and the time, each [rows]. By default there are none, and no file.
        """
        return {}

    def figure(self, metrics: figures.Metrics, scores: dict[str, list[Score]]) -> Figure:
        """Draws the task's figure in the report.

        Args:
            metrics: The task's intervals, by method and metric.
            scores: Each method's scores, one for each seed.

        Returns:
            The figure. By default it has the primary metric of the run and the floors.
        """
        return figures.intervals(metrics, run_and_floors(metrics), [self.primary_metric])


def run_and_floors(metrics: figures.Metrics) -> list[str]:
    """Picks the methods that a task's own figure shows.

    Args:
        metrics: The task's intervals, by method and metric.

    Returns:
        "mpvaa", and the floors that were scored.
    """
    return [method for method in metrics if method == "mpvaa" or method in FLOORS]
