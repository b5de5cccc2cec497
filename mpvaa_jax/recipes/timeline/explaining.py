"""One history as the timeline network reads it. `Explainer` documents each method."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from typing_extensions import override

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.recipes.explaining import ENCODED_CODES, AttentionMap, Explainer, Items, PartsOf, Wording
from mpvaa_jax.recipes.protocol import Recipe
from mpvaa_jax.recipes.timeline.events import Tokenizer
from mpvaa_jax.recipes.timeline.naming import name_events
from mpvaa_jax.recipes.timeline.vocabulary import is_code
from mpvaa_jax.views.cuts import patients_of
from mpvaa_jax.views.events import EventVocabulary
from mpvaa_jax.views.projections import whole_of

_THE_REST = "the rest"
_MOST_SHOWN_MOMENTS = 128


def _term_of(key: str, events: EventVocabulary) -> str:
    """Says which row of the views' table an event belongs to."""
    view = events.view_of(key)
    if view == "dem" and is_code(key):
        return ENCODED_CODES
    return _THE_REST if view == "dem" and key.startswith("visit/") else view


@dataclass(frozen=True, eq=False)
class TimelineExplainer(Explainer):
    """An item is every event of one key in one visit, or outside all visits. A vector is one with its components.

    A view's records reach the vector through its encoder, the forecast and the summaries. So a view is credited with
    the change of the whole vector when its records are taken away, and so are the codes.

    Attributes:
        recipe: The timeline network's recipe.
        history: Batches of the history alone.
        tokenizer: The events of its cohort.
        window: `timeline.window`.
    """

    recipe: Recipe
    history: Batches
    tokenizer: Tokenizer
    window: int

    wording: ClassVar[Wording] = Wording(
        item="event",
        place="moment",
        items_note="A row is all that one visit holds of one code, lab item, note term or other kind of event.",
        views_note="A view is credited with how much the score would fall without its events and with typical values, "
        "and so are the codes. The rest comes from the visits themselves, and from what the views share.",
        attention_note="Each encoder's last layer, averaged over its heads. A moment holds the events of one stretch "
        "of time, and the last is the one that is explained. It sees itself and the latest moments before it; grey is "
        "out of its sight. Earlier events also reach the vector through counts and pooling.",
    )

    @functools.cached_property
    def _event(self) -> Int[np.ndarray, " events"]:
        """The history's events, as places in the tokenizer's."""
        (patient,) = patients_of(self.history.encoded.cohort, self.history.cuts)
        (stop,) = self.tokenizer.stops(self.history.cuts)
        return np.arange(self.tokenizer.events.first[patient], stop)

    @override
    def items(self) -> Items:
        encoded = self.history.encoded
        stream = encoded.stream
        rows = self.tokenizer.row[self._event]
        whole = pd.Index(stream.keys).get_indexer(list(map(whole_of, stream.keys)))[stream.key[rows]]
        value = np.where(whole == stream.key[rows], stream.value[rows], np.nan)
        row_item, pairs = pd.factorize(pair_keys(stream.visit[rows] + 1, whole))
        visit_from_one, key_numbers = split_pair_keys(pairs)
        keys = [stream.keys[number] for number in key_numbers]
        values = pd.Series(value).groupby(row_item)
        names = [name_events(key, numbers.to_numpy(), encoded) for key, (_, numbers) in zip(keys, values, strict=True)]
        typical = np.where(np.isnan(stream.value[rows]), np.nan, self.tokenizer.medians[stream.key[rows]])
        return Items(visit_from_one - 1, keys, names, rows, row_item, stream.time[rows], value, typical)

    @override
    def view_terms(self, parts_of: PartsOf) -> dict[str, Float[np.ndarray, " width"]]:
        history = self.history
        stream = history.encoded.stream
        key_term = np.array([_term_of(key, self.tokenizer.tokens.events) for key in stream.keys], object)
        names = [*self.tokenizer.tokens.wanted_views, ENCODED_CODES]
        recorded = [name for name in names if name in key_term[self.tokenizer.events.key[self._event]]]

        # Each copy of the history loses the records of one term, but for the last two, which lose none and all.
        is_kept = np.vstack([key_term != np.array([*recorded, ""], object)[:, None], np.zeros(len(key_term), bool)])
        copies = self.recipe.batches(
            history.encoded,
            history.cuts[np.zeros(len(is_kept), int)],
            pd.RangeIndex(len(is_kept)),
            keep=lambda cut, row: is_kept[cut, stream.key[row]],
        )
        *thinned, whole, bare = parts_of(copies).sum(axis=1)

        terms = dict.fromkeys(names, np.zeros_like(whole))
        terms |= {name: whole - vector for name, vector in zip(recorded, thinned, strict=True)}
        return terms | {_THE_REST: whole - bare - sum(terms.values())}

    @override
    def attention(self, params: Params) -> AttentionMap:
        tokens = self.tokenizer.tokens
        weights = self.recipe.attention(params, self.history.encoded, self.history.cuts)
        place = np.arange(weights.shape[1])
        shown = place[-_MOST_SHOWN_MOMENTS:]
        moments_back = shown[:, None] - shown
        in_sight = (moments_back >= 0) & (moments_back <= self.window)
        seen_counts = shown.clip(max=self.window)[:, None] + 1
        relative_weights = np.where(in_sight, weights[:, shown[:, None], shown] * seen_counts, np.nan)
        by_view = dict(zip(tokens.wanted_views, relative_weights, strict=True))

        moment = self.tokenizer.events.moment[self._event]
        visit_starts = np.unique(moment[self.tokenizer.starts_visit[self._event]] - moment[0])
        return AttentionMap({view: by_view[view] for view in tokens.views}, visit_starts, int(shown[0]))

    @override
    def graph_edges(self, items: Int[np.ndarray, " nodes"]) -> None:
        return None
