"""The layers, as pure Flax modules. Those named here work alone, on any data."""

import importlib
from typing import Any

from mpvaa_jax.model.attention import MultiHeadAttention, attend
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Encoder
from mpvaa_jax.model.gcn import GCN
from mpvaa_jax.model.pooling import MixedPooling

__all__ = ["GCN", "MPVAA", "Encoder", "MixedPooling", "MultiHeadAttention", "MultiViewDecoder", "attend"]


def __getattr__(name: str) -> Any:
    """`MPVAA` belongs to its recipe. Its public name is here, and loads on first use."""
    if name == "MPVAA":
        return getattr(importlib.import_module("mpvaa_jax.recipes.history.network"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
