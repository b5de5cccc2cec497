"""The timeline network: the paper's views, encoders, mixed pooling and fusion (eqs. 7-13 and 18), made causal."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.config import Config
from mpvaa_jax.model.causal import CausalLayer, Order, running_max_and_mean
from mpvaa_jax.model.encoder import sinusoids
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.pooling import SIDE_BY_SIDE
from mpvaa_jax.recipes.timeline.decoder import Decoder
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.tallies import Columns, Summaries, Tallies, between_knots, summarise
from mpvaa_jax.recipes.timeline.vocabulary import Tokens

_TIME_KNOTS = np.arange(0, 14, dtype=np.float32)
"""A length of time is spread over these values of log(1 + hours), which reach to 50 years."""
_INPUT_DEVIATION = 0.3
_SUMMARY_DEVIATION = 0.03


class Trunk(NamedTuple):
    """What the encoders make of a row. Only the views that the vocabulary has tokens for are in it.

    Attributes:
        states: Each view's state at each place, [views, places, hidden].
        pooled: Each view's z of eq. 13, [views, places, pooled].
        fused: Each view's term of the sum in eq. 18, [views, places, hidden].
        tallies: The row's counts.
        summaries: What each place knows of the targets.
    """

    states: Float[Array, "views places hidden"]
    pooled: Float[Array, "views places pooled"]
    fused: Float[Array, "views places hidden"]
    tallies: Tallies
    summaries: Summaries


def _time_features(batch: TimelineBatch) -> Float[Array, "places features"]:
    """Describes the hours since the patient's first event, since the moment before, and since the last event."""
    since_moment = jnp.where(batch.stop > batch.first, batch.hours - batch.hours[batch.stop - 1], 0)
    lengths = jnp.log1p(jnp.stack([batch.hours, since_moment, batch.idle], axis=1).clip(0)).clip(max=_TIME_KNOTS[-1])
    return (1 - jnp.abs(lengths[:, :, None] - _TIME_KNOTS)).clip(0).reshape(len(lengths), -1)


class ViewEncoder(nn.Module):
    """One view's encoder, its running mixed pooling, and its term of eq. 18.

    Attributes:
        config: The settings of the run.
    """

    config: Config

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "places hidden"], batch: TimelineBatch, mix: Float[AnyArray, " places"]
    ) -> tuple[Float[Array, "places hidden"], Float[Array, "places pooled"], Float[Array, "places hidden"]]:
        """Encodes a row.

        Returns the states, the pooled states, and the view's term of eq. 18.
        """
        model = self.config.model
        dtype = jnp.dtype(self.config.runtime.dtype)
        moments = len(batch.moment_patient)
        order = Order(batch.first, batch.stop, jnp.zeros_like(batch.hours))
        if self.config.timeline.time:
            order = order._replace(hours=batch.hours)
            inputs += nn.Dense(model.hidden, use_bias=False, name="time")(_time_features(batch)) * _INPUT_DEVIATION
        if model.positions:
            inputs += sinusoids(batch.stop - batch.first, model.hidden)

        states = nn.Dropout(model.dropout, deterministic=not self.has_rng("dropout"))(inputs)
        layer_class: Any = nn.remat(CausalLayer, static_argnums=3) if self.config.runtime.remat else CausalLayer
        for number in range(model.layers):
            window = self.config.timeline.window
            layer = layer_class(model.heads, window, model.feedforward, dtype, name=f"layer_{number}")
            states = layer(states, order, moments)  # Eqs. 7-10.
        states = nn.RMSNorm(name="norm")(states)
        pooled = self._pool(states, order, moments, mix)  # Eqs. 11-13.
        fusion = nn.Dense(model.hidden, use_bias=False, dtype=dtype, name="fusion")
        fused = fusion(jnp.concatenate([states, pooled], axis=1)).astype(jnp.float32)  # z W of eq. 18.
        return states, pooled, fused / 2

    def _pool(self, states: Array, order: Order, moments: int, mix: Float[AnyArray, " places"]) -> Array:
        kind = self.config.model.pooling
        if kind == "last":
            return states
        peak, mean = running_max_and_mean(states, order, moments)
        if kind in SIDE_BY_SIDE:
            return jnp.concatenate([peak, mean], axis=1)
        peak_share = {"mixed": mix[:, None], "max": 1.0, "mean": 0.0}[kind]
        return peak_share * peak + (1 - peak_share) * mean


