"""The whole network: graph vectors (eq. 3), encoders, mixed pooling, fusion (eq. 18), decoder and head (eq. 20)."""

import operator
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, Int

from mpvaa_jax.batching.packing import Batch
from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.model.attention import Compute, bounds
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Copies, Encoder, sinusoids
from mpvaa_jax.model.messages import gather_sum
from mpvaa_jax.model.pooling import MixedPooling
from mpvaa_jax.recipes.history.counts import CountPath, Forecast, Spread
from mpvaa_jax.recipes.history.graph import CohortTable, PatientGCN

WIDE = 256
"""From this width on, matmuls are most of a layer's time."""
States = Float[Array, "views tokens hidden"]


class Encoded(NamedTuple):
    vector: Float[Array, "slots width"]
    """The patient vector: the sum of `parts`."""
    parts: Float[Array, "slots views+2 width"]
    """What each view adds, then the code counts, then the forecast."""
    learned: Float[Array, "slots learned"]
    """The argument of tanh in eq. 18, which is all that the decoder knows. In the paper it is the patient vector."""
    forecast: Float[Array, "slots codes"] | None
    """Logits of the next visit's codes."""
    pooled: Float[Array, "views slots pooled"]
    inputs: Float[Array, "tokens hidden"]
    """What the decoder reads."""


class Predictions(NamedTuple):
    codes: Float[Array, "tokens codes"]
    """Logits of each token, from the tokens before it."""
    next_visit: Float[Array, "slots codes"] | None
    spread_loss: Float[Array, ""]


def segments(batch: Batch) -> Int[Array, " tokens"]:
    return jnp.where(batch.slot < len(batch.index), batch.slot, -1)


def _root_shares(logits: Float[Array, "slots codes"]) -> Float[Array, "slots codes"]:
    """The square root evens out how much common and rare codes vary."""
    return jnp.exp(nn.log_softmax(logits) / 2)


