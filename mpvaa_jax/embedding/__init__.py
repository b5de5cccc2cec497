"""A restored model: batches, apply, embed."""

from mpvaa_jax.batching.batches import Batches
from mpvaa_jax.embedding.model import Model

__all__ = ["Batches", "Model"]
