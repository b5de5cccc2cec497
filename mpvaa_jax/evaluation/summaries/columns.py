"""Which keys have a column, and how an item's numbers become normal scores. Training patients decide both."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr, ndtri

from mpvaa_jax.arrays import offsets, pair_keys, split_pair_keys
from mpvaa_jax.evaluation.summaries.ledger import Ledger
from mpvaa_jax.views.stream import Stream

_KNOT_LEVELS = ndtr(np.linspace(-4, 4, 65))
"""The quantiles between which normal scores are interpolated."""


@dataclass(frozen=True, eq=False)
class Columns:
    """Some keys of a stream, each with a column.

    Attributes:
        key: Each column's place in `stream.keys`, commonest first, [columns].
        patients: How many training patients have it, [columns].
        of_event: Each event's column, or -1, [events].
    """

    key: Int[np.ndarray, " columns"]
    patients: Int[np.ndarray, " columns"]
    of_event: Int[np.ndarray, " events"]

    def __len__(self) -> int:
        return len(self.key)

    @classmethod
    def commonest(
        cls, stream: Stream, training: Bool[np.ndarray, " patients"], eligible: Bool[np.ndarray, " events"], most: int
    ) -> "Columns":
        """Picks the keys that the most training patients have.

        `eligible` says which events count, [events]. The others get no column, whatever their key.
        """
        counted = eligible & training[stream.patient]
        pairs = np.sort(pair_keys(stream.patient[counted], stream.key[counted]))
        _, key_of_pair = split_pair_keys(pairs[np.diff(pairs, prepend=-1) != 0])
        patients = np.bincount(key_of_pair, minlength=len(stream.keys))
        key = np.argsort(-patients, kind="stable")[: min(most, np.count_nonzero(patients))]
        column_of_key = np.full(len(stream.keys), -1, np.int32)
        column_of_key[key] = np.arange(len(key))
        return cls(key, patients[key], np.where(eligible, column_of_key[stream.key], -1))

    def ledger(self, stream: Stream, owner: Int[np.ndarray, " events"], owners: int) -> Ledger:
        """Sorts the events that have a column."""
        return Ledger(owner, self.of_event, stream.value, (owners, len(self)))


def _places_by_item(item: Int[np.ndarray, " values"], items: int) -> list[np.ndarray]:
    """Lists where each item's values are, leaving out those of item -1."""
    # NumPy sorts 16-bit numbers in linear time.
    order = np.argsort(item.astype(np.int16), kind="stable")
    bounds = offsets(np.bincount(item + 1, minlength=items + 1))
    return np.split(order, bounds[1:-1])[1:]


class NormalScores:
    """Maps each item's numbers to a standard normal distribution, by their rank among training patients' numbers."""

    def __init__(self, stream: Stream, training: Bool[np.ndarray, " patients"], items: Columns) -> None:
        self._curves = []
        for places in _places_by_item(np.where(training[stream.patient], items.of_event, -1), len(items)):
            values = np.sort(stream.value[places])
            knots = np.unique(values[(_KNOT_LEVELS * len(values)).astype(int)])
            middle_rank = (np.searchsorted(values, knots) + np.searchsorted(values, knots, side="right")) / 2
            self._curves.append((knots, ndtri(middle_rank / len(values))))

    def __call__(
        self, item: Int[np.ndarray, " values"], values: Float[np.ndarray, " values"]
    ) -> Float[np.ndarray, " values"]:
        """Scores some numbers."""
        scores = values.copy()
        for places, curve in zip(_places_by_item(item, len(self._curves)), self._curves, strict=True):
            scores[places] = np.interp(values[places], *curve)
        return scores
