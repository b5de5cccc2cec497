"""What networks read: the vocabulary, the stream of events, the views' features, and cuts. It needs no JAX."""

from mpvaa_jax.views.batch import Batch, Edges
from mpvaa_jax.views.vocabulary import Vocabulary

__all__ = ["Batch", "Edges", "Vocabulary"]
