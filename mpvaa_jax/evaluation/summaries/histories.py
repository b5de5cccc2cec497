"""Summaries of histories, and the floors `summaries` and `summaries-gbm`, which differ in how they read them."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mpvaa_jax.baselines.study import Embedder, Study, Vectors
from mpvaa_jax.batching.cuts import Cuts, patients_of
from mpvaa_jax.evaluation.digests import digest
from mpvaa_jax.evaluation.probes.boosting import MOST_COLUMNS
from mpvaa_jax.evaluation.probes.scaling import with_short_indices
from mpvaa_jax.evaluation.summaries.columns import Columns, NormalScores
from mpvaa_jax.evaluation.summaries.ledger import STATISTICS, Stretches
from mpvaa_jax.records.tables.dates import HOUR
from mpvaa_jax.views.clock import measure_clock

_MOST_KEYS = 50_000
_MOST_ITEMS = 1024
_CUTS_AT_ONCE = 1024
_WIDEST_DENSE = 1024
"""Summaries that are no wider than this are quicker to fit as a dense array."""
_RECENCY = ("events", "recent events", "time since the last event", "time since the first event")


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
        self.stream = stream = study.timeline.stream
        self.clock = measure_clock(study.timeline, study.training)
        self.keys = Columns.commonest(stream, study.training, np.ones(len(stream), bool), _MOST_KEYS)
        self.items = Columns.commonest(stream, study.training, np.isfinite(stream.value), _MOST_ITEMS)
        self.normal_scores = NormalScores(stream, study.training, self.items)
        self._key_ledger = self.keys.ledger(stream, stream.patient, stream.patients)
        self._item_ledger = self.items.ledger(stream, stream.patient, stream.patients)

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
        """Summarises some histories.

        `cuts` says where they end. Each must be of a known patient, and may be empty. Returns the summaries in the
        records' own units, [cuts, width]. A statistic that is missing is not stored.
        """
        starts = range(0, max(1, len(cuts)), _CUTS_AT_ONCE)
        chunks = [self._raw_chunk(cuts[first : first + _CUTS_AT_ONCE]) for first in starts]
        return sparse.vstack(chunks, format="csr")

    def _raw_chunk(self, cuts: Cuts) -> sparse.csr_array:
        patient = patients_of(self._cohort, cuts)
        whole = Stretches(patient, self.stream.first[patient], self.stream.stops(patient, cuts.time, cuts.visit))
        recent = whole._replace(start=np.clip(self._recent_start(patient, cuts), whole.start, whole.stop))
        blocks = []
        for stretches in (whole, recent):
            blocks += [self._key_ledger.counts(stretches), self._item_ledger.statistics(stretches)]
        blocks.append(sparse.csr_array(self._recency(cuts, whole, recent)))
        return with_short_indices(sparse.hstack(blocks, format="csr"))

    def _recent_start(self, patient: Int[np.ndarray, " cuts"], cuts: Cuts) -> Int[np.ndarray, " cuts"]:
        """The recent window is as long as the clock's shortest horizon. Without one, it is the latest visit."""
        if not self.clock.horizon_hours:
            return self._first_of_visit[cuts.visit]
        return self.stream.stops(patient, cuts.time - self.clock.horizon_hours[0] * HOUR, cuts.visit)

    def _recency(self, cuts: Cuts, whole: Stretches, recent: Stretches) -> Float[np.ndarray, "cuts recency"]:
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
        """Puts summaries on scales that suit a linear model.

        Returns the same columns, dense if they are few, with log(1 + count) and normal scores. What is missing is 0.
        """
        values = self.normal_scores(self._item[raw.indices], raw.data)
        np.log1p(values, out=values, where=self._is_count[raw.indices])
        scaled = sparse.csr_array((values, raw.indices, raw.indptr), raw.shape)
        return scaled.toarray() if raw.shape[1] <= _WIDEST_DENSE else scaled

    def for_boosting(self, raw: sparse.csr_array) -> Float[np.ndarray, "cuts columns"]:
        """Picks the columns that boosting reads.

        Returns the commonest counts and raw statistics, and the recency, [cuts, columns]. What is missing is NaN.
        """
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
