"""Eq. 3 for the history network: on each history's own graphs, or as a table for the whole cohort.

Concepts that occur in the same visits form a group, which is one node here. Those of a group that also have the same
features form a class. batching/graphs.py builds both.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.model.gcn import two_layers
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.views.batch import Batch


class PatientGCN(nn.Module):
    """Eq. 3 on each history's own graphs. X is zero outside its concepts, so only their rows of W0 are read.

    Attributes:
        codes: How many codes the vocabulary has.
        width: How many features each of the two layers gives a node.
        views: The places in `VIEWS` of the views, each of which has its own W0 and W1.
        dtype: The type in which the product with W1 is computed.
    """

    codes: int
    width: int
    views: tuple[int, ...]
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "groups views width"]:
        """Computes eq. 3 before its softmax."""
        views = len(self.views)
        w0 = self.param("w0", nn.initializers.normal(0.1 * self.width**-0.5), (self.codes, views, self.width))
        w1 = self.param("w1", nn.initializers.glorot_uniform(batch_axis=0), (views, self.width, self.width))
        # A code in several visits is one concept, so its tokens share its row of W0.
        token_w0 = w0[batch.code] / batch.repeats[:, None, None]
        class_w0 = jraph.segment_sum(token_w0, batch.member, len(batch.class_slot))
        # X of eq. 2 is constant on a class, so X W0 is a sum over classes.
        view_weights = jnp.asarray(batch.similarity.weights)[:, list(self.views)]
        similarity = batch.similarity._replace(weights=view_weights)
        projected = gather_sum(class_w0, similarity, len(batch.group_size))
        return two_layers(projected, batch.adjacency, batch.group_size, w1.astype(self.dtype))


class CohortTable(nn.Module):
    """The output of one cohort-wide graph autoencoder a view. A new run fills it in with `fit_cohort_graph`.

    Attributes:
        codes: How many codes the vocabulary has.
        width: How many features a code's vector has.
        views: The places in `VIEWS` of the views.
    """

    codes: int
    width: int
    views: tuple[int, ...]

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "tokens views width"]:
        """Looks up eq. 3 before its softmax."""
        table = self.param("table", nn.initializers.normal(1.0), (self.codes, len(self.views), self.width))
        return table[batch.code]
