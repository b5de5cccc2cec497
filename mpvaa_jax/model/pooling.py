"""Mixed pooling (eqs. 11-13), and the poolings that the ablations put in its place."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from mpvaa_jax.config import Pooling
from mpvaa_jax.model.inputs import AnyArray

EVEN_MIX = 0.5
"""λ where none is drawn, which is its mean."""
SIDE_BY_SIDE: tuple[Pooling, ...] = ("concat", "slots")
"""The poolings that keep both the max and the mean, and so are twice as wide as their input."""


def draw_mix(key: PRNGKeyArray, patient: UInt32[AnyArray, " slots"]) -> Float[Array, " slots"]:
    """Draws λ of eq. 13 for each patient, so that it depends on nobody else in the batch."""

    def draw(patient_hash: AnyArray) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, patient_hash))

    return jax.vmap(draw)(patient)


class MixedPooling(nn.Module):
    """Eqs. 11-13: λ · max + (1 − λ) · mean over each sequence's tokens. It has no parameters.

    Attributes:
        kind: `mixed` is the paper's pooling. `max` and `mean` fix λ at 1 and at 0. `concat` and `slots` give the max
            and then the mean, side by side. `last` gives the sequence's last token.

    Examples:
        The first sequence has a max of 3 and a mean of 2, and the last token is padding.

        >>> x = np.array([[1.0], [3.0], [7.0], [99.0]])
        >>> segment = np.array([0, 0, 1, -1])
        >>> MixedPooling().apply({}, x, segment, mix=np.full(2, EVEN_MIX)).tolist()
        [[2.5], [7.0]]
    """

    kind: Pooling = "mixed"

    def __call__(
        self, x: Float[AnyArray, "tokens width"], segment: Int[AnyArray, " tokens"], mix: Float[AnyArray, " sequences"]
    ) -> Float[Array, "sequences pooled"]:
        """Pools each sequence's tokens into one vector.

        Args:
            x: The tokens' states, [tokens, width].
            segment: Each token's sequence, or -1 for padding, [tokens].
            mix: Each sequence's λ, [sequences]. Kinds other than `mixed` read only its length.

        Returns:
            The pooled vectors in float32, [sequences, width], or [sequences, 2 * width] for `concat` and `slots`.
            A sequence with no token gets zeros.
        """
        states = jnp.asarray(x, jnp.float32)
        tokens = len(states)
        sequences = len(mix)
        length = jraph.segment_sum(jnp.ones((tokens, 1)), segment, sequences)
        if self.kind == "last":
            has_tokens = length > 0
            last_token = jraph.segment_max(jnp.arange(tokens), segment, sequences).clip(0)
            return jnp.where(has_tokens, states[last_token], 0)
        mean = jraph.segment_sum(states, segment, sequences) / jnp.maximum(length, 1)  # Eq. 12.
        peak = jnp.where(length > 0, jraph.segment_max(states, segment, sequences), 0)  # Eq. 11.
        if self.kind in SIDE_BY_SIDE:
            return jnp.concatenate([peak, mean], axis=-1)
        peak_share = self._peak_share(mix)
        return peak_share * peak + (1 - peak_share) * mean  # Eq. 13.

    def _peak_share(self, mix: Float[AnyArray, " sequences"]) -> Float[AnyArray, "sequences 1"] | float:
        """Gives the λ that this kind of pooling uses."""
        if self.kind == "mixed":
            return mix[:, None]
        return 1.0 if self.kind == "max" else 0.0
