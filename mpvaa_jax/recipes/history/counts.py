"""What the `default` recipe adds around the paper's model: paths from counts, and the next-visit forecast."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Bool, Float

from mpvaa_jax.batching.packing import Batch
from mpvaa_jax.config import VIEWS
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.recipes.history.sketch import LATEST_BONUS

_FAST = 5.0
"""Adam moves a weight by about its learning rate a step. Lone scalars are multiplied by this to keep up."""


class Counts(NamedTuple):
    """Each token's share of its code's log(1 + count) / sqrt(visits), and of "in the latest visit" / sqrt(visits)."""

    ever: Float[Array, " tokens"]
    latest: Float[Array, " tokens"]
    visits: Float[Array, " slots"]

    @classmethod
    def of(cls, batch: Batch) -> "Counts":
        visits = jraph.segment_sum(jnp.ones(len(batch.recency)), batch.visit_slot, len(batch.index)).clip(1)
        scale = jnp.append(visits**-0.5, 0)[batch.slot]
        return cls(
            scale * jnp.log1p(batch.repeats) / batch.repeats,
            scale * (batch.recency[batch.visit] == 0),
            visits,
        )


class CountPath(nn.Module):
    """A linear map of a history's counts. Pooling blurs which codes it has, and that predicts the most."""

    codes: int
    features: int
    width: int
    views: tuple[int, ...]

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "slots views+1 width"]:
        """What each view's mean features add, then what the codes and the log of the number of visits add."""
        slots, visits, counts = len(batch.index), len(batch.recency), Counts.of(batch)
        codes, features, length = (
            self.param(name, nn.initializers.normal(0.03), (rows, self.width))
            for name, rows in (("codes", self.codes), ("features", self.features), ("length", 1))
        )
        weight = counts.ever + LATEST_BONUS * counts.latest
        own = (
            jraph.segment_sum(codes[batch.code] * weight[:, None], batch.slot, slots)
            + jnp.log(counts.visits)[:, None] * length
        )
        # Edges go straight to their history's slot, so that nothing this wide is held for each visit.
        view, visit = jnp.divmod(batch.features.receivers, visits)
        edges = batch.features._replace(receivers=batch.visit_slot[visit] * len(VIEWS) + view)
        raw = gather_sum(features[:, None], edges, slots * len(VIEWS)).reshape(slots, len(VIEWS), -1)
        return jnp.concatenate([raw[:, jnp.array(self.views)] / counts.visits[:, None, None], own[:, None]], axis=1)


class Forecast(nn.Module):
    """Logits of the next visit's codes. A gate copies the history's own, so the vector need not store them."""

    codes: int

    @nn.compact
    def __call__(self, learned: Float[Array, "slots learned"], batch: Batch) -> Float[Array, "slots codes"]:
        counts = Counts.of(batch)
        shared = _FAST * self.param("gate", nn.initializers.constant(0.3), (2,))
        own = _FAST * self.param("code_gate", nn.initializers.zeros, (self.codes,))
        copied = (shared[0] + own[batch.code]) * jnp.sqrt(counts.ever / batch.repeats) + shared[1] * counts.latest
        logits = nn.Dense(self.codes, kernel_init=nn.initializers.normal(0.03), name="head")(learned)
        return logits.at[batch.slot, batch.code].add(copied, mode="drop")


class Spread(nn.Module):
    """Scales vectors to a total variance of about 1, so that the parts of the patient vector weigh as configured.

    The variance is fitted by gradient descent beside the model, and changes nothing else that is learned.
    """

    width: int

    def setup(self) -> None:
        self.mean = self.param("mean", nn.initializers.zeros, (self.width,))
        self.log_deviation = self.param("log_deviation", nn.initializers.zeros, ())

    def factor(self) -> Float[Array, ""]:
        return jnp.exp(-_FAST * self.log_deviation)

    def loss(self, x: Float[Array, "slots width"], mask: Bool[Array, " slots"]) -> Float[Array, ""]:
        """Zero, with the gradient of a Gaussian's negative log likelihood."""
        squares = jnp.square((jax.lax.stop_gradient(x) - self.mean) * self.factor()).sum(axis=-1)
        total = 0.01 * jnp.where(mask, squares / 2 + _FAST * self.log_deviation, 0).sum()
        return total - jax.lax.stop_gradient(total)
