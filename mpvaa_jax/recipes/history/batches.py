"""A cohort's histories as packed batches, built as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from typing_extensions import override

from mpvaa_jax.recipes.batches import Batches, stack
from mpvaa_jax.recipes.history.histories import build_histories
from mpvaa_jax.recipes.history.layouts import widen, windows
from mpvaa_jax.recipes.history.packing import Layout, blank, first_fit, layout_sizes, pack
from mpvaa_jax.views.batch import Batch
from mpvaa_jax.views.visit_tokens import TokenFilter

_Row = tuple[Layout, np.ndarray]
"""A row's shape, and the numbers of the histories in it."""


@dataclass(frozen=True, eq=False)
class HistoryBatches(Batches):
    """Histories packed end to end into rows.

    Attributes:
        layout: The usual shape of a row. A history that does not fit it gets a larger one.
        graphs: Whether to build each history's own graphs.
        order: The order in which the cuts are taken, [cuts].
        batch_size: The most histories in a row, or None for as many as fit.
        devices: If set, this many rows are stacked along a leading axis, and blank rows fill up the last stack.
        keep: If set, it says which tokens the histories keep.
    """

    layout: Layout
    graphs: bool
    order: Int[np.ndarray, " cuts"]
    batch_size: int | None = None
    devices: int | None = None
    keep: TokenFilter | None = None

    @override
    def __iter__(self) -> Iterator[Batch]:
        if self.devices is None:
            return (batch for _, batch in self._packed_rows())
        return self._stacked_rows(self.devices)

    def _packed_rows(self) -> Iterator[tuple[Layout, Batch]]:
        """Builds the histories a window at a time, so that a large cohort's are never all in memory."""
        for window in windows(self.encoded, self.cuts[self.order], self.batch_size or 1):
            index = self.order[window]
            keep = self._filter_for(index)
            histories = build_histories(self.encoded, self.cuts[index], graphs=self.graphs, keep=keep)
            for layout, chosen in self._plan_rows(layout_sizes(histories)):
                yield layout, pack(histories, chosen, index[chosen], layout)

    def _stacked_rows(self, devices: int) -> Iterator[Batch]:
        """Stacks a row for each device. Only rows of one shape can share a stack."""
        waiting: dict[Layout, list[Batch]] = {}
        for layout, batch in self._packed_rows():
            waiting.setdefault(layout, []).append(batch)
            if len(waiting[layout]) == devices:
                yield stack(waiting.pop(layout))
        for layout, last_rows in waiting.items():
            blank_rows = [blank(layout)] * (devices - len(last_rows))
            yield stack(last_rows + blank_rows)

    def _filter_for(self, index: Int[np.ndarray, " window"]) -> TokenFilter | None:
        """Adapts `keep`, which numbers all of the cuts, to a window that numbers its own from 0."""
        keep = self.keep
        if keep is None:
            return None
        return lambda cut, row: keep(index[cut], row)

    def _plan_rows(self, sizes: Int[np.ndarray, "histories limits"]) -> Iterator[_Row]:
        """Lays a window's histories in rows, `batch_size` of them at a time."""
        step = self.batch_size or len(sizes)
        for first in range(0, len(sizes), step):
            members = np.arange(first, min(first + step, len(sizes)))
            fits = (sizes[members] <= np.array(self.layout)).all(axis=1)
            # A history far beyond any that the model trained on needs a shape of its own.
            for alike in (members[fits], members[~fits]):
                if len(alike) == 0:
                    continue
                layout = widen(self.layout, sizes[alike])
                for places in first_fit(sizes[alike], layout):
                    yield layout, alike[places]
