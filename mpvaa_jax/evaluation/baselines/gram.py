"""GRAM (§3.4; Choi et al. 2017): a code is an attention-weighted mix of itself and its ancestors.

Codes and their ancestors are the nodes of a hierarchy, and each node has a basic vector. The basic vectors start from
GloVe over visits with their ancestors added, and are trained by a GRU that predicts the next visit. The ancestors are
ICD prefixes, or those of the file in `eval.hierarchy`.
"""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int

from mpvaa_jax.arrays import incidence
from mpvaa_jax.evaluation.baselines.glove import fit_glove
from mpvaa_jax.evaluation.baselines.training import (
    BATCH_SIZE,
    RECURRENT_INIT,
    Weights,
    dense,
    dense_weights,
    fit,
    next_visit_loss,
    recurrent_weights,
)
from mpvaa_jax.evaluation.baselines.visits import CodedVisits, from_code_vectors
from mpvaa_jax.readers.codes.maps import find_group_rows, read_groups
from mpvaa_jax.tasks.study import Embedder, Study

_ATTENTION_WIDTH = 100
_INITIAL_SCORE_SCALE = 0.1
_LATEST_VISITS = 4
"""How many visits of a history the GRU reads."""
_MOST_PREFIXES = 4
"""Only a code's longest prefixes are its ancestors."""


def _prefix_path(key: str) -> list[str]:
    """Names a code, then its prefixes if it is an ICD code, then its kind."""
    kind, system, code = key.split("/", 2)
    if not system.startswith("ICD"):
        return [key, kind]
    prefixes = [f"{kind}/{system}/{code[:length]}*" for length in range(1, len(code))]
    return [key, *prefixes[-_MOST_PREFIXES:], kind]


def ancestry(keys: list[str], hierarchy: str) -> Int[np.ndarray, "codes depth"]:
    """Lists each code's own node, then its ancestors', then -1 as padding. The codes are the first nodes.

    A code in the files that `hierarchy` names has its groups as ancestors, and any other its prefixes. The last
    ancestor is always its kind.

    Examples:
        The first two codes share the prefixes 4 and 42, and their kind.

        >>> ancestry(["diagnosis/ICD9/427", "diagnosis/ICD9/428", "medication/NDC/1"], hierarchy="")
        array([[ 0,  3,  5,  6],
               [ 1,  3,  5,  6],
               [ 2,  4, -1, -1]])
    """
    paths = [_prefix_path(key) for key in keys]
    if hierarchy:
        groups = read_groups(hierarchy)
        for code, row in enumerate(find_group_rows(keys, groups)):
            if row >= 0:
                key, *_, kind = paths[code]
                ancestors = [f"{kind}/{name}" for name in groups.ancestors[row]]
                paths[code] = [key, *ancestors, kind]
    # Numbering level by level puts the codes first. The padding, None, is numbered -1.
    levels = np.array(list(itertools.zip_longest(*paths)), object)
    nodes, _ = pd.factorize(levels.ravel())
    return nodes.reshape(levels.shape).T


def code_vectors(weights: Weights, nodes: Int[np.ndarray, "codes depth"]) -> Float[Array, "codes width"]:
    """Mixes the basic vectors of each code and its ancestors, by attention."""
    basic = jnp.asarray(weights["basic"])
    as_child = dense(weights["child"], basic)[nodes[:, :1]]
    as_ancestor = dense(weights["ancestor"], basic)[nodes]
    scores = jnp.tanh(as_child + as_ancestor) @ weights["score"]
    attention = jax.nn.softmax(scores, where=nodes >= 0)
    return jnp.einsum("ca,cad->cd", attention, basic[nodes])


def _initial_weights(study: Study, nodes: Int[np.ndarray, "codes depth"], gru: nn.Module) -> Weights:
    visits = CodedVisits.of(study)
    width = study.width
    rng = np.random.default_rng(study.config.seed)
    code, level = np.nonzero(nodes >= 0)
    nodes_of_codes = incidence(code, nodes[code, level], (len(nodes), nodes.max() + 1))
    return {
        "basic": fit_glove(study, visits.training_codes() @ nodes_of_codes),
        "child": dense_weights(rng, width, _ATTENTION_WIDTH),
        "ancestor": dense_weights(rng, width, _ATTENTION_WIDTH),
        "score": rng.standard_normal(_ATTENTION_WIDTH, np.float32) * _INITIAL_SCORE_SCALE,
        "gru": recurrent_weights(gru, study.config.seed, jnp.zeros((1, 1, width))),
        "out": dense_weights(rng, width, visits.code_count),
    }


def gram(study: Study) -> Embedder:
    """Fits GRAM. The GRU serves only to train the code vectors, from which histories are embedded."""
    visits = CodedVisits.of(study)
    nodes = ancestry(study.encoded.vocabulary.codes, study.config.eval.hierarchy)
    gru = nn.RNN(nn.GRUCell(study.width, recurrent_kernel_init=RECURRENT_INIT))

    def loss(
        weights: Weights, batch: tuple[Float[Array, "batch visits codes"], Float[Array, "batch codes"]]
    ) -> Float[Array, ""]:
        history_codes, next_codes = batch
        visit_vectors = jnp.tanh(history_codes @ code_vectors(weights, nodes))
        states: Any = gru.apply(weights["gru"], visit_vectors)
        logits = dense(weights["out"], states[:, -1])
        return next_visit_loss(logits, next_codes)

    def sample(rng: np.random.Generator, part: str) -> tuple[np.ndarray, ...]:
        rows = visits.draw(rng, part, BATCH_SIZE, having="a next visit")
        histories = visits.leading_up_to(rows, _LATEST_VISITS)
        return visits.multi_hot(histories), visits.multi_hot(visits.next[rows])

    weights = _initial_weights(study, nodes, gru)
    weights = fit(study, loss, weights, sample)
    return from_code_vectors(study, np.asarray(code_vectors(weights, nodes)))
