"""Skip-gram with negative sampling (Mikolov et al. 2013), with a visit as the window."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import Weights, fit, pairs_a_step
from mpvaa_jax.baselines.visits import Visits, from_code_vectors

_NEGATIVES, _POWER = 5, 0.75
_FEWEST_PAIRS = 512


def loss(weights: Weights, batch: tuple[Array, Array, Array]) -> Float[Array, ""]:
    centre, context, noise = batch
    own = weights["own"][centre]
    real, fake = (
        (own * weights["context"][context]).sum(axis=-1),
        jnp.einsum("pd,pnd->pn", own, weights["context"][noise]),
    )
    return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fake).sum(axis=-1))


def noise_distribution(counts: Float[np.ndarray, " codes"]) -> Float[np.ndarray, " codes"]:
    return counts**_POWER / (counts**_POWER).sum()


def word2vec(study: Study) -> Embedder:
    visits, rng = Visits.of(study), np.random.default_rng(study.config.seed)
    counts = visits.codes[visits.of_part["train"]].sum(axis=0).astype(float)
    noise, size = noise_distribution(counts), pairs_a_step(int(counts.sum()), _FEWEST_PAIRS)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        return *visits.code_pairs(rng, part, size), rng.choice(visits.count, (size, _NEGATIVES), p=noise)

    own = (rng.random((visits.count, study.width), np.float32) - 0.5) / study.width**0.5
    return from_code_vectors(study, fit(study, loss, {"own": own, "context": np.zeros_like(own)}, sample, 0.01)["own"])
