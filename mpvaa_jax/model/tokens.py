"""What the history network reads off a packed row about its tokens: their histories, groups and visits."""

import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import VIEWS
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.views.batch import Batch


def segments(batch: Batch) -> Int[Array, " tokens"]:
    """Gives each token's slot, or -1 for padding, which is how the layers tell sequences apart."""
    return jnp.where(batch.slot < len(batch.index), batch.slot, -1)


def groups_as_tokens(batch: Batch) -> tuple[Int[Array, " groups"], Float[Array, " groups"]]:
    """Gives each group's slot, or -1 for padding, and its number of tokens, so that it can be encoded as one."""
    groups = len(batch.group_size)
    segment = segments(batch)
    is_real = segment >= 0
    token_counts = jraph.segment_sum(is_real.astype(float), batch.group, groups)
    group_segment = jraph.segment_max(segment, batch.group, groups).clip(-1)
    return group_segment, token_counts


def visit_feature_sums(
    batch: Batch, feature_vectors: Float[Array, "features hidden"], views: tuple[int, ...]
) -> Float[Array, "tokens views hidden"]:
    """Maps the raw features of each token's visit to a vector, in each view."""
    visits = len(batch.recency)
    sums = gather_sum(feature_vectors[:, None], batch.features, len(VIEWS) * visits)
    by_view = sums.reshape(len(VIEWS), visits, -1)[jnp.array(views)]
    return by_view.swapaxes(0, 1)[batch.visit]
