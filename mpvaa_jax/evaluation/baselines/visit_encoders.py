"""LIN, NL-One and NL-MLP (§3.4): encoders of a multi-hot visit, started from GloVe.

The paper gives them no loss. Here each is trained to predict the next visit's codes. A history is the mean of its
visits' vectors.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.evaluation.baselines.glove import glove_vectors
from mpvaa_jax.evaluation.baselines.training import BATCH_SIZE, Weights, dense, dense_weights, fit, next_visit_loss
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, KnownVisits, from_known_visits
from mpvaa_jax.tasks.study import Embedder, Study


def encode(weights: Weights, codes: Float[Any, "visits codes"], activations: int) -> Float[Any, "visits width"]:
    """Turns visits into vectors."""
    vectors = codes @ weights["codes"]
    if activations >= 1:
        vectors = jax.nn.relu(vectors)
    if activations == 2:
        vectors = jax.nn.relu(dense(weights["second"], vectors))
    return vectors


def _initial_code_vectors(study: Study) -> Float[np.ndarray, "codes width"]:
    """Shrinks GloVe's vectors until a visit's sum is of unit size. The sum of a long visit's would kill most ReLUs."""
    vectors = glove_vectors(study)
    visit_sums = CodedVisits.of(study).training_codes() @ vectors
    root_mean_square = float(np.sqrt(np.square(visit_sums).mean()))
    return vectors / max(1.0, root_mean_square)


def _fit_encoder(study: Study, activations: int) -> Embedder:
    visits = CodedVisits.of(study)

    def loss(
        weights: Weights, batch: tuple[Float[Array, "visits codes"], Float[Array, "visits codes"]]
    ) -> Float[Array, ""]:
        codes, next_codes = batch
        logits = dense(weights["out"], encode(weights, codes, activations))
        return next_visit_loss(logits, next_codes)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        rows = visits.draw(rng, part, BATCH_SIZE, having="a next visit")
        return visits.multi_hot(rows), visits.multi_hot(visits.next[rows])

    rng = np.random.default_rng(study.config.seed)
    weights = {
        "codes": _initial_code_vectors(study),
        "second": dense_weights(rng, study.width, study.width),
        "out": dense_weights(rng, study.width, visits.code_count),
    }
    weights = fit(study, loss, weights, sample)

    def embed(known: KnownVisits) -> Float[np.ndarray, "cuts width"]:
        vectors = encode(weights, known.codes, activations)
        return known.history_means(np.asarray(vectors))

    return from_known_visits(study, embed)


def lin(study: Study) -> Embedder:
    """Fits LIN, in which a visit is the sum of its codes' vectors."""
    return _fit_encoder(study, activations=0)


def nl_one(study: Study) -> Embedder:
    """Fits NL-One, which passes the sum of a visit's code vectors through a ReLU."""
    return _fit_encoder(study, activations=1)


def nl_mlp(study: Study) -> Embedder:
    """Fits NL-MLP, which adds a dense layer and a second ReLU to NL-One."""
    return _fit_encoder(study, activations=2)
