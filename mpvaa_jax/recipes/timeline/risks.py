"""Answers questions from the network's hazards."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mpvaa_jax.recipes.questions import Questions
from mpvaa_jax.recipes.timeline.hazards import cumulative_risks
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outputs import knows_any
from mpvaa_jax.recipes.timeline.rows import TimelineBatch


def slot_risks(
    network: TimelineNetwork, batch: TimelineBatch, mix: Float[Array, " slots"], questions: Questions
) -> Float[Array, "slots events durations"]:
    """Gives each slot's risks. One whose history is empty gets those of the base rates."""
    fused = network.encode(batch, mix).fused.sum(axis=0)
    (_, log_rates), _ = network.decode(fused, batch, questions.target)
    base = network.variables["params"]["base"]["log_rates"][questions.target]
    log_rates = jnp.where(knows_any(batch)[:, None, None], log_rates, base.T[None])

    members = questions.lead.shape[0]
    groups = jax.ops.segment_max(log_rates.T, questions.group, 2 * members)
    first, second = groups.reshape(members, 2, *groups.shape[1:]).swapaxes(0, 1)
    of_members = first + questions.second_share[:, None, None] * (second - first)
    member = questions.member
    of_events = network.hazards.joined(of_members[member], questions.lead[member], member >= 0)
    competing = jnp.where(questions.includes_death[None, None], -jnp.inf, log_rates[:, :, -1:])
    return cumulative_risks(of_events, competing, questions.hours, network.bin_hours)
