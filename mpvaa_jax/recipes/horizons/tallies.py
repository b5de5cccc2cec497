"""Counts of the targets over any range of moments, from which come the summaries."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.accumulating import running
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.recipes.horizons.layout import HorizonBatch, HorizonTokens
from mpvaa_jax.recipes.timeline.encoders import between_knots
from mpvaa_jax.views.events import KNOTS

_POSITION_STEPS = 64
"""Positions are rounded to this many steps between knots. Their sums are then whole numbers, and so exact."""
Columns = Float[Array, "places columns"]


def split_columns(
    columns: Float[Array, "places columns"], tokens: HorizonTokens
) -> tuple[Float[Array, "places targets"], Float[Array, "places knots measures"]]:
    """Parts the targets' columns, [places, targets], from the knots', [places, knots, measures]."""
    knots = columns[:, tokens.targets :].reshape(len(columns), KNOTS, len(tokens.measure_targets))
    return columns[:, : tokens.targets], knots


def join_columns(targets: Float[Array, "places targets"], knots: Float[Array, "places knots measures"]) -> Columns:
    """Undoes `split_columns`."""
    return jnp.concatenate([targets, knots.reshape(len(knots), -1)], axis=1)


def knot_shares(weights: Float[Array, "places knots measures"]) -> Float[Array, "places knots measures"]:
    """Turns the weights of each measure's knots into shares."""
    return weights / weights.sum(axis=1, keepdims=True).clip(1)


class Summaries(NamedTuple):
    """What each place knows of the targets, with no parameter.

    Attributes:
        ever: log(1 + count) of each target, and the root of each knot's share of its measure, [places, columns].
        latest: Which targets the latest events hold, and the knots of each measure's last number, [places, columns].
    """

    ever: Columns
    latest: Columns


class Tallies(NamedTuple):
    """A row's events as counts in columns. A number counts `_POSITION_STEPS` times, shared between two knots.

    Attributes:
        own: The counts of each place itself, [places, columns].
        before: The counts of all of the row's moments before each one, and lastly of all, [moments + 1, columns].
    """

    own: Int[Array, "places columns"]
    before: Int[Array, "bounds columns"]

    @classmethod
    def of(cls, batch: HorizonBatch, tokens: HorizonTokens) -> "Tallies":
        """Counts a row."""
        measures = len(tokens.measure_targets)
        target = jnp.asarray(tokens.target)[batch.token]
        measure = jnp.asarray(tokens.target_measure)[batch.token]
        lower, upper_share = between_knots(batch.mean)
        upper_steps = jnp.round(upper_share * _POSITION_STEPS)
        nowhere = tokens.columns
        lower_column = jnp.where(
            (measure >= 0) & (batch.mean >= 0), tokens.targets + lower * measures + measure, nowhere
        )
        column = jnp.stack([jnp.where(target >= 0, target, nowhere), lower_column, lower_column + measures], axis=1)
        count = jnp.stack([batch.count, _POSITION_STEPS - upper_steps, upper_steps], axis=1).astype(jnp.int32)

        own = jnp.zeros((len(batch.first), tokens.columns), jnp.int32)
        own = own.at[batch.place[:, None], column].add(count, mode="drop")
        moments = len(batch.moment_patient)
        return cls(own, jnp.pad(running(jnp.add, own[:moments], jnp.arange(moments)), ((1, 0), (0, 0))))

    def between(self, first: Int[AnyArray, " places"], stop: Int[AnyArray, " places"]) -> Columns:
        """Counts some ranges of moments."""
        return (self.before[stop] - self.before[first]).astype(jnp.float32)

    def so_far(self, batch: HorizonBatch) -> Columns:
        """Counts all that each place knows."""
        return self.between(batch.first, batch.stop) + self.own


def _last_knots(batch: HorizonBatch, tokens: HorizonTokens) -> Float[Array, "places knots measures"]:
    """Spreads the last number of each measure that a place knows over its knots."""
    places = len(batch.first)
    moments = len(batch.moment_patient)
    measures = len(tokens.measure_targets)
    measure = jnp.asarray(tokens.target_measure)[batch.token]
    measure = jnp.where((measure >= 0) & (batch.last >= 0), measure, measures)
    # Entries are in the order of their places, so the latest entry is the one with the highest number.
    own = jnp.full((places, measures), -1).at[batch.place, measure].set(np.arange(len(measure)), mode="drop")
    latest = running(jnp.maximum, own[:moments], jnp.arange(moments))
    earlier = jnp.pad(latest, ((1, 0), (0, 0)), constant_values=-1)[batch.stop]
    is_same_patient = (earlier >= 0) & (batch.place[earlier] >= batch.first[:, None])
    entry = jnp.maximum(own, jnp.where(is_same_patient, earlier, -1))
    distance = jnp.abs(batch.last[entry][:, None] - np.arange(KNOTS)[:, None])
    return jnp.where(entry[:, None] >= 0, (1 - distance).clip(0), 0)


def summarise(batch: HorizonBatch, tallies: Tallies, tokens: HorizonTokens) -> Summaries:
    """Sums up what each place knows."""
    counts, knot_weights = split_columns(tallies.so_far(batch), tokens)
    ever = join_columns(jnp.log1p(counts), jnp.sqrt(knot_shares(knot_weights)))

    places = len(batch.first)
    holds_events = jnp.zeros(places, bool).at[batch.place].set(True, mode="drop")
    latest_place = jnp.where(holds_events | (batch.stop == batch.first), np.arange(places), batch.stop - 1)
    in_latest = tallies.own[latest_place, : tokens.targets] > 0
    return Summaries(ever, join_columns(in_latest.astype(jnp.float32), _last_knots(batch, tokens)))
