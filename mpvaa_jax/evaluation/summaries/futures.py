"""Samples times in patients' records, and says what followed each: the futures that the model trains on."""

import abc

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse
from typing_extensions import override

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.batching.cuts import Cuts, patients_of
from mpvaa_jax.evaluation.summaries.columns import Columns
from mpvaa_jax.evaluation.summaries.histories import Summariser
from mpvaa_jax.evaluation.summaries.ledger import STATISTICS, Stretches
from mpvaa_jax.records.tables.dates import HOUR

_MOST_TARGETS = 4096
_MOST_TIMES_A_PATIENT = 16


class Future(abc.ABC):
    """One stretch of future: which of the commonest keys occur in it, and at what values.

    Attributes:
        kinds: The kind of each target, such as "diagnosis", "lab" or "lab value", [targets].
    """

    def __init__(self, study: Study, owner: Int[np.ndarray, " events"], owners: int) -> None:
        self._cohort = study.cohort
        self._summariser = summariser = Summariser.of(study)
        self._stream = stream = summariser.stream
        column = summariser.keys.of_event
        targets = Columns(
            summariser.keys.key[:_MOST_TARGETS],
            summariser.keys.patients[:_MOST_TARGETS],
            np.where(column < _MOST_TARGETS, column, -1),
        )
        self._key_ledger = targets.ledger(stream, owner, owners)
        self._item_ledger = summariser.items.ledger(stream, owner, owners)
        self._items = np.flatnonzero(np.isin(summariser.items.key, targets.key))
        kinds = [stream.keys[key].partition("/")[0] for key in targets.key]
        value_kinds = [stream.keys[key].partition("/")[0] + " value" for key in summariser.items.key[self._items]]
        self.kinds = np.array(kinds + value_kinds)

    @abc.abstractmethod
    def sample(self, patients: Bool[np.ndarray, " patients"], most: int, rng: np.random.Generator) -> Cuts:
        """Draws times whose future is in the record. Any other is censored, and is never drawn.

        Returns the cuts, in the order of their patients. There may be none.
        """

    @abc.abstractmethod
    def _stretches(self, cuts: Cuts) -> Stretches:
        """Finds the events of each cut's future."""

    def targets(self, cuts: Cuts) -> sparse.csr_array:
        """Says what followed some times."""
        stretches = self._stretches(cuts)
        occurs = self._key_ledger.counts(stretches).sign()
        means = self._item_ledger.statistics(stretches)[:, STATISTICS.index("mean") :: len(STATISTICS)]
        means.data = self._summariser.normal_scores(means.indices, means.data)
        return sparse.hstack([occurs, means[:, self._items]], format="csr")


class Horizon(Future):
    """The hours that follow a time."""

    def __init__(self, study: Study, hours: float) -> None:
        stream = study.timeline.stream
        super().__init__(study, stream.patient, stream.patients)
        self._seconds = hours * HOUR

    @override
    def sample(self, patients: Bool[np.ndarray, " patients"], most: int, rng: np.random.Generator) -> Cuts:
        """Each patient is as likely as any other. Half of the times are those of events, and half lie between."""
        stream = self._stream
        candidates = np.flatnonzero(patients & (np.diff(stream.first) > 0))
        earliest = stream.time[stream.first[candidates]]
        latest = stream.time[stream.first[candidates + 1] - 1] - self._seconds
        long_enough = np.flatnonzero(latest >= earliest)
        drawn = np.sort(rng.permutation(np.repeat(long_enough, _MOST_TIMES_A_PATIENT))[:most])
        patient = candidates[drawn]
        time = rng.uniform(earliest[drawn], latest[drawn])
        last_event = np.searchsorted(stream.time_keys, time_keys(patient, time), side="right") - 1
        time[::2] = stream.time[last_event[::2]]
        return self._cuts_at(patient, time)

    def _cuts_at(self, patient: np.ndarray, time: np.ndarray) -> Cuts:
        """Gives each time the patient's last visit that had started by then."""
        visit_patient = self._cohort.visit_patient
        starts = time_keys(visit_patient, self._cohort.visits.start.to_numpy())
        visit = np.searchsorted(starts, time_keys(patient, time), side="right") - 1
        return Cuts(np.where(np.append(visit_patient, -1)[visit] == patient, visit, -1), time, patient)

    @override
    def _stretches(self, cuts: Cuts) -> Stretches:
        patient = patients_of(self._cohort, cuts)
        ends = time_keys(patient, cuts.time + self._seconds)
        stop = np.searchsorted(self._stream.time_keys, ends, side="right")
        return Stretches(patient, self._stream.stops(patient, cuts.time, cuts.visit), stop)


class NextVisit(Future):
    """The visit that follows a discharge."""

    def __init__(self, study: Study) -> None:
        super().__init__(study, study.timeline.stream.visit, len(study.cohort.visits))

    @override
    def sample(self, patients: Bool[np.ndarray, " patients"], most: int, rng: np.random.Generator) -> Cuts:
        """The times are the ends of visits, where the patient's next one had not begun, and is not after a death."""
        patient = self._cohort.visit_patient
        start = self._cohort.visits.start.to_numpy()
        end = self._cohort.visits.end.to_numpy()
        is_followed = (patient[1:] == patient[:-1]) & (start[1:] >= end[:-1]) & ~self._cohort.after_death[1:]
        visit = np.sort(rng.permutation(np.flatnonzero(is_followed & patients[patient[:-1]]))[:most])
        return Cuts(visit, end[visit])

    @override
    def _stretches(self, cuts: Cuts) -> Stretches:
        patient = patients_of(self._cohort, cuts)
        start = self._stream.stops(patient, cuts.time, cuts.visit)
        return Stretches(cuts.visit + 1, start, self._stream.first[patient + 1])


def futures_of(study: Study) -> list[Future]:
    """Lists the futures of a cohort's clock.

    Returns each horizon, and then the next visit if patients return. There may be none.
    """
    clock = Summariser.of(study).clock
    futures: list[Future] = [Horizon(study, hours) for hours in clock.horizon_hours]
    if clock.next_visit:
        futures.append(NextVisit(study))
    return futures
