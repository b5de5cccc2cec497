"""Med2Vec (Choi et al. 2016): a visit predicts its neighbours, and a code the other codes of its visit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import BATCH, Weights, dense, dense_weights, fit
from mpvaa_jax.baselines.visits import Known, Visits, over_histories
from mpvaa_jax.batching.graphs import incidence


def visit_vectors(weights: Weights, codes: Any, demographics: Any) -> Float[Array, "visits width"]:
    hidden = jax.nn.relu(dense(weights["codes"], codes))
    return jax.nn.relu(dense(weights["visit"], jnp.concatenate([hidden, demographics], axis=-1)))


def visit_loss(
    weights: Weights, codes: Array, demographics: Array, neighbours: Float[Array, "visits 2 codes"]
) -> Float[Array, ""]:
    """The paper's cross-entropy between a softmax and each neighbouring visit's multi-hot codes."""
    shares = jax.nn.softmax(dense(weights["out"], visit_vectors(weights, codes, demographics)))[:, None]
    terms = -(neighbours * jnp.log(shares + 1e-8) + (1 - neighbours) * jnp.log(1 - shares + 1e-6)).sum(axis=-1)
    exists = neighbours.any(axis=-1)
    return (terms * exists).sum() / exists.sum().clip(1)


def code_loss(weights: Weights, one: Array, other: Array) -> Float[Array, ""]:
    """Skip-gram on the non-negative part of the first layer's weights."""
    vectors = jax.nn.relu(weights["codes"]["w"])
    return optax.softmax_cross_entropy_with_integer_labels(vectors[one] @ vectors.T, other).mean()


def loss(weights: Weights, batch: tuple[Array, ...]) -> Float[Array, ""]:
    return visit_loss(weights, *batch[:3]) + code_loss(weights, *batch[3:])


def med2vec(study: Study) -> Embedder:
    visits, rng, facts = (
        Visits.of(study),
        np.random.default_rng(study.config.seed),
        study.timeline.features["dem"],
    )
    # Only what is known on admission, so that a cut inside a stay sees nothing later.
    early = facts.time <= study.cohort.visits.start.to_numpy()[facts.owner]
    dem = incidence(
        facts.owner[early],
        facts.value[early],
        (len(visits.next), study.timeline.vocabulary.feature_counts[0]),
    )

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        rows = visits.draw(rng, part, BATCH, "a next visit")
        rows = np.where(rng.random(BATCH) < 0.5, rows, visits.next[rows])
        neighbours = visits.hot(np.stack([visits.previous[rows], visits.next[rows]], axis=1))
        return visits.hot(rows), dem[rows].toarray(), neighbours, *visits.code_pairs(rng, part, 2 * BATCH)

    weights = {
        "codes": dense_weights(rng, visits.count, study.width),
        "visit": dense_weights(rng, study.width + dem.shape[1], study.width),
        "out": dense_weights(rng, study.width, visits.count),
    }
    weights = fit(study, loss, weights, sample)

    def embed(known: Known) -> np.ndarray:
        return known.mean(np.asarray(visit_vectors(weights, known.codes, dem[known.visit].toarray())))

    return over_histories(study, embed)
