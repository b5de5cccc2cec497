"""Format 2's network behind the recipe protocol, which documents each method."""

from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from typing_extensions import override

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.horizons.layout import HorizonBatch, HorizonBatches, HorizonTokens
from mpvaa_jax.recipes.horizons.network import PAST, HorizonNetwork, mean_surprise, root_probabilities
from mpvaa_jax.recipes.horizons.tallies import Summaries, Tallies
from mpvaa_jax.recipes.timeline.profile import TimelineProfile
from mpvaa_jax.recipes.timeline.recipe import ENCODER_AXES, TimelineEncoding, TimelineRecipe
from mpvaa_jax.views.vocabulary import Vocabulary

_NEVER_LOGIT = -30.0
"""The forecast for a code that is too rare to be a target."""
_COLUMN_PATHS = (
    "ever", "latest", "decoder/column_vectors", "decoder/past/bias", "decoder/horizon_*/bias",
    "decoder/next_visit/bias", "decoder/*_gate", "readout/forecast_*_weights", "sketch/ever", "sketch/latest",
)  # fmt: skip


def _vector_parts(
    params: Params,
    fused: Float[Array, "views slots hidden"],
    forecasts: dict[str, Float[Array, "slots columns"]],
    summaries: Summaries,
) -> tuple[Float[Array, "slots width"], Float[Array, "views+2 slots width"]]:
    """Gives the patient vectors, and terms that add up to them: each view's, the summaries' and the forecast's."""
    readout = params["readout"]
    sketch = params["sketch"]
    views, slots, _ = fused.shape
    learned = len(readout["state_offset"])
    by_view = fused @ readout["state"] + readout["state_offset"] / views
    forecast = jnp.zeros((slots, learned)) + readout["forecast_offset"]
    for name, roots in forecasts.items():
        forecast += roots @ readout[f"forecast_{name}_weights"]
    summary = jnp.zeros((slots, len(sketch["rotation"])))
    if "offset" in sketch:
        sketched = summaries.ever @ sketch["ever"] + summaries.latest @ sketch["latest"] + sketch["offset"]
        summary = sketched @ sketch["rotation"][learned:]

    rotation = sketch["rotation"][:learned]
    vector = (by_view.sum(axis=0) + forecast) @ rotation + summary
    return vector, jnp.concatenate([by_view @ rotation, summary[None], (forecast @ rotation)[None]])


class HorizonRecipe(TimelineRecipe):
    """Gives a stored model's vectors, exactly as it gave them when it was trained."""

    can_train: ClassVar[bool] = False
    vocabulary_axes: ClassVar[VocabularyAxes] = VocabularyAxes(
        ENCODER_AXES | {lambda vocabulary: HorizonTokens(vocabulary).column_names: dict.fromkeys(_COLUMN_PATHS, 0)}
    )

    def __init__(self, config: Config, vocabulary: Vocabulary, profile: TimelineProfile) -> None:
        super().__init__(config, vocabulary, profile)
        clock = profile.clock
        futures = [f"horizon_{number}" for number in range(len(clock.horizon_hours))] + [
            "next_visit"
        ] * clock.next_visit
        tokens = HorizonTokens(vocabulary, config.model.views)
        self.network = HorizonNetwork(config, tokens, (PAST, *futures))
        self.forecasts = bool(futures)
        self.forecasts_next_visit = clock.next_visit
        self._code_target = tokens.target[: len(vocabulary.codes)]

    @override
    def batches(self, *args: Any, **options: Any) -> HorizonBatches:
        return HorizonBatches(**vars(super().batches(*args, **options)))

    @override
    def blank_batch(self) -> Any:
        return HorizonBatch.of(super().blank_batch())

    @override
    def encode(self, params: Params, batch: Any, mix: Float[Array, " slots"]) -> TimelineEncoding:
        network = self.network.bind({"params": params})
        trunk = network.encode(batch, mix)
        logits, summaries = network.decode(trunk.fused.sum(axis=0), batch)
        roots = {name: root_probabilities(logits[name], network.tokens) for name in network.heads[1:]}
        forecast = None
        if self.forecasts:
            of_codes = jax.nn.log_sigmoid(logits[network.heads[-1]][:, self._code_target])
            forecast = jnp.where(self._code_target[None] >= 0, of_codes, _NEVER_LOGIT)
        return self._encoding(batch, trunk, *_vector_parts(params, trunk.fused, roots, summaries), forecast)

    @override
    def _event_reader(self, params: Params) -> NoReturn:
        raise InputError(
            "This model is from a release that learned no risks. Train on from it in a new folder, with "
            "--set train.init_from=RUN, which needs no labels."
        )

    @override
    def reconstruction_losses(self, params: Params, batch: Any) -> Float[Array, " slots"]:
        network = self.network.bind({"params": params})
        logits, _ = network.decode(network.encode(batch, jnp.full(len(batch.index), EVEN_MIX)).fused.sum(axis=0), batch)
        counts = Tallies.of(batch, network.tokens).so_far(batch)[len(batch.moment_patient) :]
        return mean_surprise(logits[PAST], counts, network.tokens)

    @override
    def _target_vectors(self, params: Params) -> Float[np.ndarray, "codes hidden"]:
        vectors = np.asarray(params["decoder"]["column_vectors"])[self._code_target]
        return np.where(self._code_target[:, None] >= 0, vectors, np.nan)

    @override
    def unforecast_codes(self) -> Int[np.ndarray, " _codes"]:
        return np.flatnonzero(self._code_target < 0)
