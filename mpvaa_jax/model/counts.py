"""A linear path from a history's counts to its vector. It is not in the paper."""

import os

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.config import VIEWS
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.views import Batch

X = lambda k, d: float(os.environ.get(k, d))
_LONGEST = 12


class CountPath(nn.Module):
    """Pooling blurs which codes a history has, and that is what predicts the next visit best."""

    codes: int
    features: int
    width: int
    views: tuple[int, ...]

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "slots views+1 width"]:
        """What each view's features add, then what the codes and the number of visits add."""
        slots, visits = len(batch.index), len(batch.recency)
        codes = self.param("codes", nn.initializers.orthogonal(X("INIT", 1)), (self.codes, self.width))
        features = self.param("features", nn.initializers.zeros, (self.features, self.width))
        lengths = self.param("lengths", nn.initializers.zeros, (_LONGEST, self.width))
        # One learned factor for each step back in time.
        fade = jnp.exp(X("FADE", 5) * self.param("fade", nn.initializers.zeros, (2, _LONGEST)))[
            :, jnp.minimum(batch.recency, _LONGEST - 1)
        ]

        count = jraph.segment_sum(jnp.ones(visits), batch.visit_slot, slots).clip(1)
        weight = jnp.log1p(batch.repeats) / batch.repeats * fade[0][batch.visit]
        if self.has_rng("dropout"):
            weight = nn.Dropout(X("CDROP", 0), deterministic=False)(weight)
        own = (
            jraph.segment_sum(codes[batch.code] * weight[:, None], batch.slot, slots)
            / jnp.sqrt(count)[:, None]
        )
        own += jnp.where(batch.mask[:, None], lengths[jnp.minimum(count, _LONGEST).astype(int) - 1], 0)

        raw = gather_sum(features[:, None], batch.features, len(VIEWS) * visits).reshape(
            len(VIEWS), visits, -1
        )
        raw = raw[jnp.array(self.views)].swapaxes(0, 1) * fade[1][:, None, None]
        raw = jraph.segment_sum(raw, batch.visit_slot, slots) / count[:, None, None]
        return jnp.concatenate([raw, own[:, None]], axis=1)
