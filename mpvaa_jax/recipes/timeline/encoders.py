"""The paper's views, encoders, mixed pooling and fusion (eqs. 7-13 and 18), made causal."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import Config
from mpvaa_jax.model.causal import CausalLayer, Order, running_max_and_mean
from mpvaa_jax.model.encoder import encode_views, sinusoids
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.pooling import SIDE_BY_SIDE
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.events import KNOTS

_LOG_KNOTS = np.arange(0, 14, dtype=np.float32)
"""A length of time or a count is spread over these values of log(1 + x). In hours they reach to 50 years."""
_INPUT_DEVIATION = 0.3


class Trunk(NamedTuple):
    """What the encoders make of a row. Only the views that the vocabulary has tokens for are in it.

    Attributes:
        states: Each view's state at each place, [views, places, hidden].
        pooled: Each view's z of eq. 13 in each slot, [views, slots, pooled].
        fused: Each view's term of the sum in eq. 18 in each slot, [views, slots, hidden].
    """

    states: Float[Array, "views places hidden"]
    pooled: Float[Array, "views slots pooled"]
    fused: Float[Array, "views slots hidden"]


def between_knots(position: Float[AnyArray, " entries"]) -> tuple[Int[Array, " entries"], Float[Array, " entries"]]:
    """Gives the knot below each number, and the share of it that goes to the one above."""
    lower = jnp.floor(position).clip(0, KNOTS - 2)
    return lower.astype(jnp.int32), jnp.subtract(position, lower)


def spread_over_logs(amounts: Float[Array, "places amounts"]) -> Float[Array, "places features"]:
    """Shares each amount between the two nearest whole values of its log."""
    logs = jnp.log1p(amounts.clip(0)).clip(max=_LOG_KNOTS[-1])
    return (1 - jnp.abs(logs[:, :, None] - _LOG_KNOTS[None, None])).clip(0).reshape(len(logs), -1)


def _time_features(batch: TimelineBatch) -> Float[Array, "places features"]:
    """Describes the hours since the patient's first event, since the moment before, and since the last event."""
    since_moment = jnp.where(batch.stop > batch.first, batch.hours - batch.hours[batch.stop - 1], 0)
    return spread_over_logs(jnp.stack([batch.hours, since_moment, batch.idle], axis=1))


class ViewEncoder(nn.Module):
    """One view's encoder, its running mixed pooling, and its term of eq. 18."""

    config: Config

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "places hidden"], batch: TimelineBatch, mix: Float[AnyArray, " slots"]
    ) -> tuple[Array, Array, Array]:
        """Encodes a row, and gives this view's share of a `Trunk`."""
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
        fused = fusion(jnp.concatenate([states[moments:], pooled], axis=1)).astype(jnp.float32)  # z W of eq. 18.
        return states, pooled, fused / 2

    def _pool(self, states: Array, order: Order, moments: int, mix: Float[AnyArray, " slots"]) -> Array:
        kind = self.config.model.pooling
        if kind == "last":
            return states[moments:]
        peak, mean = (pooled[moments:] for pooled in running_max_and_mean(states, order, moments))
        if kind in SIDE_BY_SIDE:
            return jnp.concatenate([peak, mean], axis=1)
        peak_share = {"mixed": mix[:, None], "max": 1.0, "mean": 0.0}[kind]
        return peak_share * peak + (1 - peak_share) * mean


class Encoders(nn.Module):
    """The part of a timeline network that comes before its decoder."""

    config: Config
    tokens: Tokens

    def setup(self) -> None:
        """Makes the layers. The attributes' names are the parameters' paths in a checkpoint."""
        model = self.config.model
        shape = (len(self.tokens.input_names), model.hidden)
        self.inputs = self.param("inputs", nn.initializers.normal(_INPUT_DEVIATION), shape)
        if self.config.graph.scope != "none":
            self.graph = self.param("graph", nn.initializers.zeros, (len(self.tokens.vocabulary.codes), model.hidden))
        # One encoder a view, each with its own weights, compiled once.
        variable_axes: Any = {"params": 0, "attention": 0}
        self.encoders = nn.vmap(ViewEncoder, variable_axes, {"params": True, "dropout": True}, in_axes=(1, None, None))(
            self.config
        )

    def encode(self, batch: TimelineBatch, mix: Float[AnyArray, " slots"]) -> Trunk:
        """Runs each view's encoder. `mix` is each slot's λ."""
        inputs = self._event_inputs(batch) + self.summary_inputs(batch)
        return Trunk(*encode_views(self, ViewEncoder(self.config, parent=None), inputs, batch, mix))

    def summary_inputs(self, batch: TimelineBatch) -> Float[Array, "places views hidden"]:
        """Maps all that each place knows."""
        raise NotImplementedError

    def by_place_and_view(
        self, of_entries: Float[Array, "entries width"], batch: TimelineBatch
    ) -> Float[Array, "places views width"]:
        """Sums something over each place's entries in each view."""
        places = len(batch.first)
        views = len(self.tokens.views)
        segment = batch.place * views + jnp.asarray(self.tokens.view)[batch.token]
        return jraph.segment_sum(of_entries, segment, places * views).reshape(places, views, -1)

    def _event_inputs(self, batch: TimelineBatch) -> Float[Array, "places views hidden"]:
        """Sums the vectors of each place's entries in each view, and divides by the root of their number."""
        tokens = self.tokens
        table = self.inputs
        vectors = table[batch.token]
        if self.config.graph.scope != "none":
            vectors += self.config.graph.scale * self.graph.at[batch.token].get(mode="fill", fill_value=0)
        vectors *= (1 + jnp.log(batch.count.clip(1)))[:, None]

        measures = len(tokens.events.quantiles)
        if measures:
            measure = jnp.asarray(tokens.measure)[batch.token]
            lower, upper_share = between_knots(batch.mean)
            # With one table for all three lookups, XLA would join their gradients in a slow pass.
            below = table[len(tokens.keys) : -measures]
            above = table[len(tokens.keys) + measures :]
            row = lower * measures + measure
            knots = (1 - upper_share[:, None]) * below[row] + upper_share[:, None] * above[row]
            vectors += jnp.where(batch.mean[:, None] >= 0, knots, 0)

        entries = self.by_place_and_view(jnp.ones((len(vectors), 1)), batch)
        return self.by_place_and_view(vectors, batch) * jax.lax.rsqrt(entries.clip(1))
