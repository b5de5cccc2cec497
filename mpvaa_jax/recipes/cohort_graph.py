"""One graph autoencoder a view (eqs. 2-3) over the whole training cohort (`graph.scope = "cohort"`).

Such a graph is dense, so it is a matrix and not an edge list. Its hubs make the rows of Â X nearly
equal, and a network fed them as they are learns nothing. So W0 is trained in the whitened basis of the
leading directions of Â X, which is eq. 3 with a better-conditioned parametrisation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import binary, incidence
from mpvaa_jax.config import View
from mpvaa_jax.model.losses import edge_loss
from mpvaa_jax.views import demographics
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.facts import Facts

_RANK = 128
"""How many leading directions of Â X the network reads."""
_WEAKEST_DIRECTION = 1e-6
"""A direction whose singular value is under this share of the largest is rounding error, and stays out."""
_CODES_PER_STEP = 512
_SLICE_ROWS = 1024
"""Large products are computed this many rows at a time, to bound their memory."""
_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT_PAIRS = 200_000
_LEARNING_RATE = 0.01
_Weights = dict[str, Any]
"""`w0` [rank, width] and `w1` [width, width]."""


@dataclass(frozen=True)
class CohortGraph:
    """What the cohort-wide graph autoencoders learned.

    Attributes:
        tables: Eq. 3 before its softmax, with each feature standardised over the codes, [codes, views, width].
        auroc: How well each view tells held-out edges from absent ones. It is empty if the held-out pairs are
            all of one kind.
    """

    tables: Float[np.ndarray, "codes views width"]
    auroc: dict[str, float]


class _HeldOut(NamedTuple):
    """Pairs of codes, linked or not, that are kept from the network and from its loss, to score it on."""

    left: Int[np.ndarray, " pairs"]
    right: Int[np.ndarray, " pairs"]
    linked: Bool[np.ndarray, " pairs"]


class _Graph(NamedTuple):
    """The graph that the views share. `linked` is A + I without the held-out pairs, and `adjacency` is its Â."""

    linked: Bool[np.ndarray, "codes codes"]
    is_held_out: Bool[np.ndarray, "codes codes"]
    adjacency: Float[np.ndarray, "codes codes"]


def _slices(count: int) -> Iterator[slice]:
    return (slice(first, first + _SLICE_ROWS) for first in range(0, count, _SLICE_ROWS))


def _fact_matrix(facts: Facts, used: Bool[np.ndarray, " owners"], values: int) -> sparse.csr_array:
    """Marks which values each owner has, [owners, values]. The rows of owners that are not used are empty."""
    owner = facts.owner
    is_used = used[owner]
    return incidence(owner[is_used], facts.value[is_used], (len(used), values))


def _co_occurrence(visit_codes: sparse.csr_array) -> Bool[np.ndarray, "codes codes"]:
    """Marks the pairs of codes that share a visit, which is the paper's A."""
    codes = visit_codes.shape[1]
    linked = np.empty((codes, codes), bool)
    for rows in _slices(codes):
        linked[rows] = (visit_codes[:, rows].T @ visit_codes).toarray() > 0
    return linked


def _build_graph(visit_codes: sparse.csr_array, rng: np.random.Generator) -> tuple[_Graph, _HeldOut]:
    """Links the codes that share a visit, holds some pairs out, and normalises the rest as eq. 3 does."""
    linked = _co_occurrence(visit_codes)
    codes = len(linked)
    draws = min(int(_HELD_OUT_SHARE * codes**2 / 2) + 1, _MOST_HELD_OUT_PAIRS)
    left, right = rng.integers(codes, size=(2, draws))
    distinct = left != right
    left = left[distinct]
    right = right[distinct]
    held_out = _HeldOut(left, right, linked[left, right])

    is_held_out = np.zeros_like(linked)
    is_held_out[left, right] = True
    is_held_out[right, left] = True
    linked &= ~is_held_out
    np.fill_diagonal(linked, True)

    adjacency = linked.astype(np.float32)
    scale = adjacency.sum(axis=1) ** -0.5
    adjacency *= scale[:, None]
    adjacency *= scale
    return _Graph(linked, is_held_out, adjacency), held_out


def _code_features(
    encoded: EncodedCohort, view: View, training_visits: Bool[np.ndarray, " visits"], visit_codes: sparse.csr_array
) -> sparse.csr_array:
    """Marks which features each code occurs with (§2.1.3), [codes, features]."""
    if view == "notes":
        return _code_contexts(encoded, training_visits, visit_codes)
    visit_features = _fact_matrix(encoded.features[view], training_visits, len(encoded.vocabulary.features[view]))
    if view == "dem":
        visit_features = visit_features[:, : demographics.dice_features(encoded.config)]
    return binary(visit_codes.T @ visit_features)


def _code_contexts(
    encoded: EncodedCohort, training_visits: Bool[np.ndarray, " visits"], visit_codes: sparse.csr_array
) -> sparse.csr_array:
    """Marks the terms around each code's mentions in notes, [codes, terms]."""
    visits, codes = visit_codes.shape
    tokens = encoded.tokens
    terms = len(encoded.vocabulary.features["notes"])
    token_contexts = _fact_matrix(encoded.contexts, training_visits[tokens.owner], terms)
    token = np.arange(len(tokens.value))
    code_contexts = incidence(tokens.value, token, (codes, len(token))) @ token_contexts
    visit_contexts = incidence(tokens.owner, token, (visits, len(token))) @ token_contexts
    # A code with no mention takes the contexts of the codes that share its visits.
    is_unmentioned = np.diff(code_contexts.indptr) == 0
    unmentioned_visits = sparse.diags_array(is_unmentioned.astype(np.float32)) @ visit_codes.T
    borrowed = unmentioned_visits @ visit_contexts
    borrowed.eliminate_zeros()
    return binary(code_contexts + borrowed)


