"""Eq. 3 for the history network: on each history's own graphs, or as a table for the whole cohort."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.batching.packing import Batch
from mpvaa_jax.model.gcn import two_layers
from mpvaa_jax.model.messages import gather_sum


class PatientGCN(nn.Module):
    """Eq. 3 on each history's own graphs. X is zero outside its concepts, so only their rows of W0 are read."""

    codes: int
    width: int
    views: tuple[int, ...]
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "groups views width"]:
        views = len(self.views)
        w0 = self.param("w0", nn.initializers.normal(0.1 * self.width**-0.5), (self.codes, views, self.width))
        w1 = self.param("w1", nn.initializers.glorot_uniform(batch_axis=0), (views, self.width, self.width))
        # A code in several visits is one node.
        by_class = jraph.segment_sum(w0[batch.code] / batch.repeats[:, None, None], batch.member, len(batch.class_slot))
        similarity = batch.similarity._replace(weights=jnp.asarray(batch.similarity.weights)[:, list(self.views)])
        first = gather_sum(by_class, similarity, len(batch.group_size))
        return two_layers(first, batch.adjacency, batch.group_size, w1.astype(self.dtype))


class CohortTable(nn.Module):
    """The output of one cohort-wide graph autoencoder a view, which training fills in."""

    codes: int
    width: int
    views: tuple[int, ...]

    @nn.compact
    def __call__(self) -> Float[Array, "codes views width"]:
        return self.param("table", nn.initializers.normal(1.0), (self.codes, len(self.views), self.width))
