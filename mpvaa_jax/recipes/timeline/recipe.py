"""The timeline network behind the recipe protocol, which documents each method."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int, Shaped
from typing_extensions import override

from mpvaa_jax.config import Config, View
from mpvaa_jax.errors import InputError
from mpvaa_jax.model.platforms import target_platform
from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Names, Params, VocabularyAxes, code_names
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.optimizer import build_optimizer
from mpvaa_jax.recipes.protocol import Donor, Phase, Recipe, Topology
from mpvaa_jax.recipes.questions import Condition, Questions
from mpvaa_jax.recipes.timeline.adapting import with_caution
from mpvaa_jax.recipes.timeline.batches import TimelineBatches
from mpvaa_jax.recipes.timeline.encoders import Trunk
from mpvaa_jax.recipes.timeline.events import Tokenizer
from mpvaa_jax.recipes.timeline.explaining import TimelineExplainer
from mpvaa_jax.recipes.timeline.feed import TimelineFeed
from mpvaa_jax.recipes.timeline.fitting import FITTED, ReadoutFitter, fitted_shapes, state_and_roots
from mpvaa_jax.recipes.timeline.gaps import warn_about_gaps
from mpvaa_jax.recipes.timeline.initial import initial_params, network_shapes
from mpvaa_jax.recipes.timeline.naming import describe_network
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outputs import knows_any, mean_surprise, row_losses
from mpvaa_jax.recipes.timeline.parsing import EventReader, parse_questions
from mpvaa_jax.recipes.timeline.profile import TimelineProfile, measure_profile
from mpvaa_jax.recipes.timeline.readout import root_risks, vector_parts
from mpvaa_jax.recipes.timeline.risks import slot_risks
from mpvaa_jax.recipes.timeline.rows import RowShape, TimelineBatch, blank_row
from mpvaa_jax.recipes.timeline.sketch import Sketcher
from mpvaa_jax.recipes.timeline.table import event_table
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, with_events
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import TokenFilter
from mpvaa_jax.views.vocabulary import Vocabulary

_NOT_TRAINED = ("graph", *FITTED)
_LONGEST_ROW = 16_384
"""A row grows to hold `batch_size` typical histories, up to this many moments."""
ENCODER_AXES: dict[Names, dict[str, int]] = {
    code_names: {"graph": 0},
    lambda vocabulary: Tokens(vocabulary).input_names: {"inputs": 0},
    lambda vocabulary: list(Tokens(vocabulary).views): {"encoders/*": 0},
}


def _risks_in_vector(vocabulary: Vocabulary) -> list[str]:
    targets = Targets(Tokens(vocabulary))
    return [targets.names[target] for target in targets.in_vector]


_AXES: dict[Names, dict[str, int]] = {
    lambda vocabulary: Tokens(vocabulary).keys: {"summaries": 0},
    lambda vocabulary: Targets(Tokens(vocabulary)).row_names: dict.fromkeys(
        ("hazards/vectors", "hazards/gates", "hazards/overlaps", "hazards/bin_biases"), 0
    ),
    lambda vocabulary: Targets(Tokens(vocabulary)).names: {"base/*": 0},
    lambda vocabulary: Sketcher(Tokens(vocabulary)).names: {"sketch/weights": 0, "sketch/means": 0},
    _risks_in_vector: {"readout/risk_*": 1},
}


class TimelineEncoding(NamedTuple):
    """What the timeline network makes of a row's queries.

    Attributes:
        vector: The patient vector, [slots, width]. It is zero where nothing is known yet.
        parts: What each of `model.views` adds to it, then the summaries, then the forecast, [slots, views + 2, width].
        pooled: Each view's z of eq. 13, or zeros for a view that the training data lacked, [views, slots, pooled].
        forecast: The log of each code's chance within the longest horizon, or else the next visit, [slots, codes].
    """

    vector: Float[Array, "slots width"]
    parts: Float[Array, "slots views+2 width"]
    pooled: Float[Array, "views slots pooled"]
    forecast: Float[Array, "slots codes"] | None


class TimelineRecipe(Recipe):
    """A vector at every moment, from one causal pass over each patient's events."""

    profile_type: ClassVar[type] = TimelineProfile
    vocabulary_axes: ClassVar[VocabularyAxes] = VocabularyAxes(ENCODER_AXES | _AXES)
    needs_codes: ClassVar[bool] = False
    network: Any
    layout: RowShape

    def __init__(self, config: Config, vocabulary: Vocabulary, profile: TimelineProfile) -> None:
        self._config = config
        self._profile = profile
        self._tokens = Tokens(vocabulary, config.model.views)
        self.network = TimelineNetwork(config, self._tokens, Targets(self._tokens), profile.clock)
        self._sketcher = Sketcher(self._tokens)
        self._state_and_roots = jax.jit(functools.partial(self.network.apply, method=state_and_roots))
        self.layout = profile.embedding_shape()
        self.part_names = (*config.model.views, "code counts", "forecast")
        self.forecasts = bool(profile.clock.bin_hours)
        self.gives_risks = self.forecasts and profile.clock.resolution_hours > 0
        self.forecasts_next_visit = self.forecasts and profile.clock.next_visit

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

    @staticmethod
    @override
    def for_adapting(profile: TimelineProfile, vocabulary: Vocabulary, donor: Vocabulary) -> TimelineProfile:
        """A view that the donor lacked has all to learn."""
        return dataclasses.replace(profile, adapts=Tokens(vocabulary).views == Tokens(donor).views)

    def _tokenizer(self, encoded: EncodedCohort) -> Tokenizer:
        return Tokenizer(encoded, self._tokens, self._profile.clock)

    @override
    def empty_views(self, encoded: EncodedCohort) -> list[View]:
        return [view for view in self._config.model.views if view not in self._tokens.views]

    @override
    def warn_about_gaps(self, encoded: EncodedCohort) -> None:
        self.warn_about_keys(encoded.stream.key_counts(), encoded)

    @override
    def warn_about_keys(self, counts: Mapping[str, int], encoded: EncodedCohort) -> None:
        warn_about_gaps(counts, self._tokens, self._profile.clock, encoded)

    @override
    def feed(self, encoded: EncodedCohort, parts: Shaped[np.ndarray, " patients"], topology: Topology) -> TimelineFeed:
        table = event_table(encoded, self._tokens, self._profile.clock)
        patients = table.trainable(parts == "train", self._config.train.min_visits)
        fitter = ReadoutFitter(self.network, table, patients, self.layout, self._state_and_roots)
        return TimelineFeed(table, parts, self._profile, self._config, topology, fitter.readout)

    @override
    def phases(self, epoch_steps: int) -> list[Phase]:
        train = self._config.train
        steps = train.epochs_for(epoch_steps) * epoch_steps
        optimizer = build_optimizer(train, steps)
        if self._profile.adapts:
            entries = epoch_steps * train.batch_size * self._profile.mean_moments * self._profile.mean_entries
            optimizer = with_caution(optimizer, entries)
        phase = Phase(
            name="model",
            title="Training",
            steps=range(steps),
            loss_names=("reconstruction", "forecast"),
            row_losses=functools.partial(row_losses, self.network),
            optimizer=optimizer,
            trains=lambda name: name not in _NOT_TRAINED,
            average=train.average,
        )
        return [phase]

    @override
    def param_shapes(self) -> Params:
        return network_shapes(self.network) | fitted_shapes(self.network)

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
        params = initial_params(self.network, self.vocabulary_axes, encoded, patients, donor, log)
        fitter = ReadoutFitter(self.network, table, patients, self.layout, self._state_and_roots)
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
        tokenizer = self._tokenizer(encoded)
        return TimelineBatches(encoded, cuts, ids, tokenizer, self._profile, shape, order, batch_size, devices, keep)

    @override
    def blank_batch(self) -> TimelineBatch:
        return blank_row(self.layout)

    def _for_each_wanted_view(self, by_view: Float[Array, "used ..."]) -> Float[Array, "views ..."]:
        """Puts the views in the order of `model.views`, with zeros for those that have no encoder."""
        used = dict(zip(self._tokens.views, by_view, strict=True))
        return jnp.stack([used.get(view, jnp.zeros_like(by_view[0])) for view in self._config.model.views])

    def _encoding(
        self, batch: TimelineBatch, trunk: Trunk, vector: Array, parts: Array, forecast: Array | None
    ) -> TimelineEncoding:
        is_known = knows_any(batch)[:, None]
        parts = jnp.concatenate([self._for_each_wanted_view(parts[:-2]), parts[-2:]])
        return TimelineEncoding(
            vector=jnp.where(is_known, vector, 0),
            parts=jnp.where(is_known[None], parts, 0).swapaxes(0, 1),
            pooled=jnp.where(is_known[None], self._for_each_wanted_view(trunk.pooled), 0),
            forecast=forecast,
        )

    @override
    def encode(self, params: Params, batch: TimelineBatch, mix: Float[Array, " slots"]) -> TimelineEncoding:
        network = self.network.bind({"params": params})
        trunk = network.encode(batch, mix)
        state = trunk.fused.sum(axis=0)
        sketched = self._sketcher(params["sketch"], batch) if "sketch" in params else state[:, :0]
        vector, parts = vector_parts(params["readout"], trunk.fused, root_risks(network, state, batch), sketched)
        forecast = None
        if self.forecasts:
            codes = np.arange(len(self._tokens.vocabulary.codes))
            hazards = network.hazards_within(state, batch, codes, network.horizon_hours[-1:])[:, 0]
            forecast = jnp.log(1e-30 - jnp.expm1(-hazards))
        return self._encoding(batch, trunk, vector, parts, forecast)

    def _event_reader(self, params: Params) -> EventReader:
        clock = self._profile.clock
        if not clock.resolution_hours:
            raise InputError("Risks need dates, and this model trained on visits that have only an order.")
        if not clock.bin_hours:
            raise InputError(
                "This model learned no risks, since timeline.forecast_weight is 0 or its patients had no follow-up. "
                "Give observed_until in a patients table, and train again."
            )
        return EventReader(self.network.targets, np.asarray(params["base"]["patients"]))

    @override
    def conditions(self, params: Params, event: str) -> list[Condition]:
        return self._event_reader(params).conditions(event)

    @override
    def common_events(self, params: Params) -> list[str]:
        return self._event_reader(params).common_events()

    @override
    def questions(self, params: Params, events: Sequence[str], hours: Sequence[float]) -> Questions:
        reader = self._event_reader(params)
        longest = self.network.bin_hours[-1]
        if max(hours) > longest:
            raise InputError(
                f"A duration of {max(hours) / 24:,g} days is beyond the follow-up of the training patients. "
                f"This model answers for up to {longest:.0f}h, or {longest / 24:,.1f} days."
            )
        return parse_questions(reader, events, hours)

    @override
    def risks(
        self, params: Params, batch: TimelineBatch, mix: Float[Array, " slots"], questions: Questions
    ) -> Float[Array, "slots events durations"]:
        return slot_risks(self.network.bind({"params": params}), batch, mix, questions)

    @override
    def states(self, params: Params, batch: TimelineBatch) -> Float[Array, "views places hidden"]:
        trunk = self.network.bind({"params": params}).encode(batch, jnp.full(len(batch.index), EVEN_MIX))
        return self._for_each_wanted_view(jnp.where(batch.is_real[None, :, None], trunk.states, 0))

    @override
    def reconstruction_losses(self, params: Params, batch: TimelineBatch) -> Float[Array, " slots"]:
        return mean_surprise(self.network.bind({"params": params}), batch)

    def _target_vectors(self, params: Params) -> Float[np.ndarray, "codes hidden"]:
        """Gives what predicts each code, which says most of what it goes with."""
        return np.asarray(params["hazards"]["vectors"])[: len(self._tokens.vocabulary.codes)]

    @override
    def code_vectors(self, params: Params) -> Float[np.ndarray, "codes code_width"]:
        tables = [self._target_vectors(params)]
        if "graph" in params:
            tables.append(np.asarray(params["graph"]))
        return np.hstack([_centred_unit_rows(table) for table in tables])

    @override
    def attention(self, params: Params, encoded: EncodedCohort, cut: Cuts) -> Float[np.ndarray, "views tokens tokens"]:
        (batch,) = self.batches(encoded, cut, pd.RangeIndex(1))

        @jax.jit
        def last_layer_weights(params: Params, batch: TimelineBatch) -> Array:
            mix = jnp.full(len(batch.index), EVEN_MIX)
            _, sown = self.network.apply({"params": params}, batch, mix, method="encode", mutable="attention")
            last_layer = sown["attention"]["encoders"][f"layer_{self._config.model.layers - 1}"]
            return self._for_each_wanted_view(last_layer["attention"]["weights"][0])

        return np.asarray(last_layer_weights(params, batch))[:, batch.is_real][:, :, batch.is_real]

    @override
    def explainer(self, history: Batches) -> TimelineExplainer:
        return TimelineExplainer(self, history, self._tokenizer(history.encoded), self._config.timeline.window)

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
