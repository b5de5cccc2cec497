"""The Transformer encoder (eqs. 7-10), and the sublayers that the decoder shares."""

import operator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.attention import Compute, MultiHeadAttention
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.platforms import target_platform

_WIDE = 256
"""From this width on, matmuls are most of a layer's time."""
Tokens = Float[Array, "tokens width"]
_WAVELENGTH_BASE = 10_000
"""The wavelengths of the sinusoids rise from 2π towards this many times 2π, as in the Transformer."""


class Layer(nn.Module):
    """The settings and the sublayers that the encoder and the decoder have in common.

    Attributes:
        heads: How many attention heads share the width.
        feedforward: The inner width of the feed-forward network, as a multiple of the width.
        dropout: The rate of dropout on each sublayer's output. It is on only when `apply` gets a `dropout` key.
        window: How many places a token attends to on each side, or 0 for no limit.
        compute: The type of the activations, the kernel of attention, and whether to rematerialise.
    """

    heads: int
    feedforward: int = 2
    dropout: float = 0.0
    window: int = 0
    compute: Compute = Compute()

    def layer(self, kind: type["Layer"], number: int, **own_settings: Any) -> "Layer":
        """Makes one layer of a stack, with the stack's settings."""
        kind = nn.remat(kind) if self.compute.remat else kind
        shared = (self.heads, self.feedforward, self.dropout, self.window, self.compute)
        return kind(*shared, **own_settings, name=f"layer_{number}")

    def attention(self, name: str, *, causal: bool) -> MultiHeadAttention:
        """Makes an attention sublayer with this layer's settings."""
        return MultiHeadAttention(self.heads, causal, self.window, self.compute, name=name)

    def add_and_norm(
        self, name: str, x: Float[AnyArray, "tokens width"], change: Tokens, bias: Initializer = nn.initializers.zeros
    ) -> Tokens:
        """Computes LayerNorm(x + change), which is eqs. 8, 10, 15 and 17."""
        change = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))(change)
        norm = nn.LayerNorm(dtype=self.compute.dtype, bias_init=bias, use_fast_variance=False, name=name)
        return norm(x + change)

    def feed_forward(self, x: Tokens) -> Tokens:
        """Applies the feed-forward network and its norm: eqs. 9-10 in the encoder, and 16-17 in the decoder."""
        width = x.shape[-1]
        expand = nn.Dense(self.feedforward * width, dtype=self.compute.dtype, name="expand")
        contract = nn.Dense(width, dtype=self.compute.dtype, name="contract")
        change = contract(nn.relu(expand(x)))
        return self.add_and_norm("feedforward_norm", x, change)


class EncoderLayer(Layer):
    """One layer of the encoder (eqs. 7-10)."""

    @nn.compact
    def __call__(
        self, x: Tokens, segment: Int[AnyArray, " tokens"] | None, counts: Float[AnyArray, " tokens"] | None = None
    ) -> Tokens:
        attended = self.attention("attention", causal=False)(x, segment, counts=counts)  # Eq. 7.
        states = self.add_and_norm("attention_norm", x, attended)  # Eq. 8.
        return self.feed_forward(states)  # Eqs. 9-10.


class Encoder(Layer):
    """A stack of encoder layers (eqs. 7-10). Without positions or a window, the order of a sequence does not matter.

    Attributes:
        layers: How many layers there are. The other attributes are those of `Layer`: `heads`, `feedforward`,
            `dropout`, `window` and `compute`.

    Examples:
        >>> import jax
        >>> x = np.random.default_rng(0).normal(size=(5, 8))
        >>> segment = np.array([0, 0, 0, 1, 1])
        >>> encoder = Encoder(heads=2, layers=2)
        >>> variables = encoder.init(jax.random.key(0), x, segment)
        >>> encoder.apply(variables, x, segment).shape
        (5, 8)
    """

    layers: int = 1

    @nn.compact
    def __call__(
        self,
        x: Float[AnyArray, "tokens width"],
        segment: Int[AnyArray, " tokens"] | None = None,
        counts: Float[AnyArray, " tokens"] | None = None,
    ) -> Tokens:
        """Encodes each token in the light of its sequence.

        Args:
            x: The tokens' vectors, which are the paper's E, [tokens, width].
            segment: Each token's sequence, or -1 for padding, [tokens]. By default there is one sequence.
            counts: How many equal tokens each token stands for, [tokens]. By default each stands for itself.

        Returns:
            The tokens' states, which are the paper's H_e, [tokens, width].

        Raises:
            ValueError: If the width is not a multiple of the number of heads.
        """
        states = jnp.asarray(x)
        for number in range(self.layers):
            states = self.layer(EncoderLayer, number)(states, segment, counts)
        return states


def sinusoids(position: Int[AnyArray, " tokens"], width: int) -> Tokens:
    """Makes the Transformer's position vectors, for the `mpvaa-sin` ablation."""
    feature = jnp.arange(width)[None]
    angle = position[:, None] / _WAVELENGTH_BASE ** (2 * (feature // 2) / width)
    return jnp.where(feature % 2 == 0, jnp.sin(angle), jnp.cos(angle))


def encode_views(network: Any, one: nn.Module, inputs: Float[Array, "places views hidden"], *shared: Any) -> Any:
    """Calls `network.encoders`, which maps a module like `one` over the views.

    On a CPU, wide encoders run faster in turn than batched, which pays for compiling each.
    """
    is_faster_in_turn = target_platform() == "cpu" and inputs.shape[-1] >= _WIDE
    if not is_faster_in_turn or network.is_initializing() or network.is_mutable_collection("attention"):
        return network.encoders(inputs, *shared)
    results = []
    for view in range(inputs.shape[1]):
        variables = jax.tree.map(operator.itemgetter(view), network.encoders.variables)
        rngs = {"dropout": network.make_rng("dropout")} if network.has_rng("dropout") else {}
        results.append(one.apply(variables, inputs[:, view], *shared, rngs=rngs))
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
