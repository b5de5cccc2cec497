"""What any vectors must beat: frequency, the patient's own history, and counts."""

import copy
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier

from mpvaa_jax.baselines.study import Study, Vectors
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.batching.histories import count_matrix, select_tokens
from mpvaa_jax.evaluation.probes import Judge, Probe, best_of

FLOORS = ("frequency", "history", "counts", "counts-gbm")
_GBM_COLUMNS = 2000
_GBM_LEAVES = (4, 12, 31)
_GBM_ROUND = 40
_GBM_ROUNDS = 12


def count_vectors(study: Study, cuts: Cuts) -> sparse.csr_array:
    """log(1 + count) / sqrt(visits) of each code and lab result, mean demographics, and log(visits)."""
    timeline = study.timeline
    dem, lab, _ = timeline.vocabulary.feature_counts
    cut, visit, _ = select_tokens(timeline, cuts)
    visits = np.bincount(np.unique((cut << 32) | visit) >> 32, minlength=len(cuts))
    counts = sparse.hstack(
        [
            count_matrix(timeline, cuts, timeline.tokens, len(timeline.vocabulary.codes)),
            count_matrix(timeline, cuts, timeline.features["lab"], lab),
        ]
    )
    columns = [
        sparse.diags_array(visits**-0.5) @ counts.tocsr().log1p(),
        sparse.diags_array(1 / visits) @ count_matrix(timeline, cuts, timeline.features["dem"], dem),
        sparse.csr_array(np.log(visits)[:, None]),
    ]
    matrix = sparse.hstack(columns, format="csr", dtype=np.float32)
    # scikit-learn's solvers take 32-bit indices only.
    return sparse.csr_array(
        (matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)), matrix.shape
    )


def boosted_probe(x: Vectors, labels: Bool[np.ndarray, " cases"], judge: Judge) -> Probe:
    """Gradient boosting. Validation cases choose the size of the trees and how many there are."""
    leaf = int(np.clip(len(labels) // 16, 2, 20))
    used = np.bincount(x.indices, minlength=x.shape[1])
    # A column in fewer cases than a leaf holds can never be split on.
    columns = np.argsort(-used, kind="stable")[: np.clip((used >= leaf).sum(), 1, _GBM_COLUMNS)]
    dense = x[:, columns].toarray()

    def predict(model: HistGradientBoostingClassifier, x: Vectors) -> np.ndarray:
        return model.decision_function(x[:, columns].toarray())

    def path(leaves: int) -> Iterator[Probe]:
        model = HistGradientBoostingClassifier(
            learning_rate=0.06, max_leaf_nodes=leaves, min_samples_leaf=leaf, l2_regularization=1.0, max_features=0.5,
            early_stopping=False, warm_start=True, random_state=0,
        )  # fmt: skip
        for trees in range(_GBM_ROUND, _GBM_ROUND * _GBM_ROUNDS + 1, _GBM_ROUND):
            grown = copy.deepcopy(model.set_params(max_iter=trees).fit(dense, labels))
            yield Probe(functools.partial(predict, grown), f"{trees} trees of {leaves} leaves")

    # Cases too few to fill the larger trees would grow the same ones again.
    return best_of(
        map(path, [n for n in _GBM_LEAVES if n == _GBM_LEAVES[0] or n * 20 <= len(labels)]), judge, patience=1
    )
