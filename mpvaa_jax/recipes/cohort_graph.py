"""One graph autoencoder a view over the whole training cohort (`graph.scope = "cohort"`).

Such a graph is dense, so it is a matrix and not an edge list. Its hubs make the rows of Â X nearly
equal, and a network fed them as they are learns nothing. So W0 is trained in the whitened basis of the
leading directions of Â X, which is eq. 3 with a better-conditioned parametrisation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float
from scipy import sparse

from mpvaa_jax.batching.graphs import binary, incidence
from mpvaa_jax.config import View
from mpvaa_jax.model.losses import edge_loss
from mpvaa_jax.views import demographics
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.timeline import Timeline

_RANK = 128
_SAMPLE = 512
_SLICE = 1024
_HELD_OUT = 0.02
_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class CohortGraph:
    tables: Float[np.ndarray, "codes views width"]
    """Eq. 3 before its softmax, with each feature standardised over the codes."""
    auroc: dict[str, float]
    """How well each view tells held-out edges from absent ones."""


def _matrix(facts: Facts, used: Bool[np.ndarray, " owners"], columns: int) -> sparse.csr_array:
    owner = facts.owner
    return incidence(owner[used[owner]], facts.value[used[owner]], (len(used), columns))


def _code_features(timeline: Timeline, view: View, visits: np.ndarray, codes: sparse.csr_array) -> sparse.csr_array:
    """Which features each code occurs with. `codes` is visits by codes."""
    count = len(timeline.vocabulary.features[view])
    if view != "notes":
        features = _matrix(timeline.features[view], visits, count)
        return binary(
            codes.T @ (features[:, : demographics.dice_features(timeline.config)] if view == "dem" else features)
        )
    tokens = timeline.tokens
    contexts, token = _matrix(timeline.contexts, visits[tokens.owner], count), np.arange(len(tokens.value))
    own = incidence(tokens.value, token, (codes.shape[1], len(token))) @ contexts
    around = incidence(tokens.owner, token, (len(visits), len(token))) @ contexts
    silent = sparse.diags_array((np.diff(own.indptr) == 0).astype(np.float32))
    borrowed = (silent @ codes.T) @ around
    borrowed.eliminate_zeros()
    return binary(own + borrowed)


def _slices(count: int) -> Iterator[slice]:
    return (slice(first, first + _SLICE) for first in range(0, count, _SLICE))


def _dice(features: sparse.csr_array) -> Float[np.ndarray, "codes codes"]:
    size, dense = np.diff(features.indptr).astype(np.float32), features.toarray()
    out = np.empty((len(size), len(size)), np.float32)
    for rows in _slices(len(size)):
        out[rows] = 2 * (dense[rows] @ dense.T) / np.maximum(size[rows, None] + size, 1)
    np.fill_diagonal(out, 1)
    return out


def _whitened(
    adjacency: np.ndarray, similarity: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "codes rank"]:
    """An orthogonal basis, of unit variance, for the leading left singular directions of Â X."""
    rank = min(_RANK, len(adjacency))
    basis = np.linalg.qr(adjacency @ (similarity @ rng.standard_normal((len(adjacency), rank), np.float32)))[0]
    left, strength, _ = np.linalg.svd((basis.T @ adjacency) @ similarity, full_matrices=False)
    # Directions at the level of rounding error are noise, and stay out.
    return (basis @ left) * (strength > 1e-6 * strength[0]) * np.float32(len(adjacency) ** 0.5)


@jax.jit
def _outputs(weights: dict[str, Array], inputs: Array, rows: Float[Array, "rows codes"]) -> Float[Array, "rows width"]:
    return (rows @ jax.nn.relu(inputs @ weights["w0"])) @ weights["w1"]


@jax.jit
def _learn(state: tuple, inputs: Array, rows: Array, linked: Array, unlinked: Array) -> tuple:
    gradients = jax.grad(lambda w: edge_loss(_outputs(w, inputs, rows)[:, None], linked, unlinked))(state[0])
    updates, optimizer = optax.adam(_LEARNING_RATE).update(gradients, state[1])
    return optax.apply_updates(state[0], updates), optimizer


def fit_cohort_graph(
    timeline: Timeline,
    training: Bool[np.ndarray, " patients"],
    views: tuple[View, ...],
    *,
    width: int,
    steps: int,
    seed: int,
) -> CohortGraph:
    from sklearn.metrics import roc_auc_score

    rng, count = np.random.default_rng(seed), len(timeline.vocabulary.codes)
    visits = training[timeline.cohort.visit_patient]
    codes = _matrix(timeline.tokens, visits, count)
    linked = np.empty((count, count), bool)
    for rows in _slices(count):
        linked[rows] = (codes[:, rows].T @ codes).toarray() > 0
    # Some pairs, linked or not, are kept from the network and from its loss, to score it on.
    left, right = rng.integers(count, size=(2, min(int(_HELD_OUT * count**2 / 2) + 1, 200_000)))
    left, right = left[left != right], right[left != right]
    truth, hidden = linked[left, right], np.zeros_like(linked)
    hidden[left, right] = hidden[right, left] = True
    linked &= ~hidden
    np.fill_diagonal(linked, True)
    adjacency = linked.astype(np.float32)
    scale = adjacency.sum(axis=1) ** -0.5
    adjacency *= scale[:, None]
    adjacency *= scale

    tables, auroc = [], {}
    for view in views:
        inputs = jnp.asarray(_whitened(adjacency, _dice(_code_features(timeline, view, visits, codes)), rng))
        shapes = {"w0": (inputs.shape[1], width), "w1": (width, width)}
        weights = {k: rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for k, shape in shapes.items()}
        state = weights, optax.adam(_LEARNING_RATE).init(weights)
        for _ in range(steps):
            sample = np.sort(rng.choice(count, min(_SAMPLE, count), replace=False))
            edges, unseen = linked[np.ix_(sample, sample)], hidden[np.ix_(sample, sample)]
            state = jax.block_until_ready(
                _learn(state, inputs, adjacency[sample], edges * 1.0, (~edges & ~unseen) * 1.0)
            )
        z = np.concatenate([_outputs(state[0], inputs, adjacency[rows]) for rows in _slices(count)])
        if 0 < truth.sum() < len(truth):
            scores = [np.einsum("pd,pd->p", z[left[part]], z[right[part]]) for part in _slices(len(left))]
            auroc[str(view)] = float(roc_auc_score(truth, np.concatenate(scores)))
        tables.append((z - z.mean(axis=0)) / (z.std(axis=0) + 1e-6))
    return CohortGraph(np.stack(tables, axis=1), auroc)
