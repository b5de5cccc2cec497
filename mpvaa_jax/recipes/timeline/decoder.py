"""The decoder: from the fused state of eq. 18 to each target's hazard in each bin of time, and to the past (eq. 21)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.platforms import laid_out, row_by_row
from mpvaa_jax.recipes.timeline.hazards import mixed
from mpvaa_jax.recipes.timeline.summaries import FACTS
from mpvaa_jax.recipes.timeline.targets import Targets

_SPEEDUP = 5.0
"""Adam moves a weight by about its learning rate a step. Biases and gates are multiplied by this to keep up."""
_TERMS = 3
"""The state's effect on a hazard is worked out for the first, the middle and the last bin, and interpolated."""
_OVERLAP_WIDTH = 16
_FIRST_OVERLAP = -2.0


class Decoded(NamedTuple):
    """What the decoder says of some targets.

    Attributes:
        past: The logit of each one's having occurred, [slots, sampled].
        log_rates: The log of its hazard an hour, [slots, bins, sampled].
    """

    past: Float[Array, "slots sampled"]
    log_rates: Float[Array, "slots bins sampled"]


def _term_shares(bins: int) -> Float[np.ndarray, "bins terms"]:
    return (1 - np.abs(np.linspace(0, _TERMS - 1, bins)[:, None] - np.arange(_TERMS))).clip(0).astype(np.float32)


class Decoder(nn.Module):
    """Scores any targets, at a cost that does not depend on how many others there are.

    Attributes:
        targets: What the targets are.
        bins: How many bins of time there are.
        hidden: The width of the state.
        feedforward: The width of its feed-forward layer, as a multiple of the state's.
        dtype: The type of the matrix products.
    """

    targets: Targets
    bins: int
    hidden: int
    feedforward: int
    dtype: Any

    def setup(self) -> None:
        """Makes the layers. A target's weights are its own plus those that all tokens, or all thresholds, share."""
        rows = len(self.targets.row_names)
        small = nn.initializers.normal(0.02)
        self.up = nn.Dense(self.feedforward * self.hidden, dtype=self.dtype)
        self.down = nn.Dense(self.hidden, dtype=self.dtype)
        self.terms = nn.Dense((2 + _TERMS) * self.hidden, use_bias=False, dtype=self.dtype)
        self.vectors = self.param("vectors", small, (rows, self.hidden))
        self.shared_vectors = self.param("shared_vectors", small, (2, self.hidden))
        # The gates end with the biases of the terms and of the past.
        gates = _TERMS * (FACTS + 1) + 1
        self.gates = self.param("gates", nn.initializers.zeros, (rows, gates))
        self.shared_gates = self.param("shared_gates", nn.initializers.zeros, (2, gates))
        self.overlaps = self.param("overlaps", small, (rows, 1 + _OVERLAP_WIDTH))
        self.shared_overlap = self.param("shared_overlap", nn.initializers.zeros, (1 + _TERMS,))
        if self.bins:
            self.bin_biases = self.param("bin_biases", nn.initializers.zeros, (rows, self.bins))

    def _of(self, target: Int[AnyArray, "*shape"], own: Array, shared: Array | None = None) -> Array:
        """Looks up some targets' weights."""
        rows, shares = (jnp.asarray(table)[target] for table in self.targets.rows)
        weights = shares[..., :1] * own[rows[..., 0]] + shares[..., 1:] * own[rows[..., 1]]
        return weights if shared is None else weights + shared[jnp.abs(jnp.asarray(self.targets.side)[target])]

    def __call__(
        self,
        fused: Float[Array, "slots hidden"],
        target: Int[AnyArray, " sampled"],
        facts: list[Array],
        base_logits: Float[Array, " sampled"],
        base_log_rates: Float[Array, "sampled bins"],
    ) -> Decoded:
        """Decodes some slots. A gate adds each of the `facts` to the log rates, so the state need not hold them.

        The base rates are added. They may be for only the first few bins, and then no others are worked out.
        """
        state = jnp.tanh(fused)
        state += self.down(nn.relu(self.up(state)))
        projected = self.terms(state).reshape(len(state), 2 + _TERMS, -1)
        vectors = self._of(target, self.vectors, self.shared_vectors).astype(self.dtype)

        def scores(projection: Array) -> Array:
            return (projection @ vectors.T).astype(jnp.float32)

        gates = laid_out(_SPEEDUP * self._of(target, self.gates, self.shared_gates).T)
        past = scores(projected[:, 0]) + (gates[-1] + base_logits)[None]
        bins = base_log_rates.shape[1]
        if not bins:
            return Decoded(past, past[:, None][:, :0])

        shares = _term_shares(self.bins)[:bins]
        used = np.count_nonzero(shares.any(axis=0))
        *fact_gates, bias = gates[:-1].reshape(FACTS + 1, _TERMS, -1)[:, :used]
        biases = laid_out((_SPEEDUP * self._of(target, self.bin_biases)[:, :bins] + base_log_rates).T)

        def terms_of(slot: tuple[Array, Array, list[Array]]) -> Float[Array, "terms sampled"]:
            of_state, of_repeat, own_facts = slot
            gated = sum(gate * fact[None] for gate, fact in zip(fact_gates, own_facts, strict=True))
            # The state bears on a repeat otherwise than on a first occurrence.
            return of_state + (of_repeat * own_facts[-1])[None] + bias + gated

        terms = row_by_row(terms_of, (scores(projected[:, 2 : 2 + used]), scores(projected[:, 1]), facts))
        return Decoded(past, mixed(shares[:, :used], terms) + biases[None])

    def joined(
        self,
        log_rates: Float[Array, "unions members bins slots"],
        target: Int[AnyArray, "unions members"],
        is_member: Bool[AnyArray, "unions members"],
    ) -> Float[Array, "slots bins unions"]:
        """Gives the log hazard of the first of some events, which lies between the highest of theirs and their sum.

        Each member adds only the share of its hazard that comes without any likelier member. How often two targets come
        together is learned from sampled unions.
        """
        own = _SPEEDUP * self._of(target, self.overlaps)
        shared = _SPEEDUP * self.shared_overlap
        vectors = jax.lax.stop_gradient(self._of(target, self.vectors))
        vectors /= jnp.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
        alike = jnp.einsum("umh,unh->umn", vectors, vectors)
        logits = own[:, :, None, 0] + own[:, None, :, 0] + jnp.einsum("umh,unh->umn", own[..., 1:], own[..., 1:])
        by_bin = _FIRST_OVERLAP + _term_shares(self.bins) @ shared[1:]
        log_apart = jax.nn.log_sigmoid(-(logits + shared[0] * alike)[..., None] - by_bin[None, None, None])

        log_rates = jnp.where(is_member[..., None, None], log_rates, -jnp.inf)
        own_rate = log_rates[:, :, None]
        is_earlier = jnp.tri(target.shape[1], k=-1, dtype=bool)[None, :, :, None, None]
        is_likelier = (log_rates[:, None] > own_rate) | ((log_rates[:, None] == own_rate) & is_earlier)
        return jax.nn.logsumexp(log_rates + jnp.where(is_likelier, log_apart[..., None], 0).sum(axis=2), axis=1).T
