"""One method on one task: fit on training cases, choose on validation cases, score once on test cases."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve
from threadpoolctl import ThreadpoolController

from mpvaa_jax.baselines.study import Study, Vectors
from mpvaa_jax.evaluation import metrics
from mpvaa_jax.evaluation.probes import Judge, Probe, logistic_probe, ranking_probe
from mpvaa_jax.evaluation.tasks import FEWEST_TEST_CASES, Task

Score = dict[str, Any]
"""`metrics` and `groups` (bootstrap replicates, the sample's own value first), `probe` and `curves`."""
Fit = Callable[[Vectors, np.ndarray, Judge], Probe]
_AGE_EDGES = (40, 65, 80)
_AGE_GROUPS = ("age under 40", "age 40 to 64", "age 65 to 79", "age 80 and over", "age unknown")
_GRID = np.linspace(0, 1, 101)
_ROWS_AT_ONCE = 4096
_THREADED_CASES = 30_000
_threads = functools.cache(ThreadpoolController)


def primary_metric(task: Task) -> str:
    return "auroc" if task.binary else "ndcg@15"


@dataclass(frozen=True, eq=False)
class Scorer:
    """All methods share one bootstrap and the same few-shot draws, so their differences are paired."""

    study: Study
    task: Task

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.task.rows("train"), self.task.rows("validation"), self.task.rows("test")

    @functools.cached_property
    def _weights(self) -> metrics.Weights:
        patient = self.study.cohort.visit_patient[self.task.cuts.visit[self._rows[2]]]
        return metrics.bootstrap_weights(patient, self.study.config.eval.bootstraps, self.study.config.split.seed)

    @functools.cached_property
    def groups(self) -> dict[str, np.ndarray]:
        """The test cases of each sex and age band that has enough of them."""
        test = self._rows[2]
        visits = self.study.cohort.visits.iloc[self.task.cuts.visit[test]]
        sex = visits.gender.map({"F": "female", "M": "male"}).fillna("sex unknown").to_numpy(str)
        age = np.where(pd.isna(visits.age), len(_AGE_EDGES) + 1, np.searchsorted(_AGE_EDGES, visits.age, side="right"))
        masks = {name: sex == name for name in ("female", "male", "sex unknown")}
        masks |= {name: age == number for number, name in enumerate(_AGE_GROUPS)}
        classes = [self.task.labels[test], ~self.task.labels[test]] if self.task.binary else [True]
        return {
            name: mask for name, mask in masks.items() if all((mask & c).sum() >= FEWEST_TEST_CASES for c in classes)
        }

    @functools.cached_property
    def _draws(self) -> dict[int, list[Int[np.ndarray, " cases"]]]:
        config, train = self.study.config, self._rows[0]
        classes = train[self.task.labels[train]], train[~self.task.labels[train]]
        return {
            shots: [
                np.concatenate(
                    [np.random.default_rng([config.split.seed, shots, draw]).choice(c, shots, False) for c in classes]
                )
                for draw in range(config.eval.draws)
            ]
            for shots in config.eval.shots
            if shots <= min(map(len, classes))
        }

    def vectors(self, x: Vectors, fit: Fit = logistic_probe) -> Score:
        """`x` has a row for each case."""
        (train, validation, test), labels = self._rows, self.task.labels
        if not self.task.binary:

            def judge(probe: Probe) -> float:
                return float(
                    self._ndcg(self._hits(lambda rows: probe.predict(x[rows]), validation), validation, 15).mean()
                )

            probe = ranking_probe(x[train], labels[train], judge)
            return self._ranking(lambda rows: probe.predict(x[rows]), probe.choice)

        tuning, held_out = x[validation], x[test]

        def fitted(rows: np.ndarray) -> Probe:
            # Threads slow a small fit down.
            with _threads().limit(limits=1 if len(rows) < _THREADED_CASES else None):
                return fit(
                    x[rows],
                    labels[rows],
                    lambda p: metrics.ranking_quality(labels[validation], p.predict(tuning))[0][0],
                )

        probe = fitted(train)
        score = self._binary(probe.predict(tuning), probe.predict(held_out), probe.choice)
        score["probability"] = expit(probe.predict(held_out).astype(float))
        true, predicted = calibration_curve(labels[test], score["probability"], n_bins=10, strategy="quantile")
        score["curves"]["calibration"] = [predicted.tolist(), true.tolist()]
        for shots, draws in self._draws.items():
            aurocs = [
                metrics.ranking_quality(labels[test], fitted(rows).predict(held_out), self._weights)[0]
                for rows in draws
            ]
            score["metrics"][f"auroc@{shots}"] = np.mean(aurocs, axis=0)
        return score

    def unfitted(self, *, history: bool) -> Score:
        """The `history` floor, or the `frequency` floor."""
        train, validation, test = self._rows
        if self.task.binary:
            scores = self.task.history * history
            score = self._binary(scores[validation], scores[test], "none")
            score["metrics"] |= {f"auroc@{shots}": score["metrics"]["auroc"] for shots in self._draws}
            return score
        rate = self.task.labels[train].mean(axis=0)
        # Frequency orders what the history leaves tied.
        return self._ranking(lambda rows: self.task.history[rows].toarray() * history + 1e-7 * rate, "none")

    def _binary(
        self, tuning: Float[np.ndarray, " validation"], scores: Float[np.ndarray, " test"], choice: str
    ) -> Score:
        labels, weights = self.task.labels[self._rows[2]], self._weights
        auroc, auprc = metrics.ranking_quality(labels, scores, weights)
        called = scores > metrics.best_threshold(self.task.labels[self._rows[1]], tuning)
        false_rate, true_rate, _ = roc_curve(labels, scores)
        precision, recall, _ = precision_recall_curve(labels, scores)
        reached = np.searchsorted(recall[::-1], _GRID[1:] - 1e-12)
        return {
            "metrics": {"auroc": auroc, "auprc": auprc, "accuracy": metrics.mean(called == labels, weights)},
            "called": called.astype(int),
            "groups": {
                name: metrics.ranking_quality(labels[m], scores[m], weights[m])[0] for name, m in self.groups.items()
            },
            "probe": choice,
            "curves": {
                "roc": [_GRID.tolist(), np.interp(_GRID, false_rate, true_rate).tolist()],
                "precision_recall": [_GRID[1:].tolist(), precision[::-1][reached].tolist()],
            },
        }

    def _hits(self, predict: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
        hits = []
        for some in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
            scores = predict(some)
            if self.task.new_only:
                scores[self.task.history[some].nonzero()] = -np.inf
            hits.append(metrics.top_hits(scores, self.task.labels[some]))
        return np.concatenate(hits)

    def _ndcg(self, hits: np.ndarray, rows: np.ndarray, cutoff: int) -> Float[np.ndarray, " cases"]:
        return metrics.ndcg(hits, np.asarray(self.task.relevant)[rows], cutoff)

    def _ranking(self, predict: Callable[[np.ndarray], np.ndarray], choice: str) -> Score:
        test, weights = self._rows[2], self._weights
        hits = self._hits(predict, test)
        values = {f"ndcg@{k}": self._ndcg(hits, test, k) for k in metrics.CUTOFFS}
        values |= {
            f"recall@{k}": hits[:, :k].sum(axis=1) / np.asarray(self.task.relevant)[test] for k in metrics.CUTOFFS
        }
        with np.errstate(invalid="ignore"):
            groups = {name: metrics.mean(values["ndcg@15"][m], weights[m]) for name, m in self.groups.items()}
        return {
            "metrics": {k: metrics.mean(v, weights) for k, v in values.items()},
            "groups": groups,
            "probe": choice,
            "curves": {},
        }
