"""A graph autoencoder (eq. 3) over the training cohort's codes, which says which codes go together.

Two codes are linked if one is among the other's strongest partners within a moment. A code's features are the events
of all three views that it shares moments with. Both are sparse, so the cost grows with the pairs that occur.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy import sparse

from mpvaa_jax.arrays import incidence
from mpvaa_jax.model.gcn import GCN
from mpvaa_jax.recipes.timeline.events import NO_TOKEN, EventTokens
from mpvaa_jax.recipes.timeline.table import EventTable
from mpvaa_jax.recipes.timeline.vocabulary import Tokens

_MOST_EVENTS = 5_000_000
_NEIGHBOURS = 8
_FEATURES = 32
_WIDTH_IN_TRAINING = 32
_LEARNING_RATE = 0.01
_HELD_OUT_SHARE = 0.05
_PAIR_SHRINKAGE = 2.0
"""A pair that shares n moments keeps n / (n + 2) of its mutual information, so chance meetings count for little."""


def _association(events: EventTokens, tokens: Tokens) -> sparse.coo_array:
    """Measures how much more often than chance each code shares a moment with each token, [codes, tokens]."""
    token = events.key_tokens[events.key, 0]
    is_used = token != NO_TOKEN
    moment_tokens = incidence(events.moment[is_used], token[is_used], (int(events.moment[-1]) + 1, len(tokens.keys)))
    together = (moment_tokens[:, : len(tokens.vocabulary.codes)].T @ moment_tokens).tocoo()
    alone = moment_tokens.sum(axis=0)
    moments = np.count_nonzero(np.diff(moment_tokens.indptr))
    information = np.log(together.data * moments / (alone[together.row] * alone[together.col]))
    strength = information.clip(0) * together.data / (together.data + _PAIR_SHRINKAGE)
    return sparse.coo_array((strength, (together.row, together.col)), together.shape)


def _links(association: sparse.coo_array) -> Int[np.ndarray, "links 2"]:
    """Lists each linked pair of codes once."""
    pairs = pd.DataFrame({"code": association.row, "partner": association.col, "strength": association.data})
    pairs = pairs[(pairs.partner < association.shape[0]) & (pairs.partner != pairs.code) & (pairs.strength > 0)]
    strongest = pairs.sort_values("strength", ascending=False, kind="stable").groupby("code").head(_NEIGHBOURS)
    return np.unique(np.sort(strongest[["code", "partner"]].to_numpy(), axis=1), axis=0)


def _node_features(association: sparse.coo_array, seed: int) -> Float[np.ndarray, "codes features"]:
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    directions, _, _ = randomized_svd(
        normalize(association.tocsr()), min(_FEATURES, *association.shape), random_state=seed
    )
    return (directions * len(directions) ** 0.5).astype(np.float32)


def _scores(z: Float[Array, "codes width"], pairs: Any) -> Float[Array, " pairs"]:
    return (z[pairs[:, 0]] * z[pairs[:, 1]]).sum(axis=1)


def _train(
    features: Float[np.ndarray, "codes features"], links: Int[np.ndarray, "links 2"], steps: int, seed: int
) -> Array:
    """Trains the network to tell links from random pairs, and gives every code's vector."""
    both_ways = np.concatenate([links, links[:, ::-1]])
    graph = jraph.GraphsTuple(
        nodes=features,
        edges=None,
        senders=both_ways[:, 0],
        receivers=both_ways[:, 1],
        globals=None,
        n_node=np.array([len(features)]),
        n_edge=np.array([len(both_ways)]),
    )
    network = GCN(_WIDTH_IN_TRAINING, softmax=False)
    optimizer = optax.adam(_LEARNING_RATE)

    @jax.jit
    def train(graph: jraph.GraphsTuple, links: Array, key: PRNGKeyArray) -> Any:
        def loss(params: Any, step: Array) -> Array:
            z: Any = network.apply(params, graph)
            strangers = jax.random.randint(jax.random.fold_in(key, step), links.shape, 0, len(z))
            return (jax.nn.softplus(-_scores(z, links)) + jax.nn.softplus(_scores(z, strangers))).mean()

        def update(step: Array, state: tuple[Any, optax.OptState]) -> tuple[Any, optax.OptState]:
            params, optimizer_state = state
            updates, optimizer_state = optimizer.update(jax.grad(loss)(params, step), optimizer_state)
            return optax.apply_updates(params, updates), optimizer_state

        first = network.init(key, graph)
        params, _ = jax.lax.fori_loop(0, steps, update, (first, optimizer.init(first)))
        return network.apply(params, graph)

    return train(graph, jnp.asarray(links), jax.random.key(seed))


def fit_graph(
    table: EventTable, patients: Int[np.ndarray, " patients"], *, width: int, steps: int, seed: int
) -> tuple[Float[np.ndarray, "codes width"], float | None]:
    """Trains the graph autoencoder.

    `patients` is the training patients, [patients]. If they have over 5 million events, a sample of them is used.
    Returns each code's vector, with entries of about unit size, [codes, width], and the AUROC of telling held-out links
    from random pairs. A code with no link gets zeros, and without any held-out link the AUROC is None.
    """
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(seed)
    sample = table.first_few(np.random.default_rng(seed).permutation(patients), _MOST_EVENTS)
    association = _association(table.excerpt(np.sort(sample)), table.tokens)
    codes = association.shape[0]
    links = rng.permutation(_links(association))
    if not len(links):
        return np.zeros((codes, width), np.float32), None
    held_out, links = np.split(links, [int(_HELD_OUT_SHARE * len(links))])
    z = np.asarray(_train(_node_features(association, seed), links, steps, seed))

    auroc = None
    if len(held_out):
        pairs = np.concatenate([held_out, rng.integers(codes, size=held_out.shape)])
        is_link = np.arange(len(pairs)) < len(held_out)
        auroc = float(roc_auc_score(is_link, _scores(jnp.asarray(z), pairs)))
    vectors = (z - z.mean(axis=0)) @ rng.standard_normal((_WIDTH_IN_TRAINING, width), np.float32)
    vectors /= vectors.std() + 1e-6
    vectors[~np.isin(np.arange(codes), links)] = 0
    return vectors, auroc
