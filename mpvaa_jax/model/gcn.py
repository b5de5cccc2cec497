"""The two-layer graph convolutional network of eq. 3, up to its softmax."""

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.batching.packing import Edges
from mpvaa_jax.model.messages import Nodes, propagate


def two_layers(
    first: Nodes, adjacency: Edges, size: Float[Array, " nodes"], w1: Float[Array, "views width width"]
) -> Nodes:
    """Â ReLU(Â X W0) W1, where a node stands for `size` alike ones, and `first` is the sum of their X W0."""
    hidden = nn.relu(propagate(first, adjacency))
    spread = propagate(hidden * size[:, None, None], adjacency)
    return jnp.einsum("nvd,vde->nve", spread.astype(w1.dtype), w1).astype(jnp.float32)


class GCN(nn.Module):
    """Eq. 3 on any graph. List each edge in both directions; self-edges are added here."""

    width: int
    softmax: bool = True

    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> Float[Array, "nodes width"]:
        x = jnp.asarray(graph.nodes)
        senders, receivers = (
            jnp.concatenate([jnp.asarray(ends), jnp.arange(len(x))]) for ends in (graph.senders, graph.receivers)
        )
        scale = jraph.segment_sum(jnp.ones(len(senders)), receivers, len(x)) ** -0.5
        adjacency = Edges(senders, receivers, (scale[senders] * scale[receivers])[:, None], len(senders))
        w0 = self.param("w0", nn.initializers.glorot_uniform(), (x.shape[-1], self.width))
        w1 = self.param("w1", nn.initializers.glorot_uniform(), (self.width, self.width))
        out = two_layers((x @ w0)[:, None], adjacency, jnp.ones(len(x)), w1[None])[:, 0]
        return nn.softmax(out) if self.softmax else out
