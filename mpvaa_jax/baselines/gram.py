"""GRAM (Choi et al. 2017): a code is an attention-weighted mix of itself and its ancestors.

The basic vectors start from GloVe over visits with their ancestors added, and are trained by a GRU
that predicts the next visit. The ancestors are ICD prefixes, or those of the file in `eval.hierarchy`.
"""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int

from mpvaa_jax.baselines.glove import fit_glove
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import BATCH, RECURRENT, Weights, dense, dense_weights, fit, recurrent_weights
from mpvaa_jax.baselines.visits import Visits, from_code_vectors
from mpvaa_jax.batching.graphs import incidence
from mpvaa_jax.records.codes.maps import look_up, read_groups

_ATTENTION_WIDTH = 100
_VISITS = 4


def ancestry(keys: list[str], hierarchy: str) -> Int[np.ndarray, "codes depth"]:
    """Each code's own node, then its ancestors', then -1. Codes are the first nodes."""
    paths = []
    for key in keys:
        kind, system, code = key.split("/", 2)
        prefixes = (
            [f"{kind}/{system}/{code[:size]}*" for size in range(1, len(code))] if system.startswith("ICD") else []
        )
        paths.append([key, *prefixes[-4:], kind])
    if hierarchy:
        table = read_groups(hierarchy)
        for path, row in zip(paths, look_up(keys, table), strict=True):
            if row >= 0:
                path[1:-1] = [f"{path[-1]}/{name}" for name in table.ancestors[row]]
    levels = np.array(list(itertools.zip_longest(*paths)), object)
    return pd.factorize(levels.ravel())[0].reshape(levels.shape).T


def code_vectors(weights: Weights, nodes: Int[np.ndarray, "codes depth"]) -> Float[Array, "codes width"]:
    basic = jnp.asarray(weights["basic"])
    hidden = dense(weights["child"], basic)[nodes[:, :1]] + dense(weights["ancestor"], basic)[nodes]
    attention = jax.nn.softmax(jnp.tanh(hidden) @ weights["score"], where=nodes >= 0)
    return jnp.einsum("ca,cad->cd", attention, basic[nodes])


def gram(study: Study) -> Embedder:
    visits, rng, width = Visits.of(study), np.random.default_rng(study.config.seed), study.width
    nodes = ancestry(study.timeline.vocabulary.codes, study.config.eval.hierarchy)
    above = incidence(np.nonzero(nodes >= 0)[0], nodes[nodes >= 0], (len(nodes), nodes.max() + 1))
    gru = nn.RNN(nn.GRUCell(width, recurrent_kernel_init=RECURRENT))

    def loss(weights: Weights, batch: tuple[Array, Array]) -> Float[Array, ""]:
        history, following = batch
        states: Any = gru.apply(weights["gru"], jnp.tanh(history @ code_vectors(weights, nodes)))
        return optax.softmax_cross_entropy(
            dense(weights["out"], states[:, -1]), following / following.sum(-1, keepdims=True)
        ).mean()

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, np.ndarray]:
        rows = visits.draw(rng, part, BATCH, "a next visit")
        return visits.hot(visits.leading_up_to(rows, _VISITS)), visits.hot(visits.next[rows])

    weights = {
        "basic": fit_glove(study, visits.codes[visits.of_part["train"]] @ above),
        "child": dense_weights(rng, width, _ATTENTION_WIDTH),
        "ancestor": dense_weights(rng, width, _ATTENTION_WIDTH),
        "score": rng.standard_normal(_ATTENTION_WIDTH, np.float32) * 0.1,
        "gru": recurrent_weights(gru, study.config.seed, jnp.zeros((1, 1, width))),
        "out": dense_weights(rng, width, visits.count),
    }
    return from_code_vectors(study, np.asarray(code_vectors(fit(study, loss, weights, sample), nodes)))
