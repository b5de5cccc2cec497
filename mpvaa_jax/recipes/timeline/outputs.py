"""What the network gives for the queries of a row, and the losses over all of its places."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mpvaa_jax.model.pooling import EVEN_MIX, draw_mix
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import Keys, Losses
from mpvaa_jax.recipes.timeline.decoder import PAST, place_losses, root_probabilities
from mpvaa_jax.recipes.timeline.futures import CENSORED
from mpvaa_jax.recipes.timeline.network import TimelineNetwork, Trunk
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.tallies import Summaries

_LOSS_SCALE = 0.1
"""A place's loss is a sum over hundreds of columns. This brings its gradient to a size that `train.clip_norm` suits."""


class SlotOutputs(NamedTuple):
    """The network's outputs in a row's slots.

    Attributes:
        trunk: What the encoders made of all of the row's places.
        fused: Each view's term of the sum in eq. 18, [views, slots, hidden].
        summaries: What each slot knows.
        logits: Each head's logits, [slots, columns].
        roots: The roots of each future's probabilities, [slots, columns].
    """

    trunk: Trunk
    fused: Float[Array, "views slots hidden"]
    summaries: Summaries
    logits: dict[str, Float[Array, "slots columns"]]
    roots: dict[str, Float[Array, "slots columns"]]


def slot_outputs(
    network: TimelineNetwork, params: Params, batch: TimelineBatch, mix: Float[Array, " slots"]
) -> SlotOutputs:
    """Encodes a row, and decodes its slots alone.

    `mix` is each slot's λ, [slots]. No slot depends on the λ of a moment.
    """
    moments = len(batch.moment_patient)
    variables = {"params": params}
    trunk: Any = network.apply(variables, batch, jnp.pad(mix, (moments, 0)), method=TimelineNetwork.encode)
    fused = trunk.fused[:, moments:]
    summaries = Summaries(trunk.summaries.ever[moments:], trunk.summaries.latest[moments:])
    logits: Any = network.apply(variables, fused.sum(axis=0), summaries, method=TimelineNetwork.decode)
    roots = {name: root_probabilities(logits[name], network.tokens) for name in network.heads if name != PAST}
    return SlotOutputs(trunk, fused, summaries, logits, roots)


def row_losses(network: TimelineNetwork, params: Params, batch: TimelineBatch, keys: Keys | None) -> Losses:
    """Sums the losses over a training row's places.

    `keys` is the keys of λ and of dropout. Without them λ is 0.5, and nothing is dropped.
    """
    batch = jax.tree.map(jnp.asarray, batch)
    if keys is None:
        mix = jnp.full(len(batch.first), EVEN_MIX)
        rngs = {}
    else:
        mix = draw_mix(keys.mix, jnp.concatenate([batch.moment_patient, batch.patient]))
        rngs = {"dropout": keys.dropout}
    outputs: Any = network.apply({"params": params}, batch, mix, rngs=rngs)
    trunk, logits = outputs

    past = place_losses(logits[PAST], trunk.tallies.so_far(batch), network.tokens)
    forecast = jnp.zeros(())
    for number, name in enumerate(network.heads[1:]):
        first, stop = batch.futures[:, number].T
        losses = place_losses(logits[name], trunk.tallies.between(first, stop), network.tokens)
        forecast += jnp.where(first != CENSORED, losses, 0).sum()
    settings = network.config.timeline
    return {
        "reconstruction": _LOSS_SCALE * settings.past_weight * jnp.where(batch.is_real, past, 0).sum(),
        "forecast": _LOSS_SCALE * settings.forecast_weight * forecast,
    }
