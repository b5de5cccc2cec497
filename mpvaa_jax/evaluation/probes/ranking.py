"""Ridge and softmax regression, the probes that score every code at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Float
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.probes.scaling import Scaling, scalings
from mpvaa_jax.evaluation.probes.search import Judge, Probe, best_of

# The penalty on the sum of losses, for vectors scaled to a mean variance of 1.
RIDGE_PENALTIES = (1e6, 1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
SOFTMAX_PENALTIES = (1e3, 2e2, 4e1, 8.0, 1.0, 0.1, 0.01)

_LARGEST_EXACT_SIDE = 6000
"""With more cases than this and more columns too, only the leading principal directions are found."""
_NEGLIGIBLE_ENERGY = 1e-6
"""A direction that is weaker than this share of the strongest is rounding noise."""
_SOFTMAX_DIRECTIONS = 1024
_SOFTMAX_ITERATIONS = 15
_SOFTMAX_CASES_AT_ONCE = 1024
_LOWEST_LOGIT = -60
"""Logits are clipped this far below a case's highest, which keeps their exponentials from underflowing."""


def _dense(matrix: Vectors) -> Float[np.ndarray, "rows columns"]:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _column_means(vectors: Vectors) -> Float[np.ndarray, " width"]:
    return np.asarray(vectors.mean(axis=0), np.float32)