class MPVAA(nn.Module):
    config: Config
    codes: int
    features: int
    block: int = 64
    """The block size of attention: about half a typical history suits it."""
    merge: bool = True
    """Whether the encoders compute equal tokens once. The result is the same either way."""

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
            self.counts = CountPath(self.codes, self.features, model.learned, self.views)
        if model.learned < model.width:
            self.sketch = CountPath(self.codes, self.features, model.width - model.learned, self.views)
            self.learned_spread, self.forecast_spread = Spread(model.learned), Spread(self.codes)
        # One encoder a view, each with its own weights, compiled once.
        axes: Any = {"params": 0, "attention": 0}
        self.encoders = nn.vmap(Encoder, axes, {"params": True, "dropout": True}, in_axes=(1, None, None))(*shape)
        self.layer_options = shape
        self.pooling = MixedPooling(model.pooling)
        pooled = hidden * (2 if model.pooling in ("concat", "slots") else 1)
        self.fusion = self.param("fusion", nn.initializers.lecun_normal(batch_axis=0), (views, pooled, model.learned))
        if hidden != model.learned and model.pooling != "slots":
            self.narrow = nn.Dense(hidden, use_bias=False)
        self.decoder = MultiViewDecoder(*shape, model.scaled_gate)
        self.head = nn.Dense(self.codes, dtype=compute.dtype)
        if model.predicts_next_visit:
            self.forecast = Forecast(self.codes)
        self.drop = nn.Dropout(model.dropout)

    def _dropout(self, x: Array) -> Array:
        return self.drop(x, deterministic=not self.has_rng("dropout"))

    def graph_logits(self, batch: Batch) -> Float[Array, "groups views hidden"]:
        """Eq. 3 before its softmax, which is where the graph autoencoder's loss is taken."""
        return self.graph(batch)

    def _graph_vectors(self, batch: Batch) -> Float[Array, "nodes views hidden"]:
        """Eq. 3: for each group in a history's own graph, else for each token."""
        graph = self.config.graph
        if graph.scope == "none":
            return jnp.zeros((len(batch.code), len(self.views), self.config.model.hidden))
        z = self.graph(batch) if graph.scope == "patient" else self.graph()[batch.code]  # type: ignore[call-arg]
        return graph.scale * (nn.softmax(z) if graph.output == "softmax" else jax.nn.standardize(z, epsilon=1e-6))

    def _tokens(
        self, batch: Batch, nodes: Float[Array, "nodes views hidden"]
    ) -> tuple[Float[Array, "tokens views hidden"], Float[Array, "tokens hidden"]]:
        """The encoders' inputs, and the decoder's."""
        model, x = self.config.model, nodes[batch.group] if self.config.graph.scope == "patient" else nodes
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

    @nn.nowrap
    def merges(self, *, training: bool = True) -> bool:
        """As published, nothing tells the tokens of one group apart, in any layer of an encoder."""
        model = self.config.model
        marked = model.code_vectors or model.recency or model.raw_features or model.positions or model.window
        return self.merge and self.config.graph.scope == "patient" and not (marked or (training and model.dropout))

    def _merged_states(self, batch: Batch, nodes: Float[Array, "groups views hidden"]) -> States:
        segment = segments(batch)
        counts = jraph.segment_sum((segment >= 0) * 1.0, batch.group, len(nodes))
        return self._states(nodes, jraph.segment_max(segment, batch.group, len(nodes)).clip(-1), counts)[:, batch.group]

    def _states(
        self, x: Float[Array, "tokens views hidden"], segment: Int[Array, " tokens"], counts: Copies = None
    ) -> States:
        # On a CPU, wide encoders of a whole row run faster in turn than batched, which pays for compiling each.
        apart = jax.default_backend() == "cpu" and x.shape[-1] >= WIDE and counts is None
        if not apart or self.is_initializing() or self.is_mutable_collection("attention"):
            return self.encoders(x, segment, counts)
        encoder, states = Encoder(*self.layer_options, parent=None), []  # type: ignore[misc]
        for view in range(x.shape[1]):
            own = jax.tree.map(operator.itemgetter(view), self.encoders.variables)
            rngs = {"dropout": self.make_rng("dropout")} if self.has_rng("dropout") else {}
            states.append(encoder.apply(own, x[:, view], segment, counts, rngs=rngs))
        return jnp.stack(cast(list[Array], states))

    def encode(self, batch: Batch, mix: Float[Array, " slots"]) -> Encoded:
        """`mix` is each history's λ, which its views share."""
        model, segment = self.config.model, segments(batch)
        nodes = self._graph_vectors(batch)
        x, inputs = self._tokens(batch, nodes)
        # Whoever asks for attention weights wants them token by token.
        if self.merges(training=self.has_rng("dropout")) and not self.is_mutable_collection("attention"):
            states = self._merged_states(batch, nodes)
        else:
            states = self._states(self._dropout(x), segment)
        pooled = jax.vmap(lambda own: self.pooling(own, segment, mix))(states)
        parts = model.pooled_scale * jnp.einsum("vsp,vpw->svw", pooled, self.fusion)
        parts = jnp.pad(parts, ((0, 0), (0, 1), (0, 0)))
        if model.count_path:
            parts += self.counts(batch)
        learned = parts.sum(axis=1)
        forecast = self.forecast(self._dropout(learned), batch) if model.predicts_next_visit else None
        parts = jnp.pad(parts, ((0, 0), (0, 1), (0, 0)))
        if model.learned < model.width:
            parts = jnp.concatenate(
                [model.learned_scale * self.learned_spread.factor() * parts, self._sketched(batch, forecast)],
                axis=-1,
            )
        return Encoded(parts.sum(axis=1), parts, learned, forecast, pooled, inputs)

    def _sketched(self, batch: Batch, forecast: Array | None) -> Float[Array, "slots views+2 sketch"]:
        """The history's counts, and in the same directions the codes that it is likely to have next."""
        parts = self.sketch(batch)
        ahead = jnp.zeros_like(parts[:, 0])
        if forecast is not None:
            codes: Array = self.sketch.get_variable("params", "codes")
            # The sketch scales the codes' counts, and the forecast has a scale of its own.
            # The root comes last, because the length of a zero row, such as the unknown code's, has no gradient.
            longest_squared = jnp.square(codes).sum(axis=-1).max()
            unit = codes / jnp.sqrt(jnp.where(longest_squared > 0, longest_squared, 1))
            scale = self.config.model.forecast_scale * self.forecast_spread.factor()
            ahead = jnp.where(batch.mask[:, None], scale * _root_shares(forecast) @ unit, 0)
        return jnp.concatenate([parts, ahead[:, None]], axis=1)

    def decode(self, batch: Batch, encoded: Encoded) -> Predictions:
        model, fused, spread_loss = self.config.model, self._dropout(encoded.learned), jnp.zeros(())
        if model.pooling == "slots":
            fused = encoded.pooled.swapaxes(0, 1).reshape(len(fused), -1, model.hidden)
        elif model.hidden != model.learned:
            fused = self.narrow(fused)
        states = self.decoder(self._dropout(encoded.inputs), fused, segments(batch))
        if model.learned < model.width:
            spread_loss = self.learned_spread.loss(encoded.learned, batch.mask)
            if encoded.forecast is not None:
                spread_loss += self.forecast_spread.loss(_root_shares(encoded.forecast), batch.mask)
        return Predictions(self.head(states).astype(jnp.float32), encoded.forecast, spread_loss)

    def __call__(self, batch: Batch, mix: Float[Array, " slots"]) -> Predictions:
        return self.decode(batch, self.encode(batch, mix))
