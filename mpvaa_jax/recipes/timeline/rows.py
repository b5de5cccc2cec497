"""Packs places into rows of a fixed shape. A row holds several patients, end to end."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.recipes.batches import fill_rows
from mpvaa_jax.recipes.timeline.entries import NO_ENTRY, STATISTICS
from mpvaa_jax.recipes.timeline.events import NO_NUMBER
from mpvaa_jax.recipes.timeline.moments import PACE, Places


class RowShape(NamedTuple):
    """How much a row holds.

    Attributes:
        moments: How many moments.
        slots: How many queries.
        entries: How many entries, of both together.
    """

    moments: int
    slots: int
    entries: int

    def doubled(self, times: int) -> "RowShape":
        """Makes a larger shape. Shapes grow only by doubling, so that few are compiled."""
        return RowShape(*(limit << times for limit in self))

    def doublings_for(self, sizes: Int[np.ndarray, "stretches 3"]) -> Int[np.ndarray, " stretches"]:
        """Finds how often the shape must be doubled to hold each stretch."""
        overshoot = (sizes / np.array(self)).max(axis=1, initial=1)
        return np.ceil(np.log2(overshoot)).astype(int)


class TimelineBatch(NamedTuple):
    """One row. Its places are its moments and then its slots, each of which holds a query or is empty.

    Attributes:
        index: Each slot's place in `batches.ids`, or -1 if it is empty, [slots].
        patient: A hash of the id of each slot's patient, from which λ is drawn, [slots].
        moment_patient: The same for each moment, [moments].
        first: The first moment of each place's patient, [places].
        stop: One past the last moment that each place follows. It is `first` if there is none, [places].
        hours: Each place's time since its patient's first event, [places].
        idle: The hours since the last event that it knows, [places].
        is_real: Which places are not padding, [places].
        pace: How many events and visits it knows, and the events and hours since the last visit began, [places, 4].
        place: Each entry's place, rising. Padding points one past the last, [entries].
        token: Each entry's token, [entries].
        count: How many events it stands for, or 0 on padding, [entries].
        mean: The mean position of their numbers along the knots, or -1, [entries].
        so_far: The token's count up to here, and its last, mean, lowest and highest position, or -1, [entries, 5].
        previous: The token's entry in the latest moment before that has one, or -1, [entries].
    """

    index: Any  # type: ignore[assignment]
    patient: Any
    moment_patient: Any
    first: Any
    stop: Any
    hours: Any
    idle: Any
    is_real: Any
    pace: Any
    place: Any
    token: Any
    count: Any  # type: ignore[assignment]
    mean: Any
    so_far: Any
    previous: Any

    @property
    def mask(self) -> Any:
        """Which slots hold a query, [slots]."""
        return self.index >= 0

    def arrays(self) -> dict[str, Any]:
        """Flattens the batch, for an exported function or `numpy.savez`.

        Returns each field under its name.
        """
        return self._asdict()

    @classmethod
    def from_arrays(cls, flat: Mapping[str, Any]) -> "TimelineBatch":
        """Undoes `arrays`."""
        return cls(*(flat[name] for name in cls._fields))


def blank_row(shape: RowShape) -> TimelineBatch:
    """Makes a row that is all padding. Each of its moments stands alone."""
    places = shape.moments + shape.slots
    alone = np.append(np.arange(shape.moments), np.zeros(shape.slots)).astype(np.int32)
    return TimelineBatch(
        index=np.full(shape.slots, -1, np.int32),
        patient=np.zeros(shape.slots, np.uint32),
        moment_patient=np.zeros(shape.moments, np.uint32),
        first=alone,
        stop=alone.copy(),
        hours=np.zeros(places, np.float32),
        idle=np.zeros(places, np.float32),
        is_real=np.zeros(places, bool),
        pace=np.zeros((places, PACE), np.float32),
        place=np.full(shape.entries, places, np.int32),
        token=np.zeros(shape.entries, np.int32),
        count=np.zeros(shape.entries, np.float32),
        mean=np.full(shape.entries, NO_NUMBER, np.float32),
        so_far=np.zeros((shape.entries, len(STATISTICS)), np.float32),
        previous=np.full(shape.entries, NO_ENTRY, np.int32),
    )


class Packer:
    """Lays the places of some stretches in rows. Moments that no query follows are left out.

    Attributes:
        sizes: How many moments, queries and entries each stretch has, [stretches, 3].
    """

    def __init__(
        self,
        places: Places,
        patient_hash: UInt32[np.ndarray, " stretches"],
        index: Int[np.ndarray, " queries"],
    ) -> None:
        self._places = places
        self._patient_hash = patient_hash
        self._index = index
        first_moment = places.first_moment[:-1]
        self._moment_stop = first_moment.copy()
        np.maximum.at(self._moment_stop, places.stretch[places.moments :], places.stop[places.moments :])
        first_entry = places.entries.first
        entries = first_entry[self._moment_stop] - first_entry[first_moment] + np.diff(first_entry[places.first_query])
        self.sizes = np.stack([self._moment_stop - first_moment, np.diff(places.first_query), entries], axis=1)

    def plan(
        self, stretches: Int[np.ndarray, " stretches"], usual: RowShape
    ) -> Iterator[tuple[RowShape, Int[np.ndarray, " _chosen"]]]:
        """Shares stretches out among rows. Taking the longest first would use up one row's moments and another's slots.

        `usual` is the usual shape of a row. A stretch that does not fit it goes in a larger one. Yields each row's
        shape and stretches, the smallest shapes first.
        """
        doublings = usual.doublings_for(self.sizes[stretches])
        for times in np.unique(doublings).tolist():
            shape = usual.doubled(times)
            alike = stretches[doublings == times]
            for members in fill_rows(self.sizes[alike], shape):
                yield shape, alike[members]

    def pack(self, chosen: Int[np.ndarray, " chosen"], shape: RowShape) -> TimelineBatch:
        """Makes one row."""
        places = self._places
        first_moment = places.first_moment[chosen]
        moment_owner, moment = spans(first_moment, self._moment_stop[chosen])
        query_owner, query = spans(places.first_query[chosen], places.first_query[chosen + 1])
        source = np.concatenate([moment, query])
        target = np.concatenate([np.arange(len(moment)), shape.moments + np.arange(len(query))])
        owner = np.concatenate([moment_owner, query_owner])
        first_in_row = offsets(self.sizes[chosen, 0])[:-1]
        shift = (first_in_row - first_moment)[owner]

        row = blank_row(shape)
        row.index[: len(query)] = self._index[query - places.moments]
        row.patient[: len(query)] = self._patient_hash[chosen[query_owner]]
        row.moment_patient[: len(moment)] = self._patient_hash[chosen[moment_owner]]
        row.first[target] = first_in_row[owner]
        row.stop[target] = places.stop[source] + shift
        row.hours[target] = places.hours[source]
        row.idle[target] = places.idle[source]
        row.is_real[target] = True
        row.pace[target] = places.pace[source]

        entries = places.entries
        entry_owner, entry = spans(entries.first[source], entries.first[source + 1])
        row.place[: len(entry)] = target[entry_owner]
        row.token[: len(entry)] = entries.token[entry]
        row.count[: len(entry)] = entries.events[entry]
        row.mean[: len(entry)] = entries.mean[entry]
        row.so_far[: len(entry)] = entries.so_far.take(entry, axis=0)
        # An entry's previous one is of a moment, and each stretch's moments have their entries end to end.
        previous = entries.previous[entry]
        first_entry = entries.first[first_moment]
        moved_by = offsets(entries.first[self._moment_stop[chosen]] - first_entry)[:-1] - first_entry
        row.previous[: len(entry)] = np.where(previous == NO_ENTRY, NO_ENTRY, previous + moved_by[owner][entry_owner])
        return row
