"""Plans each step: which patients it has, and which device reads each."""

import functools
import heapq
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int, Shaped
from typing_extensions import override

from mpvaa_jax.arrays import offsets
from mpvaa_jax.config import Config
from mpvaa_jax.errors import warn
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.batches import stack
from mpvaa_jax.recipes.protocol import Feed, Round, Run, Topology, Work, run_here
from mpvaa_jax.recipes.timeline.outcomes import blank_outcomes
from mpvaa_jax.recipes.timeline.packing import Draws, Share, TrainingRow, count_occurrences, pack_share, sizes_of
from mpvaa_jax.recipes.timeline.profile import TimelineProfile, event_windows
from mpvaa_jax.recipes.timeline.rows import RowShape, blank_row
from mpvaa_jax.recipes.timeline.syllabus import Syllabus
from mpvaa_jax.recipes.timeline.table import EventTable
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.follow_up import MEANINGS

_ROW_ROOM = 1.06
_EVEN_ROOM = np.array([1.01, 1.02, 1.05])
"""How many more moments, queries and entries an even step's rows hold than the most that a sampled step needed."""
_OCCURRENCE_ROOM = 1.5
_SAMPLED_STEPS = 16
_SAMPLED_EVENTS = 5_000_000
_HIDING = 0.25
"""A step hides a code of n training patients with a chance of 0.25 / (0.25 + n)."""
_TERMS_A_TARGET = 8
_MOST_FOR_NOTES = 1536
"""A row of notes holds far more terms than `timeline.targets`, and the state learns little unless most are sampled."""
_NEVER_DROPPED = ("dem", "lab")
_STEP_STREAM = 1
_VALIDATION_STREAM = 2
"""These keep the draws of steps and of validation apart from the order of an epoch, which has the same seed."""


def deal(sizes: Int[np.ndarray, " patients"], devices: int) -> Int[np.ndarray, " patients"]:
    """Shares patients out evenly: each, from the largest down, goes to the device that has the least so far.

    Examples:
        >>> deal(np.array([2, 7, 3, 1]), devices=2).tolist()
        [1, 0, 1, 1]
    """
    device = np.zeros(len(sizes), int)
    loads = [(0, number) for number in range(devices)]
    order = np.argsort(-sizes, kind="stable")
    for patient, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, lightest = loads[0]
        device[patient] = lightest
        heapq.heapreplace(loads, (load + size, lightest))
    return device


def _slots_for(mean_queries: float) -> float:
    """Leaves room for four standard deviations more, since one record that overflows doubles its step's rows."""
    return mean_queries + 4 * math.sqrt(mean_queries)


