"""The timeline network behind the recipe protocol, which documents each method."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, Shaped
from typing_extensions import override

from mpvaa_jax.config import Config, View
from mpvaa_jax.model.platforms import target_platform
from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.optimizer import build_optimizer
from mpvaa_jax.recipes.protocol import Donor, Phase, Recipe, Topology
from mpvaa_jax.recipes.timeline.batches import TimelineBatches
from mpvaa_jax.recipes.timeline.decoder import PAST, mean_surprise
from mpvaa_jax.recipes.timeline.events import Tokenizer
from mpvaa_jax.recipes.timeline.explaining import TimelineExplainer
from mpvaa_jax.recipes.timeline.feed import TimelineFeed
from mpvaa_jax.recipes.timeline.fitting import ReadoutFitter
from mpvaa_jax.recipes.timeline.futures import future_names
from mpvaa_jax.recipes.timeline.gaps import warn_about_gaps
from mpvaa_jax.recipes.timeline.initial import initial_params, network_shapes
from mpvaa_jax.recipes.timeline.naming import describe_network
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outputs import row_losses, slot_outputs
from mpvaa_jax.recipes.timeline.profile import TimelineProfile, measure_profile
from mpvaa_jax.recipes.timeline.readout import readout_shapes, recentre, vector_parts
from mpvaa_jax.recipes.timeline.rows import RowShape, TimelineBatch, blank_row
from mpvaa_jax.recipes.timeline.table import event_table
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, with_events
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import TokenFilter
from mpvaa_jax.views.vocabulary import Vocabulary

_NOT_TRAINED = ("graph", "readout", "sketch")
_NEVER_LOGIT = -30.0
"""The forecast for a code that is too rare to be a target."""
_LONGEST_ROW = 16_384
"""A row grows to hold `batch_size` typical histories, up to this many moments."""
_COLUMN_PATHS = (
    "ever",
    "latest",
    "decoder/column_vectors",
    "decoder/past/bias",
    "decoder/horizon_*/bias",
    "decoder/next_visit/bias",
    "decoder/*_gate",
    "readout/forecast_*_weights",
    "readout/forecast_*_means",
    "sketch/*_means",
    "sketch/ever",
    "sketch/latest",
)


class TimelineEncoding(NamedTuple):
    """What the timeline network makes of a row's queries.

    Attributes:
        vector: The patient vector, [slots, width]. It is zero where nothing is known yet.
        parts: What each of `model.views` adds to it, then the summaries, then the forecast, [slots, views + 2, width].
        pooled: Each view's z of eq. 13, or zeros for a view that the training data lacked, [views, slots, pooled].
        forecast: The log of each code's chance in the next visit, or else within the longest horizon, [slots, codes].
    """

    vector: Float[Array, "slots width"]
    parts: Float[Array, "slots views+2 width"]
    pooled: Float[Array, "views slots pooled"]
    forecast: Float[Array, "slots codes"] | None


class TimelineRecipe(Recipe):
    """A vector at every moment, from one causal pass over each patient's events."""

    profile_type: ClassVar[type] = TimelineProfile
    vocabulary_axes: ClassVar[VocabularyAxes] = VocabularyAxes(
        codes={"graph": 0},
        features={},
        inputs={"inputs": 0},
        columns=dict.fromkeys(_COLUMN_PATHS, 0),
        views={"encoders/*": 0},
    )
    needs_codes: ClassVar[bool] = False
    network: TimelineNetwork
    layout: RowShape

    def __init__(self, config: Config, vocabulary: Vocabulary, profile: TimelineProfile) -> None:
        self._config = config
        self._profile = profile
        self._tokens = Tokens(vocabulary, config.model.views)
        futures = future_names(profile.clock)
        self.network = TimelineNetwork(config, self._tokens, (PAST, *futures))
        self.layout = profile.embedding_shape()
        self.part_names = (*config.model.views, "code counts", "forecast")
        self.forecasts = bool(futures)
        self.forecasts_next_visit = profile.clock.next_visit

    @staticmethod
    @override
    def complete_vocabulary(
        config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]
    ) -> Vocabulary:
        return with_events(config, encoded, training)

    @staticmethod
    @override
    def measure(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> TimelineProfile:
        return measure_profile(config, encoded, training)

    def _tokenizer(self, encoded: EncodedCohort) -> Tokenizer:
        return Tokenizer(encoded, self._tokens, self._profile.clock)

    @override
    def empty_views(self, encoded: EncodedCohort) -> list[View]:
        return [view for view in self._config.model.views if view not in self._tokens.views]

    @override
    def warn_about_gaps(self, encoded: EncodedCohort) -> None:
        self.warn_about_keys(encoded.stream.key_counts(), dated=encoded.cohort.dated)

    @override
    def warn_about_keys(self, counts: Mapping[str, int], *, dated: bool) -> None:
        warn_about_gaps(counts, self._tokens, self._profile.clock, dated=dated)

    @override
    def feed(self, encoded: EncodedCohort, parts: Shaped[np.ndarray, " patients"], topology: Topology) -> TimelineFeed:
        table = event_table(encoded, self._tokens, self._profile.clock)
        patients = table.trainable(parts == "train", self._config.train.min_visits)
        fitter = ReadoutFitter(self.network, table, patients, self.layout)
        return TimelineFeed(table, parts, self._profile, self._config, topology, fitter.readout)

    @override
    def phases(self, epoch_steps: int) -> list[Phase]:
        train = self._config.train
        steps = train.epochs_for(epoch_steps) * epoch_steps
        phase = Phase(
            name="model",
            title="Training",
            steps=range(steps),
            loss_names=("reconstruction", "forecast"),
            row_losses=functools.partial(row_losses, self.network),
            optimizer=build_optimizer(train, steps),
            trains=lambda name: name not in _NOT_TRAINED,
            average=train.average,
        )
        return [phase]

    @override
    def param_shapes(self) -> Params:
        return network_shapes(self.network) | readout_shapes(self._tokens, self.network.heads[1:], self._config)

    @override
    def attention_notice(self) -> str:
        if target_platform() == "cpu":
            return ""
        return (
            f"Attention is computed in bands of {self._config.timeline.window} moments by XLA, and not by splash or "
            "cuDNN, since its scores have a learned bias for the time between moments."
        )

    @override
    def initial_params(
        self,
        encoded: EncodedCohort,
        training: Bool[np.ndarray, " patients"],
        donor: Donor | None,
        log: Callable[..., None],
    ) -> Params:
        table = event_table(encoded, self._tokens, self._profile.clock)
        patients = table.trainable(training, self._config.train.min_visits)
        params = initial_params(self.network, self.vocabulary_axes, table, patients, donor, log)
        fitter = ReadoutFitter(self.network, table, patients, self.layout)
        return params | fitter.sketch() | fitter.readout(params)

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
    ) -> TimelineBatches:
        shape = self.layout
        if batch_size is not None:
            moments = min(1.25 * batch_size * self._profile.mean_moments, _LONGEST_ROW)
            shape = self._profile.shape(moments, batch_size, moments + batch_size)._replace(slots=batch_size)
            order = np.arange(len(cuts)) if order is None else order
        return TimelineBatches(encoded, cuts, ids, self._tokenizer(encoded), shape, order, batch_size, devices, keep)

    @override
    def blank_batch(self) -> TimelineBatch:
        return blank_row(self.layout)

    def _for_each_wanted_view(self, by_view: Float[Array, "used ..."]) -> Float[Array, "views ..."]:
        """Puts the views in the order of `model.views`, with zeros for those that have no encoder."""
        used = dict(zip(self._tokens.views, by_view, strict=True))
        return jnp.stack([used.get(view, jnp.zeros_like(by_view[0])) for view in self._config.model.views])

    @override
    def encode(self, params: Params, batch: TimelineBatch, mix: Float[Array, " slots"]) -> TimelineEncoding:
        moments = len(batch.moment_patient)
        outputs = slot_outputs(self.network, params, batch, mix)
        vector, parts = vector_parts(params, outputs.fused, outputs.roots, outputs.summaries)
        parts = jnp.concatenate([self._for_each_wanted_view(parts[:-2]), parts[-2:]])
        pooled = self._for_each_wanted_view(outputs.trunk.pooled[:, moments:])

        holds_events = jnp.zeros(len(batch.first), bool).at[batch.place].set(True, mode="drop")
        knows_any = (holds_events | (batch.stop > batch.first))[moments:, None]
        forecast = None
        if self.forecasts:
            target = self._tokens.target[: len(self._tokens.vocabulary.codes)]
            logits = outputs.logits[self.network.heads[-1]][:, target]
            forecast = jnp.where(target[None] >= 0, jax.nn.log_sigmoid(logits), _NEVER_LOGIT)
        return TimelineEncoding(
            vector=jnp.where(knows_any, vector, 0),
            parts=jnp.where(knows_any[None], parts, 0).swapaxes(0, 1),
            pooled=jnp.where(knows_any[None], pooled, 0),
            forecast=forecast,
        )

    @override
    def states(self, params: Params, batch: TimelineBatch) -> Float[Array, "views places hidden"]:
        trunk = slot_outputs(self.network, params, batch, jnp.full(len(batch.index), EVEN_MIX)).trunk
        return self._for_each_wanted_view(jnp.where(batch.is_real[None, :, None], trunk.states, 0))

    @override
    def reconstruction_losses(self, params: Params, batch: TimelineBatch) -> Float[Array, " slots"]:
        outputs = slot_outputs(self.network, params, batch, jnp.full(len(batch.index), EVEN_MIX))
        counts = outputs.trunk.tallies.so_far(batch)[len(batch.moment_patient) :]
        return mean_surprise(outputs.logits[PAST], counts, self._tokens)

    @override
    def code_vectors(self, params: Params) -> Float[np.ndarray, "codes code_width"]:
        # What predicts a code says most of what it goes with. A code that is no target has only the graph's word.
        target = self._tokens.target[: len(self._tokens.vocabulary.codes)]
        tables = [np.where(target[:, None] >= 0, np.asarray(params["decoder"]["column_vectors"])[target], np.nan)]
        if "graph" in params:
            tables.append(np.asarray(params["graph"]))
        return np.hstack([_centred_unit_rows(table) for table in tables])

    @override
    def attention(self, params: Params, encoded: EncodedCohort, cut: Cuts) -> Float[np.ndarray, "views tokens tokens"]:
        (batch,) = self.batches(encoded, cut, pd.RangeIndex(1))

        @jax.jit
        def last_layer_weights(params: Params, batch: TimelineBatch) -> Array:
            mix = jnp.full(len(batch.first), EVEN_MIX)
            outputs: Any = self.network.apply(
                {"params": params}, batch, mix, method=TimelineNetwork.encode, mutable="attention"
            )
            _, sown = outputs
            last_layer = sown["attention"]["encoders"][f"layer_{self._config.model.layers - 1}"]
            return self._for_each_wanted_view(last_layer["attention"]["weights"][0])

        return np.asarray(last_layer_weights(params, batch))[:, batch.is_real][:, :, batch.is_real]

    @override
    def explainer(self, history: Batches) -> TimelineExplainer:
        return TimelineExplainer(self, history, self._tokenizer(history.encoded), self._config.timeline.window)

    @override
    def unforecast_codes(self) -> Int[np.ndarray, " _codes"]:
        return np.flatnonzero(self._tokens.target[: len(self._tokens.vocabulary.codes)] < 0)

    @override
    def recentred(self, params: Params) -> Params:
        return recentre(params)

    @override
    def describe(self) -> dict[str, str]:
        return describe_network(self._tokens.events, len(self._tokens.vocabulary.codes) - 1, self._profile.clock)


def _centred_unit_rows(table: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    """Centres the rows that are not NaN, scales them to a typical length of 1, and makes the others zero."""
    is_known = ~np.isnan(table[:, 0])
    centred = np.zeros(table.shape, np.float32)
    if is_known.any():
        centred[is_known] = table[is_known] - table[is_known].mean(axis=0)
        centred /= np.sqrt(np.square(centred).sum() / is_known.sum()) + 1e-12
    return centred
