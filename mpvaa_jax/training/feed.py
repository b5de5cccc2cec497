"""Which histories each step trains on, and how they are laid on the devices."""

import collections
import concurrent.futures
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import round_up
from mpvaa_jax.config import Config
from mpvaa_jax.views import Batch
from mpvaa_jax.views.cuts import Cuts, at_patients, at_visits, has_code, next_visits
from mpvaa_jax.views.histories import TABLES, build_histories
from mpvaa_jax.views.layouts import TOKEN_STEP, Profile, widen, windows
from mpvaa_jax.views.packing import Layout, first_fit, needs, pack, stack
from mpvaa_jax.views.timeline import Timeline

T = TypeVar("T")
_SMALLEST_TAIL = 256
_HIDING = 0.25
"""A step hides a code of n training patients with a chance of 0.25 / (0.25 + n)."""
_HIDING_STREAM = 1
"""Keeps those draws apart from the order of an epoch, which has the same seed."""


class Round(NamedTuple):
    """What this host's devices work on at once."""

    batch: Batch
    """With leading axes [devices, rows]."""
    numbers: Int[np.ndarray, "devices rows"]
    """Each row's number within its step, from which its dropout is drawn."""


class Work(NamedTuple):
    """One step. Gradients add up over its rounds."""

    rounds: list[Round]
    totals: Float[np.ndarray, " 3"]
    """Over all hosts: tokens, histories with a next visit, and rows."""


class Sampler:
    """The cuts of each step, as a pure function of the seed and the step."""

    def __init__(self, timeline: Timeline, patients: Bool[np.ndarray, " patients"], config: Config) -> None:
        cohort, self._config = timeline.cohort, config
        visits = np.bincount(cohort.visit_patient[cohort.coded], minlength=len(patients))
        patients = patients & (visits >= config.train.min_visits)
        cuts = at_patients(cohort) if config.train.cuts == "whole" else at_visits(cohort)
        cuts = cuts[patients[cohort.visit_patient[cuts.visit]] & has_code(cohort, cuts)]
        if config.model.predicts_next_visit:
            # A last visit has nothing to predict, so it is a cut only for a patient who has no other.
            owner = cohort.visit_patient[cuts.visit]
            cuts = cuts[(next_visits(cohort)[cuts.visit] >= 0) | (np.bincount(owner)[owner] == 1)]
        self.cuts = cuts
        self._first = np.flatnonzero(np.diff(cohort.visit_patient[cuts.visit], prepend=-1))
        self.patients = len(self._first)
        self.size = len(cuts) if config.train.cuts == "all" else self.patients
        self.steps = math.ceil(self.size / config.train.batch_size)
        self._latest: tuple[int, Cuts] | None = None

    def epoch(self, number: int) -> Cuts:
        if self._latest is None or self._latest[0] != number:
            rng = np.random.default_rng([self._config.seed, number])
            chosen = np.arange(len(self.cuts))
            if self._config.train.cuts == "random":
                chosen = rng.integers(self._first, np.append(self._first[1:], len(self.cuts)))
            self._latest = number, self.cuts[rng.permutation(chosen)]
        return self._latest[1]

    def step(self, number: int) -> Cuts:
        epoch, place = divmod(number, self.steps)
        size = self._config.train.batch_size
        return self.epoch(epoch)[place * size : (place + 1) * size]


@dataclass(frozen=True)
class Topology:
    devices: int = 1
    """On this host."""
    hosts: int = 1
    host: int = 0


class Feeder:
    """Every host plans the whole step, so all agree on its rounds, and each packs only its own rows."""

    def __init__(self, timeline: Timeline, profile: Profile, config: Config, topology: Topology, size: int) -> None:
        """`size` is the number of histories in an epoch."""
        self._timeline, self._topology, self._rows = timeline, topology, config.runtime.rows_per_device
        self._config = config
        self._graphs = config.graph.scope == "patient"
        self._following = next_visits(timeline.cohort) if config.model.predicts_next_visit else None
        step_tokens = 1.2 * min(config.train.batch_size, size) * profile.mean[1]
        tokens = round_up(max(min(config.runtime.row_tokens, step_tokens), profile.largest[1]), TOKEN_STEP)
        self.layout = profile.layout(tokens)
        self._at_once = topology.hosts * topology.devices * self._rows
        # On one device a step's last, partly filled row is cut into quarters, which pads less.
        self.tail: Layout | None = None
        if self._at_once == 1 and step_tokens > tokens >= 4 * _SMALLEST_TAIL:
            self.tail = profile.layout(round_up(tokens / 4, TOKEN_STEP), room=0)

    def hidden_codes(self, step: int) -> Bool[np.ndarray, " codes"] | None:
        """The codes that a training step reads as the unknown code, which is how that code is trained.

        Rare codes are hidden most often, since the codes that a model has never seen are rare ones too.
        None is hidden where codes have no vector of their own, as in the paper.
        """
        if not self._config.model.code_vectors:
            return None
        patients = np.array(self._timeline.vocabulary.patients)
        rng = np.random.default_rng([self._config.seed, step, _HIDING_STREAM])
        return rng.random(len(patients)) < _HIDING / (_HIDING + patients)

    def work(self, cuts: Cuts, hidden: Bool[np.ndarray, " codes"] | None = None) -> Work:
        histories = build_histories(self._timeline, cuts, graphs=self._graphs, following=self._following, hidden=hidden)
        sizes = needs(histories)
        layout = widen(self.layout, sizes)
        rows = [(layout, row) for row in first_fit(sizes, layout)]
        last = rows[-1][1]
        if self.tail and (sizes[last] <= np.array(self.tail)).all():
            quarters = first_fit(sizes[last], self.tail)
            if len(quarters) < 4:
                rows[-1:] = [(self.tail, last[row]) for row in quarters]

        rounds, own = [], self._topology.devices * self._rows
        for first in range(0, len(rows), self._at_once):
            numbers = (first + self._topology.host * own + np.arange(own)).reshape(-1, self._rows)
            chosen = [[rows[n][1] if n < len(rows) else last[:0] for n in device] for device in numbers]
            packed = [stack([pack(histories, row, row, rows[first][0]) for row in device]) for device in chosen]
            rounds.append(Round(stack(packed), numbers.astype(np.int32)))
        with_next = np.count_nonzero(histories.sizes[:, TABLES.index("targets")])
        return Work(rounds, np.array([sizes[:, 1].sum(), with_next, len(rows)], np.float32))

    def sweep(self, cuts: Cuts) -> Iterator[Work]:
        """All the cuts, in full rows."""
        return (self.work(cuts[window]) for window in windows(self._timeline, cuts))


def ahead(make: Callable[[int], T], steps: Iterable[int], depth: int) -> Iterator[T]:
    """`make(step)` for each step, computed `depth` steps ahead on another thread."""
    with concurrent.futures.ThreadPoolExecutor(1, "mpvaa-feed") as pool:
        pending: collections.deque[concurrent.futures.Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
