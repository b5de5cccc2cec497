"""Labels that are true or false, such as heart failure at the next visit."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve
from threadpoolctl import ThreadpoolController
from typing_extensions import override

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.config import Config
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.calibration import probability_metrics
from mpvaa_jax.evaluation.kinds.base import Examples
from mpvaa_jax.evaluation.kinds.binary import Binary
from mpvaa_jax.evaluation.labels.base import Draw, Draws, Labels, Rows, Score, Trial, Unsupported
from mpvaa_jax.evaluation.metrics import Replicates, auroc_over_draws, best_threshold, mean, ranking_quality
from mpvaa_jax.evaluation.probes.few_shot import few_shot_weights
from mpvaa_jax.evaluation.probes.search import Probe

_CURVE_GRID = np.linspace(0, 1, 101)
"""The false positive rates and the recalls at which curves are kept."""
_FEWEST_CASES_FOR_THREADS = 30_000
"""Threads slow a smaller fit down."""
_thread_pools = functools.cache(ThreadpoolController)


class _FewShot(NamedTuple):
    """The mean AUROC of one size of draw: with the scaling that validation prefers, and with standardised vectors."""

    auroc: Replicates
    standardised: Replicates


def _few_shot_metrics(by_size: dict[int, _FewShot]) -> dict[str, np.ndarray]:
    aurocs = {f"auroc@{shots}": result.auroc for shots, result in by_size.items()}
    return aurocs | {f"standardised_auroc@{shots}": result.standardised for shots, result in by_size.items()}


@dataclass(frozen=True, eq=False)
class BinaryLabels(Labels):
    """One yes or no for each case. The probe is logistic regression, and it is also scored with few labels.

    Attributes:
        truth: Which cases are positive, [cases].
        history: What the patient's own past says, higher where a positive is more likely, [cases].
    """

    truth: Bool[np.ndarray, " cases"]
    history: Float[np.ndarray, " cases"]

    primary_metric = "auroc"
    supports_boosting = True
    metrics_note = (
        f"{Binary.metrics_note} "
        "auroc@N is with N training cases of each class, and N more of each to choose the probe, averaged over draws. "
        "standardised_auroc@N is the same, with every column standardised."
    )
    figure_width = None

    @override
    def identity(self) -> Bool[np.ndarray, " cases"]:
        return self.truth

    def _class_sizes(self, rows: Rows) -> tuple[int, int]:
        """Counts the positive cases and the negative ones."""
        positives = int(self.truth[rows].sum())
        return positives, len(rows) - positives

    @override
    def check_enough(self, rows: Rows, part: str, fewest: int) -> None:
        positives, negatives = self._class_sizes(rows)
        if min(positives, negatives) < fewest:
            raise Unsupported(f"{positives} positive and {negatives} negative {part} cases; it needs {fewest} of each")

    @override
    def can_report_group(self, rows: Rows, fewest: int) -> bool:
        return min(self._class_sizes(rows)) >= fewest

    @override
    def few_shot_draws(self, train: Rows, validation: Int[np.ndarray, " validation"], config: Config) -> Draws:
        """A draw of size N has N training cases of each class, and N validation cases of each or all there are."""

        def of_each_class(rows: Rows, shots: int, rng: np.random.Generator) -> np.ndarray:
            classes = (rows[self.truth[rows]], rows[~self.truth[rows]])
            return np.concatenate([rng.choice(cases, min(shots, len(cases)), replace=False) for cases in classes])

        def draw(shots: int, number: int) -> Draw:
            rng = np.random.default_rng([config.split.seed, shots, number])
            return Draw(of_each_class(train, shots, rng), of_each_class(validation, shots, rng))

        draws = {}
        for shots in config.eval.shots:
            if shots <= min(self._class_sizes(train)):
                draws[shots] = [draw(shots, number) for number in range(config.eval.draws)]
        return draws

    @override
    def score_vectors(self, vectors: Vectors, trial: Trial, *, boosted: bool) -> Score:
        test_vectors = vectors[trial.test]
        test_truth = self.truth[trial.test]
        threads = 1 if len(trial.train) < _FEWEST_CASES_FOR_THREADS else None
        with _thread_pools().limit(limits=threads):
            probe = self._fit(vectors, Draw(trial.train, trial.validation), boosted=boosted)
        log_odds = probe.predict(test_vectors)
        score = self._score(probe.predict(vectors[trial.validation]), log_odds, trial, probe.choice)
        score["curves"]["calibration"] = _calibration_curve(test_truth, score["probability"])

        score_draws = self._boost_draws if boosted else self._regress_draws
        with _thread_pools().limit(limits=1):
            by_size = {shots: score_draws(vectors, draws, trial) for shots, draws in trial.draws.items()}
        score["metrics"] |= _few_shot_metrics(by_size)
        return score

    def _fit(self, vectors: Vectors, cases: Draw, *, boosted: bool) -> Probe:
        """Fits probes on the training cases, and picks the one with the best AUROC on the validation cases."""
        train, validation = (Examples(vectors[rows], self.truth[rows, None].astype(float)) for rows in cases)
        probe = Binary().fit(train, validation, boosted=boosted)
        return Probe(lambda others: probe.predict(others)[:, 0], probe.choice)

    def _regress_draws(self, vectors: Vectors, draws: list[Draw], trial: Trial) -> _FewShot:
        weights = [
            few_shot_weights(vectors[train], self.truth[train], vectors[validation], self.truth[validation])
            for train, validation in draws
        ]
        best, standardised = np.transpose(weights, (2, 1, 0))
        test_vectors = vectors[trial.test]
        return _FewShot(
            self._mean_auroc(test_vectors @ best, trial), self._mean_auroc(test_vectors @ standardised, trial)
        )

    def _boost_draws(self, vectors: Vectors, draws: list[Draw], trial: Trial) -> _FewShot:
        test_vectors = vectors[trial.test]
        scores = [self._fit(vectors, draw, boosted=True).predict(test_vectors) for draw in draws]
        auroc = self._mean_auroc(np.column_stack(scores), trial)
        # Trees split a column in the same places whatever its scale.
        return _FewShot(auroc, standardised=auroc)

    def _mean_auroc(self, test_scores: Float[np.ndarray, "test draws"], trial: Trial) -> Replicates:
        return auroc_over_draws(self.truth[trial.test], test_scores, trial.weights, trial.draw_weights)

    @override
    def score_frequency(self, trial: Trial) -> Score:
        """Every case gets the same score."""
        return self._score_unfitted(np.zeros_like(self.history), trial)

    @override
    def score_history(self, trial: Trial) -> Score:
        return self._score_unfitted(self.history, trial)

    def _score_unfitted(self, scores: Float[np.ndarray, " cases"], trial: Trial) -> Score:
        score = self._score(scores[trial.validation], scores[trial.test], trial, choice="none")
        # What learns from no labels does as well with few.
        auroc = score["metrics"]["auroc"]
        score["metrics"] |= _few_shot_metrics(dict.fromkeys(trial.draws, _FewShot(auroc, standardised=auroc)))
        return score

    def _score(
        self,
        validation_scores: Float[np.ndarray, " validation"],
        test_scores: Float[np.ndarray, " test"],
        trial: Trial,
        choice: str,
    ) -> Score:
        """Measures the test scores, at the threshold that is best on the validation scores."""
        truth = self.truth[trial.test]
        auroc, auprc = ranking_quality(truth, test_scores, trial.weights)
        threshold = best_threshold(self.truth[trial.validation], validation_scores)
        called_positive = test_scores > threshold
        accuracy = mean(called_positive == truth, trial.weights)
        group_aurocs = {}
        for group, members in trial.groups.items():
            group_aurocs[group], _ = ranking_quality(truth[members], test_scores[members], trial.weights[members])
        probability = self._calibrated(validation_scores, test_scores, trial)
        calibration = probability_metrics(truth, probability, trial.weights)
        return {
            "metrics": {"auroc": auroc, "auprc": auprc, "accuracy": accuracy} | calibration,
            "probability": probability,
            "called": called_positive.astype(int),
            "groups": group_aurocs,
            "probe": choice,
            "curves": {
                "roc": _roc_curve(truth, test_scores),
                "precision_recall": _precision_recall_curve(truth, test_scores),
            },
        }

    def _calibrated(
        self, validation_scores: Float[np.ndarray, " validation"], test_scores: Float[np.ndarray, " test"], trial: Trial
    ) -> Float[np.ndarray, " test"]:
        """Turns the test scores into probabilities, as a predictor would."""
        truth = self.truth[trial.validation, None].astype(float)
        return Binary().calibrate(validation_scores[:, None], truth).expected(test_scores[:, None])[:, 0]

    @override
    def case_counts(self, test: Rows) -> dict[str, int]:
        positives, _ = self._class_sizes(test)
        return {"test_positives": positives}

    @override
    def describe_cases(self, cases: dict[str, Any]) -> str:
        return f"{cases['test']:,} test cases, {cases['test_positives']:,} of them positive"

    @override
    def prediction_columns(self, test: Rows, score: Score) -> dict[str, Shaped[np.ndarray, " rows"]]:
        return {
            "boolean_value": self.truth[test],
            "predicted_boolean_value": np.array(score["called"], bool),
            "predicted_boolean_probability": np.array(score["probability"], np.float32),
        }

    @override
    def figure(self, metrics: figures.Metrics, scores: dict[str, list[Score]]) -> Figure:
        """It has the ROC, precision-recall, calibration and few-shot curves of the run and the floors."""
        figure, (roc, precision, calibration, few_shot) = figures.panels(4, height=3.4)
        for method, colour in figures.COLOURS.items():
            first_seed = scores[method][0]
            curves = first_seed["curves"]
            roc.plot(*curves["roc"], color=colour, label=method)
            precision.plot(*curves["precision_recall"], color=colour)
            if "calibration" in curves:
                calibration.plot(*curves["calibration"], "o-", color=colour, markersize=3)
        calibration.axline((0, 0), slope=1, color=figures.PALE_GREY, linestyle=":")
        roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
        figure.legend(loc="outside upper center", ncols=len(figures.COLOURS))
        precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(0, 1.02))
        calibration.set(title="Calibration", xlabel="predicted", ylabel="observed")
        _draw_few_shot(few_shot, metrics)
        return figure


def _roc_curve(truth: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"]) -> list[list[float]]:
    """Gives false positive rates, and the true positive rate at each."""
    false_rate, true_rate, _ = roc_curve(truth, scores)
    return [_CURVE_GRID.tolist(), np.interp(_CURVE_GRID, false_rate, true_rate).tolist()]


def _precision_recall_curve(
    truth: Bool[np.ndarray, " cases"], scores: Float[np.ndarray, " cases"]
) -> list[list[float]]:
    """Gives recalls above 0, and the precision where each is first reached."""
    precision, falling_recall, _ = precision_recall_curve(truth, scores)
    recalls = _CURVE_GRID[1:]
    first_reached = np.searchsorted(falling_recall[::-1], recalls - 1e-12)
    return [recalls.tolist(), precision[::-1][first_reached].tolist()]


def _calibration_curve(
    truth: Bool[np.ndarray, " cases"], probability: Float[np.ndarray, " cases"]
) -> list[list[float]]:
    """Gives the mean probability of each tenth of the cases, and the share of positives in it."""
    observed, predicted = calibration_curve(truth, probability, n_bins=10, strategy="quantile")
    return [predicted.tolist(), observed.tolist()]


def _draw_few_shot(axis: Axes, metrics: figures.Metrics) -> None:
    """Draws AUROC against the number of labels, which ends with all of them."""
    few_shot_names = [name for name in metrics["mpvaa"] if name.startswith("auroc@")]
    names = [*few_shot_names, "auroc"]
    places = range(len(names))
    for method, colour in figures.COLOURS.items():
        intervals = [metrics[method][name] for name in names]
        values = [interval["value"] for interval in intervals]
        lows = [interval["low"] for interval in intervals]
        highs = [interval["high"] for interval in intervals]
        axis.plot(values, "o-", color=colour, markersize=3)
        axis.fill_between(places, lows, highs, color=colour, alpha=0.12, linewidth=0)
    axis.set(title="With few labels", xlabel="positives in training", ylabel="AUROC")
    sizes = [name.removeprefix("auroc@") for name in few_shot_names]
    axis.set_xticks(places, [*sizes, "all"])
