"""The floors `summaries` and `summaries-gbm`: each history's counts and statistics, in training patients' columns."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.special import ndtr, ndtri

from mpvaa_jax.arrays import offsets, pair_keys, split_pair_keys
from mpvaa_jax.evaluation.floors.event_index import STATISTICS, EventIndex, EventRanges
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.tasks.digests import digest
from mpvaa_jax.tasks.probes.boosting import MOST_COLUMNS
from mpvaa_jax.tasks.probes.search import Vectors, with_short_indices
from mpvaa_jax.tasks.study import Embedder, Study
from mpvaa_jax.views.clock import measure_clock
from mpvaa_jax.views.cuts import Cuts, patients_of
from mpvaa_jax.views.stream import Stream

_KNOT_LEVELS = ndtr(np.linspace(-4, 4, 65))
"""The quantiles between which normal scores are interpolated."""

_MOST_KEYS = 50_000
_MOST_ITEMS = 1024
_CUTS_AT_ONCE = 1024
_WIDEST_DENSE = 1024
"""Summaries that are no wider than this are quicker to fit as a dense array."""
_RECENCY = ("events", "recent events", "time since the last event", "time since the first event")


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
        """Picks the keys of the eligible events that the most training patients have. Other events get no column."""
        counted = eligible & training[stream.patient]
        pairs = np.sort(pair_keys(stream.patient[counted], stream.key[counted]))
        _, key_of_pair = split_pair_keys(pairs[np.diff(pairs, prepend=-1) != 0])
        patients = np.bincount(key_of_pair, minlength=len(stream.keys))
        key = np.argsort(-patients, kind="stable")[: min(most, np.count_nonzero(patients))]
        column_of_key = np.full(len(stream.keys), -1, np.int32)
        column_of_key[key] = np.arange(len(key))
        return cls(key, patients[key], np.where(eligible, column_of_key[stream.key], -1))

    def index(self, stream: Stream, owner: Int[np.ndarray, " events"], owners: int) -> EventIndex:
        """Sorts the events that have a column."""
        return EventIndex(owner, self.of_event, stream.value, (owners, len(self)))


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


class Summariser:
    """Summarises histories, in columns that training patients decide.

    A summary has the count of each key and the `STATISTICS` of each item, first for the whole history and then for
    its recent window. It ends with how many events both hold, and the time since the last and the first of them.

    Attributes:
        stream: The cohort's events.
        clock: Its scale of time.
        keys: The keys that are counted.
        items: The keys whose numbers are described.
        normal_scores: Scores the items' numbers.
    """

    def __init__(self, study: Study) -> None:
        self._cohort = study.cohort
        self.stream = stream = study.encoded.stream
        self.clock = measure_clock(study.encoded, study.training)
        self.keys = Columns.commonest(stream, study.training, np.ones(len(stream), bool), _MOST_KEYS)
        self.items = Columns.commonest(stream, study.training, np.isfinite(stream.value), _MOST_ITEMS)
        self.normal_scores = NormalScores(stream, study.training, self.items)
        self._key_index = self.keys.index(stream, stream.patient, stream.patients)
        self._item_index = self.items.index(stream, stream.patient, stream.patients)

        # The last entry is for histories that have no visit, all of whose events count as recent.
        self._first_of_visit = np.append(study.first_event_of_visit, 0)

        statistic_patients = np.repeat(self.items.patients, len(STATISTICS))
        self._patients = self._by_column(self.keys.patients, statistic_patients, stream.patients)
        statistic_item = np.repeat(np.arange(len(self.items), dtype=np.int16), len(STATISTICS))
        is_flag = np.tile(np.array(STATISTICS) == "measured", len(self.items))
        self._item = self._by_column(-1, np.where(is_flag, -1, statistic_item), -1).astype(np.int16)
        self._is_count = self._by_column(1, 0, 0) == 1

    @classmethod
    def of(cls, study: Study) -> "Summariser":
        """Gives a study's summariser, which is made only once."""
        return study.once("summariser", lambda: cls(study))

    def _by_column(
        self, counts: np.ndarray | int, statistics: np.ndarray | int, recency: int
    ) -> Int[np.ndarray, " width"]:
        """Lays out something about each kind of column in the order of a summary."""
        of_counts = np.broadcast_to(counts, len(self.keys))
        of_statistics = np.broadcast_to(statistics, len(self.items) * len(STATISTICS))
        return np.concatenate([of_counts, of_statistics, of_counts, of_statistics, np.full(len(_RECENCY), recency)])

    def commonest_columns(self, most: int) -> Int[np.ndarray, " columns"]:
        """Picks the columns whose keys the most training patients have."""
        return np.sort(np.argsort(-self._patients, kind="stable")[:most])

    def raw(self, cuts: Cuts) -> sparse.csr_array:
        """Summarises known patients' histories in the records' own units. A missing statistic is not stored."""
        starts = range(0, max(1, len(cuts)), _CUTS_AT_ONCE)
        chunks = [self._raw_chunk(cuts[first : first + _CUTS_AT_ONCE]) for first in starts]
        return sparse.vstack(chunks, format="csr")

    def _raw_chunk(self, cuts: Cuts) -> sparse.csr_array:
        patient = patients_of(self._cohort, cuts)
        whole = EventRanges(patient, self.stream.first[patient], self.stream.stops(patient, cuts.time, cuts.visit))
        recent = whole._replace(start=np.clip(self._recent_start(patient, cuts), whole.start, whole.stop))
        blocks = []
        for stretches in (whole, recent):
            blocks += [self._key_index.counts(stretches), self._item_index.statistics(stretches)]
        blocks.append(sparse.csr_array(self._recency(cuts, whole, recent)))
        return with_short_indices(sparse.hstack(blocks, format="csr"))

    def _recent_start(self, patient: Int[np.ndarray, " cuts"], cuts: Cuts) -> Int[np.ndarray, " cuts"]:
        """The recent window is as long as the clock's shortest horizon. Without one, it is the latest visit."""
        if not self.clock.horizon_hours:
            return self._first_of_visit[cuts.visit]
        return self.stream.stops(patient, cuts.time - self.clock.horizon_hours[0] * HOUR, cuts.visit)

    def _recency(self, cuts: Cuts, whole: EventRanges, recent: EventRanges) -> Float[np.ndarray, "cuts recency"]:
        """Gives log(1 + x) of each of `_RECENCY`, with time in moments. Without dates, no time passes."""
        recency = np.zeros((len(cuts), len(_RECENCY)), np.float32)
        recency[:, 0] = whole.stop - whole.start
        recency[:, 1] = recent.stop - recent.start
        if self._cohort.dated:
            has_event = whole.stop > whole.start
            last_and_first = np.column_stack([whole.stop - 1, whole.start])[has_event]
            seconds = cuts.time[has_event, None] - self.stream.time[last_and_first]
            recency[has_event, 2:] = seconds / (self.clock.resolution_hours * HOUR)
        return np.log1p(recency)

    def for_linear(self, raw: sparse.csr_array) -> Vectors:
        """Turns counts into log(1 + count) and numbers into normal scores, with 0 for what is missing."""
        values = self.normal_scores(self._item[raw.indices], raw.data)
        np.log1p(values, out=values, where=self._is_count[raw.indices])
        scaled = sparse.csr_array((values, raw.indices, raw.indptr), raw.shape)
        return scaled.toarray() if raw.shape[1] <= _WIDEST_DENSE else scaled

    def for_boosting(self, raw: sparse.csr_array) -> Float[np.ndarray, "cuts columns"]:
        """Picks the commonest columns as they are, with NaN for what is missing."""
        columns = self.commonest_columns(MOST_COLUMNS)
        unstored = np.where(self._item[columns] >= 0, np.nan, 0).astype(np.float32)
        vectors = np.tile(unstored, (raw.shape[0], 1))
        stored = raw[:, columns].tocoo()
        vectors[stored.row, stored.col] = stored.data
        return vectors


def raw_summaries(study: Study, cuts: Cuts) -> sparse.csr_array:
    """Summarises some histories once for all the floors that ask about them."""
    key = digest(patients_of(study.cohort, cuts), cuts.visit, cuts.time)
    return study.once(("summaries", key), lambda: Summariser.of(study).raw(cuts))


def summaries(study: Study) -> Embedder:
    """Offers the summaries to a linear probe."""
    return lambda cuts: Summariser.of(study).for_linear(raw_summaries(study, cuts))


def summaries_for_boosting(study: Study) -> Embedder:
    """Offers the summaries to gradient boosting."""
    return lambda cuts: Summariser.of(study).for_boosting(raw_summaries(study, cuts))
