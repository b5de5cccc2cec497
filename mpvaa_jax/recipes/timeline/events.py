"""A cohort's events as the timeline network's tokens, on the network's clock."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, is_code
from mpvaa_jax.views.clock import UNDATED_HOURS, Clock
from mpvaa_jax.views.cuts import Cuts, patients_of
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.events import ANCESTORS, ancestors_of, knot_positions
from mpvaa_jax.views.histogram import rows_by_key
from mpvaa_jax.views.stream import VISIT_START
from mpvaa_jax.views.vocabulary import UNKNOWN

NO_TOKEN = -1
NO_NUMBER = -1.0
_VISIT_END = "visit//end"


def key_tokens(keys: list[str], tokens: Tokens) -> Int[np.ndarray, "keys tokens_of_key"]:
    """Looks up what each kind of event is read as.

    Returns each key's own token and those of its ancestors, or `NO_TOKEN`, [keys, 1 + ancestors]. A code that the
    vocabulary lacks is the unknown code, and keeps the ancestors that are known.
    """
    for key in [key for key in keys if key not in tokens.read_as]:
        found = []
        if tokens.events.view_of(key) in tokens.views:
            own = tokens.number.get(key, tokens.number.get(UNKNOWN, NO_TOKEN) if is_code(key) else NO_TOKEN)
            found = [own, *(tokens.number.get(ancestor, NO_TOKEN) for ancestor in ancestors_of(key))]
        tokens.read_as[key] = found + [NO_TOKEN] * (1 + ANCESTORS - len(found))
    return np.array([tokens.read_as[key] for key in keys], np.int32).reshape(-1, 1 + ANCESTORS)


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
        value: Its number, or NaN, [events].
        bound: 1 for the start of a visit, -1 for its end, and otherwise 0, [events].
    """

    clock: Clock
    key_tokens: Int[np.ndarray, "keys tokens_of_key"]
    first: Int[np.ndarray, " bounds"]
    key: Int[np.ndarray, " events"]
    hours: Float[np.ndarray, " events"]
    position: Float[np.ndarray, " events"]
    value: Float[np.ndarray, " events"]
    bound: Int[np.ndarray, " events"]

    @property
    def resolution(self) -> float:
        """How many hours a moment lasts."""
        return self.clock.resolution_hours or UNDATED_HOURS

    @functools.cached_property
    def patient(self) -> Int[np.ndarray, " events"]:
        """Each event's patient, [events]."""
        return np.repeat(np.arange(len(self.first) - 1, dtype=np.int32), np.diff(self.first))

    @functools.cached_property
    def moment(self) -> Int[np.ndarray, " events"]:
        """Each event's moment, counted from 1 over all the patients, [events]."""
        is_new = np.diff(np.floor(self.hours / self.resolution), prepend=-1) != 0
        is_new[self.first[:-1][np.diff(self.first) > 0]] = True
        return np.cumsum(is_new)

    @functools.cached_property
    def time_keys(self) -> Complex[np.ndarray, " events"]:
        """Each event's patient and hour as one rising key, to search in, [events]."""
        return time_keys(self.patient, self.hours)

    def stops(
        self, patient: Int[np.ndarray, " times"], hours: Float[np.ndarray, " times"]
    ) -> Int[np.ndarray, " times"]:
        """Gives one past the last event that is known at some times."""
        return np.searchsorted(self.time_keys, time_keys(patient, hours), side="right")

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
        tokens_of_key = key_tokens(encoded.keys_as_read, tokens)
        is_start_key = np.array([key == VISIT_START for key in stream.keys], bool)
        self.row = np.flatnonzero(((tokens_of_key != NO_TOKEN).any(axis=1) | is_start_key)[stream.key])
        key = stream.key[self.row]
        self.starts_visit = is_start_key[key]
        self._first = np.searchsorted(self.row, stream.first)
        hours = self.hours_at(stream.patient[self.row], stream.time[self.row])
        bound = np.array([(key == VISIT_START) - (key == _VISIT_END) for key in stream.keys], np.int8)[key]
        value = stream.value[self.row]
        self.events = EventTokens(
            clock, tokens_of_key, self._first, key, hours, self._positions(key, value), value, bound
        )

    @functools.cached_property
    def origin(self) -> Float[np.ndarray, " patients"]:
        """The time of each patient's first event, on the cohort's clock, [patients]."""
        origin = np.zeros(len(self._first) - 1)
        has_events = np.diff(self._first) > 0
        origin[has_events] = self.encoded.stream.time[self.row[self._first[:-1][has_events]]]
        return origin

    @functools.cached_property
    def medians(self) -> Float[np.ndarray, " keys"]:
        """The training patients' median for each of the stream's keys, or NaN, [keys]."""
        quantiles = self.tokens.events.quantiles
        return np.array([np.median(quantiles.get(key, np.nan)) for key in self.encoded.keys_as_read], float)

    @functools.cached_property
    def typical_positions(self) -> Float[np.ndarray, " keys"]:
        """Where those lie along their knots, or `NO_NUMBER`, [keys]."""
        return self._positions(np.arange(len(self.medians)), self.medians)

    def hours_at(
        self, patient: Int[np.ndarray, " times"], time: Float[np.ndarray, " times"]
    ) -> Float[np.ndarray, " times"]:
        """Gives the hours since each patient's first event. Without dates, each visit so far counts as a moment."""
        stream = self.encoded.stream
        if self.encoded.cohort.dated and self._clock.resolution_hours > 0:
            return (time - self.origin[patient]) / HOUR
        starts = np.unique(stream.time_keys[self.row[self.starts_visit]])
        visits_so_far = np.searchsorted(starts, time_keys(patient, time), side="right")
        visits_so_far -= np.searchsorted(starts.real, patient)
        return visits_so_far * (self._clock.resolution_hours or UNDATED_HOURS)

    def stops(self, cuts: Cuts) -> Int[np.ndarray, " cuts"]:
        """Finds where some histories end among `events`."""
        patient = patients_of(self.encoded.cohort, cuts)
        return np.searchsorted(self.row, self.encoded.stream.stops(patient, cuts.time, cuts.visit))

    def _positions(
        self, key: Int[np.ndarray, " events"], value: Float[np.ndarray, " events"]
    ) -> Float[np.ndarray, " events"]:
        with_number = np.flatnonzero(~np.isnan(value))
        position = np.full(len(value), NO_NUMBER, np.float32)
        for number, rows in rows_by_key(key[with_number]):
            quantiles = self.tokens.events.quantiles.get(self.encoded.keys_as_read[number])
            if quantiles:
                position[with_number[rows]] = knot_positions(value[with_number[rows]], quantiles)
        return position
