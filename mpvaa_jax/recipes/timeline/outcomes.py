"""Finds what followed each query.

A table of waits, slots by targets, would be most of what a host packs and sends. So a row lists only each target's
first occurrence between one query and the next, and the device makes the table from those.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets, pair_keys, spans, split_pair_keys
from mpvaa_jax.recipes.timeline.events import NO_TOKEN, EventTokens
from mpvaa_jax.recipes.timeline.moments import Queries
from mpvaa_jax.recipes.timeline.syllabus import Syllabus
from mpvaa_jax.views.follow_up import AT_DEATH_HOURS

_ROUNDING_HOURS = 1e-9
"""Follow-up often ends with an event, which the rounding of a sum must not put beyond it."""


class Outcomes(NamedTuple):
    """What followed a training row's queries. A time is a whole hour, counted from 1, and the share of it that is gone.

    Attributes:
        target: The sampled targets, [sampled].
        weight: How many targets each stands for, [sampled].
        unions: Some unions, as places in `target`. A union that has fewer members repeats one, [unions, members].
        asked: Each query's time, [slots, 2].
        followed: The hours for which the patient was followed after it, [slots].
        span: A number for the unbroken span of follow-up that it lies in, [slots].
        slot: The last query before each occurrence, [occurrences].
        column: The place of its target in `target`. Padding points one past the last, [occurrences].
        time: Its time, [occurrences, 2].
    """

    target: Any
    weight: Any
    unions: Any
    asked: Any
    followed: Any
    span: Any
    slot: Any
    column: Any
    time: Any


def blank_outcomes(syllabus: Syllabus, slots: int, occurrences: int) -> Outcomes:
    """Makes the outcomes of a row that is all padding."""
    sampled = syllabus.token_count + len(syllabus.thresholds)
    return Outcomes(
        target=np.zeros(sampled, np.int32),
        weight=np.zeros(sampled, np.float32),
        unions=np.zeros(syllabus.unions.shape, np.int32),
        asked=np.zeros((slots, 2), np.float32),
        followed=np.zeros(slots, np.float32),
        span=np.zeros(slots, np.int32),
        slot=np.zeros(occurrences, np.int32),
        column=np.full(occurrences, sampled, np.int32),
        time=np.zeros((occurrences, 2), np.float32),
    )


def _in_two_parts(hours: Float[np.ndarray, " times"]) -> Float[np.ndarray, "times 2"]:
    """One float32 could not tell the minutes apart after some years."""
    return np.column_stack(np.divmod(hours + 1, 1))


def _tokens_of(events: EventTokens, event: Int[np.ndarray, " events"]) -> tuple[np.ndarray, np.ndarray]:
    """Lists the tokens of some events, as places in `event` and the tokens themselves."""
    event_tokens = events.key_tokens.take(events.key[event], axis=0)
    place, which_token = np.nonzero(event_tokens != NO_TOKEN)
    return place, event_tokens[place, which_token]


class Futures:
    """The first occurrences after some queries, which are in the order of their patients and times.

    Attributes:
        counts: How many occurrences each patient has, of every token and of the sampled thresholds, [patients].
    """

    def __init__(
        self,
        events: EventTokens,
        queries: Queries,
        followed: Float[np.ndarray, " queries"],
        dies: Bool[np.ndarray, " queries"],
        syllabus: Syllabus,
    ) -> None:
        self._events = events
        self._queries = queries
        self._followed = followed
        self._syllabus = syllabus
        goes_on = (np.diff(queries.stretch) == 0) & (np.diff(queries.hours) < followed[:-1]) & (followed[1:] > 0)
        self._starts_span = np.append(True, ~goes_on)

        seen_until = events.stops(queries.stretch, queries.hours + followed + AT_DEATH_HOURS * dies + _ROUNDING_HOURS)
        stop = np.where(np.append(goes_on, False), np.roll(queries.stop, -1), seen_until)
        query, event = spans(queries.stop, np.where(followed > 0, stop, queries.stop))
        place, token = _tokens_of(events, event)
        result, threshold = spans(*(np.searchsorted(syllabus.token, token, side) for side in ("left", "right")))
        is_beyond = syllabus.side[threshold] * (events.value[event[place[result]]] - syllabus.value[threshold]) > 0
        place = np.append(place, place[result[is_beyond]])
        target = np.append(token, syllabus.thresholds[threshold[is_beyond]])

        death = len(syllabus.token_share) - 1
        keys = np.append(pair_keys(query[place], target), pair_keys(np.flatnonzero(dies), np.full(dies.sum(), death)))
        keys, first = np.unique(keys, return_index=True)
        self._hours = np.append(events.hours[event[place]], (queries.hours + followed)[dies])[first]
        query, self._target = split_pair_keys(keys)
        self._first = offsets(np.bincount(query, minlength=len(followed)))
        self.counts = np.bincount(queries.stretch[query], minlength=len(events.first) - 1)

    def of_row(self, own: Int[np.ndarray, " queries"], slots: int, occurrences: int, row_seed: int) -> Outcomes:
        """Samples a row's targets, and lists those that followed its `own` queries."""
        patients = np.unique(self._queries.stretch[own])
        _, event = spans(self._events.first[patients], self._events.first[patients + 1])
        outcomes = blank_outcomes(self._syllabus, slots, occurrences)
        outcomes.target[:], outcomes.weight[:] = self._syllabus.of_row(_tokens_of(self._events, event)[1], row_seed)
        column_of = np.full(outcomes.target.max() + 1, len(outcomes.target))
        column_of[outcomes.target] = np.arange(len(outcomes.target))
        outcomes.unions[:] = column_of[self._syllabus.unions]
        outcomes.asked[: len(own)] = _in_two_parts(self._queries.hours[own])
        outcomes.followed[: len(own)] = self._followed[own]
        outcomes.span[: len(own)] = np.cumsum(self._starts_span[own])
        slot, occurrence = spans(self._first[own], self._first[own + 1])
        outcomes.slot[: len(slot)] = slot
        outcomes.column[: len(slot)] = column_of[self._target[occurrence]]
        outcomes.time[: len(slot)] = _in_two_parts(self._hours[occurrence])
        return outcomes
