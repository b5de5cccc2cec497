"""The whole network: graph vectors (eq. 3), encoders, mixed pooling, fusion (eq. 18), decoder and head (eq. 20)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.model.attention import Compute, bounds
from mpvaa_jax.model.counts import CountPath
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Encoder, sinusoids
from mpvaa_jax.model.gcn import CohortTable, PatientGCN
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.model.pooling import MixedPooling
from mpvaa_jax.views import Batch


class Encoded(NamedTuple):
    vector: Float[Array, "slots width"]
    """The patient vector: the sum of `parts`."""
    parts: Float[Array, "slots views+1 width"]
    """What each view adds, then what the code counts add."""
    pooled: Float[Array, "views slots pooled"]
    inputs: Float[Array, "tokens hidden"]
    """What the decoder reads."""


class Predictions(NamedTuple):
    codes: Float[Array, "tokens codes"]
    """Logits of each token, from the tokens before it."""
    next_visit: Float[Array, "slots codes"] | None
    next_rates: Float[Array, "slots codes"] | None


def segments(batch: Batch) -> Int[Array, " tokens"]:
    return jnp.where(batch.slot < len(batch.index), batch.slot, -1)


class MPVAA(nn.Module):
    config: Config
    codes: int
    features: int
    block: int = 64
    """The block size of attention: about half a typical history suits it."""

    def setup(self) -> None:
        model, runtime = self.config.model, self.config.runtime
        hidden, views = model.hidden, len(model.views)
        self.views = tuple(VIEWS.index(view) for view in model.views)
        compute = Compute(jnp.dtype(runtime.dtype), runtime.attention, self.block, runtime.remat)
        shape = (model.heads, model.feedforward, model.dropout, model.window, compute, model.layers)
        small = nn.initializers.normal(0.3)

        if self.config.graph.scope == "patient":
            self.graph = PatientGCN(self.codes, hidden, self.views, compute.dtype)
        elif self.config.graph.scope == "cohort":
            self.graph = CohortTable(self.codes, hidden, self.views)  # type: ignore[assignment]
        if model.code_vectors:
            self.code_vectors = self.param("code_vectors", small, (self.codes, hidden))
        if model.recency:
            self.recency = self.param("recency", small, (model.recency, hidden))
        if model.raw_features:
            self.feature_vectors = self.param("feature_vectors", small, (self.features, hidden))
        if model.count_path:
            self.counts = CountPath(self.codes, self.features, model.width, self.views)
        # One encoder a view, each with its own weights, compiled once.
        axes: Any = {"params": 0, "attention": 0}
        self.encoders = nn.vmap(Encoder, axes, {"params": True, "dropout": True}, in_axes=(1, None))(*shape)
        self.pooling = MixedPooling(model.pooling)
        pooled = hidden * (2 if model.pooling in ("concat", "slots") else 1)
        self.fusion = self.param(
            "fusion", nn.initializers.lecun_normal(batch_axis=0), (views, pooled, model.width)
        )
        if hidden != model.width and model.pooling != "slots":
            self.narrow = nn.Dense(hidden, use_bias=False)
        self.decoder = MultiViewDecoder(*shape, model.scaled_gate)
        self.head = nn.Dense(self.codes, dtype=compute.dtype)
        if model.next_visit_weight:
            self.next_head = nn.Dense(self.codes, kernel_init=nn.initializers.zeros)
        if model.next_visit_squared_weight:
            self.rate_head = nn.Dense(self.codes, kernel_init=nn.initializers.zeros)
        self.drop = nn.Dropout(model.dropout)

    def _dropout(self, x: Array) -> Array:
        return self.drop(x, deterministic=not self.has_rng("dropout"))

    def graph_logits(self, batch: Batch) -> Float[Array, "groups views hidden"]:
        """Eq. 3 before its softmax, which is where the graph autoencoder's loss is taken."""
        return self.graph(batch)

    def _tokens(
        self, batch: Batch
    ) -> tuple[Float[Array, "tokens views hidden"], Float[Array, "tokens hidden"]]:
        """The encoders' inputs, and the decoder's."""
        model, graph = self.config.model, self.config.graph
        x = jnp.zeros((len(batch.code), len(self.views), model.hidden))
        if graph.scope != "none":
            local = graph.scope == "patient"
            z = self.graph(batch) if local else self.graph()[batch.code]  # type: ignore[call-arg]
            z = nn.softmax(z) if graph.output == "softmax" else jax.nn.standardize(z, epsilon=1e-6)
            x = graph.scale * (z[batch.group] if local else z)
        own = self.code_vectors[batch.code] if model.code_vectors else x[:, 0]
        if model.code_vectors:
            x += own[:, None]
        if model.recency:
            x += self.recency[jnp.minimum(batch.recency, model.recency - 1)][batch.visit, None]
        if model.raw_features:
            visits = len(batch.recency)
            raw = gather_sum(self.feature_vectors[:, None], batch.features, len(VIEWS) * visits)
            x += raw.reshape(len(VIEWS), visits, -1)[jnp.array(self.views)].swapaxes(0, 1)[batch.visit]
        if model.positions:
            positions = sinusoids(jnp.arange(len(x)) - bounds(batch.slot).first, model.hidden)
            x, own = x + positions[:, None], own + positions
        return x, own

    def encode(self, batch: Batch, mix: Float[Array, " slots"]) -> Encoded:
        """`mix` is each history's λ, which its views share."""
        model, segment = self.config.model, segments(batch)
        x, inputs = self._tokens(batch)
        x = self._dropout(x)
        pooled = jax.vmap(lambda states: self.pooling(states, segment, mix))(self.encoders(x, segment))
        parts = model.pooled_scale * jnp.einsum("vsp,vpw->svw", pooled, self.fusion)
        parts = jnp.pad(parts, ((0, 0), (0, 1), (0, 0)))
        if model.count_path:
            parts += self.counts(batch)
        return Encoded(parts.sum(axis=1), parts, pooled, inputs)

    def decode(self, batch: Batch, encoded: Encoded) -> Predictions:
        model, vector = self.config.model, self._dropout(encoded.vector)
        if model.pooling == "slots":
            fused = encoded.pooled.swapaxes(0, 1).reshape(len(vector), -1, model.hidden)
        else:
            fused = vector if model.hidden == model.width else self.narrow(vector)
        states = self.decoder(self._dropout(encoded.inputs), fused, segments(batch))
        return Predictions(self.head(states).astype(jnp.float32), *self.next_visit(vector))

    def next_visit(self, vector: Float[Array, "slots width"]) -> tuple[Array | None, Array | None]:
        """Logits of the next visit's codes, and their expected counts: each if its loss is on."""
        model = self.config.model
        return (
            self.next_head(vector) if model.next_visit_weight else None,
            self.rate_head(vector) if model.next_visit_squared_weight else None,
        )

    def __call__(self, batch: Batch, mix: Float[Array, " slots"]) -> Predictions:
        return self.decode(batch, self.encode(batch, mix))
