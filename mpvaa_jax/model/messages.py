"""Weighted sums along edges, a chunk at a time, so that the padding of an edge list costs nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float

from mpvaa_jax.batching.packing import Edges

_CHUNK = 1024
Nodes = Float[Array, "nodes views width"]


def _accumulate(edges: Edges, add: Callable[[Nodes, Array, Array, Array], Nodes], start: Nodes) -> Nodes:
    size = min(_CHUNK, jnp.shape(edges.senders)[0])
    columns = [jnp.asarray(column) for column in edges[:3]]
    columns = [
        jnp.pad(c, [(0, -len(c) % size)] + [(0, 0)] * (c.ndim - 1)).reshape(-1, size, *c.shape[1:]) for c in columns
    ]

    def step(number: Array, total: Nodes) -> Nodes:
        senders, receivers, weights = (column[number] for column in columns)
        return add(total, senders, receivers, weights[..., None])

    return jax.lax.fori_loop(0, (edges.used + size - 1) // size, step, start)


def _between(nodes: Nodes, edges: Edges, count: int) -> Nodes:
    def add(total: Nodes, senders: Array, receivers: Array, weights: Array) -> Nodes:
        return total.at[receivers].add(weights * nodes[senders])

    return _accumulate(edges, add, jnp.zeros((count, *nodes.shape[1:])))


def _within(nodes: Nodes, edges: Edges, count: int) -> Nodes:
    network = jraph.GraphNetwork(
        update_edge_fn=lambda weights, sent, received, globals_: weights * sent,
        update_node_fn=lambda own, outgoing, incoming, globals_: incoming,
    )

    def add(total: Nodes, senders: Array, receivers: Array, weights: Array) -> Nodes:
        sizes = jnp.array([count]), jnp.array([len(senders)])
        return total + network(jraph.GraphsTuple(nodes, weights, receivers, senders, None, *sizes)).nodes

    return _accumulate(edges, add, jnp.zeros(nodes.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(apply: Callable[[Nodes, Edges, int], Nodes], counts: tuple[int, int], nodes: Nodes, edges: Edges) -> Nodes:
    """A loop whose length depends on the data has no automatic gradient. Here it is the edges reversed."""
    return apply(nodes, edges, counts[1])


def _linear_backward(apply: Any, counts: tuple[int, int], edges: Edges, gradient: Nodes) -> tuple[Nodes, None]:
    reverse = edges._replace(senders=edges.receivers, receivers=edges.senders)
    return _linear(apply, counts[::-1], gradient, reverse), None


_linear.defvjp(lambda apply, counts, nodes, edges: (_linear(apply, counts, nodes, edges), edges), _linear_backward)


def gather_sum(nodes: Nodes, edges: Edges, receivers: int) -> Float[Array, "receivers views width"]:
    """From one set of nodes to another. Sums are in float32: in bfloat16 a hub's would stall."""
    return _linear(_between, (len(nodes), receivers), nodes.astype(jnp.float32), edges)


def propagate(nodes: Nodes, edges: Edges) -> Nodes:
    """One round of message passing inside a graph."""
    return _linear(_within, (len(nodes), len(nodes)), nodes.astype(jnp.float32), edges)
