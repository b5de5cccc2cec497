"""Med2Vec (§3.4; Choi et al. 2016): a visit predicts its neighbours, and a code the other codes of its visit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import incidence
from mpvaa_jax.config import VIEWS
from mpvaa_jax.evaluation.baselines.training import BATCH_SIZE, Weights, dense, dense_weights, fit
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, KnownVisits, from_known_visits
from mpvaa_jax.tasks.study import Embedder, Study

_PAIRS_PER_STEP = 2 * BATCH_SIZE
# These keep the logs finite. Near 1 a float32 is too coarse for the smaller one.
_EPSILON_NEAR_ZERO = 1e-8
_EPSILON_NEAR_ONE = 1e-6


def visit_vectors(
    weights: Weights, codes: Float[Any, "visits codes"], demographics: Float[Any, "visits features"]
) -> Float[Array, "visits width"]:
    """Encodes visits with two layers, of which the second also reads the demographics."""
    hidden = jax.nn.relu(dense(weights["codes"], codes))
    with_demographics = jnp.concatenate([hidden, demographics], axis=-1)
    return jax.nn.relu(dense(weights["visit"], with_demographics))


def visit_loss(
    weights: Weights,
    codes: Float[Array, "visits codes"],
    demographics: Float[Array, "visits features"],
    neighbours: Float[Array, "visits 2 codes"],
) -> Float[Array, ""]:
    """Scores a visit's softmax over the codes by its binary cross-entropy with each neighbour, as Choi et al. do."""
    logits = dense(weights["out"], visit_vectors(weights, codes, demographics))
    probabilities = jax.nn.softmax(logits)[:, None]
    present_terms = neighbours * jnp.log(probabilities + _EPSILON_NEAR_ZERO)
    absent_terms = (1 - neighbours) * jnp.log(1 - probabilities + _EPSILON_NEAR_ONE)
    cross_entropy = -(present_terms + absent_terms).sum(axis=-1)
    exists = neighbours.any(axis=-1)
    return (cross_entropy * exists).sum() / exists.sum().clip(1)


def code_loss(weights: Weights, target: Int[Array, " pairs"], context: Int[Array, " pairs"]) -> Float[Array, ""]:
    """Scores skip-gram on the non-negative part of the first layer's weights."""
    vectors = jax.nn.relu(weights["codes"]["w"])
    logits = vectors[target] @ vectors.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, context).mean()


def loss(weights: Weights, batch: tuple[Array, ...]) -> Float[Array, ""]:
    """Adds the visit loss and the code loss."""
    codes, demographics, neighbours, target, context = batch
    return visit_loss(weights, codes, demographics, neighbours) + code_loss(weights, target, context)


def _demographics_on_admission(study: Study) -> sparse.csr_array:
    """Gives [visits, features]. Later facts are left out, so that a cut inside a stay sees nothing after it."""
    facts = study.encoded.features["dem"]
    admission_times = study.cohort.visits.start.to_numpy()
    known = facts.time <= admission_times[facts.owner]
    feature_count = study.encoded.vocabulary.feature_counts[VIEWS.index("dem")]
    return incidence(facts.owner[known], facts.value[known], (len(admission_times), feature_count))


def med2vec(study: Study) -> Embedder:
    """Fits Med2Vec. A history is the mean of its visits' vectors."""
    visits = CodedVisits.of(study)
    demographics = _demographics_on_admission(study)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        # Either of two consecutive visits is taken, so that each has a neighbour and last visits are drawn too.
        earlier = visits.draw(rng, part, BATCH_SIZE, having="a next visit")
        takes_earlier = rng.random(BATCH_SIZE) < 0.5
        rows = np.where(takes_earlier, earlier, visits.next[earlier])
        neighbours = np.stack([visits.previous[rows], visits.next[rows]], axis=1)
        target, context = visits.draw_code_pairs(rng, part, _PAIRS_PER_STEP)
        return visits.multi_hot(rows), demographics[rows].toarray(), visits.multi_hot(neighbours), target, context

    rng = np.random.default_rng(study.config.seed)
    weights = {
        "codes": dense_weights(rng, visits.code_count, study.width),
        "visit": dense_weights(rng, study.width + demographics.shape[1], study.width),
        "out": dense_weights(rng, study.width, visits.code_count),
    }
    weights = fit(study, loss, weights, sample)

    def embed(known: KnownVisits) -> Float[np.ndarray, "cuts width"]:
        vectors = visit_vectors(weights, known.codes, demographics[known.visit].toarray())
        return known.history_means(np.asarray(vectors))

    return from_known_visits(study, embed)
