"""The vocabulary, and the features of the three views. It needs no JAX."""

import importlib
from typing import Any

from mpvaa_jax.views.vocabulary import Vocabulary

__all__ = ["Batch", "Edges", "Vocabulary"]


def __getattr__(name: str) -> Any:
    """`Batch` and `Edges` belong to `batching/`. Their public names are here, and load on first use."""
    if name in ("Batch", "Edges"):
        return getattr(importlib.import_module("mpvaa_jax.batching.packing"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
