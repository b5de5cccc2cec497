"""The history network behind the recipe protocol, which documents each method."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, Shaped
from typing_extensions import override

from mpvaa_jax.arrays import round_up
from mpvaa_jax.config import Config, View
from mpvaa_jax.errors import InputError
from mpvaa_jax.model.fused import why_not_fused
from mpvaa_jax.model.mpvaa import MPVAA, HistoryEncoding
from mpvaa_jax.model.platforms import target_platform
from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Params, VocabularyAxes, code_names, feature_names
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.history.batches import HistoryBatches
from mpvaa_jax.recipes.history.explaining import HistoryExplainer
from mpvaa_jax.recipes.history.feed import HistoryFeed
from mpvaa_jax.recipes.history.histories import build_histories, warn_about_long
from mpvaa_jax.recipes.history.initial import initial_params
from mpvaa_jax.recipes.history.layouts import TOKEN_STEP, HistoryProfile, widen
from mpvaa_jax.recipes.history.losses import reconstruction_loss
from mpvaa_jax.recipes.history.packing import Layout, blank, layout_sizes, pack
from mpvaa_jax.recipes.history.phases import plan_phases
from mpvaa_jax.recipes.history.sampler import measure_profile
from mpvaa_jax.recipes.protocol import Donor, Phase, Recipe, Topology
from mpvaa_jax.views.batch import Batch
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import TokenFilter
from mpvaa_jax.views.vocabulary import Vocabulary

_EMBEDDING_ROOM = 3
"""A row for embedding has room for a history this many times as large as any in training."""
_LONGEST_ROW = 16_384
"""A row grows to hold `batch_size` typical histories, up to this many tokens."""
_CODE_AXES = {
    "graph/w0": 0,
    "graph/table": 0,
    "code_vectors": 0,
    "counts/codes": 0,
    "sketch/codes": 0,
    "head/kernel": 1,
    "head/bias": 0,
    "forecast/head/kernel": 1,
    "forecast/head/bias": 0,
    "forecast/code_gate": 0,
    "forecast_spread/mean": 0,
}
_FEATURE_AXES = {"feature_vectors": 0, "counts/features": 0, "sketch/features": 0}


def _attention_block(mean_tokens: float) -> int:
    """Gives a block size of about half a typical history."""
    if mean_tokens < 24:
        return 32
    return 64 if mean_tokens < 256 else 128


class HistoryRecipe(Recipe):
    """One vector for one whole history: the paper's network, and what `sketch` adds to it."""

    profile_type: ClassVar[type] = HistoryProfile
    vocabulary_axes: ClassVar[VocabularyAxes] = VocabularyAxes({code_names: _CODE_AXES, feature_names: _FEATURE_AXES})
    needs_codes: ClassVar[bool] = True
    network: MPVAA
    layout: Layout

    def __init__(self, config: Config, vocabulary: Vocabulary, profile: HistoryProfile) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._profile = profile
        block = _attention_block(profile.mean_tokens)
        self.network = MPVAA(config, len(vocabulary.codes), sum(vocabulary.feature_counts), block)
        self.layout = profile.layout(round_up(config.views.max_tokens, TOKEN_STEP), room=_EMBEDDING_ROOM)
        self.part_names = (*config.model.views, "code counts", "forecast")
        self.forecasts = self.forecasts_next_visit = config.model.predicts_next_visit

    @staticmethod
    @override
    def measure(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> HistoryProfile:
        if not len(encoded.cohort.visits):
            raise InputError("These records have no visits, which `paper` and `sketch` need. `default` needs none.")
        if len(encoded.vocabulary.codes) == 1:
            raise InputError("No training patient has a code, which `paper` and `sketch` need. `default` needs none.")
        return measure_profile(config, encoded, training)

    @override
    def empty_views(self, encoded: EncodedCohort) -> list[View]:
        return [view for view in self._config.model.views if not len(encoded.features[view].value)]

    @override
    def warn_about_gaps(self, encoded: EncodedCohort) -> None:
        encoded.warn_about_gaps(self._config.model.views)

    @override
    def warn_about_long(self, encoded: EncodedCohort, cuts: Cuts) -> None:
        warn_about_long(encoded, cuts)

    @override
    def feed(self, encoded: EncodedCohort, parts: Shaped[np.ndarray, " patients"], topology: Topology) -> HistoryFeed:
        return HistoryFeed(encoded, parts, self._profile, self._config, topology)

    @override
    def phases(self, epoch_steps: int) -> list[Phase]:
        return plan_phases(self.network, epoch_steps)

    @override
    def param_shapes(self) -> Params:
        row = blank(self._profile.layout(TOKEN_STEP))
        return jax.eval_shape(self.network.init, jax.random.key(0), row, np.zeros(len(row.mask), np.float32))["params"]

    @override
    def attention_notice(self) -> str:
        model = self._config.model
        runtime = self._config.runtime
        # A head may carry one more feature, for the counts of its tokens.
        reason = why_not_fused(jnp.dtype(runtime.dtype), model.hidden // model.heads + 1)
        if target_platform() == "cpu" or runtime.attention != "auto" or not reason:
            return ""
        return f"Attention falls back from the accelerator's own kernels to plain XLA: {reason}."

    @override
    def initial_params(
        self,
        encoded: EncodedCohort,
        training: Bool[np.ndarray, " patients"],
        donor: Donor | None,
        log: Callable[..., None],
    ) -> Params:
        # The weights do not depend on the size of a row, so the smallest row serves.
        layout = self._profile.layout(TOKEN_STEP)
        return initial_params(self.network, layout, self.vocabulary_axes, encoded, training, donor, log)

    @override
    def batches(
        self,
        encoded: EncodedCohort,
        cuts: Cuts,
        ids: pd.Index,
        *,
        order: Int[np.ndarray, " cuts"] | None = None,
        batch_size: int | None = None,
        devices: int | None = None,
        keep: TokenFilter | None = None,
    ) -> HistoryBatches:
        return HistoryBatches(
            encoded,
            cuts,
            ids,
            layout=self.layout if batch_size is None else self._layout_for(batch_size),
            graphs=self._config.graph.scope == "patient",
            order=np.arange(len(cuts)) if order is None else order,
            batch_size=batch_size,
            devices=devices,
            keep=keep,
        )

    def _layout_for(self, batch_size: int) -> Layout:
        wanted_tokens = round_up(1.25 * batch_size * self._profile.mean_tokens, TOKEN_STEP)
        tokens = max(self.layout.tokens, min(wanted_tokens, _LONGEST_ROW))
        return self._profile.layout(tokens, room=_EMBEDDING_ROOM)._replace(slots=batch_size)

    @override
    def blank_batch(self) -> Batch:
        return blank(self.layout)

    @override
    def encode(self, params: Params, batch: Batch, mix: Float[Array, " slots"]) -> HistoryEncoding:
        encoded: Any = self.network.apply({"params": params}, batch, mix, method=MPVAA.encode)
        return encoded

    @override
    def states(self, params: Params, batch: Batch) -> Float[Array, "views places hidden"]:
        states: Any = self.network.apply({"params": params}, batch, method=MPVAA.states)
        return states

    @override
    def reconstruction_losses(self, params: Params, batch: Batch) -> Float[Array, " slots"]:
        slots = len(batch.index)
        predictions: Any = self.network.apply({"params": params}, batch, jnp.full(slots, EVEN_MIX))
        return jraph.segment_mean(reconstruction_loss(predictions, batch), batch.slot, slots)

    @override
    def code_vectors(self, params: Params) -> Float[np.ndarray, "codes code_width"]:
        # A code has no input vector outside a patient's graph. What predicts it says what it goes with.
        kernels = [params["head"]["kernel"]]
        if "forecast" in params:
            kernels.append(params["forecast"]["head"]["kernel"])
        tables = []
        for kernel in kernels:
            centred = np.asarray(kernel - kernel.mean(axis=1, keepdims=True)).T
            typical_length = np.sqrt(np.square(centred).sum(axis=1).mean())
            tables.append(centred / typical_length)
        return np.hstack(tables)

    @override
    def attention(self, params: Params, encoded: EncodedCohort, cut: Cuts) -> Float[np.ndarray, "views tokens tokens"]:
        histories = build_histories(encoded, cut)
        layout = widen(self.layout, layout_sizes(histories))._replace(tokens=len(histories.columns["tokens.code"]))
        only_history = np.zeros(1, int)
        batch = pack(histories, only_history, only_history, layout)

        @jax.jit
        def last_layer_weights(params: Params, batch: Batch) -> Array:
            mix = jnp.full(layout.slots, EVEN_MIX)
            _, sown = self.network.apply({"params": params}, batch, mix, method=MPVAA.encode, mutable="attention")
            last_layer = sown["attention"]["encoders"][f"layer_{self._config.model.layers - 1}"]
            return last_layer["attention"]["weights"][0]

        return np.asarray(last_layer_weights(params, batch))

    @override
    def explainer(self, history: Batches) -> HistoryExplainer:
        return HistoryExplainer(self, history, self._config.model.views)

    @override
    def describe(self) -> dict[str, str]:
        _, labs, terms = self._vocabulary.feature_counts
        return {
            "Network": "the history network, which reads a patient's visits that have a code as one whole history.",
            "Forecasts": "the next visit." if self.forecasts else "nothing.",
            "Knows": f"{len(self._vocabulary.codes) - 1:,} codes, {labs:,} lab features and {terms:,} note terms.",
        }
