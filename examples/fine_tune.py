"""Puts a head on `model.apply` and trains both with optax: python examples/fine_tune.py RUN DATA

The label here is whether a patient has had heart failure. Put your own in its place.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpvaa_jax as mpvaa

model = mpvaa.restore(sys.argv[1])
cohort = mpvaa.read(sys.argv[2])
batches = model.batches(cohort, batch_size=32, shuffle=True)
with_code = cohort.codes.visit[cohort.codes.code == "diagnosis/ICD9/4280"]
labels = batches.ids.isin(cohort.visits.patient_id.iloc[with_code]).astype(np.float32)

params = {"encoder": model.params, "head": {"weights": jnp.zeros(model.width), "bias": jnp.zeros(())}}
optimizer = optax.partition({"encoder": optax.adam(1e-4), "head": optax.adam(3e-2)}, {name: name for name in params})


def loss(params, batch, key):
    logits = model.apply(params["encoder"], batch, key=key) @ params["head"]["weights"] + params["head"]["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, jnp.asarray(labels)[batch.index]).mean(where=batch.mask)


@jax.jit
def step(params, state, batch, key):
    value, gradients = jax.value_and_grad(loss)(params, batch, key)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


state = optimizer.init(params)
key = jax.random.key(0)
for epoch in range(5):
    values = []
    for batch in batches:
        key, own = jax.random.split(key)
        params, state, value = step(params, state, batch, own)
        values.append(value)
    print(f"epoch {epoch + 1}: loss {np.mean(values):.3f}")

tuned = model.with_params(params["encoder"])  # It embeds, explains and exports like any other model.
vectors = tuned.embed(cohort)
if not np.isfinite(vectors).all(axis=None):
    sys.exit("Fine-tuning diverged: some vectors are not finite. Lower the learning rates.")
print(f"The fine-tuned model gives {len(vectors):,} finite vectors of width {tuned.width}.", file=sys.stderr)
