"""Ridge and softmax regression, the probes that score every code at once."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.optimize
from jaxtyping import Float
from scipy import sparse

from mpvaa_jax.tasks.metrics import row_blocks
from mpvaa_jax.tasks.probes.components import Components
from mpvaa_jax.tasks.probes.search import Judge, Probe, Scaling, Vectors, best_of, scalings

# The penalty on the sum of losses, for vectors scaled to a mean variance of 1.
RIDGE_PENALTIES = (1e6, 1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
SOFTMAX_PENALTIES = (1e3, 2e2, 4e1, 8.0, 1.0, 0.1, 0.01)

_SOFTMAX_DIRECTIONS = 1024
_SOFTMAX_CODES = 4096
"""Softmax regression scores this many of the commonest codes, and ranks any others last. Ridge scores all."""
_SOFTMAX_ITERATIONS = 15
_SOFTMAX_CASES_AT_ONCE = 1024
_LOWEST_LOGIT = -60
"""Logits are clipped this far below a case's highest, which keeps their exponentials from underflowing."""


@dataclass(frozen=True, eq=False)
class _Problem:
    """The training cases under one scaling, with the principal components that both regressions work along."""

    scaled: Vectors
    truth: sparse.csr_array
    scaling: Scaling
    components: Components

    @classmethod
    def of(cls, vectors: Vectors, truth: sparse.csr_array, scaling: Scaling) -> "_Problem":
        scaled = scaling(vectors)
        return cls(scaled, truth.astype(np.float32), scaling, Components.of(scaled))


def _times_products(problem: _Problem) -> Callable[[np.ndarray], np.ndarray]:
    """Gives a function that multiplies by componentsᵀ × truth, [rank, codes], which it holds only if that is small."""
    cases, codes = problem.truth.shape
    if cases < codes:
        training = problem.components(problem.scaled)
        return lambda weights: (weights @ training.T) @ problem.truth
    products = np.zeros((codes, len(problem.components.energy)), np.float32)
    for rows in row_blocks(cases, products.shape[1]):
        products += problem.truth[rows].T @ problem.components(problem.scaled[rows])
    return lambda weights: weights @ products.T


def _ridge_path(problem: _Problem) -> Iterator[Probe]:
    """Solves ridge regression in closed form under each penalty, which along principal directions is a division."""
    code_rate = problem.truth.mean(axis=0)
    times_products = _times_products(problem)

    def predict(penalty: float, vectors: Vectors) -> Float[np.ndarray, "cases codes"]:
        components = problem.components(problem.scaling(vectors))
        return times_products(components / (problem.components.energy + penalty)) + code_rate

    for penalty in RIDGE_PENALTIES:
        choice = f"ridge regression with a penalty of {penalty:g}, {problem.scaling.name}"
        yield Probe(functools.partial(predict, penalty), choice)


class _SoftmaxRegression:
    """Cross-entropy against each case's true codes, which share its probability equally.

    Its inputs are the leading principal components and then a constant, so the last row of weights is the bias.
    """

    def __init__(self, problem: _Problem) -> None:
        cases = problem.scaled.shape[0]
        self._problem = problem
        self._codes = np.sort(np.argsort(-problem.truth.sum(axis=0), kind="stable")[:_SOFTMAX_CODES])
        truth = problem.truth[:, self._codes]
        self._energy = problem.components.energy[:_SOFTMAX_DIRECTIONS]
        self._inputs = self._inputs_of(problem.scaled)
        true_codes = truth.sum(axis=1)
        # A case with no true code among the columns has no loss.
        self._case_weight = true_codes.clip(max=1).astype(np.float32)
        shares = (sparse.diags_array(1 / true_codes.clip(min=1)) @ truth).astype(np.float32)
        self._target = (shares.T @ self._inputs).T
        self._code_rate = ((shares.sum(axis=0) + 0.1) / cases).astype(np.float32)

    def _inputs_of(self, scaled: Vectors) -> Float[np.ndarray, "cases inputs"]:
        components = self._problem.components(scaled, _SOFTMAX_DIRECTIONS)
        return np.column_stack([components, np.ones(len(components), np.float32)])

    def predict(self, weights: Float[np.ndarray, "inputs codes"], vectors: Vectors) -> Float[np.ndarray, "cases all"]:
        """Gives the logits of every code."""
        logits = np.full((vectors.shape[0], self._problem.truth.shape[1]), np.finfo(np.float32).min, np.float32)
        logits[:, self._codes] = self._inputs_of(self._problem.scaling(vectors)) @ weights
        return logits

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
        choice = f"softmax regression with a penalty of {penalty:g}, {problem.scaling.name}"
        yield Probe(functools.partial(regression.predict, weights), choice)


def ranking_probe(vectors: Vectors, truth: sparse.csr_array, judge: Judge) -> Probe:
    """Fits ridge and softmax regression, and keeps the one that validation cases prefer."""
    problems = [_Problem.of(vectors, truth, scaling) for scaling in scalings(vectors)]
    ridges = [best_of([_ridge_path(problem)], judge) for problem in problems]
    # Softmax costs twenty times as much, so it takes the scaling that suits ridge.
    better = max(range(len(ridges)), key=lambda number: ridges[number].quality)
    softmax = best_of([_softmax_path(problems[better])], judge, patience=1)
    return max(ridges[better], softmax, key=lambda probe: probe.quality)