class TimelineNetwork(nn.Module):
    """The causal Mixed Pooling Multi-View Attention Autoencoder. Dropout is on when `apply` gets a `dropout` key.

    Attributes:
        config: The settings of the run.
        tokens: The tokens, measures and targets.
        heads: The names of the decoder's heads: the past, and each future.
    """

    config: Config
    tokens: Tokens
    heads: tuple[str, ...]

    def setup(self) -> None:
        """Makes the layers. The attributes' names are the parameters' paths in a checkpoint."""
        model = self.config.model
        small = nn.initializers.normal(_SUMMARY_DEVIATION)
        self.inputs = self.param("inputs", nn.initializers.normal(_INPUT_DEVIATION), (self.tokens.inputs, model.hidden))
        self.ever = self.param("ever", small, (self.tokens.columns, model.hidden))
        self.latest = self.param("latest", small, (self.tokens.columns, model.hidden))
        if self.config.graph.scope != "none":
            self.graph = self.param("graph", nn.initializers.zeros, (len(self.tokens.vocabulary.codes), model.hidden))
        # One encoder a view, each with its own weights, compiled once.
        variable_axes: Any = {"params": 0, "attention": 0}
        self.encoders = nn.vmap(ViewEncoder, variable_axes, {"params": True, "dropout": True}, in_axes=(1, None, None))(
            self.config
        )
        self.decoder = Decoder(self.tokens.columns, model.feedforward, jnp.dtype(self.config.runtime.dtype))
        self.drop = nn.Dropout(model.dropout)

    def __call__(self, batch: TimelineBatch, mix: Float[AnyArray, " places"]) -> tuple[Trunk, dict[str, Columns]]:
        """Encodes a row, and decodes every place of it.

        Returns what the encoders made, and each head's logits, [places, columns].
        """
        trunk = self.encode(batch, mix)
        return trunk, self.decode(trunk.fused.sum(axis=0), trunk.summaries)

    def encode(self, batch: TimelineBatch, mix: Float[AnyArray, " places"]) -> Trunk:
        """Runs each view's encoder."""
        tallies = Tallies.of(batch, self.tokens)
        summaries = summarise(batch, tallies, self.tokens)
        inputs = self._event_inputs(batch) + self._summary_inputs(summaries)
        states, pooled, fused = self.encoders(inputs, batch, mix)
        return Trunk(states, pooled, fused, tallies, summaries)

    def decode(self, fused: Float[Array, "places hidden"], summaries: Summaries) -> dict[str, Columns]:
        """Reconstructs and forecasts.

        Returns each head's logits, [places, columns].
        """
        return self.decoder(self.drop(fused, deterministic=not self.has_rng("dropout")), summaries, self.heads)

    def _event_inputs(self, batch: TimelineBatch) -> Float[Array, "places views hidden"]:
        """Sums the vectors of each place's entries in each view, and divides by the root of their number."""
        tokens = self.tokens
        table = self.inputs
        if self.config.graph.scope != "none":
            others = len(table) - len(self.graph)
            table = table + self.config.graph.scale * jnp.pad(self.graph, [(0, others), (0, 0)])
        vectors = table[batch.token] * (1 + jnp.log(batch.count.clip(1)))[:, None]

        measures = len(tokens.events.quantiles)
        if measures:
            measure = jnp.asarray(tokens.measure)[batch.token]
            lower, upper_share = between_knots(batch.mean)
            lower_row = len(tokens.keys) + lower * measures + measure
            knots = (1 - upper_share[:, None]) * table[lower_row] + upper_share[:, None] * table[lower_row + measures]
            vectors += jnp.where(batch.mean[:, None] >= 0, knots, 0)

        places = len(batch.first)
        views = len(tokens.views)
        segment = batch.place * views + jnp.asarray(tokens.view)[batch.token]
        sums = jraph.segment_sum(vectors, segment, places * views)
        entries = jraph.segment_sum(jnp.ones(len(segment)), segment, places * views)
        return (sums * jax.lax.rsqrt(entries.clip(1))[:, None]).reshape(places, views, -1)

    def _summary_inputs(self, summaries: Summaries) -> Float[Array, "places views hidden"]:
        """Maps each view's counts so far and its last values, which attention alone would have to gather."""
        dtype = jnp.dtype(self.config.runtime.dtype)
        views = len(self.tokens.views)
        in_view = (self.tokens.column_view[:, None] == np.arange(views))[:, :, None]

        def mapped(known: Columns, weights: Float[Array, "columns hidden"]) -> Array:
            by_view = jnp.where(in_view, weights[:, None], 0).reshape(len(weights), -1)
            return (known.astype(dtype) @ by_view.astype(dtype)).astype(jnp.float32)

        inputs = mapped(summaries.ever, self.ever) + mapped(summaries.latest, self.latest)
        return inputs.reshape(len(inputs), views, -1)
