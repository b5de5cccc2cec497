"""The rows for the times that a user asks about, built as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int, UInt32
from typing_extensions import override

from mpvaa_jax.recipes.batches import Batches, stack
from mpvaa_jax.recipes.timeline.events import EventTokens, Tokenizer
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.profile import TimelineProfile, event_windows
from mpvaa_jax.recipes.timeline.rows import Packer, RowShape, TimelineBatch, blank_row
from mpvaa_jax.views.cuts import patients_of
from mpvaa_jax.views.visit_tokens import TokenFilter

_EVENTS_AT_ONCE = 80_000
"""Few enough for the arrays to stay in the processor's cache."""
_FEWEST_IN_BULK = 2000
"""Fewer histories would not repay the compiling of another shape."""


@dataclass(frozen=True, eq=False)
class TimelineBatches(Batches):
    """Queries packed into rows. A patient's queries that come one after another share the patient's moments.

    Attributes:
        tokenizer: The cohort's events.
        profile: The sizes of the training patients' records.
        shape: The usual shape of a row. A patient who does not fit it gets a larger one.
        order: The order in which the cuts are taken, [cuts]. None takes them patient by patient.
        batch_size: The most queries in a row, or None for as many as fit.
        devices: If set, this many rows are stacked along a leading axis, and blank rows fill up the last stack.
        keep: If set, it says which events of the stream each cut keeps. Any other number becomes a typical one.
    """

    tokenizer: Tokenizer
    profile: TimelineProfile
    shape: RowShape
    order: Int[np.ndarray, " cuts"] | None = None
    batch_size: int | None = None
    devices: int | None = None
    keep: TokenFilter | None = None

    @override
    def __iter__(self) -> Iterator[TimelineBatch]:
        if self.devices is None:
            return (batch for _, batch in self._packed_rows())
        return self._stacked_rows(self.devices)

    @override
    def snug(self) -> "TimelineBatches":
        if len(self.cuts) == 1:
            return replace(self, shape=self.profile.lone_shape())
        patients = len(np.unique(patients_of(self.encoded.cohort, self.cuts)))
        is_bulk = patients == len(self.cuts) >= _FEWEST_IN_BULK
        return replace(self, shape=self.profile.bulk_shape()) if is_bulk else self

    def _stacked_rows(self, devices: int) -> Iterator[TimelineBatch]:
        """Stacks a row for each device. Only rows of one shape can share a stack."""
        waiting: dict[RowShape, list[TimelineBatch]] = {}
        for shape, batch in self._packed_rows():
            waiting.setdefault(shape, []).append(batch)
            if len(waiting[shape]) == devices:
                yield stack(waiting.pop(shape))
        for shape, last_rows in waiting.items():
            yield stack(last_rows + [blank_row(shape)] * (devices - len(last_rows)))

    def _packed_rows(self) -> Iterator[tuple[RowShape, TimelineBatch]]:
        patient = patients_of(self.encoded.cohort, self.cuts)
        hours = self.tokenizer.hours_at(patient, self.cuts.time).clip(0)
        keep = self.keep
        rows = QueryRows(self.tokenizer.events, self.encoded.patient_hash, self.shape, self.batch_size)
        if keep is not None:
            row = self.tokenizer.row
            rows = replace(
                rows, keep=lambda cut, event: keep(cut, row[event]), typical=self.tokenizer.typical_positions
            )
        return rows.pack(patient, self.tokenizer.stops(self.cuts), hours, self.order)


