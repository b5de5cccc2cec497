"""What is measured on the training patients to fix the clock and the shape of rows."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import round_up
from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.rows import RowShape
from mpvaa_jax.recipes.timeline.table import event_table
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.clock import Clock, measure_clock
from mpvaa_jax.views.encoded import EncodedCohort

SHAPE_STEP = 32
_ENTRY_STEP = 256
_ENTRY_ROOM = 1.2
_FEWEST_MOMENTS = 128
_SLOT_SHARES = (1 / 8, 1 / 2)
"""A row for embedding has between these many slots for each moment."""
_MOMENTS_ALONE = 32
_MOMENTS_IN_BULK = 1024


@dataclass(frozen=True)
class TimelineProfile:
    """The clock, and the sizes of the training patients' records. A run stores it as shapes.json.

    Attributes:
        clock: How time is divided, and which futures are forecast.
        mean_moments: How many moments a patient has, on average.
        mean_visits: How many visits.
        mean_entries: How many entries a moment has, on average.
        most_moments: The most moments of any patient, up to `views.max_tokens`.
        most_entries: The most entries of any patient, in that many moments.
        adapts: Whether the run starts from a whole trained network, which it must not unlearn.
    """

    clock: Clock
    mean_moments: float
    mean_visits: float
    mean_entries: float
    most_moments: int
    most_entries: int
    adapts: bool = False

    def __post_init__(self) -> None:
        sizes = (self.mean_moments, self.mean_visits, self.mean_entries, self.most_moments, self.most_entries)
        hours = (self.clock.resolution_hours, *self.clock.horizon_hours, *(self.clock.bin_hours or ()))
        if not all(0 <= number < 2**31 for number in (*sizes, *hours)) or self.mean_moments < 1:
            raise ValueError("sizes and hours must be from 0 to 2**31, and a patient has at least one moment")

    def shape(self, moments: float, slots: float, filled_places: float, entries: float = 0) -> RowShape:
        """Makes a shape that holds any training patient."""
        entries = max(entries, _ENTRY_ROOM * filled_places * self.mean_entries, _ENTRY_ROOM * self.most_entries)
        return RowShape(
            round_up(max(moments, self.most_moments), SHAPE_STEP), round_up(slots, 8), round_up(entries, _ENTRY_STEP)
        )

    def embedding_shape(self) -> RowShape:
        """Makes the usual shape of a row for embedding."""
        moments = max(_FEWEST_MOMENTS, self.most_moments)
        slots = moments * float(np.clip(self.mean_visits / self.mean_moments, *_SLOT_SHARES))
        return self.shape(moments, slots, moments + slots)

    def lone_shape(self) -> RowShape:
        """Makes the smallest shape, which is for one history."""
        return RowShape(_MOMENTS_ALONE, 1, round_up(_ENTRY_ROOM * _MOMENTS_ALONE * self.mean_entries, SHAPE_STEP))

    def bulk_shape(self) -> RowShape:
        """Makes a shape for many patients with one history each. A slot costs as much as a dozen moments."""
        moments = max(min(_MOMENTS_IN_BULK, _FEWEST_MOMENTS * self.mean_moments), self.most_moments)
        slots = 8 * max(1, moments / self.mean_moments // 8)
        moments = min(moments, slots * self.mean_moments)
        return self.shape(moments, slots, moments / _ENTRY_ROOM)


def event_windows(
    event_counts: Int[np.ndarray, " stretches"], events: int = 500_000
) -> list[Int[np.ndarray, " _window"]]:
    """Divides stretches into runs of about so many `events`, which are built at once."""
    window = np.cumsum(event_counts + 1) // events
    return np.split(np.arange(len(window)), np.flatnonzero(np.diff(window)) + 1)


def _clock(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> Clock:
    """Takes the clock from the data, and then from the settings."""
    settings = config.timeline
    if not encoded.cohort.dated and (settings.resolution_hours or settings.horizon_hours):
        raise InputError(
            "timeline.resolution_hours and timeline.horizon_hours need dates, and these visits have only an order."
        )
    clock = measure_clock(encoded, training)
    clock = dataclasses.replace(
        clock,
        resolution_hours=settings.resolution_hours or clock.resolution_hours,
        horizon_hours=tuple(sorted(set(settings.horizon_hours))) or clock.horizon_hours,
    )
    return clock if settings.forecast_weight else dataclasses.replace(clock, horizon_hours=(), bin_hours=())


def measure_profile(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> TimelineProfile:
    """Measures the training patients' records."""
    clock = _clock(config, encoded, training)
    table = event_table(encoded, Tokens(encoded.vocabulary, config.model.views), clock)
    patients = table.trainable(training, config.train.min_visits)
    if not len(patients):
        raise InputError(f"No training patient has {config.train.min_visits} or more visits. Lower train.min_visits.")

    no_queries = Queries(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    moment_counts = []
    entry_counts = []
    for window in event_windows(table.events[patients]):
        events = table.excerpt(patients[window])
        places = build_places(events, Stretches.plain(np.arange(len(window)), events.first[1:]), no_queries)
        moment_counts.append(np.diff(places.first_moment))
        entry_counts.append(np.diff(places.entries.first[places.first_moment]))
    moments = np.concatenate(moment_counts)
    entries = np.concatenate(entry_counts)
    kept_moments = moments.clip(max=config.views.max_tokens)
    return TimelineProfile(
        clock=clock,
        mean_moments=float(kept_moments.mean()),
        mean_visits=float(table.visits[patients].mean()),
        mean_entries=float(entries.sum() / moments.sum()),
        most_moments=int(kept_moments.max()),
        most_entries=int((entries * kept_moments / moments).max()),
    )
