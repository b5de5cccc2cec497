"""GloVe (§3.4; Pennington et al. 2014): weighted least squares on the log of how often two codes share a visit."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from mpvaa_jax.errors import InputError
from mpvaa_jax.evaluation.baselines.training import Weights, fit, pairs_per_step, small_uniform_vectors
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, from_code_vectors
from mpvaa_jax.tasks.study import Embedder, Study

_FULL_WEIGHT_COUNT = 100.0
"""GloVe's x_max: a pair that is seen this often, or more, has weight 1."""
_WEIGHT_POWER = 0.75
"""GloVe's α, which sets how fast the weight of a rarer pair falls."""
_FEWEST_PAIRS = 2048
_LEARNING_RATE = 0.01


def loss(
    weights: Weights, batch: tuple[Int[Array, " pairs"], Int[Array, " pairs"], Float[Array, " pairs"]]
) -> Float[Array, ""]:
    """Scores how well two codes' dot product and biases give the log of how often they share a visit."""
    target, context, count = batch
    dot_product = (weights["target"][target] * weights["context"][context]).sum(axis=-1)
    predicted = dot_product + weights["target_bias"][target] + weights["context_bias"][context]
    pair_weight = jnp.minimum(count / _FULL_WEIGHT_COUNT, 1) ** _WEIGHT_POWER
    return jnp.mean(pair_weight * jnp.square(predicted - jnp.log(count)))


def fit_glove(study: Study, occurrences: sparse.csr_array) -> Float[np.ndarray, "columns width"]:
    """Fits a vector to each column of a matrix, from how often the columns occur together."""
    counts = (occurrences.T @ occurrences).tocoo()
    pairs = np.flatnonzero(counts.row != counts.col)
    if not len(pairs):
        raise InputError("no train visit has two codes")
    batch_size = pairs_per_step(len(pairs), _FEWEST_PAIRS)

    # Validation patients' counts are on another scale, so a fixed sample of these pairs stands in for them.
    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        drawn = rng.choice(pairs, batch_size)
        return counts.row[drawn], counts.col[drawn], counts.data[drawn]

    rng = np.random.default_rng(study.config.seed)
    columns = occurrences.shape[1]
    weights = {
        "target": small_uniform_vectors(rng, columns, study.width),
        "context": small_uniform_vectors(rng, columns, study.width),
        "target_bias": np.zeros(columns, np.float32),
        "context_bias": np.zeros(columns, np.float32),
    }
    weights = fit(study, loss, weights, sample, _LEARNING_RATE)
    return weights["target"] + weights["context"]


def glove_vectors(study: Study) -> Float[np.ndarray, "codes width"]:
    """Gives GloVe's code vectors, which are fitted once for each seed."""
    visits = CodedVisits.of(study)
    return study.once(("glove", study.config.seed), lambda: fit_glove(study, visits.training_codes()))


def glove(study: Study) -> Embedder:
    """Fits GloVe, with a visit as the window."""
    return from_code_vectors(study, glove_vectors(study))
