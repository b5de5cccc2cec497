"""What every recipe's batches have in common."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.views.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Batches(abc.ABC):
    """A cohort's histories as packed batches, which are built as they are needed. Get one from `Model.batches`.

    It can be iterated any number of times, and each pass has the same order.

    Attributes:
        timeline: The cohort, in the model's vocabulary.
        cuts: Where the histories end.
        ids: A name for each history. `ids[batch.index[batch.mask]]` says who fills a batch's slots.
    """

    timeline: Timeline
    cuts: Cuts
    ids: pd.Index

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Builds and yields the batches, which are of the recipe's own type."""

    def __len__(self) -> int:
        """Counts the batches. The first call builds them all, so it costs as much as a pass."""
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        return sum(1 for _ in self)
