"""Cohort -> vocabulary, three views, per-patient graphs -> packed batches. No JAX."""

from mpvaa_jax.views.packing import Batch, Edges
from mpvaa_jax.views.vocabulary import Vocabulary

__all__ = ["Batch", "Edges", "Vocabulary"]
