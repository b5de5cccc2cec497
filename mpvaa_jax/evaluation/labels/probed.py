"""Labels of any `Kind`, which supplies the probes and the metrics."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Shaped
from matplotlib.figure import Figure
from typing_extensions import override

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.kinds.base import Examples, Kind
from mpvaa_jax.evaluation.labels.base import Labels, Rows, Score, Trial, Unsupported, run_and_floors


@dataclass(eq=False)
class ProbedLabels(Labels):
    """A label for each case. Every method's probe is calibrated on the validation cases.

    Attributes:
        kind: The kind of label.
        truth: The labels, [cases, columns].
        history: One number about each patient's own past, which the `history` floor fits its probe on, [cases].
    """

    kind: Kind
    truth: Float[np.ndarray, "cases columns"]
    history: Float[np.ndarray, " cases"]

    supports_boosting = True

    def __post_init__(self) -> None:
        self.primary_metric = self.kind.primary_metric
        self.metrics_note = self.kind.metrics_note

    @override
    def identity(self) -> Shaped[np.ndarray, "..."]:
        return np.frombuffer(repr(self.kind).encode() + self.truth.tobytes(), np.uint8)

    @override
    def check_enough(self, rows: Rows, part: str, fewest: int) -> None:
        shortage = self.kind.shortage(self.truth[rows], fewest)
        if shortage:
            raise Unsupported(shortage.format(part=part))

    @override
    def can_report_group(self, rows: Rows, fewest: int) -> bool:
        return not self.kind.shortage(self.truth[rows], fewest)

    @override
    def score_vectors(self, vectors: Vectors, trial: Trial, *, boosted: bool) -> Score:
        train = Examples(vectors[trial.train], self.truth[trial.train])
        validation = Examples(vectors[trial.validation], self.truth[trial.validation])
        probe = self.kind.fit(train, validation, boosted=boosted)
        calibration = self.kind.calibrate(probe.predict(validation.vectors), validation.truth)
        return self._score(calibration.expected(probe.predict(vectors[trial.test])), trial, probe.choice)

    @override
    def score_frequency(self, trial: Trial) -> Score:
        """Every case gets the base rate of the training cases."""
        base_rate = self.kind.average(self.truth[trial.train])
        return self._score(np.tile(base_rate, (len(trial.test), 1)), trial, choice="none")

    @override
    def score_history(self, trial: Trial) -> Score:
        return self.score_vectors(self.history[:, None].astype(np.float32), trial, boosted=False)

    def _score(self, expected: Float[np.ndarray, "test predictions"], trial: Trial, choice: str) -> Score:
        truth = self.truth[trial.test]
        groups = {}
        # A replicate may draw nobody from a group.
        with np.errstate(invalid="ignore"):
            for group, members in trial.groups.items():
                groups[group] = self.kind.primary(truth[members], expected[members], trial.weights[members])
        return {
            "metrics": self.kind.metrics(truth, expected, trial.weights),
            "groups": groups,
            "probe": choice,
            "expected": expected,
            "curves": self.kind.calibration_curves(truth, expected),
        }

    @override
    def prediction_columns(self, test: Rows, score: Score) -> dict[str, Shaped[np.ndarray, " rows"]]:
        return self.kind.truth_columns(self.truth[test]) | self.kind.columns(np.array(score["expected"]))

    @override
    def figure(self, metrics: figures.Metrics, scores: dict[str, list[Score]]) -> Figure:
        """It has the primary metric of the run and the floors, and the run's calibration."""
        figure, (primary, calibration) = figures.panels(2, width=4.5)
        figures.draw_intervals(primary, metrics, run_and_floors(metrics), self.primary_metric)
        figures.draw_calibration(calibration, scores["mpvaa"][0]["curves"])
        return figure
