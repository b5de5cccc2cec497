"""Runs a function of one batch alike on any device, and on all of this host's devices at once."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import AnyBatch

T = TypeVar("T")
_AXIS = "devices"
_FEWEST_HISTORIES_A_DEVICE = 16
"""Fewer than this would mostly be padding, and are not worth another compilation."""


def on_any_device(function: Callable[..., T], params: Params, batch: AnyBatch, *others: Any) -> T:
    """Calls a pure function of one batch so that it gives the same on any device, and under any sharding.

    Products are in full float32, which by default a TPU rounds to bfloat16 and a GPU to TF32.
    """
    batch_type = jax.typeof(batch.index)
    if batch_type.sharding.mesh.manual_axes:
        # Under `shard_map`, the inputs of a hand-written gradient must all vary over the same devices.
        params = jax.tree.map(lambda weights: weights + jnp.zeros_like(batch.index, weights.dtype, ()), params)
    with jax.default_matmul_precision("highest"):
        mesh = batch_type.sharding.mesh
        if not mesh.explicit_axes:
            return function(params, batch, *others)
        # On a mesh with explicit axes, which is `make_mesh`'s default, JAX cannot tell how a gather is sharded.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(params, batch, *others)


def devices_for(histories: int) -> int | None:
    """Gives the number of this host's devices to spread some histories over, or None if one will do."""
    devices = jax.local_device_count()
    return devices if devices > 1 and histories >= _FEWEST_HISTORIES_A_DEVICE * devices else None


def on_local_devices(function: Callable[[Params, AnyBatch, Any], Any], params: Params) -> Callable[..., Any]:
    """Maps a function over this host's devices. Unlike `pmap`, it does not wait for other hosts.

    `function` takes the parameters, one batch, and a key or None, and gives an array. Returns a compiled function of a
    stack of batches, [devices, ...], and the key. It gives a stack of results.
    """
    mesh = Mesh(np.array(jax.local_devices()), _AXIS)
    shared = PartitionSpec()
    stacked = PartitionSpec(_AXIS)

    def on_one(params: Params, rows: AnyBatch, key: Any) -> Any:
        return function(params, jax.tree.map(lambda leaf: leaf[0], rows), key)[None]

    mapped = jax.jit(jax.shard_map(on_one, mesh=mesh, in_specs=(shared, stacked, shared), out_specs=stacked))
    on_each = jax.device_put(params, NamedSharding(mesh, shared))
    return lambda rows, key: mapped(on_each, rows, key)
