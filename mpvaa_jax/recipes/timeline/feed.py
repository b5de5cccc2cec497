"""Lays each step's patients on the devices."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from typing_extensions import override

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.batching.packing import stack
from mpvaa_jax.config import Config
from mpvaa_jax.errors import warn
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import Feed, Round, Topology, Work
from mpvaa_jax.recipes.timeline.events import Events
from mpvaa_jax.recipes.timeline.futures import CENSORED, future_ranges
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.profile import Profile, event_windows, trainable_patients
from mpvaa_jax.recipes.timeline.rows import Packer, RowShape

_QUERIES_PER_MOMENT = 0.25
"""How many random times are tried for each moment. Those that fall between moments teach what idle time means."""
_ROW_ROOM = 1.1
_HIDING = 0.25
"""A step hides a code of n training patients with a chance of 0.25 / (0.25 + n)."""
_STEP_STREAM = 1
_VALIDATION_STREAM = 2
"""These keep the draws of steps and of validation apart from the order of an epoch, which has the same seed."""


class TimelineFeed(Feed):
    """Packs the steps of training. Every host plans the whole step, and packs only its own rows.

    Args:
        events: The cohort's events.
        parts: Each patient's part of the split, [patients].
        profile: The sizes of the training patients' records.
        config: The settings of the run.
        topology: The devices to lay the rows on.
        fit_readout: Given all of the parameters, fits those that turn the network's outputs into a vector.

    Attributes:
        shape: The usual shape of a row.
    """

    def __init__(
        self,
        events: Events,
        parts: Shaped[np.ndarray, " patients"],
        profile: Profile,
        config: Config,
        topology: Topology,
        fit_readout: Callable[[Params], Params],
    ) -> None:
        self._events = events
        self._config = config
        self._topology = topology
        self._fit_readout = fit_readout
        self._training = trainable_patients(events, parts == "train", config.train.min_visits)
        self._validation = trainable_patients(events, parts == "validation", config.train.min_visits)
        self.patients = len(self._training)
        self.validation_patients = len(self._validation)
        self.epoch_steps = math.ceil(self.patients / config.train.batch_size)
        self._rows_at_once = topology.hosts * topology.devices * config.runtime.rows_per_device
        self._event_keys = time_keys(events.patient, events.hours)
        self.shape = self._row_shape(profile)

    def _row_shape(self, profile: Profile) -> RowShape:
        """Sizes the rows so that a typical step just fills a whole number of rounds."""
        moments = self._events.moments_in(self._events.first[self._training], self._events.first[self._training + 1])
        moments = moments.clip(max=self._config.views.max_tokens)
        step_patients = math.ceil(self.patients / self.epoch_steps)
        step_moments = _ROW_ROOM * step_patients * moments.mean() + moments.std() * step_patients**0.5
        rounds = math.ceil(step_moments / self._rows_at_once / self._config.runtime.row_tokens)
        row_moments = step_moments / self._rows_at_once / rounds

        sample = self._training[: 16 * step_patients]
        stretches = self._stretches(sample, np.random.default_rng(0))
        queries = self._queries(stretches, np.random.default_rng(0))
        query_share = len(queries.stretch) / moments[: len(sample)].sum()
        return profile.shape(row_moments, _ROW_ROOM * row_moments * query_share + 4, row_moments)

    @override
    def training_work(self, step: int, phase_step: int) -> Work:
        epoch, place = divmod(phase_step, self.epoch_steps)
        order = np.random.default_rng([self._config.seed, epoch]).permutation(self._training)
        bounds = np.array([place, place + 1]) * self.patients // self.epoch_steps
        rng = np.random.default_rng([self._config.seed, step, _STEP_STREAM])
        return self.work(order[slice(*bounds)], rng, self._hidden_codes(rng))

    @override
    def validation_work(self) -> Iterator[Work]:
        rng = np.random.default_rng([0, 0, _VALIDATION_STREAM])
        for window in event_windows(np.diff(self._events.first)[self._validation]):
            yield self.work(self._validation[window], rng)

    @override
    def refit(self, params: Params) -> Params:
        return self._fit_readout(params)

    @override
    def warn_about_left_out(self) -> None:
        first = self._events.first
        limit = self._config.views.max_tokens
        long = np.count_nonzero(self._events.moments_in(first[self._training], first[self._training + 1]) > limit)
        if long:
            warn(
                f"{long:,} training patients have more than views.max_tokens ({limit:,}) moments. Each epoch reads a "
                "random stretch of that many, with all before it as one moment. Their vectors read every moment."
            )

    def work(
        self,
        patients: Int[np.ndarray, " patients"],
        rng: np.random.Generator,
        hidden: Bool[np.ndarray, " tokens"] | None = None,
    ) -> Work:
        """Packs some patients as one step.

        Args:
            patients: Their numbers, [patients]. Each must have an event.
            rng: Draws the bounds between moments, and the queries.
            hidden: The codes to read as the unknown code, [tokens].

        Returns:
            This host's rounds, with the totals of all hosts.
        """
        stretches = self._stretches(patients, rng)
        queries = self._queries(stretches, rng)
        places = build_places(self._events, stretches, queries, hidden=hidden)
        futures = future_ranges(self._events, places)
        patient_hash = self._events.timeline.patient_hash[patients]
        packer = Packer(places, patient_hash, np.arange(len(queries.stretch)), futures)

        shape = self.shape.doubled(int(self.shape.doublings_for(packer.sizes).max()))
        rows = [members for _, members in packer.plan(np.arange(len(patients)), shape)]
        rounds = [self._pack_round(packer, shape, rows, first) for first in range(0, len(rows), self._rows_at_once)]
        totals = {"reconstruction": len(places.stop), "forecast": np.count_nonzero(futures[..., 0] != CENSORED)}
        return Work(rounds, totals, tokens=len(places.event))

    def _stretches(self, patients: Int[np.ndarray, " patients"], rng: np.random.Generator) -> Stretches:
        """Takes each patient's whole record, or a random `views.max_tokens` moments of a longer one."""
        events = self._events
        limit = self._config.views.max_tokens
        first = events.first[patients]
        excess = (events.moments_in(first, events.first[patients + 1]) - limit).clip(0)
        first_moment = events.moment[first] + rng.integers(excess + 1)
        stop = np.minimum(np.searchsorted(events.moment, first_moment + limit), events.first[patients + 1])
        earliest = events.hours[np.searchsorted(events.moment, first_moment)]
        return Stretches(patients, stop, rng.random(len(patients)), earliest)

    def _queries(self, stretches: Stretches, rng: np.random.Generator) -> Queries:
        """Draws times within the records, and keeps those that do not cut a moment in two."""
        events = self._events
        moments = events.moments_in(events.first[stretches.patient], stretches.stop).clip(
            max=self._config.views.max_tokens
        )
        share = _QUERIES_PER_MOMENT if events.clock.resolution_hours else 0.0
        stretch = np.repeat(np.arange(len(moments)), rng.binomial(moments - 1, share))
        hours = rng.uniform(stretches.earliest[stretch], events.hours[stretches.stop[stretch] - 1])
        stop = np.searchsorted(self._event_keys, time_keys(stretches.patient[stretch], hours), side="right")
        stop = np.minimum(stop, stretches.stop[stretch] - 1)

        def time_slot(at: Float[np.ndarray, " queries"]) -> Float[np.ndarray, " queries"]:
            return np.floor(at / events.resolution + stretches.phase[stretch])

        is_between = time_slot(events.hours[stop]) > time_slot(events.hours[stop - 1])
        return Queries(stretch[is_between], stop[is_between], hours[is_between])

    def _hidden_codes(self, rng: np.random.Generator) -> Bool[np.ndarray, " tokens"]:
        """Draws the codes that a step reads as the unknown code, which is how that code is trained.

        Rare codes are hidden most often, since the codes that a model has never seen are rare ones too.
        """
        tokens = self._events.tokens
        hidden = rng.random(len(tokens.keys)) < _HIDING / (_HIDING + tokens.patients)
        hidden[len(tokens.vocabulary.codes) :] = False
        return hidden

    def _pack_round(self, packer: Packer, shape: RowShape, rows: list[np.ndarray], first_row: int) -> Round:
        """Packs this host's share of the rows from `first_row` on. Rows past the last are blank."""
        rows_per_device = self._config.runtime.rows_per_device
        rows_per_host = self._topology.devices * rows_per_device
        first_of_host = first_row + self._topology.host * rows_per_host
        numbers = first_of_host + np.arange(rows_per_host).reshape(-1, rows_per_device)
        devices = []
        for device_numbers in numbers:
            members = [rows[number] if number < len(rows) else np.zeros(0, int) for number in device_numbers]
            devices.append(stack([packer.pack(chosen, shape) for chosen in members]))
        return Round(stack(devices), numbers.astype(np.int32))
