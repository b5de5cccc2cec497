"""Labels that are a set of codes, such as the next visit's diagnoses. They are scored by Eqs. 22-23."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib.figure import Figure
from scipy import sparse
from typing_extensions import override

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.labels.base import Labels, Rows, Score, Trial, Unsupported, run_and_floors
from mpvaa_jax.evaluation.metrics import CUTOFFS, mean, ndcg, top_hits
from mpvaa_jax.evaluation.probes.components import row_blocks
from mpvaa_jax.evaluation.probes.ranking import ranking_probe
from mpvaa_jax.evaluation.probes.search import Probe

NDCG_METRICS = tuple(f"ndcg@{cutoff}" for cutoff in CUTOFFS)
_PRIMARY_CUTOFF = 15
_TIE_BREAK = 1e-7
"""The weight of a code's frequency, which is less than that of any code in the patient's history."""

_ScoreCodes = Callable[[np.ndarray], np.ndarray]
"""Given some cases' rows, makes a new array with a score for every code, [rows, codes]."""


@dataclass(frozen=True, eq=False)
class RankingLabels(Labels):
    """A set of true codes for each case. The probe is ridge or softmax regression, and the metrics are NDCG and recall.

    The columns are the codes that training patients have.

    Attributes:
        truth: 1 for each case's true codes, [cases, codes].
        history: How much of each code the patient's own past has, [cases, codes].
        relevant: Each case's number of true codes, with those that have no column and so count as missed, [cases].
        new_only: Whether the codes in a patient's history are ranked last, whatever a method says.
    """

    truth: sparse.csr_array
    history: sparse.csr_array
    relevant: Int[np.ndarray, " cases"]
    new_only: bool = False

    primary_metric = f"ndcg@{_PRIMARY_CUTOFF}"

    @override
    def identity(self) -> Int[np.ndarray, " true_codes"]:
        return self.truth.indices

    @override
    def check_enough(self, rows: Rows, part: str, fewest: int) -> None:
        if len(rows) < fewest or self.truth[rows].sum() == 0:
            raise Unsupported(f"{len(rows)} {part} cases; it needs {fewest}, with codes that training patients have")

    @override
    def score_vectors(self, vectors: Vectors, trial: Trial, *, boosted: bool) -> Score:
        def judge(probe: Probe) -> float:
            hits = self._hits(lambda rows: probe.predict(vectors[rows]), trial.validation)
            return float(ndcg(hits, self.relevant[trial.validation], _PRIMARY_CUTOFF).mean())

        best = ranking_probe(vectors[trial.train], self.truth[trial.train], judge)
        return self._score(lambda rows: best.predict(vectors[rows]), trial, best.choice)

    @override
    def score_frequency(self, trial: Trial) -> Score:
        """Every case gets the codes that are commonest in training cases."""
        frequency = self._faint_frequency(trial).astype(float)
        return self._score(lambda rows: np.tile(frequency, (len(rows), 1)), trial, choice="none")

    @override
    def score_history(self, trial: Trial) -> Score:
        """Frequency orders what the history leaves tied."""
        frequency = self._faint_frequency(trial)
        return self._score(lambda rows: self.history[rows].toarray() + frequency, trial, choice="none")

    def _faint_frequency(self, trial: Trial) -> Float[np.ndarray, " codes"]:
        """Gives the share of training cases that have each code, scaled down to the size of a tie-break."""
        return _TIE_BREAK * self.truth[trial.train].mean(axis=0)

    def _hits(self, score_codes: _ScoreCodes, rows: Rows) -> Bool[np.ndarray, "rows ranks"]:
        """Says whether each of these cases' best-scored codes is true."""
        hits = []
        for block in row_blocks(len(rows), self.truth.shape[1]):  # Scores are dense, with a column for every code.
            chunk = rows[block]
            scores = score_codes(chunk)
            if self.new_only:
                scores[self.history[chunk].nonzero()] = -np.inf
            hits.append(top_hits(scores, self.truth[chunk]))
        return np.concatenate(hits)

    def _score(self, score_codes: _ScoreCodes, trial: Trial, choice: str) -> Score:
        hits = self._hits(score_codes, trial.test)
        relevant = self.relevant[trial.test]
        by_case = {}
        for cutoff in CUTOFFS:
            by_case[f"ndcg@{cutoff}"] = ndcg(hits, relevant, cutoff)
        for cutoff in CUTOFFS:
            by_case[f"recall@{cutoff}"] = hits[:, :cutoff].sum(axis=1) / relevant

        primary = by_case[self.primary_metric]
        # A replicate may draw nobody from a group.
        with np.errstate(invalid="ignore"):
            groups = {group: mean(primary[members], trial.weights[members]) for group, members in trial.groups.items()}
        return {
            "metrics": {name: mean(values, trial.weights) for name, values in by_case.items()},
            "groups": groups,
            "probe": choice,
            "curves": {},
        }

    @override
    def figure(self, metrics: figures.Metrics, scores: dict[str, list[Score]]) -> Figure:
        """It has NDCG at each cutoff, for the run and the floors."""
        return figures.intervals(metrics, run_and_floors(metrics), NDCG_METRICS)
