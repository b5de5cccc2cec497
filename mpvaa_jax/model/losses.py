"""The graph autoencoder's loss (§2.1.1 and §2.1.2), which the paper gives no equation for."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mpvaa_jax.model.inputs import AnyArray


def edge_loss(
    z: Float[AnyArray, "nodes views width"],
    linked: Float[AnyArray, "nodes nodes"],
    unlinked: Float[AnyArray, "nodes nodes"],
) -> Float[Array, ""]:
    """Computes the cross-entropy of predicting each edge from the inner product of its ends.

    Edges and absent edges weigh half each, however many there are of each.
    """
    views = z.shape[1]
    scores = jnp.einsum("ivd,jvd->vij", z, z)
    linked_loss = jnp.sum(linked[None] * jax.nn.softplus(-scores)) / linked.sum().clip(1)
    unlinked_loss = jnp.sum(unlinked[None] * jax.nn.softplus(scores)) / unlinked.sum().clip(1)
    return (linked_loss + unlinked_loss) / (2 * views)
