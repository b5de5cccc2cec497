"""The causal multi-view attention decoder (eqs. 14-19)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.attention import bounds
from mpvaa_jax.model.encoder import Layer, Tokens
from mpvaa_jax.model.inputs import AnyArray

_OFFSET_BIAS = nn.initializers.normal(0.1)


class DecoderLayer(Layer):
    """One layer of the decoder (eqs. 14-17 and 19).

    A sequence's first input is zero, and with zero biases so is that token's state at every later norm, each of
    which then multiplies its gradient by 1,000. Float32 bears that in one layer, but Adam overflows on three.
    So the first layer of a deeper decoder sets `offset`, which starts its first norm's bias away from zero.
    """

    offset: bool = False

    @nn.compact
    def __call__(
        self, x: Tokens, segment: Int[AnyArray, " tokens"], gate: Float[AnyArray, "tokens *memories width"]
    ) -> Tokens:
        """Takes as its gate eq. 19's softmax for each token, or else the memories that each attends to directly."""
        bias = _OFFSET_BIAS if self.offset else nn.initializers.zeros
        attended = self.attention("attention", causal=True)(x, segment)  # As eq. 7.
        states = self.add_and_norm("attention_norm", x, attended, bias)  # As eq. 8.
        cross_view = gate if gate.ndim == 3 else gate * states  # C of eq. 19.
        # C is made of the decoder's own states, so this attention must be causal too.
        view_attended = self.attention("view_attention", causal=True)(states, segment, cross_view)  # Eq. 14.
        states = self.add_and_norm("view_norm", states, view_attended)  # Eq. 15.
        return self.feed_forward(states)  # Eqs. 16-17.


def _shifted_right(x: Float[AnyArray, "tokens width"], segment: Int[AnyArray, " tokens"]) -> Tokens:
    """Gives each token the vector of the one before it, and the first token of each sequence zeros (§2.2.3)."""
    is_first = bounds(segment).first == jnp.arange(len(x))
    return jnp.where(is_first[:, None], 0, jnp.roll(x, 1, axis=0))


class MultiViewDecoder(Layer):
    """A stack of decoder layers (eqs. 14-19), which reconstructs each sequence with the help of its fused vector.

    Attributes:
        layers: How many layers there are.
        scaled_gate: Whether eq. 19's softmax is multiplied by the width, so that the gate is about 1 and not
            1 / width. The other attributes are those of `Layer`: `heads`, `feedforward`, `dropout`, `window`
            and `compute`.

    Examples:
        >>> import jax
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(5, 8))
        >>> segment = np.array([0, 0, 0, 1, 1])
        >>> fused = rng.normal(size=(2, 8))
        >>> decoder = MultiViewDecoder(heads=2)
        >>> variables = decoder.init(jax.random.key(0), x, fused, segment)
        >>> decoder.apply(variables, x, fused, segment).shape
        (5, 8)
    """

    layers: int = 1
    scaled_gate: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[AnyArray, "tokens width"],
        fused: Float[AnyArray, "sequences *memories width"],
        segment: Int[AnyArray, " tokens"] | None = None,
    ) -> Tokens:
        """Computes the states from which each token is predicted.

        Args:
            x: The tokens' vectors, [tokens, width]. They are shifted right here.
            fused: The argument of tanh in eq. 18, [sequences, width]. If it is [sequences, memories, width], the
                tokens attend to it directly, as in the MMAA ablation.
            segment: Each token's row of `fused`, or -1 for padding, [tokens]. By default there is one sequence.

        Returns:
            The paper's H_d, [tokens, width]. A token's state depends only on the tokens before it in its sequence,
            and on that sequence's fused vector.

        Raises:
            ValueError: If the width is not a multiple of the number of heads.
        """
        if segment is None:
            segment = jnp.zeros(len(x), int)
        states = _shifted_right(x, segment)
        gate = self._gate(fused) if fused.ndim == 2 else fused
        token_gate = gate.astype(self.compute.dtype)[segment]
        for number in range(self.layers):
            layer = self.layer(DecoderLayer, number, offset=number == 0 and self.layers > 1)
            states = layer(states, segment, token_gate)
        return states

    def _gate(self, fused: Float[AnyArray, "sequences width"]) -> Float[Array, "sequences width"]:
        """Applies the tanh of eq. 18 and the softmax of eq. 19."""
        scale = fused.shape[-1] if self.scaled_gate else 1
        return nn.softmax(jnp.tanh(fused)) * scale
