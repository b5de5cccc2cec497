"""An *entry* is all that one place holds of one token, with a summary of that token up to there."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets, pair_keys, split_pair_keys
from mpvaa_jax.recipes.timeline.events import NO_NUMBER, NO_TOKEN
from mpvaa_jax.views.events import KNOTS

STATISTICS = ("count", "last", "mean", "lowest", "highest")
"""The summary of a token: how often it has occurred, and where its numbers have lain along the knots."""
NO_ENTRY = -1


class Entries(NamedTuple):
    """What the places hold, place by place.

    Attributes:
        first: Place `i` has the entries from `first[i]` up to `first[i + 1]`, [places + 1].
        token: Each entry's token, [entries].
        events: How many events it stands for, [entries].
        mean: The mean position of their numbers along the knots, or `NO_NUMBER`, [entries].
        so_far: The `STATISTICS` of all of the token's events that its place knows, [entries, statistics].
        previous: The token's entry in the latest moment that its place follows, or `NO_ENTRY`, [entries].
    """

    first: Int[np.ndarray, " bounds"]
    token: Int[np.ndarray, " entries"]
    events: Int[np.ndarray, " entries"]
    mean: Float[np.ndarray, " entries"]
    so_far: Float[np.ndarray, "entries statistics"]
    previous: Int[np.ndarray, " entries"]


class _Tally(NamedTuple):
    """Some events of each entry. Without a number, `last` and `highest` are `NO_NUMBER`, and `lowest` is `KNOTS`."""

    events: Int[np.ndarray, " entries"]
    numbers: Int[np.ndarray, " entries"]
    total: Float[np.ndarray, " entries"]
    last: Float[np.ndarray, " entries"]
    lowest: Float[np.ndarray, " entries"]
    highest: Float[np.ndarray, " entries"]

    @classmethod
    def of(cls, entry: Int[np.ndarray, " events"], position: Float[np.ndarray, " events"]) -> "_Tally":
        events = np.bincount(entry)
        has_number = position != NO_NUMBER
        entry = entry[has_number]
        position = position[has_number].astype(float)
        last, lowest, highest = (np.full(len(events), float(none)) for none in (NO_NUMBER, KNOTS, NO_NUMBER))
        last[entry] = position  # Of an entry's events, the last is the one that stays.
        np.minimum.at(lowest, entry, position)
        np.maximum.at(highest, entry, position)
        numbers = np.bincount(entry, minlength=len(events))
        return cls(events, numbers, np.bincount(entry, position, len(events)), last, lowest, highest)

    def mean(self) -> Float[np.ndarray, " entries"]:
        return np.divide(self.total, self.numbers, out=np.full(len(self.total), NO_NUMBER), where=self.numbers > 0)

    def accumulated(self, previous: Int[np.ndarray, " entries"]) -> "_Tally":
        """Adds to each entry all of those before it. Each pass doubles how far back the sums reach."""
        events, numbers, total, last, lowest, highest = (column.copy() for column in self)
        previous = previous.copy()
        unfinished = np.flatnonzero(previous != NO_ENTRY)
        while len(unfinished):
            before = previous[unfinished]
            last[unfinished] = np.where(numbers[unfinished] > 0, last[unfinished], last[before])
            for sums in (events, numbers, total):
                sums[unfinished] += sums[before]
            lowest[unfinished] = np.minimum(lowest[unfinished], lowest[before])
            highest[unfinished] = np.maximum(highest[unfinished], highest[before])
            previous[unfinished] = previous[before]
            unfinished = unfinished[previous[unfinished] != NO_ENTRY]
        return _Tally(events, numbers, total, last, lowest, highest)


def _previous(
    token: Int[np.ndarray, " entries"],
    stretch: Int[np.ndarray, " entries"],
    stop: Int[np.ndarray, " entries"],
    is_of_moment: Bool[np.ndarray, " entries"],
) -> Int[np.ndarray, " entries"]:
    """Finds the latest entry of the same token and stretch among the moments before each entry's `stop`."""
    order = np.argsort(pair_keys(token, 2 * stop + is_of_moment))
    latest_of_moment = np.maximum.accumulate(np.where(is_of_moment[order], np.arange(len(order)), -1))
    previous = np.full(len(order), NO_ENTRY)
    previous[order[1:]] = np.append(order, NO_ENTRY)[latest_of_moment[:-1]]
    series = pair_keys(stretch, token)
    return np.where(series[previous] == series, previous, NO_ENTRY)


def merge_entries(
    place: Int[np.ndarray, " held"],
    event_tokens: Int[np.ndarray, "held tokens_of_key"],
    position: Float[np.ndarray, " held"],
    stretch: Int[np.ndarray, " places"],
    stop: Int[np.ndarray, " places"],
    moments: int,
    hidden: Bool[np.ndarray, " tokens"] | None,
) -> Entries:
    """Merges the events that each place holds, token by token. `Places` describes `stretch`, `stop` and `moments`."""
    held, which_token = np.nonzero(event_tokens != NO_TOKEN)
    token = event_tokens[held, which_token]
    if hidden is not None:
        token = np.where(hidden[token], 0, token)
    keys = pair_keys(place[held], token)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    is_new = np.diff(keys, prepend=-1) != 0
    entry_place, entry_token = split_pair_keys(keys[is_new])

    own = _Tally.of(np.cumsum(is_new) - 1, position[held[order]])
    previous = _previous(entry_token, stretch[entry_place], stop[entry_place], entry_place < moments)
    known = own.accumulated(previous)
    lowest = np.where(known.numbers > 0, known.lowest, NO_NUMBER)
    so_far = np.stack([known.events, known.last, known.mean(), lowest, known.highest], axis=1, dtype=np.float32)
    first = offsets(np.bincount(entry_place, minlength=len(stop)))
    return Entries(first, entry_token, own.events, own.mean(), so_far, previous)
