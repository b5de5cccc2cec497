"""The `forecast` floor: ridge regression from a history's summaries to what followed, with no network and no label."""

import abc
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy import sparse
from typing_extensions import override

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.evaluation.floors.event_index import STATISTICS, EventRanges
from mpvaa_jax.evaluation.floors.summaries import Columns, Summariser, raw_summaries
from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.tasks.probes.components import principal_directions
from mpvaa_jax.tasks.probes.search import Vectors
from mpvaa_jax.tasks.study import Embedder, Study
from mpvaa_jax.views.cuts import Cuts, patients_of
from mpvaa_jax.views.events import DEATH
from mpvaa_jax.views.follow_up import FollowUp, recorded_spans

_MOST_TARGETS = 4096
_MOST_TIMES_A_PATIENT = 16

_PENALTIES = (1e5, 3e4, 1e4, 3e3, 1e3, 3e2, 1e2, 3e1, 1e1, 1.0)
_MOST_INPUTS = 4096
_MOST_TRAINING_TIMES = 40_000
_MOST_VALIDATION_TIMES = 8000
_TIMES_AT_ONCE = 2048
_WIDEST = 1024
"""More forecasts than this are projected at random, which keeps the distances between histories."""
_FAINTEST_VARIANCE = 1e-9
"""Forecasts that vary less than this are rounding noise, and are not scaled up."""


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
        self._key_index = targets.index(stream, owner, owners)
        self._item_index = summariser.items.index(stream, owner, owners)
        self._items = np.flatnonzero(np.isin(summariser.items.key, targets.key))
        kinds = [stream.keys[key].partition("/")[0] for key in targets.key]
        value_kinds = [stream.keys[key].partition("/")[0] + " value" for key in summariser.items.key[self._items]]
        self.kinds = np.array(kinds + value_kinds)

    @abc.abstractmethod
    def sample(self, patients: Bool[np.ndarray, " patients"], most: int, rng: np.random.Generator) -> Cuts:
        """Draws times whose future is in the record, in the order of their patients. There may be none."""

    @abc.abstractmethod
    def _stretches(self, cuts: Cuts) -> EventRanges:
        """Finds the events of each cut's future."""

    def targets(self, cuts: Cuts) -> sparse.csr_array:
        """Says what followed some times."""
        stretches = self._stretches(cuts)
        occurs = self._key_index.counts(stretches).sign()
        means = self._item_index.statistics(stretches)[:, STATISTICS.index("mean") :: len(STATISTICS)]
        means.data = self._summariser.normal_scores(means.indices, means.data)
        return sparse.hstack([occurs, means[:, self._items]], format="csr")


class Horizon(Future):
    """The hours that follow a time. They count if the patient was followed for all of them, or until death."""

    def __init__(self, study: Study, hours: float) -> None:
        stream = study.encoded.stream
        super().__init__(study, stream.patient, stream.patients)
        self.kinds = np.append(self.kinds, DEATH)
        self._seconds = hours * HOUR
        spans = recorded_spans(np.arange(stream.patients), study.encoded)
        self._follow_up = FollowUp.of([spans], self._summariser.clock.follow_up)

    @override
    def sample(self, patients: Bool[np.ndarray, " patients"], most: int, rng: np.random.Generator) -> Cuts:
        """Each span of follow-up is as likely as any other. Half of the times are those of events, where it has any."""
        stream = self._stream
        spans = self._follow_up
        latest = np.where(spans.dies, spans.end, spans.end - self._seconds)
        long_enough = np.flatnonzero(patients[spans.patient] & (latest >= spans.start))
        drawn = np.sort(rng.permutation(np.repeat(long_enough, _MOST_TIMES_A_PATIENT))[:most])
        patient = spans.patient[drawn]
        time = rng.uniform(spans.start[drawn], latest[drawn])
        last_event = np.searchsorted(stream.time_keys, time_keys(patient, time), side="right") - 1
        time[::2] = np.maximum(stream.time[last_event], spans.start[drawn])[::2]
        return self._cuts_at(patient, time)

    @override
    def targets(self, cuts: Cuts) -> sparse.csr_array:
        """The last is death."""
        followed, dies = self._follow_up.after(patients_of(self._cohort, cuts), cuts.time)
        died = (dies & (followed <= self._seconds)).astype(np.float32)
        return sparse.hstack([super().targets(cuts), sparse.csr_array(died[:, None])], format="csr")

    def _cuts_at(self, patient: np.ndarray, time: np.ndarray) -> Cuts:
        """Gives each time the patient's last visit that had started by then."""
        visit_patient = self._cohort.visit_patient
        starts = time_keys(visit_patient, self._cohort.visits.start.to_numpy())
        visit = np.searchsorted(starts, time_keys(patient, time), side="right") - 1
        return Cuts(np.where(np.append(visit_patient, -1)[visit] == patient, visit, -1), time, patient)

    @override
    def _stretches(self, cuts: Cuts) -> EventRanges:
        patient = patients_of(self._cohort, cuts)
        ends = time_keys(patient, cuts.time + self._seconds)
        stop = np.searchsorted(self._stream.time_keys, ends, side="right")
        return EventRanges(patient, self._stream.stops(patient, cuts.time, cuts.visit), stop)


