"""Every patient's events, ready for training, in one temporary file from which a step reads only its own patients."""

import tempfile
import threading
import weakref

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.recipes.timeline.events import EventTokens, Tokenizer, key_tokens
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.clock import UNDATED_HOURS, Clock
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.follow_up import FollowUp, recorded_spans

_COLUMNS = {"key": np.int32, "hours": float, "position": np.float32, "value": np.float32, "bound": np.int8}
_EVENT = np.dtype(list(_COLUMNS.items()))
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
        follow_up: When they were followed, on the network's clock.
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
        self._last_hours = np.zeros(len(cohort))
        origin = np.zeros(len(cohort))
        spans = []
        for patients, shard in encoded.shards("Encoding events"):
            tokenizer = Tokenizer(shard, tokens, clock)
            self._append(patients, tokenizer.events, shard.keys_as_read)
            origin[patients] = tokenizer.origin
            spans.append(recorded_spans(patients, shard))
        self._key_tokens = key_tokens(list(self._key_numbers), tokens)
        self.follow_up = self._follow_up(FollowUp.of(spans, clock.follow_up), origin)

    def _follow_up(self, in_seconds: FollowUp, origin: Float[np.ndarray, " patients"]) -> FollowUp:
        """Without dates, everyone is followed for as long as it would have taken them to return once more."""
        if not self.clock.resolution_hours:
            everyone = np.arange(len(origin))
            return FollowUp(everyone, np.zeros(len(origin)), self._last_hours + UNDATED_HOURS, everyone < 0)
        start, end = ((time - origin[in_seconds.patient]) / HOUR for time in (in_seconds.start, in_seconds.end))
        return in_seconds._replace(start=start.clip(0), end=end)

    def _append(self, patients: Int[np.ndarray, " patients"], events: EventTokens, keys: list[str]) -> None:
        numbers = [self._key_numbers.setdefault(key, len(self._key_numbers)) for key in keys]
        rows = np.zeros(len(events.key), _EVENT)
        for name in _COLUMNS:
            rows[name] = getattr(events, name)
        rows["key"] = np.array(numbers, np.int32)[events.key]
        self._last_hours[patients] = np.append(events.hours, 0)[events.first[1:] - 1]
        self._first[patients] = self.events.sum() + events.first[:-1]
        self.events[patients] = np.diff(events.first)
        self.moments[patients] = events.moments_in(events.first[:-1], events.first[1:])
        self.unknown_codes += int(np.count_nonzero((events.key_tokens[:, 0] == 0)[events.key]))
        self._file.write(rows.view(np.uint8).data)

    def trainable(self, wanted: Bool[np.ndarray, " patients"], min_visits: int) -> Int[np.ndarray, " _kept"]:
        """Picks the patients who have an event, and `min_visits` visits. At 1, a patient needs no visit."""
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
        columns = {name: rows[name].copy() for name in _COLUMNS}
        return EventTokens(self.clock, self._key_tokens, offsets(self.events[patients]), **columns)


def event_table(encoded: EncodedCohort, tokens: Tokens, clock: Clock) -> EventTable:
    """Builds a cohort's table, or gives the one that was built for this timeline before."""
    key = ("event table", tokens.wanted_views, clock)
    if key not in encoded.kept:
        encoded.kept[key] = EventTable(encoded, tokens, clock)
    return encoded.kept[key]
