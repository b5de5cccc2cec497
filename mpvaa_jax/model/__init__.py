"""The layers, as pure Flax modules. Those named here work alone, on any data.

    Eq. 3        gcn.py        The graph convolutional network, which sums along edges with messages.py.
    Eqs. 4-6     attention.py  Multi-head attention. blocked.py is its kernel for long rows.
    Eqs. 7-10    encoder.py    The encoder.
    Eqs. 11-13   pooling.py    Mixed pooling.
    Eqs. 14-19   decoder.py    The multi-view decoder.

`MPVAA`, in mpvaa.py, joins them, and holds the sum in eq. 18 and the head of eq. 20.

The layers have no batch axis. Sequences are packed end to end along one axis of tokens, and a `segment` array says
which sequence each token is in: [0, 0, 0, 1, 1, -1] is a sequence of three tokens, one of two, and a token of padding.
"""

from mpvaa_jax.model.attention import MultiHeadAttention, attend
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Encoder
from mpvaa_jax.model.gcn import GCN
from mpvaa_jax.model.mpvaa import MPVAA
from mpvaa_jax.model.pooling import MixedPooling

__all__ = ["GCN", "MPVAA", "Encoder", "MixedPooling", "MultiHeadAttention", "MultiViewDecoder", "attend"]
