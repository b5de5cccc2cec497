"""Labels that are a set of codes, such as the next visit's diagnoses. They are scored by Eqs. 22-23."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from typing_extensions import override

from mpvaa_jax.tasks.kinds.base import Examples, Kind, Predicted, Split
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, mean, ndcg, row_blocks
from mpvaa_jax.tasks.probes.ranking import ranking_probe
from mpvaa_jax.tasks.probes.search import Probe, Vectors

_CUTOFFS = (5, 15, 25)
"""How many of the best-scored codes a metric looks at."""
NDCG_METRICS = tuple(f"ndcg@{cutoff}" for cutoff in _CUTOFFS)
_PRIMARY_CUTOFF = 15
_TIE_BREAK = 1e-7
"""The weight of a code's frequency, which is less than that of any code in the patient's history."""

Ranked = Int[np.ndarray, "cases ranks"]
"""Each case's best-scored codes, best first."""


@dataclass(frozen=True, eq=False)
class CodeSets:
    """The true codes of some cases. The columns are the codes that training patients have.

    Attributes:
        codes: 1 for each case's true codes, [cases, codes].
        relevant: Each case's number of true codes, with those that have no column and so count as missed, [cases].
        barred: The codes that are ranked last for each case, whatever a method says, [cases, codes].
    """

    codes: sparse.csr_array
    relevant: Int[np.ndarray, " cases"]
    barred: sparse.csr_array

    def __len__(self) -> int:
        return len(self.relevant)

    def __getitem__(self, rows: Any) -> "CodeSets":
        return CodeSets(self.codes[rows], self.relevant[rows], self.barred[rows])

    def tobytes(self) -> bytes:
        """Gives bytes to hash, as an array does."""
        return self.codes.indices.tobytes()

    def hits(self, ranked: Ranked) -> Bool[np.ndarray, "cases ranks"]:
        """Says whether each of a case's ranked codes is true."""
        return self.codes[np.arange(len(self))[:, None], ranked].toarray() != 0


def top_codes(scores: Float[np.ndarray, "cases codes"]) -> Ranked:
    """Lists as many of each case's best-scored codes as any metric looks at. Ties never fall by the truth."""
    ranks = min(max(_CUTOFFS), scores.shape[1])
    best = np.sort(np.argpartition(-scores, ranks - 1, axis=1)[:, :ranks], axis=1)
    best_first = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1, kind="stable")
    return np.take_along_axis(best, best_first, axis=1)


def _rank(score_codes: Callable[[Vectors], np.ndarray], cases: Examples) -> Ranked:
    """Ranks the codes for a few cases at a time, since their scores are dense."""
    ranked = []
    for rows in row_blocks(*cases.truth.codes.shape):
        scores = score_codes(cases.vectors[rows])
        scores[cases.truth.barred[rows].nonzero()] = -np.inf
        ranked.append(top_codes(scores))
    return np.concatenate(ranked)


def _faint_frequency(train: Examples) -> Float[np.ndarray, " codes"]:
    """Gives the share of training cases that have each code, scaled down to the size of a tie-break."""
    return _TIE_BREAK * train.truth.codes.mean(axis=0)


@dataclass(frozen=True)
class Ranking(Kind):
    """`CodeSets`, predicted as a ranking of the codes. The probe is ridge or softmax regression."""

    primary_metric = f"ndcg@{_PRIMARY_CUTOFF}"

    @property
    @override
    def figure_metrics(self) -> tuple[str, ...]:
        return NDCG_METRICS

    @override
    def shortage(self, truth: CodeSets, fewest: int, part: str) -> str:
        if len(truth) >= fewest and truth.codes.sum() > 0:
            return ""
        return f"{len(truth)} {part} cases; it needs {fewest}, with codes that training patients have"

    @override
    def predict(self, split: Split, *, boosted: bool) -> Predicted:
        def judge(probe: Probe) -> float:
            truth = split.validation.truth
            hits = truth.hits(_rank(probe.predict, split.validation))
            return float(ndcg(hits, truth.relevant, _PRIMARY_CUTOFF).mean())

        probe = ranking_probe(split.train.vectors, split.train.truth.codes, judge)
        return Predicted(_rank(probe.predict, split.test), probe.choice)

    @override
    def frequency_floor(self, split: Split) -> Predicted:
        """Every case gets the codes that are commonest in training cases."""
        frequency = _faint_frequency(split.train).astype(float)
        return Predicted(_rank(lambda cases: np.tile(frequency, (cases.shape[0], 1)), split.test))

    @override
    def history_floor(self, split: Split) -> Predicted:
        """The history scores each code, and frequency orders what it leaves tied."""
        frequency = _faint_frequency(split.train)
        return Predicted(_rank(lambda history: history.toarray() + frequency, split.test))

    @override
    def primary(self, truth: CodeSets, expected: Ranked, weights: Bootstrap) -> Replicates:
        return mean(ndcg(truth.hits(expected), truth.relevant, _PRIMARY_CUTOFF), weights)

    @override
    def metrics(self, truth: CodeSets, expected: Ranked, weights: Bootstrap) -> dict[str, np.ndarray]:
        hits = truth.hits(expected)
        gains = {f"ndcg@{cutoff}": ndcg(hits, truth.relevant, cutoff) for cutoff in _CUTOFFS}
        recalls = {f"recall@{cutoff}": hits[:, :cutoff].sum(axis=1) / truth.relevant for cutoff in _CUTOFFS}
        return {name: mean(by_case, weights) for name, by_case in (gains | recalls).items()}
