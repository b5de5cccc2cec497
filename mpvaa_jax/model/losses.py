"""The graph autoencoder's loss (§2.1.2)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def edge_loss(
    z: Float[Array, "nodes views width"],
    linked: Float[Array, "nodes nodes"],
    unlinked: Float[Array, "nodes nodes"],
) -> Float[Array, ""]:
    """The graph autoencoder's cross-entropy on inner products. Edges and their absence weigh half each."""
    scores = jnp.einsum("ivd,jvd->vij", z, z)
    present = jnp.sum(linked[None] * jax.nn.softplus(-scores)) / linked.sum().clip(1)
    absent = jnp.sum(unlinked[None] * jax.nn.softplus(scores)) / unlinked.sum().clip(1)
    return (present + absent) / (2 * z.shape[1])
