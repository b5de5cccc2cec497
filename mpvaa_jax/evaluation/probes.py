"""Linear probes. Every method gets the same scalings and penalties, and validation cases choose among them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
from jaxtyping import Bool, Float
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.sparsefuncs import mean_variance_axis

from mpvaa_jax.baselines.study import Vectors

# The penalty on the sum of losses, for vectors scaled to a mean variance of 1.
LOGISTIC_PENALTIES = (1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
RIDGE_PENALTIES = (1e6, 1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 1e1, 1.0, 0.1, 0.01)
SOFTMAX_PENALTIES = (1e3, 2e2, 4e1, 8.0, 1.0, 0.1, 0.01)
_EXACT_SIDE = 6000
_SOFTMAX_SIDE = 1024
_SOFTMAX_ITERATIONS = 15


@dataclass(frozen=True)
class Probe:
    predict: Callable[[Vectors], np.ndarray]
    choice: str
    quality: float = -np.inf
    """On validation cases."""


Judge = Callable[[Probe], float]


def best_of(paths: Iterable[Iterable[Probe]], judge: Judge, patience: int = 2) -> Probe:
    """Follows each path of falling penalties until it has got worse `patience` times in a row."""
    judged = []
    for path in paths:
        peak, worse = -np.inf, 0
        for probe in path:
            judged.append(Probe(probe.predict, probe.choice, judge(probe)))
            peak, worse = max(peak, judged[-1].quality), worse + 1 if judged[-1].quality < peak - 1e-4 else 0
            if worse == patience:
                break
    return max(judged, key=lambda probe: probe.quality)


@dataclass(frozen=True)
class Scaling:
    name: str
    mean: Float[np.ndarray, " width"]
    factor: Float[np.ndarray, " width"]

    def __call__(self, x: Vectors) -> Vectors:
        """Sparse vectors are not centred, which would fill them in."""
        return x @ sparse.diags_array(self.factor) if sparse.issparse(x) else (x - self.mean) * self.factor

    def linear(self, weights: np.ndarray, bias: np.ndarray | float, choice: str) -> Probe:
        return Probe(lambda x: self(x) @ weights + bias, f"{choice}, {self.name}")


def scalings(x: Vectors) -> list[Scaling]:
    """Raw vectors under one common factor, so that the penalties suit any scale, and standardised ones."""
    mean, variance = (
        mean_variance_axis(x, 0) if sparse.issparse(x) else (x.mean(axis=0, dtype=float), x.var(axis=0, dtype=float))
    )
    varies = variance > 1e-12 * np.square(mean) + 1e-30
    common = varies / np.sqrt(variance[varies].mean() if varies.any() else 1)
    each = varies / np.sqrt(np.where(varies, variance, 1))
    return [
        Scaling(name, mean.astype(np.float32), f.astype(np.float32))
        for name, f in (("raw", common), ("standardised", each))
    ]


def _penalised(model: LogisticRegression, penalty: float) -> LogisticRegression:
    """scikit-learn takes the penalty as `alpha` from 1.10, and before that its inverse as `C`."""
    return model.set_params(alpha=penalty) if hasattr(model, "alpha") else model.set_params(C=1 / penalty)


def logistic_probe(x: Vectors, labels: Bool[np.ndarray, " cases"], judge: Judge) -> Probe:
    """It predicts log odds."""

    def path(scaling: Scaling) -> Iterator[Probe]:
        scaled, model = scaling(x), LogisticRegression(warm_start=True, max_iter=200)
        for penalty in LOGISTIC_PENALTIES:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                _penalised(model, penalty).fit(scaled, labels)
            yield scaling.linear(model.coef_[0].astype(np.float32), float(model.intercept_[0]), f"logistic {penalty:g}")

    return best_of(map(path, scalings(x)), judge)


def _directions(x: Vectors) -> tuple[Float[np.ndarray, "width rank"], Float[np.ndarray, " rank"]]:
    """The principal directions, strongest first, and the sum of squares along each."""
    cases, width = x.shape
    mean = np.asarray(x.mean(axis=0), np.float32)
    if min(cases, width) > _EXACT_SIDE:
        # The leading directions of the uncentred vectors span those of the centred ones.
        span = randomized_svd(x, _EXACT_SIDE // 2, n_iter=2, random_state=0)[2].T
        inner, energy = _directions(x @ span - mean @ span)
        return span @ inner, energy
    if width <= cases:
        gram = (x.T @ x).toarray() if sparse.issparse(x) else x.T @ x
        energy, basis = scipy.linalg.eigh(gram - cases * np.outer(mean, mean), driver="evd")
    else:
        centred = (x.toarray() if sparse.issparse(x) else x) - mean
        energy, left = scipy.linalg.eigh(centred @ centred.T, driver="evd")
        basis = centred.T @ left / np.sqrt(np.maximum(energy, 1e-12))
    kept = np.flatnonzero(energy > 1e-6 * energy[-1])[::-1]
    return np.ascontiguousarray(basis[:, kept], np.float32), energy[kept].astype(np.float32)


def _ridge_path(
    x: Vectors, truth: sparse.csr_array, scaling: Scaling, basis: np.ndarray, energy: np.ndarray
) -> Iterator[Probe]:
    mean, rate = np.asarray(x.mean(axis=0), np.float32), truth.mean(axis=0).astype(np.float32)
    products = truth.T @ x
    products = (products.toarray() if sparse.issparse(products) else products).T - x.shape[0] * np.outer(mean, rate)
    along = basis.T @ products
    for penalty in RIDGE_PENALTIES:
        weights = basis @ (along / (energy + penalty)[:, None])
        yield scaling.linear(weights, rate - mean @ weights, f"ridge {penalty:g}")


def _softmax_path(
    x: Vectors, truth: sparse.csr_array, scaling: Scaling, basis: np.ndarray, energy: np.ndarray
) -> Iterator[Probe]:
    """L-BFGS along the principal directions, with each weight scaled by its curvature so that few steps do."""
    basis, energy = basis[:, :_SOFTMAX_SIDE], energy[:_SOFTMAX_SIDE]
    mean, cases = np.asarray(x.mean(axis=0), np.float32), x.shape[0]
    design = np.column_stack([x @ basis - mean @ basis, np.ones(cases, np.float32)])
    mass = truth.sum(axis=1).clip(max=1).astype(np.float32)
    shares = (sparse.diags_array(1 / truth.sum(axis=1).clip(1)) @ truth).astype(np.float32)
    target, rate = (shares.T @ design).T, ((shares.sum(axis=0) + 0.1) / cases).astype(np.float32)
    weights = np.zeros(target.shape, np.float32)
    weights[-1] = np.log(rate)

    def objective(flat: np.ndarray, unit: np.ndarray, penalties: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(unit.shape).astype(np.float32) * unit
        loss, gradient = float(np.sum(w * (penalties * w / 2 - target), dtype=float)), penalties * w - target
        for rows in (slice(first, first + 1024) for first in range(0, cases, 1024)):
            odds = design[rows] @ w
            peak = odds.max(axis=1, keepdims=True)
            np.exp(np.maximum(np.subtract(odds, peak, out=odds), -60, out=odds), out=odds)
            total = odds.sum(axis=1, keepdims=True)
            loss += float(mass[rows] @ (peak + np.log(total))[:, 0].astype(float))
            gradient += (design[rows] * (mass[rows, None] / total)).T @ odds
        return loss, (gradient * unit).ravel().astype(float)

    for penalty in SOFTMAX_PENALTIES:
        penalties = np.append(np.full(len(energy), penalty), 0).astype(np.float32)[:, None]
        unit = ((np.outer(np.append(energy, cases), rate) + penalties) ** -0.5).astype(np.float32)
        options = {"maxiter": _SOFTMAX_ITERATIONS, "maxcor": 5}
        found = scipy.optimize.minimize(
            objective, (weights / unit).ravel(), (unit, penalties), "L-BFGS-B", True, options=options
        )
        weights = found.x.reshape(unit.shape).astype(np.float32) * unit
        full = basis @ weights[:-1]
        yield scaling.linear(full, weights[-1] - mean @ full, f"softmax {penalty:g}")


def ranking_probe(x: Vectors, truth: sparse.csr_array, judge: Judge) -> Probe:
    """The better of closed-form ridge and softmax regression."""
    problems = [(scaled := scaling(x), truth, scaling, *_directions(scaled)) for scaling in scalings(x)]
    ridges = [best_of([_ridge_path(*problem)], judge) for problem in problems]
    # Softmax costs twenty times as much, so it takes the scaling that suits ridge.
    better = max(range(len(ridges)), key=lambda number: ridges[number].quality)
    softmax = best_of([_softmax_path(*problems[better])], judge, patience=1)
    return max(ridges[better], softmax, key=lambda probe: probe.quality)
