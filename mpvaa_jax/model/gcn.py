"""The two-layer graph convolutional network of eq. 3: Z = softmax(Â ReLU(Â X W0) W1).

Here Â is the normalised adjacency matrix, D^-1/2 (A + I) D^-1/2, which the paper writes with a dot.
"""

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.messages import Nodes, propagate
from mpvaa_jax.views.batch import Edges


def two_layers(
    projected: Nodes, adjacency: Edges, size: Float[AnyArray, " nodes"], w1: Float[AnyArray, "views width width"]
) -> Nodes:
    """Computes Â ReLU(Â X W0) W1, which is eq. 3 before its softmax, for several views of one graph.

    A node may stand for several nodes that have the same neighbours, since eq. 3 gives those the same vector.
    """
    hidden = nn.relu(propagate(projected, adjacency))
    propagated = propagate(hidden * size[:, None, None], adjacency)
    return jnp.einsum("nvd,vde->nve", propagated.astype(w1.dtype), w1).astype(jnp.float32)


def _normalised_adjacency(graph: jraph.GraphsTuple, nodes: int) -> Edges:
    """Makes Â from a graph's edges."""
    senders = jnp.concatenate([jnp.asarray(graph.senders), jnp.arange(nodes)])
    receivers = jnp.concatenate([jnp.asarray(graph.receivers), jnp.arange(nodes)])
    degree = jraph.segment_sum(jnp.ones(len(senders)), receivers, nodes)
    scale = degree**-0.5
    weights = scale[senders] * scale[receivers]
    return Edges(senders, receivers, weights[:, None], used=len(senders))


class GCN(nn.Module):
    """Eq. 3 on any graph.

    Attributes:
        width: How many features each of the two layers gives a node.
        softmax: Whether to end with the softmax over each node's features, as the paper does.

    Examples:
        The ends of the path 0 - 1 - 2 have the same features and neighbours, and so get the same vector.

        >>> import jax
        >>> graph = jraph.GraphsTuple(
        ...     nodes=np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]]),
        ...     senders=np.array([0, 1, 1, 2]),
        ...     receivers=np.array([1, 0, 2, 1]),
        ...     n_node=np.array([3]),
        ...     n_edge=np.array([4]),
        ...     edges=None,
        ...     globals=None,
        ... )
        >>> gcn = GCN(width=4)
        >>> z = gcn.apply(gcn.init(jax.random.key(0), graph), graph)
        >>> z.shape, np.allclose(z[0], z[2])
        ((3, 4), True)
    """

    width: int
    softmax: bool = True

    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple) -> Float[Array, "nodes width"]:
        """Computes a vector for each node.

        Args:
            graph: Its `nodes` are X, [nodes, features]. List each edge in both directions. Self-edges are added
                here, and the edges' features are not read.

        Returns:
            Z, [nodes, width].
        """
        x = jnp.asarray(graph.nodes)
        nodes = len(x)
        adjacency = _normalised_adjacency(graph, nodes)
        w0 = self.param("w0", nn.initializers.glorot_uniform(), (x.shape[-1], self.width))
        w1 = self.param("w1", nn.initializers.glorot_uniform(), (self.width, self.width))
        # There is one view, and each node stands for itself.
        projected = (x @ w0)[:, None]
        logits = two_layers(projected, adjacency, jnp.ones(nodes), w1[None])[:, 0]
        return nn.softmax(logits) if self.softmax else logits
