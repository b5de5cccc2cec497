"""Every patient's events, ready for training, in one temporary file from which a step reads only its own patients."""

import tempfile
import threading
import weakref

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.recipes.timeline.events import EventTokens, Tokenizer, key_tokens
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.clock import Clock
from mpvaa_jax.views.encoded import EncodedCohort

_EVENT = np.dtype([("key", np.int32), ("position", np.float32), ("hours", float), ("visit_end", float)])
_BYTES_IN_MEMORY = 1 << 27
"""A larger table moves to the temporary folder. Its file has no name, so it goes when the process does."""


class EventTable:
    """A cohort's events, patient by patient. It is built a shard at a time. Get one from `event_table`.

    Attributes:
        tokens: The network's tokens.
        clock: The network's clock.
        events: How many events each patient has, [patients].
        moments: How many moments, [patients].
        visits: How many visits, [patients].
        patient_hash: A hash of each one's id, [patients].
        unknown_codes: How many events are codes that the vocabulary lacks.
    """

    def __init__(self, encoded: EncodedCohort, tokens: Tokens, clock: Clock) -> None:
        cohort = encoded.cohort
        self.tokens = tokens
        self.clock = clock
        self.events = np.zeros(len(cohort), int)
        self.moments = np.zeros(len(cohort), int)
        self.visits = cohort.visit_counts
        self.patient_hash = encoded.patient_hash
        self.unknown_codes = 0
        self._first = np.zeros(len(cohort), int)
        self._key_numbers: dict[str, int] = {}
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for patients, shard in encoded.shards("Encoding events"):
            self._append(patients, Tokenizer(shard, tokens, clock).events, shard.stream.keys)
        self._key_tokens = key_tokens(list(self._key_numbers), tokens)

    def _append(self, patients: Int[np.ndarray, " patients"], events: EventTokens, keys: list[str]) -> None:
        numbers = [self._key_numbers.setdefault(key, len(self._key_numbers)) for key in keys]
        rows = np.zeros(len(events.key), _EVENT)
        rows["key"] = np.array(numbers, np.int32)[events.key]
        rows["position"] = events.position
        rows["hours"] = events.hours
        rows["visit_end"] = events.visit_end
        self._first[patients] = self.events.sum() + events.first[:-1]
        self.events[patients] = np.diff(events.first)
        self.moments[patients] = events.moments_in(events.first[:-1], events.first[1:])
        self.unknown_codes += int(np.count_nonzero((events.key_tokens[:, 0] == 0)[events.key]))
        self._file.write(rows.view(np.uint8).data)

    def trainable(self, wanted: Bool[np.ndarray, " patients"], min_visits: int) -> Int[np.ndarray, " _kept"]:
        """Picks the patients who have an event, and enough visits.

        `min_visits` is `train.min_visits`. At 1, a patient needs no visit.
        """
        return np.flatnonzero(wanted & (self.events > 0) & (self.visits.clip(1) >= min_visits))

    def first_few(self, patients: Int[np.ndarray, " patients"], events: int) -> Int[np.ndarray, " _kept"]:
        """Cuts a list of patients short."""
        return patients[: np.searchsorted(np.cumsum(self.events[patients]), events) + 1]

    def excerpt(self, patients: Int[np.ndarray, " patients"]) -> EventTokens:
        """Reads some patients' events. Several threads may call it at once."""
        sizes = self.events[patients] * _EVENT.itemsize
        pieces = []
        with self._lock:
            for place, size in zip((self._first[patients] * _EVENT.itemsize).tolist(), sizes.tolist(), strict=True):
                self._file.seek(place)
                pieces.append(self._file.read(size))
        rows = np.frombuffer(b"".join(pieces), _EVENT)
        columns = {name: rows[name].copy() for name in ("key", "position", "hours", "visit_end")}
        return EventTokens(self.clock, self._key_tokens, offsets(self.events[patients]), **columns)


def event_table(encoded: EncodedCohort, tokens: Tokens, clock: Clock) -> EventTable:
    """Builds a cohort's table, or gives the one that was built for this timeline before."""
    key = ("event table", tokens.wanted_views, clock)
    if key not in encoded.kept:
        encoded.kept[key] = EventTable(encoded, tokens, clock)
    return encoded.kept[key]
