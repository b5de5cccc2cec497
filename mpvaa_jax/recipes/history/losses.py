"""The losses, as sums over one row. The caller divides by the totals of the whole step."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mpvaa_jax.batching.packing import Batch
from mpvaa_jax.model.losses import edge_loss
from mpvaa_jax.recipes.history.network import Predictions, segments


def reconstruction_loss(predictions: Predictions, batch: Batch) -> Float[Array, " tokens"]:
    """Eq. 21, negated, token by token; 0 on padding."""
    losses = optax.softmax_cross_entropy_with_integer_labels(predictions.codes, batch.code)
    return jnp.where(segments(batch) >= 0, losses, 0)


def next_visit_loss(logits: Float[Array, "slots codes"], batch: Batch) -> Float[Array, ""]:
    """The cross-entropy of the next visit's codes, which share its weight equally; 0 where there is none."""
    truth = jnp.zeros(logits.shape).at[batch.target_slot, batch.target].set(1, mode="drop")
    return optax.softmax_cross_entropy(logits, truth / truth.sum(axis=-1, keepdims=True).clip(1)).sum()


def graph_loss(z: Float[Array, "groups views width"], batch: Batch) -> Float[Array, ""]:
    """A one-visit graph has no absent edge, so other patients' concepts in the row count as unlinked too."""
    edges, pairs = batch.adjacency, batch.group_size[:, None] * batch.group_size[None]
    linked = jnp.zeros(pairs.shape).at[edges.receivers, edges.senders].max(jnp.sign(jnp.asarray(edges.weights)[:, 0]))
    return edge_loss(z, pairs * linked, pairs * (1 - linked))