def principal_directions(vectors: Vectors) -> tuple[Float[np.ndarray, "width rank"], Float[np.ndarray, " rank"]]:
    """Finds the directions along which some vectors vary, strongest first.

    Args:
        vectors: The vectors, dense or sparse, [cases, width].

    Returns:
        The directions, [width, rank], and the centred vectors' sum of squares along each, [rank].
    """
    cases, width = vectors.shape
    mean = _column_means(vectors)
    if min(cases, width) > _LARGEST_EXACT_SIDE:
        # The leading directions of the uncentred vectors span those of the centred ones.
        span = randomized_svd(vectors, _LARGEST_EXACT_SIDE // 2, n_iter=2, random_state=0)[-1].T
        basis_in_span, energy = principal_directions(vectors @ span - mean @ span)
        return span @ basis_in_span, energy
    if width <= cases:
        gram = _dense(vectors.T @ vectors)
        energy, basis = scipy.linalg.eigh(gram - cases * np.outer(mean, mean), driver="evd")
    else:
        centred = _dense(vectors) - mean
        energy, case_basis = scipy.linalg.eigh(centred @ centred.T, driver="evd")
        basis = centred.T @ case_basis / np.sqrt(np.maximum(energy, 1e-12))
    # `eigh` gives the weakest direction first.
    kept = np.flatnonzero(energy > _NEGLIGIBLE_ENERGY * energy[-1])[::-1]
    return np.ascontiguousarray(basis[:, kept], np.float32), energy[kept].astype(np.float32)


@dataclass(frozen=True, eq=False)
class _Problem:
    """The training cases under one scaling, with the principal directions that both regressions work along."""

    scaled: Vectors
    truth: sparse.csr_array
    scaling: Scaling
    basis: Float[np.ndarray, "width rank"]
    energy: Float[np.ndarray, " rank"]
    """The sum of squares along each direction."""

    @classmethod
    def of(cls, vectors: Vectors, truth: sparse.csr_array, scaling: Scaling) -> "_Problem":
        scaled = scaling(vectors)
        basis, energy = principal_directions(scaled)
        return cls(scaled, truth, scaling, basis, energy)


def _ridge_path(problem: _Problem) -> Iterator[Probe]:
    """Solves ridge regression in closed form under each penalty, which along principal directions is a division."""
    cases = problem.scaled.shape[0]
    mean = _column_means(problem.scaled)
    code_rate = problem.truth.mean(axis=0).astype(np.float32)
    centred_products = _dense(problem.truth.T @ problem.scaled).T - cases * np.outer(mean, code_rate)
    along_directions = problem.basis.T @ centred_products
    for penalty in RIDGE_PENALTIES:
        weights = problem.basis @ (along_directions / (problem.energy + penalty)[:, None])
        bias = code_rate - mean @ weights
        yield problem.scaling.linear(weights, bias, f"ridge {penalty:g}")


class _SoftmaxRegression:
    """Cross-entropy against each case's true codes, which share its probability equally.

    Its inputs are the leading principal components and then a constant, so the last row of weights is the bias.
    """

    def __init__(self, problem: _Problem) -> None:
        truth = problem.truth
        cases = problem.scaled.shape[0]
        self.basis = problem.basis[:, :_SOFTMAX_DIRECTIONS]
        self.mean = _column_means(problem.scaled)
        self._energy = problem.energy[:_SOFTMAX_DIRECTIONS]
        self._inputs = np.column_stack(
            [problem.scaled @ self.basis - self.mean @ self.basis, np.ones(cases, np.float32)]
        )
        true_codes = truth.sum(axis=1)
        # A case with no true code among the columns has no loss.
        self._case_weight = true_codes.clip(max=1).astype(np.float32)
        shares = (sparse.diags_array(1 / true_codes.clip(min=1)) @ truth).astype(np.float32)
        self._target = (shares.T @ self._inputs).T
        self._code_rate = ((shares.sum(axis=0) + 0.1) / cases).astype(np.float32)

    def first_weights(self) -> Float[np.ndarray, "inputs codes"]:
        """Makes weights that predict each code's rate, whatever the vector."""
        weights = np.zeros(self._target.shape, np.float32)
        weights[-1] = np.log(self._code_rate)
        return weights

    def fit(self, start: Float[np.ndarray, "inputs codes"], penalty: float) -> Float[np.ndarray, "inputs codes"]:
        """Runs L-BFGS from `start`, with each weight scaled by its curvature so that few steps do."""
        # The bias is not penalised.
        penalties = np.append(np.full(len(self._energy), penalty), 0).astype(np.float32)[:, None]
        input_energy = np.append(self._energy, len(self._inputs))
        unit = ((np.outer(input_energy, self._code_rate) + penalties) ** -0.5).astype(np.float32)
        solution = scipy.optimize.minimize(
            self._loss_and_gradient,
            (start / unit).ravel(),
            args=(unit, penalties),
            method="L-BFGS-B",
            jac=True,
            options={"maxiter": _SOFTMAX_ITERATIONS, "maxcor": 5},
        )
        return solution.x.reshape(unit.shape).astype(np.float32) * unit

    def _loss_and_gradient(
        self,
        flat_weights: Float[np.ndarray, " weights"],
        unit: Float[np.ndarray, "inputs codes"],
        penalties: Float[np.ndarray, "inputs 1"],
    ) -> tuple[float, Float[np.ndarray, " weights"]]:
        """Evaluates weights that are flattened and given as multiples of `unit`."""
        weights = flat_weights.reshape(unit.shape).astype(np.float32) * unit
        loss = float(np.sum(weights * (penalties * weights / 2 - self._target), dtype=float))
        gradient = penalties * weights - self._target
        for first in range(0, len(self._inputs), _SOFTMAX_CASES_AT_ONCE):
            inputs = self._inputs[first : first + _SOFTMAX_CASES_AT_ONCE]
            case_weight = self._case_weight[first : first + _SOFTMAX_CASES_AT_ONCE]
            logits = inputs @ weights
            peak = logits.max(axis=1, keepdims=True)
            # This is the largest array, so it is changed in place.
            logits -= peak
            np.maximum(logits, _LOWEST_LOGIT, out=logits)
            odds = np.exp(logits, out=logits)
            total = odds.sum(axis=1, keepdims=True)
            log_normaliser = (peak + np.log(total))[:, 0]
            loss += float(case_weight @ log_normaliser.astype(float))
            gradient += (inputs * (case_weight[:, None] / total)).T @ odds
        return loss, (gradient * unit).ravel().astype(float)


def _softmax_path(problem: _Problem) -> Iterator[Probe]:
    """Fits softmax regression under each penalty in turn, starting from the weights of the one before."""
    regression = _SoftmaxRegression(problem)
    weights = regression.first_weights()
    for penalty in SOFTMAX_PENALTIES:
        weights = regression.fit(weights, penalty)
        column_weights = regression.basis @ weights[:-1]
        bias = weights[-1] - regression.mean @ column_weights
        yield problem.scaling.linear(column_weights, bias, f"softmax {penalty:g}")


def ranking_probe(vectors: Vectors, truth: sparse.csr_array, judge: Judge) -> Probe:
    """Fits ridge and softmax regression, and keeps the one that validation cases prefer.

    Args:
        vectors: The vectors of training cases, [cases, width].
        truth: 1 for each case's true codes, [cases, codes].
        judge: Measures a probe on validation cases.

    Returns:
        A probe that predicts a score for every code, [cases, codes].
    """
    problems = [_Problem.of(vectors, truth, scaling) for scaling in scalings(vectors)]
    ridges = [best_of([_ridge_path(problem)], judge) for problem in problems]
    # Softmax costs twenty times as much, so it takes the scaling that suits ridge.
    better = max(range(len(ridges)), key=lambda number: ridges[number].quality)
    softmax = best_of([_softmax_path(problems[better])], judge, patience=1)
    return max(ridges[better], softmax, key=lambda probe: probe.quality)
