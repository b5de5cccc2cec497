"""A cohort's histories as packed batches, built as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from mpvaa_jax.batching.batches import Batches
from mpvaa_jax.batching.histories import TokenFilter, build_histories
from mpvaa_jax.batching.layouts import widen, windows
from mpvaa_jax.batching.packing import Batch, Layout, blank, first_fit, needs, pack, stack


@dataclass(frozen=True, eq=False)
class HistoryBatches(Batches):
    """Histories packed end to end into rows."""

    layout: Layout
    graphs: bool
    order: Int[np.ndarray, " cuts"]
    batch_size: int | None = None
    devices: int | None = None
    keep: TokenFilter | None = None

    def __iter__(self) -> Iterator[Batch]:
        waiting: dict[Layout, list[Batch]] = {}
        for window in windows(self.timeline, self.cuts[self.order], self.batch_size or 1):
            index = self.order[window]
            histories = build_histories(self.timeline, self.cuts[index], graphs=self.graphs, keep=self._keep(index))
            for layout, chosen in self._rows(needs(histories)):
                batch = pack(histories, chosen, index[chosen], layout)
                if self.devices is None:
                    yield batch
                    continue
                waiting.setdefault(layout, []).append(batch)
                if len(waiting[layout]) == self.devices:
                    yield stack(waiting.pop(layout))
        for layout, rest in waiting.items():
            yield stack(rest + [blank(layout)] * ((self.devices or 0) - len(rest)))

    def _keep(self, index: Int[np.ndarray, " window"]) -> TokenFilter | None:
        keep = self.keep
        return None if keep is None else lambda cut, row: keep(index[cut], row)

    def _rows(self, sizes: Int[np.ndarray, "histories limits"]) -> Iterator[tuple[Layout, np.ndarray]]:
        step = self.batch_size or len(sizes)
        for first in range(0, len(sizes), step):
            members = np.arange(first, min(first + step, len(sizes)))
            fits = (sizes[members] <= np.array(self.layout)).all(axis=1)
            # A history far beyond any that the model trained on needs a shape of its own.
            for group in (members[fits], members[~fits]):
                if len(group):
                    layout = widen(self.layout, sizes[group])
                    yield from ((layout, group[row]) for row in first_fit(sizes[group], layout))
