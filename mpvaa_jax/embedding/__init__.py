"""A restored model: batches, apply, embed."""

from mpvaa_jax.embedding.model import Model
from mpvaa_jax.recipes.batches import Batches

__all__ = ["Batches", "Model"]
