"""The causal multi-view attention decoder (eqs. 14-19)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.attention import bounds
from mpvaa_jax.model.encoder import Layer, Tokens


class DecoderLayer(Layer):
    offset: bool = False
    """Starts the first norm's bias off zero.

    A sequence's first input is zero, and with zero biases so is that token's state at every later norm, each of
    which then multiplies its gradient by 1,000. Float32 bears that in one layer, but Adam overflows on three.
    """

    @nn.compact
    def __call__(self, x: Tokens, segment: Int[Array, " tokens"], gate: Float[Array, "tokens *slots width"]) -> Tokens:
        bias = nn.initializers.normal(0.1) if self.offset else nn.initializers.zeros
        own = self.add_and_norm("attention_norm", x, self.attention("attention", causal=True)(x, segment), bias)
        # C is made of the decoder's own states, so this attention must be causal too.
        cross_view = gate if gate.ndim == 3 else gate * own
        attended = self.attention("view_attention", causal=True)(own, segment, cross_view)
        return self.feed_forward(self.add_and_norm("view_norm", own, attended))


class MultiViewDecoder(Layer):
    """States from which each token is predicted, given the tokens before it and its sequence's vector."""

    layers: int = 1
    scaled_gate: bool = False
    """Multiplies eq. 19's softmax by the width, so that the gate is about 1 and not 1 / width."""

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        fused: Float[Array, "sequences *slots width"],
        segment: Int[Array, " tokens"] | None = None,
    ) -> Tokens:
        """`fused` is the argument of tanh in eq. 18. With a `slots` axis it is attended to directly, as in MMAA."""
        segment = jnp.zeros(len(x), int) if segment is None else segment
        opens = bounds(segment).first == jnp.arange(len(x))
        x = jnp.where(opens[:, None], 0, jnp.roll(x, 1, axis=0))
        if fused.ndim == 2:
            fused = nn.softmax(jnp.tanh(fused)) * (x.shape[-1] if self.scaled_gate else 1)
        gate = fused.astype(self.compute.dtype)[segment]
        kind = nn.remat(DecoderLayer) if self.compute.remat else DecoderLayer
        options = self.heads, self.feedforward, self.dropout, self.window, self.compute
        for number in range(self.layers):
            x = kind(*options, offset=number == 0 and self.layers > 1, name=f"layer_{number}")(x, segment, gate)
        return x
