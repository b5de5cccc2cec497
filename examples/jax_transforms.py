"""`model.apply` under jit, vmap, grad and pmap: python examples/jax_transforms.py RUN DATA"""

import sys

import jax
import numpy as np
import optax

import mpvaa_jax as mpvaa

model = mpvaa.restore(sys.argv[1])
cohort = mpvaa.read(sys.argv[2])
expected = model.embed(cohort).to_numpy()
batch = next(iter(model.batches(cohort)))

z = jax.jit(model.apply)(model.params, batch)
print("jit matches embed:", np.allclose(z[batch.mask], expected[batch.index[batch.mask]], atol=1e-4))

keys = jax.random.split(jax.random.key(0), 4)
draws = jax.jit(jax.vmap(lambda key: model.apply(model.params, batch, key=key)))(keys)
print("vmap draws of λ differ:", bool(draws.std(axis=0).max() > 0))

gradients = jax.jit(jax.grad(lambda params: (model.apply(params, batch) ** 2).mean()))(model.params)
print("grad is finite and not zero:", bool(0 < optax.tree.norm(gradients) < np.inf))

on_devices = jax.pmap(model.apply, in_axes=(None, 0))
vectors = np.zeros_like(expected)
for rows in model.batches(cohort, devices=jax.local_device_count()):
    vectors[rows.index[rows.mask]] = np.asarray(on_devices(model.params, rows))[rows.mask]
print("pmap matches embed:", np.allclose(vectors, expected, atol=1e-4))
