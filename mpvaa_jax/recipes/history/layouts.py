"""Sizes rows from the data, so that a run needs only a few compiled shapes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import round_up
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.recipes.history.packing import Layout, layout_sizes
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.visit_tokens import token_bounds

TOKEN_STEP = 128
"""A row's number of tokens is a multiple of this."""
EDGE_STEP = 1024
"""The length of each of a row's edge lists is a multiple of this."""
_SMALL_STEP = 8
"""A row's other limits are multiples of this."""
_EDGE_LISTS = ("features", "edges", "pairs")
_EDGE_MARGIN = 3
"""An edge list has room for this many times its typical length. Its padding costs no time."""
_MARGIN = 1.5
"""The other tables have room for this many times their typical length, and for one step more."""
_WINDOW_TOKENS = 1 << 16
"""About how many tokens are built into histories at once."""
_TOKENS = Layout._fields.index("tokens")
_TARGETS = Layout._fields.index("targets")


def windows(encoded: EncodedCohort, cuts: Cuts, multiple: int = 1) -> Iterator[slice]:
    """Yields slices of `cuts` that are small enough to build at once. The last one's stop may be past the end."""
    lengths = np.minimum(token_bounds(encoded, cuts), encoded.config.max_tokens)
    tokens_so_far = np.cumsum(lengths)
    first = 0
    while first < len(cuts):
        first_beyond = np.searchsorted(tokens_so_far, tokens_so_far[first] + _WINDOW_TOKENS)
        stop = first + round_up(first_beyond - first, multiple)
        yield slice(first, stop)
        first = stop


@dataclass(frozen=True)
class HistoryProfile:
    """The sizes of a cohort's histories. A run stores them as `shapes.json`, with the fields in this order.

    Attributes:
        mean: What a history takes of each limit on average, in the order of a Layout's fields.
        largest: The most that any history takes of each limit, in the same order.
    """

    mean: list[float]
    largest: list[int]

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.largest) == len(Layout._fields):
            raise ValueError(f"mean and largest must each have {len(Layout._fields)} numbers")
        sizes_in_range = all(0 <= size < 2**31 for size in (*self.mean, *self.largest))
        if not sizes_in_range or self.mean_tokens < 1:
            raise ValueError("sizes must be from 0 to 2**31, and a history has at least one token")

    @property
    def mean_tokens(self) -> float:
        """How many tokens a typical history has."""
        return self.mean[_TOKENS]

    @property
    def most_tokens(self) -> int:
        """How many tokens the longest history has."""
        return self.largest[_TOKENS]

    @classmethod
    def measure(
        cls, encoded: EncodedCohort, cuts: Cuts, training: Bool[np.ndarray, " patients"], *, graphs: bool
    ) -> "HistoryProfile":
        """Builds some histories and measures them.

        `cuts` says where the histories end. Every cut must have a code. `training` says which patients are for
        training, [patients]. The targets are sized on all of their visits.
        """
        window_sizes = [
            layout_sizes(build_histories(encoded, cuts[window], graphs=graphs)) for window in windows(encoded, cuts)
        ]
        sizes = np.concatenate(window_sizes)
        mean = sizes.mean(axis=0)
        largest = sizes.max(axis=0)
        # A next visit is any visit.
        is_training_visit = training[encoded.cohort.visit_patient]
        code_counts = np.diff(encoded.tokens.first)[is_training_visit]
        mean[_TARGETS] = code_counts[code_counts > 0].mean()
        largest[_TARGETS] = code_counts.max()
        return cls(mean.tolist(), largest.tolist())

    def layout(self, tokens: int, *, room: float = 1.0) -> Layout:
        """Shapes a row for typical histories, so that its tokens run out before its other tables do."""
        limits = {}
        for name, mean, largest in zip(Layout._fields, self.mean, self.largest, strict=True):
            typical = tokens * mean / self.mean_tokens
            if name in _EDGE_LISTS:
                # A history's edges grow with the square of its size.
                limits[name] = round_up(max(_EDGE_MARGIN * typical, largest * room**2), EDGE_STEP)
                continue
            limit = max(_MARGIN * typical + _SMALL_STEP, largest * room)
            if name != "targets":
                # Every history, visit, group and class has a token, so none of them can outnumber the tokens.
                limit = min(limit, tokens)
            limits[name] = round_up(limit, _SMALL_STEP)
        limits["tokens"] = tokens
        return Layout(**limits)


def widen(layout: Layout, sizes: Int[np.ndarray, "histories limits"]) -> Layout:
    """Makes room for histories that are too large for a row. Doubling keeps the number of shapes small.

    Examples:
        >>> sizes = np.array([[1, 30, 9, 8, 1, 1, 1, 1, 0]])
        >>> tuple(widen(Layout(8, 8, 8, 8, 8, 8, 8, 8, 8), sizes))
        (8, 32, 16, 8, 8, 8, 8, 8, 8)
    """
    growth = np.maximum(sizes.max(axis=0) / np.array(layout), 1)
    doublings = np.ceil(np.log2(growth)).astype(int)
    limits = [int(limit) * 2 ** int(times) for limit, times in zip(layout, doublings, strict=True)]
    return Layout(*limits)
