"""Groups events into moments, and adds the times that are asked about.

A *place* is a moment or a query. A query is a moment of its own: it holds what has happened so far in the stretch of
time that it falls in, and follows the moments that were complete by then. Nothing follows a query.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float, Int

from mpvaa_jax.arrays import offsets, pair_keys, spans, time_keys
from mpvaa_jax.recipes.timeline.entries import Entries, merge_entries
from mpvaa_jax.recipes.timeline.events import NO_NUMBER, EventTokens
from mpvaa_jax.views.visit_tokens import TokenFilter

PACE = 4


class Stretches(NamedTuple):
    """Some stretches of patients' records, each from its patient's first event.

    Attributes:
        patient: Whose each is, [stretches].
        stop: One past its last event, [stretches].
        phase: The share of a moment by which the bounds between its moments are moved, [stretches].
        earliest: All that happened before this hour is one moment, [stretches].
    """

    patient: Int[np.ndarray, " stretches"]
    stop: Int[np.ndarray, " stretches"]
    phase: Float[np.ndarray, " stretches"]
    earliest: Float[np.ndarray, " stretches"]

    @classmethod
    def plain(cls, patient: Int[np.ndarray, " stretches"], stop: Int[np.ndarray, " stretches"]) -> "Stretches":
        """Makes stretches whose moments start at the first event, and are all kept apart."""
        return cls(patient, stop, np.zeros(len(patient)), np.zeros(len(patient)))


class Queries(NamedTuple):
    """The times that are asked about, stretch by stretch.

    Attributes:
        stretch: Each one's stretch, rising, [queries].
        stop: One past the last event that it knows, [queries].
        hours: Its time, [queries].
    """

    stretch: Int[np.ndarray, " queries"]
    stop: Int[np.ndarray, " queries"]
    hours: Float[np.ndarray, " queries"]


@dataclass(frozen=True)
class Places:
    """The moments of some stretches, and then their queries.

    Attributes:
        first_moment: Stretch `i` has the moments from `first_moment[i]` up to `first_moment[i + 1]`, [stretches + 1].
        first_query: Likewise for its queries, counted as places, [stretches + 1].
        stretch: Each place's stretch, [places].
        stop: One past the last moment that it follows, [places].
        hours: Its time, which for a moment is that of its last event, [places].
        idle: The hours since the last event that it knows, [places].
        pace: How many events and visits it knows, and the events and hours since the last visit began, [places, 4].
        entries: What it holds.
    """

    first_moment: Int[np.ndarray, " bounds"]
    first_query: Int[np.ndarray, " bounds"]
    stretch: Int[np.ndarray, " places"]
    stop: Int[np.ndarray, " places"]
    hours: Float[np.ndarray, " places"]
    idle: Float[np.ndarray, " places"]
    pace: Float[np.ndarray, "places pace"]
    entries: Entries

    @property
    def moments(self) -> int:
        """How many of the places are moments."""
        return int(self.first_moment[-1])


def _pace(
    event_keys: Complex[np.ndarray, " events"],
    starts_visit: Bool[np.ndarray, " events"],
    first: Int[np.ndarray, " places"],
    known: Int[np.ndarray, " places"],
    hours: Float[np.ndarray, " places"],
) -> Float[np.ndarray, "places pace"]:
    """Gives `Places.pace`, for places that know the events from `first` up to `known`."""
    starts = np.flatnonzero(starts_visit)
    visits_before, visits_known = np.searchsorted(starts, [first, known])
    has_visit = visits_known > visits_before
    latest_start = starts[visits_known[has_visit] - 1]
    in_visit = np.zeros((len(known), 2))
    in_visit[has_visit, 0] = known[has_visit] - np.searchsorted(event_keys, event_keys[latest_start])
    in_visit[has_visit, 1] = hours[has_visit] - event_keys[latest_start].imag
    return np.column_stack([known - first, visits_known - visits_before, in_visit])


def build_places(
    events: EventTokens,
    stretches: Stretches,
    queries: Queries,
    *,
    keep: TokenFilter | None = None,
    typical: Float[np.ndarray, " keys"] | None = None,
    hidden: Bool[np.ndarray, " tokens"] | None = None,
) -> Places:
    """Makes the moments and the queries of some stretches.

    `queries` are the times that are asked about. None may know more events than its stretch has. `keep` takes each
    event's stretch and its place in `events`, and says which to keep. By default all are kept. With a
    `typical` position for each key, a number that is not kept stays, at that position.
    """
    stretch_count = len(stretches.patient)
    event_stretch, event = spans(events.first[stretches.patient], stretches.stop)
    position = events.position[event]
    if keep is not None:
        is_kept = keep(event_stretch, event)
        if typical is not None:
            position = np.where(is_kept | (position == NO_NUMBER), position, typical[events.key[event]])
            is_kept = is_kept | (position != NO_NUMBER)
        event_stretch, event, position = (column[is_kept] for column in (event_stretch, event, position))
    event_hours = events.hours[event]

    def time_slots(stretch: np.ndarray, hours: np.ndarray) -> np.ndarray:
        slot = np.maximum(hours, stretches.earliest[stretch]) / events.resolution + stretches.phase[stretch]
        return time_keys(stretch, np.floor(slot))

    event_slot = time_slots(event_stretch, event_hours)
    is_new = np.diff(event_slot, prepend=-1) != 0
    moment_bounds = np.append(np.flatnonzero(is_new), len(event))
    event_moment = np.cumsum(is_new) - 1
    moment_stretch = event_stretch[is_new]
    moments = len(moment_stretch)

    query_stop = np.searchsorted(event_slot[is_new], time_slots(queries.stretch, queries.hours))
    known = np.searchsorted(pair_keys(event_stretch, event), pair_keys(queries.stretch, queries.stop))
    query, query_event = spans(np.minimum(moment_bounds[query_stop], known), known)
    knows_any = known > np.searchsorted(event_stretch, queries.stretch)
    query_idle = np.zeros(len(known))
    query_idle[knows_any] = queries.hours[knows_any] - event_hours[known[knows_any] - 1]

    held_place = np.concatenate([event_moment, moments + query])
    held = np.concatenate([np.arange(len(event)), query_event])
    held_tokens = events.key_tokens.take(events.key[event[held]], axis=0)
    stretch = np.concatenate([moment_stretch, queries.stretch])
    stop = np.concatenate([np.arange(moments), query_stop])
    hours = np.concatenate([event_hours[moment_bounds[1:] - 1], queries.hours])
    known_range = (np.searchsorted(event_stretch, stretch), np.concatenate([moment_bounds[1:], known]))
    return Places(
        first_moment=offsets(np.bincount(moment_stretch, minlength=stretch_count)),
        first_query=moments + offsets(np.bincount(queries.stretch, minlength=stretch_count)),
        stretch=stretch,
        stop=stop,
        hours=hours,
        idle=np.concatenate([np.zeros(moments), query_idle]),
        pace=_pace(time_keys(event_stretch, event_hours), events.bound[event] == 1, *known_range, hours),
        entries=merge_entries(held_place, held_tokens, position[held], stretch, stop, moments, hidden),
    )
