"""What the network gives for the queries of a row, and the losses of a training row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mpvaa_jax.model.accumulating import carried_down
from mpvaa_jax.model.pooling import EVEN_MIX, draw_mix
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import Keys, Losses
from mpvaa_jax.recipes.timeline.hazards import hazard_losses
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outcomes import Outcomes
from mpvaa_jax.recipes.timeline.packing import TrainingRow
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.views.events import KNOTS, RUNGS

_LOSS_SCALE = 0.1
"""A query's loss is a sum over hundreds of targets. This brings its gradient to a size that `train.clip_norm` suits."""


def knows_any(batch: TimelineBatch) -> Bool[Array, " slots"]:
    """Says which slots have a history that is not empty."""
    holds_events = jnp.zeros(len(batch.first), bool).at[batch.place].set(True, mode="drop")
    return (holds_events | (batch.stop > batch.first))[len(batch.moment_patient) :]


def waits_of(outcomes: Outcomes) -> Float[Array, "slots sampled"]:
    """Gives the hours from each query until each target next occurred, or infinity if it was not seen to."""
    latest_first = jnp.zeros((len(outcomes.span), 2, len(outcomes.target)))
    latest_first = latest_first.at[-1 - outcomes.slot, :, outcomes.column].set(outcomes.time, mode="drop")
    time = carried_down(latest_first, run=jnp.asarray(outcomes.span)[::-1])[::-1]
    wait = (time[:, 0] - outcomes.asked[:, :1]) + (time[:, 1] - outcomes.asked[:, 1:])
    return jnp.where(time[:, 0] > 0, jnp.minimum(wait, outcomes.followed[:, None]), jnp.inf)


def _union_losses(network: TimelineNetwork, log_rates: Array, wait: Array, outcomes: Outcomes) -> Float[Array, ""]:
    """Only the overlaps learn from these, so that no member's own hazard is bent to fit."""
    member = outcomes.unions
    is_repeat = jnp.tril(member[:, :, None] == member[:, None], k=-1).any(axis=-1)
    of_members = jax.lax.stop_gradient(log_rates).T[member]
    joined = network.hazards.joined(of_members, outcomes.target[member], ~is_repeat)
    return hazard_losses(joined, wait[:, member].min(axis=-1), outcomes.followed, network.bin_hours).sum()


def _losses(network: TimelineNetwork, row: TrainingRow, mix: Float[Array, " slots"]) -> Losses:
    batch, outcomes = row
    fused = network.encode(batch, mix).fused.sum(axis=0)
    (past, log_rates), has_occurred = network.decode(fused, batch, outcomes.target)
    past_losses = jnp.where(batch.mask[:, None], jax.nn.softplus(past) - has_occurred * past, 0)
    forecast = jnp.zeros(())
    if network.bin_hours:
        wait = waits_of(outcomes)
        losses = hazard_losses(log_rates, wait, outcomes.followed, network.bin_hours)
        forecast = losses.sum(axis=0) @ outcomes.weight + _union_losses(network, log_rates, wait, outcomes)
    settings = network.config.timeline
    return {
        "reconstruction": _LOSS_SCALE * settings.past_weight * past_losses.sum(axis=0) @ outcomes.weight,
        "forecast": _LOSS_SCALE * settings.forecast_weight * forecast,
    }


def row_losses(network: TimelineNetwork, params: Params, row: TrainingRow, keys: Keys | None) -> Losses:
    """Sums the losses over a training row's queries. Without keys, λ is 0.5 and nothing is dropped."""
    row = jax.tree.map(jnp.asarray, row)
    mix = jnp.full(len(row.inputs.index), EVEN_MIX) if keys is None else draw_mix(keys.mix, row.inputs.patient)
    rngs = {} if keys is None else {"dropout": keys.dropout}
    losses: Any = network.apply({"params": params}, row, mix, rngs=rngs, method=_losses)
    return losses


def mean_surprise(network: TimelineNetwork, batch: TimelineBatch) -> Float[Array, " slots"]:
    """Averages over the tokens that each slot knows the loss of the token, and of its numbers' reaching so far.

    The loss of what is absent would mostly count a record's size, and that of each repeat would drown the rest.
    """
    targets = network.targets
    fused = network.encode(batch, jnp.full(len(batch.index), EVEN_MIX)).fused.sum(axis=0)
    measures = len(network.tokens.events.quantiles)
    first_rung = targets.death + 1 + jnp.asarray(network.tokens.measure)[batch.token] * RUNGS
    rung = jnp.round(batch.mean * (RUNGS - 1) / (KNOTS - 1)).astype(int)
    is_high = rung >= RUNGS // 2
    passed = first_rung + jnp.where(is_high, rung - 1, measures * RUNGS + rung + 1)
    has_number = batch.mean >= 0
    surprise = 0
    for target, counts in ((batch.token, batch.token >= 0), (jnp.where(has_number, passed, 0), has_number)):
        surprise += counts[None] * jax.nn.softplus(-network.decode(fused, batch, target)[0].past)

    slot_place = np.arange(len(batch.moment_patient), len(batch.first))[:, None]
    place = batch.place[None]
    is_known = ((place >= batch.first[slot_place]) & (place < batch.stop[slot_place])) | (place == slot_place)
    repeats = jax.ops.segment_sum(is_known.T.astype(float), batch.token, targets.death)[batch.token].T
    weight = is_known / repeats.clip(1)
    return jnp.where(is_known, weight * surprise, 0).sum(axis=1) / weight.sum(axis=1).clip(1)
