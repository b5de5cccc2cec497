"""What every recipe's batches have in common."""

import abc
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort


@dataclass(frozen=True, eq=False)
class Batches(abc.ABC):
    """A cohort's histories as packed batches, which are built as they are needed. Get one from `Model.batches`.

    It can be iterated any number of times, and each pass has the same order.

    Attributes:
        encoded: The cohort, in the model's vocabulary.
        cuts: Where the histories end.
        ids: A name for each history. `ids[batch.index[batch.mask]]` says who fills a batch's slots.
    """

    encoded: EncodedCohort
    cuts: Cuts
    ids: pd.Index

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Builds and yields the batches, which are of the recipe's own type."""

    def snug(self) -> "Batches":
        """Gives the same histories in the shape that embeds them the quickest, which may have to be compiled."""
        return self

    def __len__(self) -> int:
        """Counts the batches. The first call builds them all, so it costs as much as a pass."""
        return self._length

    @functools.cached_property
    def _length(self) -> int:
        return sum(1 for _ in self)


def fill_rows(sizes: Int[np.ndarray, "histories limits"], limits: tuple[int, ...]) -> list[Int[np.ndarray, " _chosen"]]:
    """Fills one row after another, with each history in turn that still has room under every limit."""
    waiting = np.arange(len(sizes))
    by_limit = np.ascontiguousarray(sizes.T)
    rows = []
    while len(waiting):
        is_taken = _fill_row(by_limit.take(waiting, axis=1), limits)
        if not is_taken.any():
            raise ValueError(f"A history of the sizes {sizes[waiting[0]].tolist()} fits no row of {tuple(limits)}.")
        rows.append(waiting[is_taken])
        waiting = waiting[~is_taken]
    return rows


def _fill_row(sizes: Int[np.ndarray, "limits waiting"], limits: tuple[int, ...]) -> Bool[np.ndarray, " waiting"]:
    """Takes each history in turn if there is still room for it. It takes a whole run of them at a time."""
    room = np.array(limits)[:, None]
    is_taken = np.zeros(sizes.shape[1], bool)
    while len(fitting := np.flatnonzero((sizes <= room).all(axis=0) & ~is_taken)):
        run = fitting[(np.cumsum(sizes.take(fitting, axis=1), axis=1) <= room).all(axis=0)]
        is_taken[run] = True
        room = room - sizes[:, run].sum(axis=1, keepdims=True)
    return is_taken


def stack(batches: Sequence[Any]) -> Any:
    """Stacks batches of one layout along a new first axis, field by field. A single batch is not copied."""
    first = batches[0]
    if isinstance(first, tuple):
        fields = [stack(same_field) for same_field in zip(*batches, strict=True)]
        return type(first)(*fields)
    if len(batches) == 1:
        return first[None]
    return np.stack(batches)