class TimelineFeed(Feed):
    """Makes the steps of training. Every host plans a step from the patients' sizes, and reads and packs only its own.

    `fit_readout` takes all of the parameters, and fits those that turn the network's outputs into a vector.

    Attributes:
        shape: The usual shape of a row.
    """

    packs_on_workers = True

    def __init__(
        self,
        table: EventTable,
        parts: Shaped[np.ndarray, " patients"],
        profile: TimelineProfile,
        config: Config,
        topology: Topology,
        fit_readout: Callable[[Params], Params],
    ) -> None:
        self._table = table
        self._targets = Targets(table.tokens)
        terms = sum(key.startswith("note/") for key in table.tokens.keys)
        self._sampled = config.timeline.targets + min(terms // _TERMS_A_TARGET, _MOST_FOR_NOTES)
        self._config = config
        self._topology = topology
        self._fit_readout = fit_readout
        self._training = table.trainable(parts == "train", config.train.min_visits)
        validation = table.trainable(parts == "validation", config.train.min_visits)
        self._validation = [validation[window] for window in event_windows(table.events[validation])]
        self.patients = len(self._training)
        self.validation_patients = len(validation)
        self.validation_parts = len(self._validation)
        self.epoch_steps = math.ceil(self.patients / config.train.batch_size)
        self._devices = topology.hosts * topology.devices
        self._moments = table.moments.clip(max=config.views.max_tokens)
        self._steps_of = functools.lru_cache(maxsize=2)(self._divide_epoch)
        self.shape = self._even_shape(profile) if config.timeline.even_steps else self._usual_shape(profile)
        self._occurrence_room = self._occurrences_an_entry()

    def _divide_epoch(self, epoch: int) -> list[Int[np.ndarray, " _patients"]]:
        """Shuffles the training patients, and cuts them into steps of equal numbers of patients, or of moments."""
        order = np.random.default_rng([self._config.seed, epoch]).permutation(self._training)
        step = np.arange(1, self.epoch_steps)
        if not self._config.timeline.even_steps:
            return np.split(order, step * self.patients // self.epoch_steps)
        before = offsets(self._moments[order])
        bounds = np.searchsorted((before[:-1] + before[1:]) / 2, step * before[-1] / self.epoch_steps)
        # Every step keeps at least one patient, even beside one who is larger than a step.
        spare = np.maximum.accumulate(bounds - step).clip(0, self.patients - self.epoch_steps)
        return np.split(order, step + spare)

    def _usual_shape(self, profile: TimelineProfile) -> RowShape:
        """Sizes the rows so that a typical step just fills a whole number of rounds."""
        step_patients = math.ceil(self.patients / self.epoch_steps)
        sample = self._table.first_few(self._training[: _SAMPLED_STEPS * step_patients], _SAMPLED_EVENTS)
        sizes = sizes_of(self._all_of(sample, np.random.default_rng(0)))
        step = _ROW_ROOM * step_patients * sizes.mean(axis=0) + sizes.std(axis=0) * step_patients**0.5
        of_round = step / (self._devices * self._config.runtime.rows_per_device)
        row = of_round / math.ceil(of_round[:2].sum() / self._config.runtime.row_tokens)
        # The longest record must fit however its moments and queries are drawn, or its step compiles another shape.
        moments, slots, entries = sizes.max(axis=0) * max(1, profile.most_moments / self._moments[sample].max())
        longest = (min(1.05 * moments + 2, self._config.views.max_tokens + 2), _slots_for(slots), 1.2 * entries)
        moments, slots, entries = np.maximum(row, longest)
        return profile.shape(moments, slots, 0, entries)

    def _even_shape(self, profile: TimelineProfile) -> RowShape:
        """Sizes the rows by what the devices get in the first steps, which differ little from any others."""
        loads = np.zeros((_SAMPLED_STEPS, self._devices, len(RowShape._fields)), int)
        rng = np.random.default_rng(0)
        for step, step_loads in enumerate(loads):
            epoch, place = divmod(step, self.epoch_steps)
            patients = self._steps_of(epoch)[place]
            np.add.at(step_loads, self._devices_of(patients), sizes_of(self._all_of(patients, rng)))
        most = loads.max(axis=(0, 1)) * _EVEN_ROOM / self._config.runtime.rows_per_device
        moments, slots, entries = most / math.ceil(most[:2].sum() / self._config.runtime.row_tokens)
        if profile.most_moments > moments:  # The longest record then sets a row's length, and the rest must keep up.
            growth = profile.most_moments / moments
            slots = _slots_for(growth * slots)
            entries *= growth
        return profile.shape(moments, slots, 0, entries)

    def _occurrences_an_entry(self) -> int:
        """Finds how many occurrences a row needs room for, beside each of its entries."""
        rng = np.random.default_rng(0)
        share = self._all_of(self._steps_of(0)[0], rng)
        occurrences = count_occurrences(share, Syllabus.draw(self._targets, self._sampled, None, rng))
        return 1 + int(_OCCURRENCE_ROOM * occurrences / (1 + sizes_of(share)[:, -1].sum()))

    def _all_of(self, patients: Int[np.ndarray, " patients"], rng: np.random.Generator) -> Share:
        everyone = np.arange(len(patients))
        return self._share(patients, rng, everyone, np.zeros_like(everyone))

    def _devices_of(self, patients: Int[np.ndarray, " patients"]) -> Int[np.ndarray, " patients"]:
        return deal(self._moments[patients], self._devices)

    def _share(
        self,
        patients: Int[np.ndarray, " patients"],
        rng: np.random.Generator,
        own: Int[np.ndarray, " own"],
        device: Int[np.ndarray, " own"],
        hidden: Bool[np.ndarray, " tokens"] | None = None,
    ) -> Share:
        """Draws for all of a step's patients, and reads those at `own`. Only a step that hides codes drops views."""
        table = self._table
        limit = self._config.views.max_tokens
        views = table.tokens.views
        may_drop = ~np.isin(views, _NEVER_DROPPED) & (hidden is not None and len(views) > 1)
        draws = Draws.of(table.moments[patients], limit, may_drop * self._config.timeline.view_dropout, rng)
        read = patients[own]
        return Share(
            table.excerpt(read),
            table.follow_up.take(read),
            draws.take(own),
            table.patient_hash[read],
            device,
            hidden,
            limit,
            table.tokens.view,
        )

    @override
    def training_work(self, step: int, phase_step: int, run: Run = run_here) -> Work:
        epoch, place = divmod(phase_step, self.epoch_steps)
        rng = np.random.default_rng([self._config.seed, step, _STEP_STREAM])
        return self.work(self._steps_of(epoch)[place], rng, self._hidden_codes(rng), run)

    @override
    def validation_work(self, part: int, run: Run = run_here) -> Work:
        return self.work(self._validation[part], np.random.default_rng([0, part, _VALIDATION_STREAM]), run=run)

    @override
    def refit(self, params: Params) -> Params:
        return self._fit_readout(params)

    @override
    def warn_about_left_out(self) -> None:
        limit = self._config.views.max_tokens
        long = np.count_nonzero(self._table.moments[self._training] > limit)
        if long:
            warn(
                f"{long:,} training patients have more than views.max_tokens ({limit:,}) moments. Each epoch reads a "
                "random stretch of that many, with all before it as one moment. Their vectors read every moment."
            )

    @override
    def meaning_of_risks(self) -> str:
        clock = self._table.clock
        return MEANINGS[clock.follow_up] if clock.resolution_hours and clock.follow_up != "recorded" else ""

    @override
    def unknown_codes(self) -> int:
        return self._table.unknown_codes

    @override
    def row_shape(self) -> dict[str, int]:
        return self.shape._asdict()

    @override
    def filled_share(self, batch: TrainingRow) -> tuple[int, int]:
        return int(batch.inputs.is_real.sum()), batch.inputs.is_real.size

    @override
    def attention_operations(self, batch: TrainingRow) -> int:
        """A pair takes two products of a head's width, each of two operations, and twice that for the gradient."""
        rows = batch.inputs
        pairs = int(((rows.stop - rows.first).clip(max=self._config.timeline.window) + 1)[rows.is_real].sum())
        return 12 * pairs * self._config.model.hidden * self._config.model.layers * len(self._table.tokens.views)

    def work(
        self,
        patients: Int[np.ndarray, " patients"],
        rng: np.random.Generator,
        hidden: Bool[np.ndarray, " tokens"] | None = None,
        run: Run = run_here,
    ) -> Work:
        """Packs some patients as one step.

        `patients` is their numbers, [patients]. Each must have an event. Returns this host's rounds and totals. With
        several hosts it is only a share, which they complete together.
        """
        topology = self._topology
        host, device = np.divmod(self._devices_of(patients), topology.devices)
        own = np.flatnonzero(host == topology.host)
        share = self._share(patients, rng, own, device[own], hidden)
        syllabus = Syllabus.draw(self._targets, self._sampled, hidden, rng)
        rows = self._config.runtime.rows_per_device
        packed = run(pack_share, share, syllabus, self.shape, self._occurrence_room, topology.devices, rows)
        rounds = [Round(batch, self._row_numbers(number)) for _, number, batch in packed.rounds]
        sizes = tuple(doublings for doublings, _, _ in packed.rounds)
        blank_round = functools.partial(self._blank_round, syllabus) if topology.hosts > 1 else None
        return Work(rounds, packed.totals, packed.events, sizes, blank_round)

    def _row_numbers(self, round_number: int) -> Int[np.ndarray, "devices rows"]:
        """Numbers this host's rows of a round, in a way that does not depend on how devices are spread over hosts."""
        topology = self._topology
        rows = self._config.runtime.rows_per_device
        first = (round_number * self._devices + topology.host * topology.devices) * rows
        return first + np.arange(topology.devices * rows, dtype=np.int32).reshape(-1, rows)

    def _blank_round(self, syllabus: Syllabus, doublings: int) -> Round:
        shape = self.shape.doubled(doublings)
        outcomes = blank_outcomes(syllabus, shape.slots, self._occurrence_room * shape.entries)
        rows = stack([TrainingRow(blank_row(shape), outcomes)] * self._config.runtime.rows_per_device)
        return Round(stack([rows] * self._topology.devices), self._row_numbers(0))

    def _hidden_codes(self, rng: np.random.Generator) -> Bool[np.ndarray, " tokens"]:
        """Draws the codes that a step reads as the unknown code, which is how that code is trained.

        Rare codes are hidden most often, since the codes that a model has never seen are rare ones too.
        """
        tokens = self._table.tokens
        hidden = rng.random(len(tokens.keys)) < _HIDING / (_HIDING + tokens.patients)
        hidden[len(tokens.vocabulary.codes) :] = False
        return hidden
