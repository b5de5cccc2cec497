"""Mixed pooling (eqs. 11-13), and the poolings that the ablations put in its place."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from mpvaa_jax.config import Pooling

EVEN_MIX = 0.5
"""λ where none is drawn, which is its mean."""


def draw_mix(key: PRNGKeyArray, patient: UInt32[Array, " slots"]) -> Float[Array, " slots"]:
    """λ for each patient, which depends on nobody else in the batch."""
    return jax.vmap(lambda one: jax.random.uniform(jax.random.fold_in(key, one)))(patient)


class MixedPooling(nn.Module):
    """λ · max + (1 − λ) · mean over each sequence's tokens. It has no parameters."""

    kind: Pooling = "mixed"

    def __call__(
        self, x: Float[Array, "tokens width"], segment: Int[Array, " tokens"], mix: Float[Array, " sequences"]
    ) -> Float[Array, "sequences pooled"]:
        """`mix` is each sequence's λ. Tokens of segment -1 are padding, and an empty sequence gives zeros."""
        x, sequences = x.astype(jnp.float32), len(mix)
        count = jraph.segment_sum(jnp.ones((len(x), 1)), segment, sequences)
        if self.kind == "last":
            return jnp.where(count > 0, x[jraph.segment_max(jnp.arange(len(x)), segment, sequences).clip(0)], 0)
        mean = jraph.segment_sum(x, segment, sequences) / jnp.maximum(count, 1)
        peak = jnp.where(count > 0, jraph.segment_max(x, segment, sequences), 0)
        if self.kind in ("concat", "slots"):
            return jnp.concatenate([peak, mean], axis=-1)
        weight = mix[:, None] if self.kind == "mixed" else float(self.kind == "max")
        return weight * peak + (1 - weight) * mean
