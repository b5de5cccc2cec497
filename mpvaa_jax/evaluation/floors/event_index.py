"""Counts and describes the events in many stretches of records, at a cost that hardly grows with their length."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.arrays import offsets, pair_keys, spans, split_pair_keys

STATISTICS = ("first", "last", "min", "max", "mean", "measured")
"""What `EventIndex.statistics` says about a column's numbers. "measured" is always 1, to flag what is not missing."""


class EventRanges(NamedTuple):
    """Some stretches of events. Each holds its owner's events whose places are from `start` up to `stop`.

    Attributes:
        owner: The patient or the visit, [stretches].
        start: The first place, [stretches].
        stop: One past the last place, [stretches].
    """

    owner: Int[np.ndarray, " stretches"]
    start: Int[np.ndarray, " stretches"]
    stop: Int[np.ndarray, " stretches"]


class _Runs(NamedTuple):
    """For each column that a stretch has, where its events lie in the index."""

    stretch: Int[np.ndarray, " runs"]
    column: Int[np.ndarray, " runs"]
    low: Int[np.ndarray, " runs"]
    high: Int[np.ndarray, " runs"]


def _reduce_runs(operation: np.ufunc, values: Float[np.ndarray, " events"], runs: _Runs) -> Float[np.ndarray, " runs"]:
    """Reduces each run's values, in blocks of 1, 2, 4 and so on, which all runs share."""
    offset = runs.low.min(initial=len(values))
    blocks = values[offset : runs.high.max(initial=0)].astype(float)
    reduced = blocks[runs.low - offset]
    place = runs.low - offset + 1
    remaining = runs.high - runs.low - 1
    for level in range(int(remaining.max(initial=0)).bit_length()):
        size = 1 << level
        takers = np.flatnonzero(remaining & size)
        reduced[takers] = operation(reduced[takers], blocks[place[takers]])
        place[takers] += size
        blocks = operation(blocks[:-size], blocks[size:])
    return reduced


class EventIndex:
    """Events sorted by owner, column and place, so that a stretch's events of one column lie together."""

    def __init__(
        self,
        owner: Int[np.ndarray, " events"],
        column: Int[np.ndarray, " events"],
        value: Float[np.ndarray, " events"],
        shape: tuple[int, int],
    ) -> None:
        owners, self._columns = shape
        place = np.flatnonzero((owner >= 0) & (column >= 0))
        group_keys = pair_keys(owner[place], column[place])
        order = np.argsort(group_keys, kind="stable")
        place = place[order]
        group_keys = group_keys[order]
        starts_group = np.diff(group_keys, prepend=-1) != 0
        group_owner, self._group_column = split_pair_keys(group_keys[starts_group])
        self._first_group = offsets(np.bincount(group_owner, minlength=owners))
        self._keys = pair_keys(np.cumsum(starts_group) - 1, place)
        self._value = value[place]

    def _runs(self, stretches: EventRanges) -> _Runs:
        stretch, group = spans(self._first_group[stretches.owner], self._first_group[stretches.owner + 1])
        low = np.searchsorted(self._keys, pair_keys(group, stretches.start[stretch]))
        high = np.searchsorted(self._keys, pair_keys(group, stretches.stop[stretch]))
        occurs = high > low
        return _Runs(stretch[occurs], self._group_column[group[occurs]], low[occurs], high[occurs])

    def counts(self, stretches: EventRanges) -> sparse.csr_array:
        """Counts each column's events."""
        runs = self._runs(stretches)
        shape = (len(stretches.owner), self._columns)
        return sparse.csr_array((runs.high - runs.low, (runs.stretch, runs.column)), shape, np.float32)

    def statistics(self, stretches: EventRanges) -> sparse.csr_array:
        """Gives the `STATISTICS` of each column in turn, [stretches, columns * statistics].

        A number is stored even if it is 0, and nothing is stored for a column without events.
        """
        runs = self._runs(stretches)
        described = [
            self._value[runs.low],
            self._value[runs.high - 1],
            _reduce_runs(np.minimum, self._value, runs),
            _reduce_runs(np.maximum, self._value, runs),
            _reduce_runs(np.add, self._value, runs) / (runs.high - runs.low),
            np.ones(len(runs.low)),
        ]
        size = len(STATISTICS)
        values = np.stack(described, axis=1, dtype=np.float32)
        columns = size * runs.column[:, None] + np.arange(size)
        row_starts = size * offsets(np.bincount(runs.stretch, minlength=len(stretches.owner)))
        shape = (len(stretches.owner), size * self._columns)
        return sparse.csr_array((values.ravel(), columns.ravel(), row_starts), shape)
