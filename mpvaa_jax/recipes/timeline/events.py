"""A cohort's events as the timeline network's tokens, on the network's clock."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.batching.cuts import Cuts, patients_of
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, is_code
from mpvaa_jax.records.tables.dates import HOUR
from mpvaa_jax.views.clock import Clock
from mpvaa_jax.views.events import ANCESTORS, ancestors_of, knot_positions
from mpvaa_jax.views.histogram import rows_by_key
from mpvaa_jax.views.stream import VISIT_START
from mpvaa_jax.views.timeline import Timeline
from mpvaa_jax.views.vocabulary import UNKNOWN

NO_TOKEN = -1
NO_NUMBER = -1.0
NO_TARGET = -1.0
"""The end of a visit that is open, or that starts after a death."""
_UNDATED_HOURS = 24.0
"""Where visits have only an order, each starts this long after the one before."""


def key_tokens(keys: list[str], tokens: Tokens) -> Int[np.ndarray, "keys tokens_of_key"]:
    """Looks up what each kind of event is read as.

    Returns each key's own token and those of its ancestors, or `NO_TOKEN`, [keys, 1 + ancestors]. A code that the
    vocabulary lacks is the unknown code, and keeps the ancestors that are known.
    """
    number = tokens.number
    table = np.full((len(keys), 1 + ANCESTORS), NO_TOKEN, np.int32)
    for row, key in enumerate(keys):
        fallback = number.get(UNKNOWN, NO_TOKEN) if is_code(key) else NO_TOKEN
        found = [number.get(key, fallback), *(number.get(ancestor, NO_TOKEN) for ancestor in ancestors_of(key))]
        table[row, : len(found)] = found
    return table


class EventArrays:
    """Some patients' events, patient by patient and in the order in which they became known.

    Attributes:
        clock: The network's clock.
        key_tokens: What `key_tokens` gives for the events' keys, [keys, 1 + ancestors].
        first: Patient `i` has the events from `first[i]` up to `first[i + 1]`, [patients + 1].
        key: Each event's row of `key_tokens`, [events].
        hours: When it became known, on the network's clock, [events].
        position: Where its number lies along its knots, or `NO_NUMBER`, [events].
        visit_end: For the start of a visit, the hour of its end, or `NO_TARGET`. It is NaN for other events, [events].
    """

    clock: Clock
    key_tokens: Any
    first: Any
    key: Any
    hours: Any
    position: Any
    visit_end: Any

    @property
    def resolution(self) -> float:
        """How many hours a moment lasts."""
        return self.clock.resolution_hours or _UNDATED_HOURS

    @functools.cached_property
    def patient(self) -> Int[np.ndarray, " events"]:
        """Each event's patient, [events]."""
        return np.repeat(np.arange(len(self.first) - 1, dtype=np.int32), np.diff(self.first))

    @functools.cached_property
    def _first_of_each(self) -> Int[np.ndarray, " patients_with_events"]:
        return self.first[:-1][np.diff(self.first) > 0]

    @functools.cached_property
    def moment(self) -> Int[np.ndarray, " events"]:
        """Each event's moment, counted from 1 over all the patients, [events]."""
        is_new = np.diff(self.hours // self.resolution, prepend=-1) != 0
        is_new[self._first_of_each] = True
        return np.cumsum(is_new)

    def moments_in(
        self, first: Int[np.ndarray, " ranges"], stop: Int[np.ndarray, " ranges"]
    ) -> Int[np.ndarray, " ranges"]:
        """Counts the moments of some ranges of events."""
        counts = np.zeros(len(first), int)
        is_filled = stop > first
        counts[is_filled] = self.moment[stop[is_filled] - 1] - self.moment[first[is_filled]] + 1
        return counts


@dataclass(frozen=True, eq=False)
class Excerpt(EventArrays):
    """Events that need no cohort, and so can be sent to another process. Its attributes are those of `EventArrays`."""

    clock: Clock
    key_tokens: Int[np.ndarray, "keys tokens_of_key"]
    first: Int[np.ndarray, " bounds"]
    key: Int[np.ndarray, " events"]
    hours: Float[np.ndarray, " events"]
    position: Float[np.ndarray, " events"]
    visit_end: Float[np.ndarray, " events"]


@dataclass(frozen=True, eq=False)
class Events(EventArrays):
    """The events of a stream that the network reads, in the stream's order. Starts of visits are always among them.

    Attributes:
        timeline: The encoded cohort.
        tokens: The network's tokens.
        clock: The network's clock.
    """

    timeline: Timeline
    tokens: Tokens
    clock: Clock

    @functools.cached_property
    def key_tokens(self) -> Int[np.ndarray, "keys tokens_of_key"]:
        """What `key_tokens` gives for the stream's keys."""
        return key_tokens(self.timeline.stream.keys, self.tokens)

    @functools.cached_property
    def _is_start_key(self) -> Bool[np.ndarray, " keys"]:
        return np.array([key == VISIT_START for key in self.timeline.stream.keys], bool)

    @functools.cached_property
    def row(self) -> Int[np.ndarray, " events"]:
        """Each event's place in the stream, [events]."""
        is_read = (self.key_tokens != NO_TOKEN).any(axis=1) | self._is_start_key
        return np.flatnonzero(is_read[self.timeline.stream.key])

    @functools.cached_property
    def key(self) -> Int[np.ndarray, " events"]:
        """Each event's place in the stream's keys, [events]."""
        return self.timeline.stream.key[self.row]

    @functools.cached_property
    def first(self) -> Int[np.ndarray, " bounds"]:
        """Patient `i` has the events from `first[i]` up to `first[i + 1]`, [patients + 1]."""
        return np.searchsorted(self.row, self.timeline.stream.first)

    @functools.cached_property
    def starts_visit(self) -> Bool[np.ndarray, " events"]:
        """Which events are the start of a visit, [events]."""
        return self._is_start_key[self.key]

    @property
    def _is_dated(self) -> bool:
        return self.timeline.cohort.dated and self.clock.resolution_hours > 0

    @functools.cached_property
    def _start_keys(self) -> np.ndarray:
        """The patient and the time of each distinct start of a visit."""
        return np.unique(self.timeline.stream.time_keys[self.row[self.starts_visit]])

    def hours_at(
        self, patient: Int[np.ndarray, " times"], time: Float[np.ndarray, " times"]
    ) -> Float[np.ndarray, " times"]:
        """Puts times of the cohort on the network's clock.

        Returns the hours since the patient's first event, [times]. Without dates, each visit so far counts as a moment.
        """
        if self._is_dated:
            origin = np.append(self.timeline.stream.time[self.row[self._first_of_each]], 0.0)
            return (time - origin[np.searchsorted(self._first_of_each, self.first[patient])]) / HOUR
        earlier_patients = np.searchsorted(self._start_keys.real, patient)
        visits_so_far = np.searchsorted(self._start_keys, time_keys(patient, time), side="right") - earlier_patients
        return visits_so_far * self.resolution

    @functools.cached_property
    def hours(self) -> Float[np.ndarray, " events"]:
        """When each event became known, on the network's clock, [events]."""
        return self.hours_at(self.patient, self.timeline.stream.time[self.row])

    @functools.cached_property
    def position(self) -> Float[np.ndarray, " events"]:
        """Where each event's number lies along its knots, or `NO_NUMBER`, [events]."""
        stream = self.timeline.stream
        value = stream.value[self.row]
        with_number = np.flatnonzero(~np.isnan(value))
        position = np.full(len(value), NO_NUMBER, np.float32)
        for key, rows in rows_by_key(self.key[with_number]):
            quantiles = self.tokens.events.quantiles.get(stream.keys[key])
            if quantiles:
                position[with_number[rows]] = knot_positions(value[with_number[rows]], quantiles)
        return position

    @functools.cached_property
    def visit_end(self) -> Float[np.ndarray, " events"]:
        """For the start of a visit, the hour of its end, or `NO_TARGET`, and otherwise NaN, [events]."""
        cohort = self.timeline.cohort
        visit = self.timeline.stream.visit[self.row[self.starts_visit]]
        # A visit that is inferred from its events has no discharge, and ends with the last of them.
        end = cohort.stays["end"].fillna(cohort.visits["end"]).to_numpy()
        hours = self.hours_at(cohort.visit_patient[visit], end[visit])
        visit_end = np.full(len(self.row), np.nan)
        visit_end[self.starts_visit] = np.where((cohort.open | cohort.after_death)[visit], NO_TARGET, hours)
        return visit_end

    def stops(self, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
        """Finds where some histories end."""
        patient = patients_of(self.timeline.cohort, cuts)
        return np.searchsorted(self.row, self.timeline.stream.stops(patient, cuts.time, cuts.visit))
