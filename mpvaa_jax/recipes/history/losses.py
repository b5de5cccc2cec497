"""The history network's losses: reconstruction (eq. 21), the next visit, and the graph autoencoder's (§2.1.2).

Each is computed on one row. The caller divides by the totals of the whole step.
"""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.losses import edge_loss
from mpvaa_jax.model.mpvaa import Predictions
from mpvaa_jax.model.tokens import segments
from mpvaa_jax.views.batch import Batch


def reconstruction_loss(predictions: Predictions, batch: Batch) -> Float[Array, " tokens"]:
    """Computes the terms of eq. 21, negated."""
    losses = optax.softmax_cross_entropy_with_integer_labels(predictions.codes, batch.code)
    return jnp.where(segments(batch) >= 0, losses, 0)


def next_visit_loss(logits: Float[AnyArray, "slots codes"], batch: Batch) -> Float[Array, ""]:
    """Sums over the histories the cross-entropy of the next visit's distinct codes, which share a weight of 1."""
    # Padding points one past the last slot, and so is dropped.
    in_next_visit = jnp.zeros(logits.shape).at[batch.target_slot, batch.target].set(1, mode="drop")
    shares = in_next_visit / in_next_visit.sum(axis=-1, keepdims=True).clip(1)
    return optax.softmax_cross_entropy(logits, shares).sum()


def graph_loss(z: Float[AnyArray, "groups views width"], batch: Batch) -> Float[Array, ""]:
    """Computes the graph autoencoder's loss over all pairs of concepts in a row.

    A one-visit graph has no absent edge, so other patients' concepts in the row count as unlinked too.
    """
    edges = batch.adjacency
    concept_pairs = batch.group_size[:, None] * batch.group_size[None]
    no_links = jnp.zeros(concept_pairs.shape)
    # An edge of padding has a weight of 0, so with the max it neither makes a link nor erases one.
    is_real_edge = jnp.sign(jnp.asarray(edges.weights)[:, 0])
    linked = no_links.at[edges.receivers, edges.senders].max(is_real_edge)
    return edge_loss(z, concept_pairs * linked, concept_pairs * (1 - linked))
