"""GloVe (Pennington et al. 2014): weighted least squares on the log of how often two codes share a visit."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import Weights, fit, pairs_a_step
from mpvaa_jax.baselines.visits import Visits, from_code_vectors
from mpvaa_jax.errors import InputError

_CAP, _POWER = 100.0, 0.75
_FEWEST_PAIRS = 2048


def loss(weights: Weights, batch: tuple[Array, Array, Array]) -> Float[Array, ""]:
    one, other, count = batch
    fitted = (
        (weights["own"][one] * weights["context"][other]).sum(axis=-1)
        + weights["own_bias"][one]
        + weights["context_bias"][other]
    )
    return jnp.mean(jnp.minimum(count / _CAP, 1) ** _POWER * jnp.square(fitted - jnp.log(count)))


def fit_glove(study: Study, rows: sparse.csr_array) -> Float[np.ndarray, "columns width"]:
    """`rows` is training visits by whatever is to be embedded."""
    counts, rng, size = (rows.T @ rows).tocoo(), np.random.default_rng(study.config.seed), rows.shape[1]
    pairs = np.flatnonzero(counts.row != counts.col)
    if not len(pairs):
        raise InputError("no train visit has two codes")

    # Validation patients' counts are on another scale, so a fixed sample of these pairs stands in for them.
    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        drawn = rng.choice(pairs, pairs_a_step(len(pairs), _FEWEST_PAIRS))
        return counts.row[drawn], counts.col[drawn], counts.data[drawn]

    weights = {
        name: (rng.random((size, study.width), np.float32) - 0.5) / study.width**0.5 for name in ("own", "context")
    }
    weights = fit(study, loss, weights | {f"{name}_bias": np.zeros(size, np.float32) for name in weights}, sample, 0.01)
    return weights["own"] + weights["context"]


def glove_vectors(study: Study) -> Float[np.ndarray, "codes width"]:
    visits = Visits.of(study)
    return study.once(("glove", study.config.seed), lambda: fit_glove(study, visits.codes[visits.of_part["train"]]))


def glove(study: Study) -> Embedder:
    return from_code_vectors(study, glove_vectors(study))
