"""The timeline network: the causal encoders, and a decoder of hazards."""

import bisect

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.causal import Order, running_sum
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.recipes.timeline.decoder import Decoded, Decoder
from mpvaa_jax.recipes.timeline.encoders import Encoders, Trunk, spread_over_logs
from mpvaa_jax.recipes.timeline.hazards import cumulative_hazards
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.summaries import changes, facts_about, summary_features
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.clock import UNDATED_HOURS, Clock

_SUMMARY_DEVIATION = 0.03
_PACE_DEVIATION = 0.3


class TimelineNetwork(Encoders):
    """The causal Mixed Pooling Multi-View Attention Autoencoder. Dropout is on when `apply` gets a `dropout` key.

    Attributes:
        targets: What has a hazard.
        clock: How time is divided.
    """

    targets: Targets
    clock: Clock

    @property
    def bin_hours(self) -> tuple[float, ...]:
        """Where the bins end within which a hazard is constant. There are none if it forecasts nothing."""
        return self.clock.bin_hours or ()

    @property
    def horizon_hours(self) -> tuple[float, ...]:
        """The durations whose risks go into the vector."""
        return (self.clock.horizon_hours or self.bin_hours[-1:]) if self.bin_hours else ()

    def setup(self) -> None:
        """Makes the layers. The attributes' names are the parameters' paths in a checkpoint."""
        super().setup()
        model = self.config.model
        small = nn.initializers.normal(_SUMMARY_DEVIATION)
        self.summaries = self.param("summaries", small, (len(self.tokens.keys), model.hidden))
        self.summary_shapes = nn.Dense(model.hidden, use_bias=False, kernel_init=nn.initializers.normal(0.7))
        self.pace = nn.Dense(model.hidden, use_bias=False)
        dtype = jnp.dtype(self.config.runtime.dtype)
        self.hazards = Decoder(self.targets, len(self.bin_hours), model.hidden, model.feedforward, dtype)
        self.drop = nn.Dropout(model.dropout)

    def __call__(self, batch: TimelineBatch, mix: Float[AnyArray, " slots"]) -> tuple[Trunk, Decoded]:
        """Encodes a row, and decodes the targets whose risks go into the vector, less their base rates."""
        trunk = self.encode(batch, mix)
        target = self.targets.in_vector
        no_base = (jnp.zeros(len(target)), jnp.zeros((len(target), len(self.bin_hours))))
        return trunk, self.hazards(trunk.fused.sum(axis=0), target, self._facts(batch, target), *no_base)

    def summary_inputs(self, batch: TimelineBatch) -> Float[Array, "places views hidden"]:
        """Maps all that each place knows, which attention alone would have to gather.

        A token's own vector scales a map of its summary that all tokens share.
        """
        added = self.summaries[batch.token] * self.summary_shapes(changes(summary_features(batch), batch))
        by_place = self.by_place_and_view(added, batch)
        order = Order(batch.first, batch.stop, batch.hours)
        so_far = running_sum(by_place.reshape(len(by_place), -1), order, len(batch.moment_patient))
        pace = batch.pace if self.config.timeline.time else batch.pace[:, :-1]
        return so_far.reshape(by_place.shape) + _PACE_DEVIATION * self.pace(spread_over_logs(pace))[:, None]

    def _facts(self, batch: TimelineBatch, target: Int[AnyArray, " sampled"]) -> list[Array]:
        resolution = (self.clock.resolution_hours or UNDATED_HOURS) if self.config.timeline.time else None
        return facts_about(batch, self.targets, target, resolution)

    def decode(
        self,
        fused: Float[Array, "slots hidden"],
        batch: TimelineBatch,
        target: Int[AnyArray, " sampled"],
        bins: int | None = None,
    ) -> tuple[Decoded, Float[Array, "slots sampled"]]:
        """Gives some targets' logits, their log rates in the first `bins` or all, and 1 where they have occurred."""
        facts = self._facts(batch, target)
        dropped = self.drop(fused, deterministic=not self.has_rng("dropout"))
        base = self.variables["params"]["base"]
        logits = jnp.asarray(base["past"])[target]
        log_rates = jnp.asarray(base["log_rates"])[target] if self.bin_hours else logits[:, None][:, :0]
        return self.hazards(dropped, target, facts, logits, log_rates[:, :bins]), facts[-1]

    def hazards_within(
        self,
        fused: Float[Array, "slots hidden"],
        batch: TimelineBatch,
        target: Int[AnyArray, " sampled"],
        hours: tuple[float, ...],
    ) -> Float[Array, "slots durations sampled"]:
        """Adds up some targets' hazards over some durations."""
        reached = 1 + bisect.bisect_left(self.bin_hours[:-1], max(hours))
        (_, log_rates), _ = self.decode(fused, batch, target, reached)
        return cumulative_hazards(log_rates, hours, self.bin_hours[:reached])
