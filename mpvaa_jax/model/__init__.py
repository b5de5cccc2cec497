"""Pure Flax modules and losses. Those named here work alone, on any data."""

from mpvaa_jax.model.attention import MultiHeadAttention, attend
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Encoder
from mpvaa_jax.model.gcn import GCN
from mpvaa_jax.model.mpvaa import MPVAA
from mpvaa_jax.model.pooling import MixedPooling

__all__ = ["GCN", "MPVAA", "Encoder", "MixedPooling", "MultiHeadAttention", "MultiViewDecoder", "attend"]
