"""The whole history network: eqs. 3 and 7-20, from a row of histories to patient vectors and back to their codes.

To follow the paper, read `MPVAA.encode` and `MPVAA.decode`, whose lines name their equations. What the `sketch`
config adds is in the last section of the class, and under `paper` none of it has any effect.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.model.attention import Compute, bounds
from mpvaa_jax.model.code_graphs import CohortTable, PatientGCN
from mpvaa_jax.model.counts import CountPath, Forecast, VarianceScaler, root_shares, within_unit_length
from mpvaa_jax.model.decoder import MultiViewDecoder
from mpvaa_jax.model.encoder import Encoder, encode_views, sinusoids
from mpvaa_jax.model.inputs import AnyArray
from mpvaa_jax.model.pooling import SIDE_BY_SIDE, MixedPooling
from mpvaa_jax.model.tokens import groups_as_tokens, segments, visit_feature_sums
from mpvaa_jax.views.batch import Batch

_Nodes = Float[Array, "nodes views hidden"]
_Inputs = Float[Array, "tokens views hidden"]
_States = Float[Array, "views tokens hidden"]
_CodeLogits = Float[Array, "slots codes"]


class HistoryEncoding(NamedTuple):
    """What `MPVAA.encode` makes of a row of histories.

    Attributes:
        vector: The patient vector, which is the sum of `parts`, [slots, width].
        parts: What each view adds to it, then the code counts, then the forecast, [slots, views + 2, width].
        learned: The argument of tanh in eq. 18, [slots, learned]. It is all that the decoder knows of the patient.
            In the paper it is the patient vector.
        forecast: The logits of the next visit's codes, [slots, codes], or None without a next-visit loss.
        pooled: Each view's z of eq. 13, [views, slots, pooled].
        inputs: The tokens' vectors that the decoder reads, [tokens, hidden].
    """

    vector: Float[Array, "slots width"]
    parts: Float[Array, "slots views+2 width"]
    learned: Float[Array, "slots learned"]
    forecast: _CodeLogits | None
    pooled: Float[Array, "views slots pooled"]
    inputs: Float[Array, "tokens hidden"]


class Predictions(NamedTuple):
    """What the losses are computed from.

    Attributes:
        codes: The logits of each token's code, given the tokens before it (eq. 20), [tokens, codes].
        next_visit: The logits of the next visit's codes, [slots, codes], or None without a next-visit loss.
        variance_loss: Zero. Adding it to the loss gives the `VarianceScaler`s their gradients.
    """

    codes: Float[Array, "tokens codes"]
    next_visit: _CodeLogits | None
    variance_loss: Float[Array, ""]


class MPVAA(nn.Module):
    """The Mixed Pooling Multi-View Attention Autoencoder. Dropout is on when `apply` gets a `dropout` key.

    Attributes:
        config: The settings of the run.
        codes: How many codes the vocabulary has, with the unknown code.
        features: How many features its three views have together.
        block: The block size of attention. About half a typical history suits it.
        merge: Whether the encoders compute equal tokens once. The result is the same either way.

    Examples:
        >>> from mpvaa_jax.model.pooling import EVEN_MIX
        >>> model = mpvaa.restore("runs/sketch")
        >>> batch = next(iter(model.batches(mpvaa.read("data/records"), batch_size=4)))
        >>> def encode(params, batch):
        ...     return model.network.apply({"params": params}, batch, np.full(4, EVEN_MIX), method=MPVAA.encode)
        >>> jax.jit(encode)(model.params, batch).vector.shape
        (4, 16)
    """

    config: Config
    codes: int
    features: int
    block: int = 64
    merge: bool = True

    def setup(self) -> None:
        """Makes the layers. The attributes' names are the parameters' paths in a checkpoint."""
        model = self.config.model
        self.views = tuple(VIEWS.index(view) for view in model.views)
        # Flax draws initial weights in the order of the calls to `self.param`, so this stays ahead of `fusion`.
        self._setup_additions()

        self.graph: PatientGCN | CohortTable
        if self.config.graph.scope == "patient":
            self.graph = PatientGCN(self.codes, model.hidden, self.views, self._dtype)
        elif self.config.graph.scope == "cohort":
            self.graph = CohortTable(self.codes, model.hidden, self.views)
        # One encoder a view, each with its own weights, compiled once.
        variable_axes: Any = {"params": 0, "attention": 0}
        encoders_class = nn.vmap(Encoder, variable_axes, {"params": True, "dropout": True}, in_axes=(1, None, None))
        self.encoders = encoders_class(**self._layer_settings())
        self.pooling = MixedPooling(model.pooling)
        pooled_width = 2 * model.hidden if model.pooling in SIDE_BY_SIDE else model.hidden
        fusion_shape = (len(self.views), pooled_width, model.learned)
        self.fusion = self.param("fusion", nn.initializers.lecun_normal(batch_axis=0), fusion_shape)
        self.decoder = MultiViewDecoder(**self._layer_settings(), scaled_gate=model.scaled_gate)
        self.head = nn.Dense(self.codes, dtype=self._dtype)
        self.drop = nn.Dropout(model.dropout)

    def __call__(self, batch: Batch, mix: Float[AnyArray, " slots"]) -> Predictions:
        """Encodes a row of histories, and then decodes it.

        Args:
            batch: The row.
            mix: Each history's λ, [slots].

        Returns:
            What the losses are computed from.
        """
        return self.decode(batch, self.encode(batch, mix))

    def encode(self, batch: Batch, mix: Float[AnyArray, " slots"]) -> HistoryEncoding:
        """Computes the patient vectors: eq. 3, eqs. 7-13, and the sum in eq. 18.

        Args:
            batch: A row of histories.
            mix: Each history's λ, which its views share, [slots].

        Returns:
            The patient vectors, their parts, and what `decode` needs.
        """
        segment = segments(batch)
        nodes = self._graph_vectors(batch)  # Eq. 3.
        encoder_inputs, decoder_inputs = self._token_vectors(batch, nodes)  # E of §2.2.
        states = self._encoder_states(batch, nodes, encoder_inputs, segment)  # Eqs. 7-10.
        pooled = jax.vmap(lambda view_states: self.pooling(view_states, segment, mix))(states)  # Eqs. 11-13.
        view_parts = self.config.model.pooled_scale * jnp.einsum("vsp,vpw->svw", pooled, self.fusion)  # z W of eq. 18.
        learned_parts = self._with_count_path(batch, view_parts)
        learned = learned_parts.sum(axis=1)  # The sum in eq. 18, where the paper ends.

        forecast = self._next_visit_logits(batch, learned)
        parts = self._with_sketch(batch, learned_parts, forecast)
        return HistoryEncoding(parts.sum(axis=1), parts, learned, forecast, pooled, decoder_inputs)

    def decode(self, batch: Batch, encoded: HistoryEncoding) -> Predictions:
        """Predicts each token from the tokens before it and its history's learned vector: eqs. 14-20.

        Args:
            batch: A row of histories.
            encoded: What `encode` made of it.

        Returns:
            What the losses are computed from.
        """
        fused = self._fused_for_decoder(encoded)
        states = self.decoder(self._dropout(encoded.inputs), fused, segments(batch))  # Eqs. 14-19.
        variance_loss = self._variance_loss(batch, encoded)
        code_logits = self.head(states).astype(jnp.float32)  # Eq. 20.
        return Predictions(code_logits, encoded.forecast, variance_loss)

    def states(self, batch: Batch) -> _States:
        """Runs the encoders alone.

        Args:
            batch: A row of histories.

        Returns:
            H_e of eq. 10 for each view, with zeros on padding, [views, tokens, hidden].
        """
        segment = segments(batch)
        nodes = self._graph_vectors(batch)
        inputs, _ = self._token_vectors(batch, nodes)
        return jnp.where(segment[None, :, None] >= 0, self._encoder_states(batch, nodes, inputs, segment), 0)

    def graph_logits(self, batch: Batch) -> Float[Array, "groups views hidden"]:
        """Computes eq. 3 before its softmax, which is where the graph autoencoder's loss is taken."""
        return self.graph(batch)

    @nn.nowrap
    def merges(self, *, training: bool = True) -> bool:
        """Says whether the encoders compute one token for each group, in place of all of its tokens.

        That is exact as published, where nothing tells the tokens of a group apart in any layer of an encoder.
        """
        if not self.merge or self.config.graph.scope != "patient":
            return False
        model = self.config.model
        if training and model.dropout:
            return False
        return not (model.code_vectors or model.recency or model.raw_features or model.positions or model.window)

    # The steps of the paper's path, with the switches for its ablations.

    def _graph_vectors(self, batch: Batch) -> _Nodes:
        """Gives Z of eq. 3: a row for each group if histories have their own graphs, and else for each token."""
        graph = self.config.graph
        if graph.scope == "none":
            return jnp.zeros((len(batch.code), len(self.views), self.config.model.hidden))
        logits = self.graph(batch)
        if graph.output == "softmax":
            return graph.scale * nn.softmax(logits)
        return graph.scale * jax.nn.standardize(logits, epsilon=1e-6)

    def _token_vectors(self, batch: Batch, nodes: _Nodes) -> tuple[_Inputs, Float[Array, "tokens hidden"]]:
        """Gives the encoders' inputs and the decoder's. The decoder reads the first view's, or the codes' own."""
        model = self.config.model
        encoder_inputs = nodes[batch.group] if self.config.graph.scope == "patient" else nodes
        if model.code_vectors:
            decoder_inputs = self.code_vectors[batch.code]
            encoder_inputs += decoder_inputs[:, None]
        else:
            decoder_inputs = encoder_inputs[:, 0]
        encoder_inputs = self._with_visit_vectors(batch, encoder_inputs)
        if model.positions:
            place_in_history = jnp.arange(len(batch.slot)) - bounds(batch.slot).first
            positions = sinusoids(place_in_history, model.hidden)
            encoder_inputs += positions[:, None]
            decoder_inputs += positions
        return encoder_inputs, decoder_inputs

    def _encoder_states(self, batch: Batch, nodes: _Nodes, inputs: _Inputs, segment: Int[Array, " tokens"]) -> _States:
        """Gives H_e of eq. 10 for each view."""
        # Whoever asks for attention weights wants them token by token.
        if self.merges(training=self.has_rng("dropout")) and not self.is_mutable_collection("attention"):
            group_segment, token_counts = groups_as_tokens(batch)
            group_states = self.encoders(nodes, group_segment, token_counts)
            return group_states[:, batch.group]
        one = Encoder(**self._layer_settings(), parent=None)
        return encode_views(self, one, self._dropout(inputs), segment, None)

    def _fused_for_decoder(self, encoded: HistoryEncoding) -> Float[Array, "slots *memories hidden"]:
        """Gives the learned vector at the decoder's width. For MMAA it gives each view's max and mean instead."""
        model = self.config.model
        learned = self._dropout(encoded.learned)
        if model.pooling == "slots":
            return encoded.pooled.swapaxes(0, 1).reshape(len(learned), -1, model.hidden)
        return learned if model.hidden == model.learned else self.narrow(learned)

    def _dropout(self, x: Array) -> Array:
        return self.drop(x, deterministic=not self.has_rng("dropout"))

    @property
    def _dtype(self) -> Any:
        return jnp.dtype(self.config.runtime.dtype)

    def _layer_settings(self) -> dict[str, Any]:
        """Gives the arguments that the encoders and the decoder share."""
        model = self.config.model
        runtime = self.config.runtime
        return {
            "heads": model.heads,
            "feedforward": model.feedforward,
            "dropout": model.dropout,
            "window": model.window,
            "compute": Compute(self._dtype, runtime.attention, self.block, runtime.remat),
            "layers": model.layers,
        }

    # What `sketch` adds. docs/model.md gives the reasons.

    @property
    def _has_sketch(self) -> bool:
        return self.config.model.learned < self.config.model.width

    def _setup_additions(self) -> None:
        model = self.config.model
        small = nn.initializers.normal(0.3)
        if model.code_vectors:
            self.code_vectors = self.param("code_vectors", small, (self.codes, model.hidden))
        if model.recency:
            self.recency = self.param("recency", small, (model.recency, model.hidden))
        if model.raw_features:
            self.feature_vectors = self.param("feature_vectors", small, (self.features, model.hidden))
        if model.count_path:
            self.counts = CountPath(self.codes, self.features, model.learned, self.views)
        if model.predicts_next_visit:
            self.forecast = Forecast(self.codes)
        if self._has_sketch:
            self.sketch = CountPath(self.codes, self.features, model.width - model.learned, self.views)
            self.learned_spread = VarianceScaler(model.learned)
            self.forecast_spread = VarianceScaler(self.codes)
        if model.hidden != model.learned and model.pooling != "slots":
            self.narrow = nn.Dense(model.hidden, use_bias=False)

    def _with_visit_vectors(self, batch: Batch, inputs: _Inputs) -> _Inputs:
        """Adds to each token a vector for how many visits ago it was, and a map of its visit's raw features."""
        model = self.config.model
        if model.recency:
            visits_ago = jnp.minimum(batch.recency, model.recency - 1)
            inputs += self.recency[visits_ago][batch.visit, None]
        if model.raw_features:
            inputs += visit_feature_sums(batch, self.feature_vectors, self.views)
        return inputs

    def _with_count_path(
        self, batch: Batch, view_parts: Float[Array, "slots views learned"]
    ) -> Float[Array, "slots views+1 learned"]:
        """Adds a learned map of the history's counts: the features' to their views, and the codes' as a new part."""
        parts = _with_empty_part(view_parts)
        if self.config.model.count_path:
            parts += self.counts(batch)
        return parts

    def _next_visit_logits(self, batch: Batch, learned: Float[Array, "slots learned"]) -> _CodeLogits | None:
        if not self.config.model.predicts_next_visit:
            return None
        return self.forecast(self._dropout(learned), batch)

    def _with_sketch(
        self, batch: Batch, learned_parts: Float[Array, "slots parts learned"], forecast: _CodeLogits | None
    ) -> Float[Array, "slots parts+1 width"]:
        """Adds a part for the forecast, and widens every part by the columns of the count sketch."""
        parts = _with_empty_part(learned_parts)
        if not self._has_sketch:
            return parts
        learned_columns = self.config.model.learned_scale * self.learned_spread.factor() * parts
        count_parts = self.sketch(batch)
        forecast_part = jnp.zeros_like(count_parts[:, 0])
        if forecast is not None:
            forecast_part = self._sketched_forecast(batch, forecast)
        sketch_columns = jnp.concatenate([count_parts, forecast_part[:, None]], axis=1)
        return jnp.concatenate([learned_columns, sketch_columns], axis=-1)

    def _sketched_forecast(self, batch: Batch, forecast: _CodeLogits) -> Float[Array, "slots sketch"]:
        """Maps the codes that a history is likely to have next to the directions in which it counts those it has."""
        # The sketch scales the codes' counts, and the forecast has a scale of its own.
        directions = within_unit_length(self.sketch.get_variable("params", "codes"))
        scale = self.config.model.forecast_scale * self.forecast_spread.factor()
        return jnp.where(batch.mask[:, None], (scale * root_shares(forecast)) @ directions, 0)

    def _variance_loss(self, batch: Batch, encoded: HistoryEncoding) -> Float[Array, ""]:
        """Gives the zero whose gradient fits the scales of the learned vector and of the forecast."""
        if not self._has_sketch:
            return jnp.zeros(())
        loss = self.learned_spread.loss(encoded.learned, batch.mask)
        if encoded.forecast is not None:
            loss += self.forecast_spread.loss(root_shares(encoded.forecast), batch.mask)
        return loss


def _with_empty_part(parts: Float[Array, "slots parts width"]) -> Float[Array, "slots parts+1 width"]:
    return jnp.pad(parts, ((0, 0), (0, 1), (0, 0)))
