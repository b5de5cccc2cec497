"""Word2vec (§3.4; Mikolov et al. 2013): skip-gram with negative sampling, with a visit as the window."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mpvaa_jax.evaluation.baselines.training import Weights, fit, pairs_per_step, small_uniform_vectors
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, from_code_vectors
from mpvaa_jax.tasks.study import Embedder, Study

_NEGATIVES_PER_PAIR = 5
_NOISE_POWER = 0.75
_FEWEST_PAIRS = 512
_LEARNING_RATE = 0.01


def loss(
    weights: Weights, batch: tuple[Int[Array, " pairs"], Int[Array, " pairs"], Int[Array, "pairs negatives"]]
) -> Float[Array, ""]:
    """Scores how well a code tells another code of its visit from codes that were drawn at random."""
    target, context, negatives = batch
    target_vectors = weights["target"][target]
    context_logits = (target_vectors * weights["context"][context]).sum(axis=-1)
    negative_logits = jnp.einsum("pd,pnd->pn", target_vectors, weights["context"][negatives])
    return jnp.mean(jax.nn.softplus(-context_logits) + jax.nn.softplus(negative_logits).sum(axis=-1))


def noise_distribution(counts: Float[np.ndarray, " codes"]) -> Float[np.ndarray, " codes"]:
    """Says how often each code is drawn as a negative."""
    flattened = counts**_NOISE_POWER
    return flattened / flattened.sum()


def word2vec(study: Study) -> Embedder:
    """Fits word2vec. A code's vector is its target vector."""
    visits = CodedVisits.of(study)
    counts = visits.training_codes().sum(axis=0).astype(float)
    noise = noise_distribution(counts)
    batch_size = pairs_per_step(int(counts.sum()), _FEWEST_PAIRS)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        target, context = visits.draw_code_pairs(rng, part, batch_size)
        negatives = rng.choice(visits.code_count, (batch_size, _NEGATIVES_PER_PAIR), p=noise)
        return target, context, negatives

    rng = np.random.default_rng(study.config.seed)
    weights = {
        "target": small_uniform_vectors(rng, visits.code_count, study.width),
        "context": np.zeros((visits.code_count, study.width), np.float32),
    }
    weights = fit(study, loss, weights, sample, _LEARNING_RATE)
    return from_code_vectors(study, weights["target"])
