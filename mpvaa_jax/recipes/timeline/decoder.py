"""The decoder: from the fused state of eq. 18 to the past and to each future, and the losses of both (eq. 21)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mpvaa_jax.recipes.timeline.tallies import Columns, Summaries, join_columns, knot_shares, split_columns
from mpvaa_jax.recipes.timeline.vocabulary import Tokens

PAST = "past"
SPEEDUP = 5.0
"""Adam moves a weight by about its learning rate a step. Biases and gates are multiplied by this to keep up."""


class Head(nn.Module):
    """Gives a logit for each column, for one stretch of time.

    Attributes:
        copies: Whether a gate copies the summaries into the logits, so that the state need not store them.
        dtype: The type of the matrix products.
    """

    copies: bool
    dtype: Any

    @nn.compact
    def __call__(
        self, state: Float[Array, "places hidden"], column_vectors: Float[Array, "columns hidden"], summaries: Summaries
    ) -> Columns:
        """Scores the columns."""
        columns, hidden = column_vectors.shape
        projected = nn.Dense(hidden, use_bias=False, dtype=self.dtype, name="projection")(state)
        logits = (projected @ column_vectors.astype(self.dtype).T).astype(jnp.float32)
        logits += SPEEDUP * self.param("bias", nn.initializers.zeros, (columns,))
        if not self.copies:
            return logits
        shared_gate = self.param("gate", nn.initializers.constant(0.1), (2,))
        ever_gate = shared_gate[0] + self.param("ever_gate", nn.initializers.zeros, (columns,))
        latest_gate = shared_gate[1] + self.param("latest_gate", nn.initializers.zeros, (columns,))
        return logits + SPEEDUP * (ever_gate * summaries.ever + latest_gate * summaries.latest)


class Decoder(nn.Module):
    """Reconstructs the past and forecasts the futures, from one state.

    Attributes:
        columns: How many columns there are.
        feedforward: The width of its feed-forward layer, as a multiple of the state's.
        dtype: The type of the matrix products.
    """

    columns: int
    feedforward: int
    dtype: Any

    @nn.compact
    def __call__(
        self, fused: Float[Array, "places hidden"], summaries: Summaries, heads: tuple[str, ...]
    ) -> dict[str, Columns]:
        """Decodes some places.

        Returns each head's logits, [places, columns]. A target's logit is for its occurring at all. The logits of a
        measure's knots are for where its numbers lie, if it does occur.
        """
        hidden = fused.shape[1]
        state = jnp.tanh(fused)
        wide = nn.relu(nn.Dense(self.feedforward * hidden, dtype=self.dtype, name="up")(state))
        state += nn.Dense(hidden, dtype=self.dtype, name="down")(wide)
        column_vectors = self.param("column_vectors", nn.initializers.normal(0.02), (self.columns, hidden))
        return {name: Head(name != PAST, self.dtype, name=name)(state, column_vectors, summaries) for name in heads}


def _value_losses(logits: Columns, counts: Columns, tokens: Tokens) -> Float[Array, " places"]:
    """Sums the cross-entropy of where each measure's numbers lay."""
    _, knot_logits = split_columns(logits, tokens)
    _, knot_weights = split_columns(counts, tokens)
    return -(knot_shares(knot_weights) * jax.nn.log_softmax(knot_logits, axis=1)).sum(axis=(1, 2))


def place_losses(logits: Columns, counts: Columns, tokens: Tokens) -> Float[Array, " places"]:
    """Computes the negative log likelihood of what happened in some stretches of time."""
    target_logits, _ = split_columns(logits, tokens)
    target_counts, _ = split_columns(counts, tokens)
    presence = jax.nn.softplus(target_logits) - jnp.where(target_counts > 0, target_logits, 0)
    return presence.sum(axis=1) + _value_losses(logits, counts, tokens)


def mean_surprise(logits: Columns, counts: Columns, tokens: Tokens) -> Float[Array, " places"]:
    """Computes the loss of the targets that occurred. That of the absent ones would mostly count a record's size."""
    target_logits, _ = split_columns(logits, tokens)
    target_counts, _ = split_columns(counts, tokens)
    occurred = target_counts > 0
    presence = jnp.where(occurred, jax.nn.softplus(-target_logits), 0)
    return (presence.sum(axis=1) + _value_losses(logits, counts, tokens)) / occurred.sum(axis=1).clip(1)


def root_probabilities(logits: Columns, tokens: Tokens) -> Columns:
    """Takes the square roots of a forecast's probabilities, which evens out how much common and rare events vary.

    Returns for a target, the root of the chance that it occurs. For a knot, the root of that times its share.
    """
    target_logits, knot_logits = split_columns(logits, tokens)
    log_presence = jax.nn.log_sigmoid(target_logits)
    log_knots = jax.nn.log_softmax(knot_logits, axis=1) + log_presence[:, None, tokens.measure_targets]
    return jnp.exp(join_columns(log_presence, log_knots) / 2)
