"""Groups events into moments, and adds the times that are asked about.

A *place* is a moment or a query. A query is a moment of its own: it holds what has happened so far in the stretch of
time that it falls in, and follows the moments that were complete by then. Nothing follows a query.
An *entry* is all that one place holds of one token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets, pair_keys, spans, split_pair_keys, time_keys
from mpvaa_jax.recipes.timeline.events import NO_NUMBER, NO_TOKEN, EventTokens
from mpvaa_jax.views.visit_tokens import TokenFilter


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


class Entries(NamedTuple):
    """What the places hold, place by place.

    Attributes:
        first: Place `i` has the entries from `first[i]` up to `first[i + 1]`, [places + 1].
        token: Each entry's token, [entries].
        events: How many events it stands for, [entries].
        mean: The mean position of their numbers along the knots, or `NO_NUMBER`, [entries].
        last: The position of the last of them, or `NO_NUMBER`, [entries].
    """

    first: Int[np.ndarray, " bounds"]
    token: Int[np.ndarray, " entries"]
    events: Int[np.ndarray, " entries"]
    mean: Float[np.ndarray, " entries"]
    last: Float[np.ndarray, " entries"]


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
        entries: What it holds.
        event: The events of the moments, in order, [events].
        event_moment: Each one's moment, [events].
    """

    first_moment: Int[np.ndarray, " bounds"]
    first_query: Int[np.ndarray, " bounds"]
    stretch: Int[np.ndarray, " places"]
    stop: Int[np.ndarray, " places"]
    hours: Float[np.ndarray, " places"]
    idle: Float[np.ndarray, " places"]
    entries: Entries
    event: Int[np.ndarray, " events"]
    event_moment: Int[np.ndarray, " events"]

    @property
    def moments(self) -> int:
        """How many of the places are moments."""
        return int(self.first_moment[-1])


def _entries(
    events: EventTokens,
    place: Int[np.ndarray, " held"],
    event: Int[np.ndarray, " held"],
    places: int,
    hidden: Bool[np.ndarray, " tokens"] | None,
) -> Entries:
    """Merges the events that each place holds, token by token."""
    event_tokens = events.key_tokens[events.key[event]]
    held, which_token = np.nonzero(event_tokens != NO_TOKEN)
    token = event_tokens[held, which_token]
    if hidden is not None:
        token = np.where(hidden[token], 0, token)
    keys = pair_keys(place[held], token)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    position = events.position[event[held[order]]]

    is_new = np.diff(keys, prepend=-1) != 0
    entry = np.cumsum(is_new) - 1
    entry_place, entry_token = split_pair_keys(keys[is_new])
    has_number = position != NO_NUMBER
    numbers = np.bincount(entry[has_number], minlength=len(entry_token))
    sums = np.bincount(entry[has_number], position[has_number], minlength=len(entry_token))
    mean = np.where(numbers > 0, sums / numbers.clip(1), NO_NUMBER)

    numbered = np.flatnonzero(has_number)
    last_numbered = numbered[np.diff(entry[numbered], append=-1) != 0]
    last = np.full(len(entry_token), NO_NUMBER)
    last[entry[last_numbered]] = position[last_numbered]
    first = offsets(np.bincount(entry_place, minlength=places))
    return Entries(first, entry_token, np.bincount(entry), mean, last)


def build_places(
    events: EventTokens,
    stretches: Stretches,
    queries: Queries,
    *,
    keep: TokenFilter | None = None,
    hidden: Bool[np.ndarray, " tokens"] | None = None,
) -> Places:
    """Makes the moments and the queries of some stretches.

    `queries` are the times that are asked about. None may know more events than its stretch has. `keep` takes each
    event's stretch and its place in `events`, and says which to keep. By default all are kept.
    """
    stretch_count = len(stretches.patient)
    event_stretch, event = spans(events.first[stretches.patient], stretches.stop)
    if keep is not None:
        is_kept = keep(event_stretch, event)
        event_stretch = event_stretch[is_kept]
        event = event[is_kept]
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
    held_event = np.concatenate([event, event[query_event]])
    return Places(
        first_moment=offsets(np.bincount(moment_stretch, minlength=stretch_count)),
        first_query=moments + offsets(np.bincount(queries.stretch, minlength=stretch_count)),
        stretch=np.concatenate([moment_stretch, queries.stretch]),
        stop=np.concatenate([np.arange(moments), query_stop]),
        hours=np.concatenate([event_hours[moment_bounds[1:] - 1], queries.hours]),
        idle=np.concatenate([np.zeros(moments), query_idle]),
        entries=_entries(events, held_place, held_event, moments + len(known), hidden),
        event=event,
        event_moment=event_moment,
    )
