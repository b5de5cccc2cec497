"""The forward pass of format 2's network, from its summaries' inputs to its forecasts."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.recipes.horizons.layout import HorizonTokens
from mpvaa_jax.recipes.horizons.tallies import (
    Columns,
    Summaries,
    Tallies,
    join_columns,
    knot_shares,
    split_columns,
    summarise,
)
from mpvaa_jax.recipes.timeline.encoders import Encoders

PAST = "past"
_SPEEDUP = 5.0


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
        logits += _SPEEDUP * self.param("bias", nn.initializers.zeros, (columns,))
        if not self.copies:
            return logits
        shared_gate = self.param("gate", nn.initializers.zeros, (2,))
        ever_gate = shared_gate[0] + self.param("ever_gate", nn.initializers.zeros, (columns,))
        latest_gate = shared_gate[1] + self.param("latest_gate", nn.initializers.zeros, (columns,))
        return logits + _SPEEDUP * (ever_gate * summaries.ever + latest_gate * summaries.latest)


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
        column_vectors = self.param("column_vectors", nn.initializers.zeros, (self.columns, hidden))
        return {name: Head(name != PAST, self.dtype, name=name)(state, column_vectors, summaries) for name in heads}


def _value_losses(logits: Columns, counts: Columns, tokens: HorizonTokens) -> Float[Array, " places"]:
    """Sums the cross-entropy of where each measure's numbers lay."""
    _, knot_logits = split_columns(logits, tokens)
    _, knot_weights = split_columns(counts, tokens)
    return -(knot_shares(knot_weights) * jax.nn.log_softmax(knot_logits, axis=1)).sum(axis=(1, 2))


def mean_surprise(logits: Columns, counts: Columns, tokens: HorizonTokens) -> Float[Array, " places"]:
    """Computes the loss of the targets that occurred. That of the absent ones would mostly count a record's size."""
    target_logits, _ = split_columns(logits, tokens)
    target_counts, _ = split_columns(counts, tokens)
    occurred = target_counts > 0
    presence = jnp.where(occurred, jax.nn.softplus(-target_logits), 0)
    return (presence.sum(axis=1) + _value_losses(logits, counts, tokens)) / occurred.sum(axis=1).clip(1)


def root_probabilities(logits: Columns, tokens: HorizonTokens) -> Columns:
    """Takes the square roots of a forecast's probabilities, which evens out how much common and rare events vary.

    Returns for a target, the root of the chance that it occurs. For a knot, the root of that times its share.
    """
    target_logits, knot_logits = split_columns(logits, tokens)
    log_presence = jax.nn.log_sigmoid(target_logits)
    log_knots = jax.nn.log_softmax(knot_logits, axis=1) + log_presence[:, None, tokens.measure_targets]
    return jnp.exp(join_columns(log_presence, log_knots) / 2)


class HorizonNetwork(Encoders):
    """The encoders, with a head for the past and for each future.

    Attributes:
        heads: The heads' names.
    """

    tokens: HorizonTokens
    heads: tuple[str, ...]

    def setup(self) -> None:
        """Makes the layers."""
        super().setup()
        shape = (self.tokens.columns, self.config.model.hidden)
        self.ever = self.param("ever", nn.initializers.zeros, shape)
        self.latest = self.param("latest", nn.initializers.zeros, shape)
        self.decoder = Decoder(self.tokens.columns, self.config.model.feedforward, jnp.float32)

    def summary_inputs(self, batch: Any) -> Float[Array, "places views hidden"]:
        """Maps each view's counts so far and its last values."""
        summaries = summarise(batch, Tallies.of(batch, self.tokens), self.tokens)
        in_view = (self.tokens.column_view[:, None] == np.arange(len(self.tokens.views)))[:, :, None]
        ever, latest = (jnp.where(in_view, weights[:, None], 0) for weights in (self.ever, self.latest))
        return jnp.tensordot(summaries.ever, ever, axes=1) + jnp.tensordot(summaries.latest, latest, axes=1)

    def decode(self, fused: Float[Array, "slots hidden"], batch: Any) -> tuple[dict[str, Columns], Summaries]:
        """Gives each head's logits in each slot, and the slots' summaries."""
        of_places = summarise(batch, Tallies.of(batch, self.tokens), self.tokens)
        summaries = Summaries(*(known[len(batch.moment_patient) :] for known in of_places))
        return self.decoder(fused, summaries, self.heads), summaries