class NextVisit(Future):
    """The visit that follows a discharge."""

    def __init__(self, study: Study) -> None:
        super().__init__(study, study.encoded.stream.visit, len(study.cohort.visits))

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
    def _stretches(self, cuts: Cuts) -> EventRanges:
        patient = patients_of(self._cohort, cuts)
        start = self._stream.stops(patient, cuts.time, cuts.visit)
        return EventRanges(cuts.visit + 1, start, self._stream.first[patient + 1])


def futures_of(study: Study) -> list[Future]:
    """Lists each horizon of a cohort's clock, and then the next visit if patients return."""
    clock = Summariser.of(study).clock
    futures: list[Future] = [Horizon(study, hours) for hours in clock.horizon_hours]
    if clock.next_visit:
        futures.append(NextVisit(study))
    return futures


def ridge_weights(
    inputs: Vectors, targets: sparse.csr_array, validation_inputs: Vectors, validation_targets: sparse.csr_array
) -> Float[np.ndarray, "inputs targets"]:
    """Fits ridge regression with the penalty that validation prefers. The bias is left to the probe."""
    mean = inputs.mean(axis=0, dtype=float).astype(np.float32)
    target_mean = targets.mean(axis=0).astype(np.float32)
    basis, energy = principal_directions(inputs)
    products = targets.T @ inputs
    products = products.toarray() if sparse.issparse(products) else products
    along_directions = basis.T @ (products.T - inputs.shape[0] * np.outer(mean, target_mean))

    # The squared error is quadratic in each direction's shrinkage, so no penalty needs predictions of its own.
    components = validation_inputs @ basis - mean @ basis
    covariances = (validation_targets.T @ components).T - np.outer(components.sum(axis=0), target_mean)
    linear = (covariances * along_directions).sum(axis=1, dtype=float)
    quadratic = (components.T @ components).astype(float) * (along_directions @ along_directions.T)
    shrinkages = [1 / (energy + penalty) for penalty in _PENALTIES]
    best = min(shrinkages, key=lambda shrinkage: shrinkage @ quadratic @ shrinkage - 2 * linear @ shrinkage)
    return basis @ (best[:, None] * along_directions)


def _balanced(
    weights: Float[np.ndarray, "inputs targets"], inputs: Vectors, kinds: Shaped[np.ndarray, " targets"]
) -> Float[np.ndarray, "inputs targets"]:
    """Scales each kind's forecasts to a mean variance of 1. Age, which is easy, would otherwise drown the diagnoses."""
    stride = -(-inputs.shape[0] // _MOST_VALIDATION_TIMES)
    variance = (inputs[::stride] @ weights).var(axis=0, dtype=float)
    _, kind = np.unique(kinds, return_inverse=True)
    kind_variance = np.bincount(kind, variance) / np.bincount(kind)
    factor = np.where(kind_variance > _FAINTEST_VARIANCE, kind_variance, 1) ** -0.5
    return (weights * factor[kind]).astype(np.float32)


def _fit_futures(study: Study, columns: Int[np.ndarray, " inputs"]) -> Iterator[np.ndarray]:
    """Gives the weights of each future that some training patient's record holds, each [inputs, targets]."""
    summariser = Summariser.of(study)
    rng = np.random.default_rng(study.config.split.seed)

    def inputs_at(cuts: Cuts) -> Vectors:
        starts = range(0, max(1, len(cuts)), _TIMES_AT_ONCE)
        blocks = [summariser.for_linear(summariser.raw(cuts[at : at + _TIMES_AT_ONCE]))[:, columns] for at in starts]
        return sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)

    for future in futures_of(study):
        training = future.sample(study.training, _MOST_TRAINING_TIMES, rng)
        validation = future.sample(study.parts == "validation", _MOST_VALIDATION_TIMES, rng)
        if len(training):
            inputs = inputs_at(training)
            weights = ridge_weights(inputs, future.targets(training), inputs_at(validation), future.targets(validation))
            yield _balanced(weights, inputs, future.kinds)


def forecast(study: Study) -> Embedder:
    """Fits a ridge to each future, at times drawn from training patients' records. With no future, it gives zeros."""
    summariser = Summariser.of(study)
    columns = summariser.commonest_columns(_MOST_INPUTS)
    weights = np.hstack(list(_fit_futures(study, columns)) or [np.zeros((len(columns), 1), np.float32)])
    if weights.shape[1] > _WIDEST:
        rng = np.random.default_rng(study.config.split.seed)
        weights = weights @ rng.standard_normal((weights.shape[1], _WIDEST), np.float32)
    return lambda cuts: summariser.for_linear(raw_summaries(study, cuts))[:, columns] @ weights
