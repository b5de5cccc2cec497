"""Sizes rows from the data, so that a run needs only a few compiled shapes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import round_up
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.batching.histories import build_histories, token_bounds
from mpvaa_jax.batching.packing import Layout, needs
from mpvaa_jax.views.timeline import Timeline

TOKEN_STEP = 128
EDGE_STEP = 1024
_SPARSE = ("features", "edges", "pairs")
_WINDOW_TOKENS = 1 << 16


def windows(timeline: Timeline, cuts: Cuts, multiple: int = 1) -> Iterator[slice]:
    """Runs of cuts that are small enough to build at once, each a multiple long but for the last."""
    total = np.cumsum(np.minimum(token_bounds(timeline, cuts), timeline.config.max_tokens))
    first = 0
    while first < len(cuts):
        stop = first + round_up(np.searchsorted(total, total[first] + _WINDOW_TOKENS) - first, multiple)
        yield slice(first, stop)
        first = stop


@dataclass(frozen=True)
class Profile:
    """The sizes of a cohort's histories, in the order of a Layout's fields."""

    mean: list[float]
    largest: list[int]

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.largest) == len(Layout._fields):
            raise ValueError(f"mean and largest must each have {len(Layout._fields)} numbers")
        if not all(0 <= size < 2**31 for size in (*self.mean, *self.largest)) or self.mean[1] < 1:
            raise ValueError("sizes must be from 0 to 2**31, and a history has at least one token")

    @property
    def mean_tokens(self) -> float:
        """How many tokens a typical history has."""
        return self.mean[Layout._fields.index("tokens")]

    @property
    def most_tokens(self) -> int:
        """How many tokens the longest history has."""
        return self.largest[Layout._fields.index("tokens")]

    @classmethod
    def measure(
        cls, timeline: Timeline, cuts: Cuts, training: Bool[np.ndarray, " patients"], *, graphs: bool
    ) -> "Profile":
        sizes = [needs(build_histories(timeline, cuts[part], graphs=graphs)) for part in windows(timeline, cuts)]
        mean, largest = np.concatenate(sizes).mean(axis=0), np.concatenate(sizes).max(axis=0)
        # A next visit is any visit.
        codes = np.diff(timeline.tokens.first)[training[timeline.cohort.visit_patient]]
        mean[-1], largest[-1] = codes[codes > 0].mean(), codes.max()
        return cls(mean.tolist(), largest.tolist())

    def layout(self, tokens: int, *, room: float = 1.0) -> Layout:
        """A row of typical histories, in which `room` times the largest history fits too."""
        limits = {}
        for name, mean, largest in zip(Layout._fields, self.mean, self.largest, strict=True):
            typical = tokens * mean / self.mean[1]
            if name in _SPARSE:
                limits[name] = round_up(max(3 * typical, largest * room**2), EDGE_STEP)
            else:
                limit = max(1.5 * typical + 8, largest * room)
                limits[name] = round_up(limit if name == "targets" else min(limit, tokens), 8)
        return Layout(**limits | {"tokens": tokens})


def widen(layout: Layout, sizes: Int[np.ndarray, "histories limits"]) -> Layout:
    """The layout with each limit that some history exceeds doubled until all fit."""
    doublings = np.ceil(np.log2(np.maximum(sizes.max(axis=0) / np.array(layout), 1))).astype(int)
    return Layout(*(int(limit) << int(times) for limit, times in zip(layout, doublings, strict=True)))
