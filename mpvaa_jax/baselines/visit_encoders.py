"""LIN, NL-One and NL-MLP: encoders of a multi-hot visit, started from GloVe.

The paper gives them no loss. Here each is trained to predict the next visit's codes.
"""

from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from mpvaa_jax.baselines.glove import glove_vectors
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import BATCH, Weights, dense, dense_weights, fit
from mpvaa_jax.baselines.visits import Visits, over_histories


def encode(weights: Weights, codes: Any, activations: int) -> Float[Array, "visits width"]:
    x = codes @ weights["codes"]
    x = jax.nn.relu(x) if activations else x
    return jax.nn.relu(dense(weights["second"], x)) if activations == 2 else x


def _start(study: Study) -> Float[np.ndarray, "codes width"]:
    """GloVe's vectors, shrunk until a visit's sum is of unit size. The sum of a long visit's would kill most ReLUs."""
    vectors, visits = glove_vectors(study), Visits.of(study)
    sums = visits.codes[visits.of_part["train"]] @ vectors
    return vectors / max(1.0, float(np.sqrt(np.square(sums).mean())))


def _encoder(study: Study, activations: int) -> Embedder:
    visits, rng = Visits.of(study), np.random.default_rng(study.config.seed)

    def loss(weights: Weights, batch: tuple[Array, Array]) -> Float[Array, ""]:
        logits = dense(weights["out"], encode(weights, batch[0], activations))
        return optax.softmax_cross_entropy(logits, batch[1] / batch[1].sum(-1, keepdims=True)).mean()

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, np.ndarray]:
        rows = visits.draw(rng, part, BATCH, "a next visit")
        return visits.hot(rows), visits.hot(visits.next[rows])

    layers = {
        "second": dense_weights(rng, study.width, study.width),
        "out": dense_weights(rng, study.width, visits.count),
    }
    weights = fit(study, loss, {"codes": _start(study)} | layers, sample)
    return over_histories(study, lambda known: known.mean(np.asarray(encode(weights, known.codes, activations))))


def lin(study: Study) -> Embedder:
    return _encoder(study, 0)


def nl_one(study: Study) -> Embedder:
    return _encoder(study, 1)


def nl_mlp(study: Study) -> Embedder:
    return _encoder(study, 2)
