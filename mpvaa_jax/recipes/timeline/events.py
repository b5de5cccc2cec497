"""A cohort's events as the timeline network's tokens, on the network's clock."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, is_code
from mpvaa_jax.views.clock import Clock
from mpvaa_jax.views.cuts import Cuts, patients_of
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.events import ANCESTORS, ancestors_of, knot_positions
from mpvaa_jax.views.histogram import rows_by_key
from mpvaa_jax.views.stream import VISIT_START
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


@dataclass(frozen=True, eq=False)
class EventTokens:
    """Some patients' events, in the order in which each patient's became known. Workers pack rows from these.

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
    key_tokens: Int[np.ndarray, "keys tokens_of_key"]
    first: Int[np.ndarray, " bounds"]
    key: Int[np.ndarray, " events"]
    hours: Float[np.ndarray, " events"]
    position: Float[np.ndarray, " events"]
    visit_end: Float[np.ndarray, " events"]

    @property
    def resolution(self) -> float:
        """How many hours a moment lasts."""
        return self.clock.resolution_hours or _UNDATED_HOURS

    @functools.cached_property
    def patient(self) -> Int[np.ndarray, " events"]:
        """Each event's patient, [events]."""
        return np.repeat(np.arange(len(self.first) - 1, dtype=np.int32), np.diff(self.first))

    @functools.cached_property
    def moment(self) -> Int[np.ndarray, " events"]:
        """Each event's moment, counted from 1 over all the patients, [events]."""
        is_new = np.diff(self.hours // self.resolution, prepend=-1) != 0
        is_new[self.first[:-1][np.diff(self.first) > 0]] = True
        return np.cumsum(is_new)

    def moments_in(
        self, first: Int[np.ndarray, " ranges"], stop: Int[np.ndarray, " ranges"]
    ) -> Int[np.ndarray, " ranges"]:
        """Counts the moments of some ranges of events."""
        counts = np.zeros(len(first), int)
        is_filled = stop > first
        counts[is_filled] = self.moment[stop[is_filled] - 1] - self.moment[first[is_filled]] + 1
        return counts


class Tokenizer:
    """Picks the events of a cohort that the network reads, and puts times on its clock. Starts of visits always count.

    Attributes:
        encoded: The encoded cohort.
        tokens: The network's tokens.
        row: Each picked event's place in the stream, [events].
        starts_visit: Which of them are the start of a visit, [events].
        events: The events.
    """

    def __init__(self, encoded: EncodedCohort, tokens: Tokens, clock: Clock) -> None:
        self.encoded = encoded
        self.tokens = tokens
        self._clock = clock
        stream = encoded.stream
        tokens_of_key = key_tokens(stream.keys, tokens)
        is_start_key = np.array([key == VISIT_START for key in stream.keys], bool)
        self.row = np.flatnonzero(((tokens_of_key != NO_TOKEN).any(axis=1) | is_start_key)[stream.key])
        key = stream.key[self.row]
        self.starts_visit = is_start_key[key]
        self._first = np.searchsorted(self.row, stream.first)
        hours = self.hours_at(stream.patient[self.row], stream.time[self.row])
        self.events = EventTokens(
            clock, tokens_of_key, self._first, key, hours, self._positions(key), self._visit_ends()
        )

    def hours_at(
        self, patient: Int[np.ndarray, " times"], time: Float[np.ndarray, " times"]
    ) -> Float[np.ndarray, " times"]:
        """Gives the hours since each patient's first event. Without dates, each visit so far counts as a moment."""
        stream = self.encoded.stream
        if self.encoded.cohort.dated and self._clock.resolution_hours > 0:
            origin = np.zeros(stream.patients)
            has_events = np.diff(self._first) > 0
            origin[has_events] = stream.time[self.row[self._first[:-1][has_events]]]
            return (time - origin[patient]) / HOUR
        starts = np.unique(stream.time_keys[self.row[self.starts_visit]])
        visits_so_far = np.searchsorted(starts, time_keys(patient, time), side="right")
        visits_so_far -= np.searchsorted(starts.real, patient)
        return visits_so_far * (self._clock.resolution_hours or _UNDATED_HOURS)

    def stops(self, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
        """Finds where some histories end among `events`."""
        patient = patients_of(self.encoded.cohort, cuts)
        return np.searchsorted(self.row, self.encoded.stream.stops(patient, cuts.time, cuts.visit))

    def _positions(self, key: Int[np.ndarray, " events"]) -> Float[np.ndarray, " events"]:
        stream = self.encoded.stream
        value = stream.value[self.row]
        with_number = np.flatnonzero(~np.isnan(value))
        position = np.full(len(value), NO_NUMBER, np.float32)
        for number, rows in rows_by_key(key[with_number]):
            quantiles = self.tokens.events.quantiles.get(stream.keys[number])
            if quantiles:
                position[with_number[rows]] = knot_positions(value[with_number[rows]], quantiles)
        return position

    def _visit_ends(self) -> Float[np.ndarray, " events"]:
        cohort = self.encoded.cohort
        visit = self.encoded.stream.visit[self.row[self.starts_visit]]
        # A visit that is inferred from its events has no discharge, and ends with the last of them.
        end = cohort.stays["end"].to_numpy()
        end = np.where(np.isnan(end), cohort.visits["end"].to_numpy(), end)
        hours = self.hours_at(cohort.visit_patient[visit], end[visit])
        visit_end = np.full(len(self.row), np.nan)
        visit_end[self.starts_visit] = np.where((cohort.open | cohort.after_death)[visit], NO_TARGET, hours)
        return visit_end
