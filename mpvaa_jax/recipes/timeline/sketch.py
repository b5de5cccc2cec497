"""The sketch: the part of the vector that is a fitted linear map of the summaries, and is not learned.

Its columns are each token's log(1 + count), its being among the latest events, and the statistics of its numbers.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import jraph
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from mpvaa_jax.arrays import spans
from mpvaa_jax.model.causal import Order, running_sum
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.entries import STATISTICS
from mpvaa_jax.recipes.timeline.readout import LEAST_VARIANCE, principal_directions
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.summaries import changes, scores_of
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.note_terms import PAIR, is_measure
from mpvaa_jax.views.projections import whole_of

_FEWEST_PATIENTS = 5
"""A rarer token would have next to no share in the leading directions. The network still reads it."""
_LATEST_WEIGHT = 0.3
_NUMBER_WEIGHT = 0.5
"""What these columns count for, against a log(1 + count)."""
_USUAL_RARITY = 4.0
"""A term that one patient in twenty has counts for as much as a code."""
_PHRASE_WEIGHT = 0.5
"""A pair, or a number's term, repeats what its single terms say."""
_PACE_SPREAD = 0.5
"""The spread of the columns of `batch.pace`, against that of all the others."""


def _latest_places(batch: TimelineBatch, entry_counts: Any, xp: Any) -> Any:
    """Gives the place that holds each slot's latest events: its own, or else the moment before."""
    slot = np.arange(len(batch.moment_patient), len(batch.first))
    return xp.where((entry_counts[slot] > 0) | (batch.stop[slot] == batch.first[slot]), slot, batch.stop[slot] - 1)


def _added(batch: TimelineBatch, xp: Any) -> Any:
    """Gives what each entry adds to the columns of its token's `STATISTICS`, [entries, statistics]."""
    return changes(xp.hstack([xp.log1p(batch.so_far[:, :1]), scores_of(batch.so_far[:, 1:])]), batch)


