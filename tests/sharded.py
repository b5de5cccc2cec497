"""Checks `apply` on batches that are sharded over two devices. Its arguments are the records, and then runs."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import mpvaa_jax as mpvaa

cohort = mpvaa.read(sys.argv[1])
mesh = jax.make_mesh((2,), ("rows",))
by_row = PartitionSpec("rows")
for run in sys.argv[2:]:
    model = mpvaa.restore(run)
    expected = mpvaa.load_embeddings(run).to_numpy()
    np.testing.assert_allclose(model.embed(cohort), expected, atol=1e-5)

    batches = model.batches(cohort, batch_size=4, devices=2)
    rows = next(iter(batches))
    sharded = jax.device_put(rows, NamedSharding(mesh, by_row))
    over_rows = jax.vmap(model.apply, in_axes=(None, 0))
    mapped = jax.shard_map(over_rows, mesh=mesh, in_specs=(PartitionSpec(), by_row), out_specs=by_row)
    found = [jax.jit(over_rows)(model.params, sharded), jax.jit(mapped)(model.params, sharded)]
    with jax.set_mesh(mesh):
        found.append(jax.jit(over_rows)(model.params, sharded))
        for function in (over_rows, mapped):
            loss = functools.partial(lambda function, params, rows: function(params, rows).sum(), function)
            jax.eval_shape(jax.grad(loss), jax.device_put(model.params, PartitionSpec()), sharded)
    for vectors in found:
        np.testing.assert_allclose(np.asarray(vectors)[rows.mask], expected[rows.index[rows.mask]], atol=1e-5)