def _dice(code_features: sparse.csr_array) -> Float[np.ndarray, "codes codes"]:
    """Computes eq. 2 between all codes, which is the paper's X."""
    feature_count = np.diff(code_features.indptr).astype(np.float32)
    codes = len(feature_count)
    dense = code_features.toarray()
    similarity = np.empty((codes, codes), np.float32)
    for rows in _slices(codes):
        similarity[rows] = 2 * (dense[rows] @ dense.T) / np.maximum(feature_count[rows, None] + feature_count, 1)
    np.fill_diagonal(similarity, 1)
    return similarity


def _whitened(
    adjacency: Float[np.ndarray, "codes codes"], similarity: Float[np.ndarray, "codes codes"], rng: np.random.Generator
) -> Float[np.ndarray, "codes rank"]:
    """Finds an orthogonal basis, of unit variance, for the leading left singular directions of Â X."""
    codes = len(adjacency)
    # A randomised SVD, which never forms Â X.
    probes = rng.standard_normal((codes, min(_RANK, codes)), np.float32)
    basis, _ = np.linalg.qr(adjacency @ (similarity @ probes))
    rotation, strengths, _ = np.linalg.svd((basis.T @ adjacency) @ similarity, full_matrices=False)
    is_signal = strengths > _WEAKEST_DIRECTION * strengths[0]
    return (basis @ rotation) * is_signal * np.float32(codes**0.5)


@jax.jit
def _code_vectors(
    weights: _Weights, inputs: Float[Array, "codes rank"], adjacency_rows: Float[Array, "rows codes"]
) -> Float[Array, "rows width"]:
    """Computes some rows of eq. 3 before its softmax, with `inputs` in the place of Â X."""
    hidden = jax.nn.relu(inputs @ weights["w0"])
    return (adjacency_rows @ hidden) @ weights["w1"]


@jax.jit
def _train_step(
    weights: _Weights,
    optimizer_state: optax.OptState,
    inputs: Float[Array, "codes rank"],
    adjacency_rows: Float[Array, "rows codes"],
    linked: Float[Array, "rows rows"],
    unlinked: Float[Array, "rows rows"],
) -> tuple[Any, optax.OptState]:
    def loss(weights: _Weights) -> Array:
        z = _code_vectors(weights, inputs, adjacency_rows)
        return edge_loss(z[:, None], linked, unlinked)

    updates, optimizer_state = optax.adam(_LEARNING_RATE).update(jax.grad(loss)(weights), optimizer_state)
    return optax.apply_updates(weights, updates), optimizer_state


def _train_view(
    graph: _Graph, inputs: Float[Array, "codes rank"], width: int, steps: int, rng: np.random.Generator
) -> Float[np.ndarray, "codes width"]:
    """Trains one view's autoencoder, each step on the pairs among a sample of codes, and gives all codes' vectors."""
    codes, rank = inputs.shape
    w0 = rng.standard_normal((rank, width), np.float32) * rank**-0.5
    w1 = rng.standard_normal((width, width), np.float32) * width**-0.5
    weights = {"w0": w0, "w1": w1}
    optimizer_state = optax.adam(_LEARNING_RATE).init(weights)
    for _ in range(steps):
        sample = np.sort(rng.choice(codes, min(_CODES_PER_STEP, codes), replace=False))
        pairs = np.ix_(sample, sample)
        linked = graph.linked[pairs]
        unlinked = ~linked & ~graph.is_held_out[pairs]
        weights, optimizer_state = _train_step(
            weights, optimizer_state, inputs, graph.adjacency[sample], linked.astype(float), unlinked.astype(float)
        )
        jax.block_until_ready((weights, optimizer_state))
    return np.concatenate([_code_vectors(weights, inputs, graph.adjacency[rows]) for rows in _slices(codes)])


def _held_out_auroc(z: Float[np.ndarray, "codes width"], held_out: _HeldOut) -> float:
    from sklearn.metrics import roc_auc_score

    left, right, linked = held_out
    scores = [np.einsum("pd,pd->p", z[left[pairs]], z[right[pairs]]) for pairs in _slices(len(left))]
    return float(roc_auc_score(linked, np.concatenate(scores)))


def fit_cohort_graph(
    encoded: EncodedCohort,
    training: Bool[np.ndarray, " patients"],
    views: tuple[View, ...],
    *,
    width: int,
    steps: int,
    seed: int,
) -> CohortGraph:
    """Trains a graph autoencoder for each view, on one graph of all of the codes.

    Its memory grows with the square of the number of codes.
    """
    rng = np.random.default_rng(seed)
    training_visits = training[encoded.cohort.visit_patient]
    visit_codes = _fact_matrix(encoded.tokens, training_visits, len(encoded.vocabulary.codes))
    graph, held_out = _build_graph(visit_codes, rng)
    can_be_scored = held_out.linked.any() and not held_out.linked.all()

    def whitened_inputs(view: View) -> Array:
        # X is as large as Â, and is freed on return, before the training.
        similarity = _dice(_code_features(encoded, view, training_visits, visit_codes))
        return jnp.asarray(_whitened(graph.adjacency, similarity, rng))

    tables = []
    auroc = {}
    for view in views:
        z = _train_view(graph, whitened_inputs(view), width, steps, rng)
        if can_be_scored:
            auroc[str(view)] = _held_out_auroc(z, held_out)
        tables.append((z - z.mean(axis=0)) / (z.std(axis=0) + 1e-6))
    return CohortGraph(np.stack(tables, axis=1), auroc)