@dataclass(frozen=True, eq=False)
class Sketcher:
    """Fits and applies the sketch. Column 0 is for whatever has no column, and its weights are zero."""

    tokens: Tokens

    @functools.cached_property
    def _keys(self) -> dict[str, list[str]]:
        """The tokens that have a column of each kind."""
        tokens = self.tokens
        commonest = set(tokens.events.targets)
        counts = zip(tokens.keys, tokens.patients, strict=True)
        keys = [key for key, patients in counts if patients >= _FEWEST_PATIENTS or key in commonest]
        measures = [key for key in keys if key in tokens.events.quantiles]
        wholes = [key for key in keys if whole_of(key) == key]
        return {STATISTICS[0]: wholes, **dict.fromkeys(STATISTICS[1:], measures), "latest": wholes}

    @functools.cached_property
    def names(self) -> list[str]:
        """A name for each column."""
        return ["none", *(f"{kind} of {key}" for kind, keys in self._keys.items() for key in keys)]

    @functools.cached_property
    def _columns(self) -> Int[np.ndarray, "tokens kinds"]:
        columns = []
        first = 1
        for keys in self._keys.values():
            place = self.tokens.places_in(keys)
            columns.append(np.where(place >= 0, first + place, 0))
            first += len(keys)
        return np.stack(columns, axis=1)

    def _table(self, batch: TimelineBatch) -> sparse.csr_array:
        """Spells out the columns of a row's filled slots."""
        slot = len(batch.moment_patient) + np.flatnonzero(batch.mask)
        first_entry = np.searchsorted(batch.place, np.arange(len(batch.first) + 1))
        entries = np.arange(len(batch.token))
        columns = self._columns[batch.token]

        def held_in(first: np.ndarray, stop: np.ndarray) -> sparse.csr_array:
            owner, entry = spans(first_entry[first], first_entry[stop])
            return sparse.csr_array((np.ones(len(entry), np.float32), (owner, entry)), (len(slot), len(entries)))

        def by_column(values: np.ndarray, column: np.ndarray) -> sparse.csr_array:
            cells = (np.repeat(entries, column.shape[1]), column.ravel())
            return sparse.csr_array(((values * (column > 0)).ravel(), cells), (len(entries), len(self.names)))

        known = held_in(batch.first[slot], batch.stop[slot]) + held_in(slot, slot + 1)
        latest = _latest_places(batch, np.diff(first_entry), np)[batch.mask]
        table = known @ by_column(_added(batch, np), columns[:, :-1])
        return table + held_in(latest, latest + 1) @ by_column(np.ones((1, 1), np.float32), columns[:, -1:])

    def _token_scales(self) -> Float[np.ndarray, " tokens"]:
        """Weighs a term of notes by its rarity, as TF-IDF does, since the commonest words say the least."""
        tokens = self.tokens
        rarity = (1 + np.log(tokens.patients.max() / tokens.patients.clip(1))) / _USUAL_RARITY
        rarity[[PAIR in key or is_measure(key.removeprefix("note//")) for key in tokens.keys]] *= _PHRASE_WEIGHT
        return np.where([key.startswith("note/") for key in tokens.keys], rarity, np.sqrt(tokens.weight))

    def fit(self, batches: Iterable[TimelineBatch], width: int, spread: float, seed: int) -> Params:
        """Finds the leading singular directions of some histories' columns, and scales them to a total spread."""
        pieces = [(self._table(batch), batch.pace[-len(batch.index) :][batch.mask]) for batch in batches]
        table = sparse.vstack([table for table, _ in pieces], format="csr")
        pace = np.log1p(np.vstack([pace for _, pace in pieces]))
        weight_of_kind = {STATISTICS[0]: 1.0, "latest": _LATEST_WEIGHT}
        scales = np.array(
            [0, *(weight_of_kind.get(kind, _NUMBER_WEIGHT) for kind, keys in self._keys.items() for _ in keys)]
        )
        scales[self._columns] *= self._token_scales()[:, None]
        mean = table.mean(axis=0, dtype=float)
        variance = (table.power(2).mean(axis=0, dtype=float) - mean**2) @ scales**2
        scales *= spread / np.sqrt(max(variance, LEAST_VARIANCE))
        pace_scales = spread * _PACE_SPREAD / np.sqrt((pace.var(axis=0) + 0.01) * pace.shape[1])

        scaled = sparse.hstack([table @ sparse.diags_array(scales), (pace - pace.mean(axis=0)) * pace_scales], "csr")
        weights = np.append(scales, pace_scales)[:, None] * principal_directions(scaled.astype(np.float32), width, seed)
        fitted = {"weights": weights[: len(mean)], "means": mean}
        fitted |= {"pace_weights": weights[len(mean) :], "pace_means": pace.mean(axis=0)}
        return {name: values.astype(np.float32) for name, values in fitted.items()}

    def __call__(self, fitted: Params, batch: TimelineBatch) -> Float[Array, "slots sketched"]:
        """Sketches each slot's history."""
        moments = len(batch.moment_patient)
        places = len(batch.first)
        weights = fitted["weights"]
        *columns, latest_column = jnp.asarray(self._columns)[batch.token].T
        added = sum(
            change[:, None] * weights[column] for change, column in zip(_added(batch, jnp).T, columns, strict=True)
        )
        order = Order(batch.first, batch.stop, batch.hours)
        so_far = running_sum(jraph.segment_sum(added, batch.place, places), order, moments)[moments:]
        latest_place = _latest_places(batch, jnp.bincount(batch.place, length=places), jnp)
        latest = jraph.segment_sum(weights[latest_column], batch.place, places)[latest_place]
        pace = (jnp.log1p(batch.pace[moments:]) - fitted["pace_means"][None]) @ fitted["pace_weights"]
        return so_far + latest + pace - fitted["means"][None] @ weights
