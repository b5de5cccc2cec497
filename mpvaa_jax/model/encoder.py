"""The Transformer encoder (eqs. 7-10), and the sublayers that the decoder shares."""

import flax.linen as nn
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.attention import Compute, MultiHeadAttention

Tokens = Float[Array, "tokens width"]
Copies = Float[Array, " tokens"] | None
"""How many equal tokens each one stands for."""


class Layer(nn.Module):
    """What an encoder layer and a decoder layer have in common."""

    heads: int
    feedforward: int = 2
    dropout: float = 0.0
    window: int = 0
    compute: Compute = Compute()

    def attention(self, name: str, *, causal: bool) -> MultiHeadAttention:
        return MultiHeadAttention(self.heads, causal, self.window, self.compute, name=name)

    def add_and_norm(self, name: str, x: Tokens, change: Tokens, bias: Initializer = nn.initializers.zeros) -> Tokens:
        """Eqs. 8, 10, 15 and 17. Dropout is on when `apply` is given a `dropout` key."""
        change = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))(change)
        return nn.LayerNorm(dtype=self.compute.dtype, bias_init=bias, use_fast_variance=False, name=name)(x + change)

    def feed_forward(self, x: Tokens) -> Tokens:
        """Eqs. 9-10 and 16-17."""
        width, dtype = x.shape[-1], self.compute.dtype
        inner = nn.relu(nn.Dense(self.feedforward * width, dtype=dtype, name="expand")(x))
        return self.add_and_norm("feedforward_norm", x, nn.Dense(width, dtype=dtype, name="contract")(inner))


class EncoderLayer(Layer):
    @nn.compact
    def __call__(self, x: Tokens, segment: Int[Array, " tokens"] | None, counts: Copies = None) -> Tokens:
        attended = self.attention("attention", causal=False)(x, segment, counts=counts)
        return self.feed_forward(self.add_and_norm("attention_norm", x, attended))


class Encoder(Layer):
    """`layers` encoder layers. Without positions or a window, the order of a sequence does not matter."""

    layers: int = 1

    @nn.compact
    def __call__(self, x: Tokens, segment: Int[Array, " tokens"] | None = None, counts: Copies = None) -> Tokens:
        kind = nn.remat(EncoderLayer) if self.compute.remat else EncoderLayer
        for number in range(self.layers):
            layer = kind(self.heads, self.feedforward, self.dropout, self.window, self.compute, name=f"layer_{number}")
            x = layer(x, segment, counts)
        return x


def sinusoids(position: Int[Array, " tokens"], width: int) -> Tokens:
    """The Transformer's positions, for the `mpvaa-sin` ablation."""
    feature = jnp.arange(width)[None]
    angle = position[:, None] / 10_000 ** (2 * (feature // 2) / width)
    return jnp.where(feature % 2 == 0, jnp.sin(angle), jnp.cos(angle))
