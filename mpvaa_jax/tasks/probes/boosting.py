"""Gradient boosting on counts or summaries, the probe of the floors `counts-gbm` and `summaries-gbm`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int, Shaped
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from mpvaa_jax.tasks.probes.search import Judge, Probe, Vectors, best_of

MOST_COLUMNS = 2000
"""How many columns boosting reads."""
_LEAF_COUNTS = (4, 12, 31)
"""The sizes of tree to try."""
_TREE_COUNTS = range(40, 481, 40)
"""After how many trees the model is judged."""
_FULL_LEAF = 20
"""How many cases a leaf must hold, where there are plenty of cases."""
_MOST_BINS = 255
_FEW_CASES = 256
_FEW_CASES_TREE_COUNTS = (16, 32, 48)
_FEW_CASES_SETTINGS = {"learning_rate": 0.15, "max_features": 0.2, "max_iter": _FEW_CASES_TREE_COUNTS[-1]}
"""Few cases get fewer and bolder trees, from fewer columns each. Those do about as well, and cost far less."""


def _dense_columns(vectors: Vectors, columns: Int[np.ndarray, " columns"]) -> Float[np.ndarray, "cases columns"]:
    return vectors[:, columns].toarray() if sparse.issparse(vectors) else vectors[:, columns]


def _splittable_columns(vectors: Vectors, leaf_cases: int) -> Int[np.ndarray, " columns"]:
    """Picks the columns that a tree could split on, and of too many those that are filled in the most cases."""
    if sparse.issparse(vectors):
        cases_with = np.bincount(vectors.indices, minlength=vectors.shape[1])
    else:
        blanks = np.maximum(np.isnan(vectors).sum(axis=0), (vectors == 0).sum(axis=0))
        varies = (vectors != vectors[0]).any(axis=0)
        cases_with = np.where(varies, len(vectors) - blanks, 0)
    # A column in fewer cases than a leaf holds can never be split on.
    splittable = (cases_with >= leaf_cases).sum()
    commonest_first = np.argsort(-cases_with, kind="stable")
    return commonest_first[: np.clip(splittable, 1, MOST_COLUMNS)]


def _scores(model: Any, columns: Int[np.ndarray, " columns"], trees: int, vectors: Vectors) -> np.ndarray:
    """Predicts with the model's first trees."""
    staged = model.staged_decision_function if model.loss == "log_loss" else model.staged_predict
    scores = next(itertools.islice(staged(_dense_columns(vectors, columns)), trees - 1, None))
    return np.log(scores) if model.loss == "poisson" else scores


def boosted_probe(
    vectors: Vectors,
    labels: Shaped[np.ndarray, " cases"],
    judge: Judge,
    loss: Literal["log_loss", "squared_error", "poisson"] = "log_loss",
    weights: Float[np.ndarray, " cases"] | None = None,
) -> Probe:
    """Fits gradient-boosted trees, of the size and number that validation prefers. Dense vectors may have NaN."""
    model_class = HistGradientBoostingClassifier if loss == "log_loss" else HistGradientBoostingRegressor
    leaf_cases = int(np.clip(len(labels) // 16, 2, _FULL_LEAF))
    columns = _splittable_columns(vectors, leaf_cases)
    dense = _dense_columns(vectors, columns)

    def new_model(leaves: int) -> Any:
        return model_class(
            loss=loss,
            learning_rate=0.06,
            max_leaf_nodes=leaves,
            min_samples_leaf=leaf_cases,
            l2_regularization=1.0,
            max_features=0.5,
            # Bins beyond one for each case would stay empty, and only cost time.
            max_bins=min(len(labels), _MOST_BINS),
            early_stopping=False,
            warm_start=True,
            random_state=0,
        )

    def probe_of(model: Any, trees: int) -> Probe:
        return Probe(
            functools.partial(_scores, model, columns, trees), f"{trees} boosted trees of {model.max_leaf_nodes} leaves"
        )

    def grow(leaves: int) -> Iterator[Probe]:
        model = new_model(leaves)
        if len(labels) <= _FEW_CASES:
            model.set_params(**_FEW_CASES_SETTINGS).fit(dense, labels, weights)
            yield from (probe_of(model, trees) for trees in _FEW_CASES_TREE_COUNTS)
        else:
            for trees in _TREE_COUNTS:
                yield probe_of(model.set_params(max_iter=trees).fit(dense, labels, weights), trees)

    # Cases too few to fill the larger trees would grow the same ones again.
    smallest, *larger = _LEAF_COUNTS
    fillable = [leaves for leaves in larger if leaves * _FULL_LEAF <= len(labels)]
    paths = (grow(leaves) for leaves in [smallest, *fillable])
    return best_of(paths, judge, patience=1)
