"""Reads the entries' summaries, at a cost that follows the entries and not the size of the vocabulary.

A linear map of all that a place knows needs no table of places by tokens. Each entry adds the map of its token's
summary and takes away that of the entry before, so a running sum over the places leaves only the latest of each token.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.accumulating import carried_down
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.platforms import row_by_row, target_platform
from mpvaa_jax.recipes.timeline.entries import NO_ENTRY
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.events import KNOTS

_MIDDLE = (KNOTS - 1) / 2
FACTS = 12
"""How many things `facts_about` says of each target."""


def scores_of(positions: Float[AnyArray, "*shape"]) -> Any:
    """Centres positions along the knots, which makes them about normal scores. A missing one becomes 0."""
    return (positions - _MIDDLE) * (positions >= 0)


def changes(features: Float[AnyArray, "entries features"], batch: TimelineBatch) -> Any:
    """Takes from each entry's features those of its token's entry before."""
    return features - features[batch.previous] * (batch.previous != NO_ENTRY)[:, None]


def summary_features(batch: TimelineBatch) -> Float[Array, "entries features"]:
    """Describes each entry's summary for the encoders: its count, and each of its numbers as a line with two bends."""
    count = batch.so_far[:, :1]
    scores = scores_of(batch.so_far[:, 1:])
    return jnp.hstack([jnp.log1p(count), count > 0, scores, (scores - 0.5).clip(0), (-scores - 0.5).clip(0)])


def _latest_summaries(
    batch: TimelineBatch, token: Int[AnyArray, " sampled"], tokens: int
) -> Float[Array, "fields slots sampled"]:
    """Gives the summary and the hours of the latest entry of some tokens that each slot knows, or zeros.

    Only the entries are scattered, since an accelerator is slow to gather a cell for each slot and token.
    """
    moments = len(batch.moment_patient)
    slots = len(batch.index)
    (sampled,) = token.shape  # An export leaves it open, so it has no `len`.
    column_of_token = jnp.full(tokens + 1, sampled).at[token].set(jnp.arange(sampled))
    column = column_of_token[batch.token]
    search = "compare_all" if target_platform() == "tpu" else "scan"  # A TPU is slow at loops.
    is_of_moment = batch.place < moments

    # A moment's entries go to the first slot that follows it, and from there on to the later ones.
    order = jnp.argsort((batch.first + batch.stop)[moments:])
    rank = jnp.argsort(order)
    follower = jnp.searchsorted(batch.stop[moments:][order], jnp.arange(moments), side="right", method=search)
    row = jnp.where(is_of_moment, follower[batch.place], slots)
    is_replaced = (row[batch.previous] == row) & (batch.previous != NO_ENTRY)
    row = row.at[jnp.where(is_replaced, batch.previous, len(row))].set(slots, mode="drop")
    fields = jnp.column_stack([batch.so_far, (batch.hours - batch.idle)[batch.place]])
    table = jnp.zeros((slots, fields.shape[1], sampled)).at[row, :, column].set(fields, mode="drop")
    patient = jnp.where(batch.is_real[moments:], batch.first[moments:], -1 - jnp.arange(slots))
    table = carried_down(table, run=patient[order])[rank]
    own_row = jnp.where(is_of_moment, slots, batch.place - moments)
    table = table.at[own_row, :, column].set(fields, mode="drop")
    asked = column_of_token[token]
    return row_by_row(lambda cells: cells[:, asked], table).swapaxes(0, 1)


def facts_about(
    batch: TimelineBatch, targets: Targets, target: Int[AnyArray, " sampled"], resolution: float | None
) -> list[Float[Array, "slots sampled"]]:
    """Says what each slot's own record holds of some targets. Without a `resolution`, no time is seen to pass.

    The `FACTS` are the count and the recency of a target's token, and for a threshold how far beyond it the last, the
    mean and the most extreme number lie. The last of them is 1 where the target has already occurred.
    """
    moments = len(batch.moment_patient)
    latest = _latest_summaries(batch, jnp.asarray(targets.token)[target], targets.death)
    count, last, mean, lowest, highest, hours = latest
    is_seen = (count > 0).astype(jnp.float32)
    age = jnp.zeros_like(hours)
    if resolution:
        age = (batch.hours[moments:, None] - hours).clip(0) / resolution
    freshness = is_seen / (1 + age / 2)

    side = jnp.asarray(targets.side)[target][None]
    position = jnp.asarray(targets.position)[target][None]
    extreme = jnp.where(side > 0, highest, lowest)
    last, mean, extreme = (side * (value - position) * is_seen * (value >= 0) for value in (last, mean, extreme))
    facts = [is_seen, is_seen * jnp.log1p(count) / 2, is_seen * jnp.log1p(age) / 4, freshness]
    facts += [last / 2, jnp.tanh(3 * last), last * freshness / 2, mean / 2, extreme / 2, jnp.tanh(3 * extreme)]
    has_occurred = jnp.where(side == 0, is_seen, extreme > 0)
    return [*facts, (1 - has_occurred) * facts[1], has_occurred]
