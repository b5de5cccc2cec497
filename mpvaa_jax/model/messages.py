"""Products with a sparse matrix, such as Â in eq. 3, as weighted sums along its edges.

The sums go a chunk of edges at a time and stop at the last real edge, so the padding of an edge list costs nothing.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, Shaped

from mpvaa_jax.model.platforms import target_platform
from mpvaa_jax.views.batch import Edges

_CHUNK_EDGES = 1024
Nodes = Float[Array, "nodes views width"]
_Sums = Float[Array, "receivers views width"]
_Product = Callable[[Array, Edges, int], Array]
"""Takes the senders' vectors, the edges and the number of receivers, and gives the receivers' sums."""


def _into_chunks(column: Shaped[Array, " edges *views"], chunk: int) -> Shaped[Array, "chunks chunk *views"]:
    padding = [(0, -len(column) % chunk)] + [(0, 0)] * (column.ndim - 1)
    return jnp.pad(column, padding).reshape(-1, chunk, *column.shape[1:])


def _over_chunks(edges: Edges, add: Callable[[Array, Array, Array, Array], Array], start: _Sums) -> _Sums:
    """Folds `add(sums, senders, receivers, weights)` over the chunks that hold real edges."""
    if target_platform() == "tpu":  # A TPU is slow at a loop whose length depends on the data.
        return add(
            start, jnp.asarray(edges.senders), jnp.asarray(edges.receivers), jnp.asarray(edges.weights)[..., None]
        )
    chunk = min(_CHUNK_EDGES, jnp.shape(edges.senders)[0])
    senders = _into_chunks(jnp.asarray(edges.senders), chunk)
    receivers = _into_chunks(jnp.asarray(edges.receivers), chunk)
    weights = _into_chunks(jnp.asarray(edges.weights), chunk)

    def add_chunk(number: Array, sums: Array) -> Array:
        return add(sums, senders[number], receivers[number], weights[number][..., None])

    used_chunks = (edges.used + chunk - 1) // chunk
    return jax.lax.fori_loop(0, used_chunks, add_chunk, start)


def _product_between_sets(nodes: Nodes, edges: Edges, receiver_count: int) -> _Sums:
    def add(sums: Array, senders: Array, receivers: Array, weights: Array) -> Array:
        return sums.at[receivers].add(weights * nodes[senders])

    return _over_chunks(edges, add, jnp.zeros_like(nodes, shape=(receiver_count, *nodes.shape[1:])))


def _product_within_graph(nodes: Nodes, edges: Edges, receiver_count: int) -> Nodes:
    network = jraph.GraphNetwork(
        update_edge_fn=lambda weights, sent, received, globals_: weights * sent,
        update_node_fn=lambda node, outgoing, incoming, globals_: incoming,
    )

    def add(sums: Array, senders: Array, receivers: Array, weights: Array) -> Array:
        graph = jraph.GraphsTuple(
            nodes=nodes,
            edges=weights,
            receivers=receivers,
            senders=senders,
            globals=None,
            n_node=jnp.array([receiver_count]),
            n_edge=jnp.array([len(senders)]),
        )
        return sums + network(graph).nodes

    return _over_chunks(edges, add, jnp.zeros_like(nodes))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _multiply(product: _Product, sender_count: int, receiver_count: int, nodes: Nodes, edges: Edges) -> _Sums:
    """Calls `product`, with a gradient. A loop whose length depends on the data has no automatic one."""
    return product(nodes, edges, receiver_count)


def _multiply_forward(
    product: _Product, sender_count: int, receiver_count: int, nodes: Nodes, edges: Edges
) -> tuple[_Sums, Edges]:
    return _multiply(product, sender_count, receiver_count, nodes, edges), edges


def _multiply_backward(
    product: _Product, sender_count: int, receiver_count: int, edges: Edges, gradient: _Sums
) -> tuple[Nodes, None]:
    """Multiplies by the transposed matrix, which is the edges reversed. Their weights get no gradient."""
    reversed_edges = edges._replace(senders=edges.receivers, receivers=edges.senders)
    return _multiply(product, receiver_count, sender_count, gradient, reversed_edges), None


_multiply.defvjp(_multiply_forward, _multiply_backward)


def gather_sum(nodes: Nodes, edges: Edges, receivers: int) -> Float[Array, "receivers views width"]:
    """Sums weighted vectors along edges from one set of nodes to another, in float32 so that no hub's sum stalls."""
    return _multiply(_product_between_sets, len(nodes), receivers, nodes.astype(jnp.float32), edges)


def propagate(nodes: Nodes, edges: Edges) -> Nodes:
    """Passes messages once inside a graph, which multiplies the nodes' vectors by its weighted adjacency matrix."""
    return _multiply(_product_within_graph, len(nodes), len(nodes), nodes.astype(jnp.float32), edges)