@dataclass(frozen=True, eq=False)
class QueryRows:
    """Packs queries into rows.

    Attributes:
        events: The patients' events.
        patient_hash: A hash of each patient's id, [patients].
        shape: The usual shape of a row.
        batch_size: The most queries in a row, or None for as many as fit.
        keep: If set, it says which of `events` each query keeps.
        typical: What `build_places` takes.
    """

    events: EventTokens
    patient_hash: UInt32[np.ndarray, " patients"]
    shape: RowShape
    batch_size: int | None = None
    keep: TokenFilter | None = None
    typical: Float[np.ndarray, " keys"] | None = None

    def _stretch_numbers(
        self, patient: Int[np.ndarray, " cuts"], stop: Int[np.ndarray, " cuts"]
    ) -> Int[np.ndarray, " cuts"]:
        """Divides cuts into runs that share a stretch: of one patient, and no more than its row has slots for."""
        place = np.arange(len(patient))
        starts_run = np.diff(patient, prepend=-1) != 0
        if self.keep is not None or starts_run.all():
            return place
        if self.batch_size:
            return np.cumsum(starts_run | (place % self.batch_size == 0)) - 1
        run_first = np.flatnonzero(starts_run)
        run = np.cumsum(starts_run) - 1
        sizes = np.zeros((len(run_first), len(self.shape)), int)
        sizes[:, 0] = self.events.moments_in(
            self.events.first[patient[run_first]], np.maximum.reduceat(stop, run_first)
        )
        slots = self.shape.slots << self.shape.doublings_for(sizes)
        return np.cumsum((place - run_first[run]) % slots[run] == 0) - 1

    def pack(
        self,
        patient: Int[np.ndarray, " cuts"],
        stop: Int[np.ndarray, " cuts"],
        hours: Float[np.ndarray, " cuts"],
        order: Int[np.ndarray, " cuts"] | None = None,
    ) -> Iterator[tuple[RowShape, TimelineBatch]]:
        """Builds the places a window at a time, so that a large cohort's are never all in memory.

        `order` is the order in which the queries are taken, [cuts]. None takes them patient by patient. Yields each
        row's shape, and the row.
        """
        order = np.lexsort((stop, patient)) if order is None else order
        stretch = self._stretch_numbers(patient[order], stop[order])
        first_cut = np.flatnonzero(np.diff(stretch, prepend=-1))
        stretch_patient = patient[order[first_cut]]
        stretch_stop = np.maximum.reduceat(stop[order], first_cut)
        batch_number = first_cut // (self.batch_size or len(order))

        for window in self._windows(stretch_stop - self.events.first[stretch_patient], batch_number):
            cuts = slice(*np.searchsorted(stretch, [window.start, window.stop]))
            index = order[cuts]
            stretches = Stretches.plain(stretch_patient[window], stretch_stop[window])
            queries = Queries(stretch[cuts] - window.start, stop[index], hours[index])
            yield from self._rows_of_window(stretches, queries, index, batch_number[window])

    def _windows(
        self, event_counts: Int[np.ndarray, " stretches"], batch_number: Int[np.ndarray, " stretches"]
    ) -> Iterator[slice]:
        """Divides the stretches into runs that are built at once. No run parts the stretches of one `batch_size`."""
        group = batch_number if self.batch_size else np.arange(len(event_counts))
        for groups in event_windows(np.bincount(group, event_counts).astype(int), _EVENTS_AT_ONCE):
            yield slice(*np.searchsorted(group, [groups[0], groups[-1] + 1]))

    def _rows_of_window(
        self,
        stretches: Stretches,
        queries: Queries,
        index: Int[np.ndarray, " queries"],
        batch_number: Int[np.ndarray, " stretches"],
    ) -> Iterator[tuple[RowShape, TimelineBatch]]:
        """Packs some stretches. Only those with the same `batch_number` share a row."""
        places = build_places(self.events, stretches, queries, keep=self._filter_for(index), typical=self.typical)
        packer = Packer(places, self.patient_hash[stretches.patient], index)
        for together in np.split(np.arange(len(batch_number)), np.flatnonzero(np.diff(batch_number)) + 1):
            for shape, chosen in packer.plan(together, self.shape):
                yield shape, packer.pack(chosen, shape)

    def _filter_for(self, index: Int[np.ndarray, " window"]) -> TokenFilter | None:
        """Adapts `keep`, which numbers all of the cuts, to a window that numbers its own from 0."""
        keep = self.keep
        if keep is None:
            return None
        return lambda cut, row: keep(index[cut], row)
