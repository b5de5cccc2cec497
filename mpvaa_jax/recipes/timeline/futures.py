"""The futures that the network forecasts, each as a range of later moments."""

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.recipes.timeline.events import NO_TARGET, EventTokens
from mpvaa_jax.recipes.timeline.moments import Places
from mpvaa_jax.views.clock import Clock

CENSORED = -1
"""Both ends of a future that the record does not reach to the end of."""
NEXT_VISIT = "next_visit"


def future_names(clock: Clock) -> tuple[str, ...]:
    """Names the futures of a clock, as the parameters do.

    Returns `horizon_0` and so on, from the shortest, and then `next_visit` if the clock has it.
    """
    horizons = tuple(f"horizon_{number}" for number in range(len(clock.horizon_hours)))
    return (*horizons, NEXT_VISIT) if clock.next_visit else horizons


def _first_later_moment(places: Places) -> Int[np.ndarray, " places"]:
    """Finds the first moment that each place knows nothing of. A query must know all of its own moment, or none."""
    moment_keys = time_keys(places.stretch[: places.moments], places.hours[: places.moments])
    return np.searchsorted(moment_keys, time_keys(places.stretch, places.hours), side="right")


def _ranges(first: np.ndarray, stop: np.ndarray, is_seen: Bool[np.ndarray, " places"]) -> Int[np.ndarray, "places 2"]:
    return np.where(is_seen[:, None], np.stack([first, stop], axis=1), CENSORED)


def _horizon(places: Places, later: Int[np.ndarray, " places"], hours: float) -> Int[np.ndarray, "places 2"]:
    """Finds the moments within some hours of each place."""
    moment_keys = time_keys(places.stretch[: places.moments], places.hours[: places.moments])
    stop = np.searchsorted(moment_keys, time_keys(places.stretch, places.hours + hours), side="right")
    record_end = places.hours[places.first_moment[places.stretch + 1] - 1]
    return _ranges(later, stop, places.hours + hours <= record_end)


def _next_visit(events: EventTokens, places: Places, later: Int[np.ndarray, " places"]) -> Int[np.ndarray, "places 2"]:
    """Finds the moments from the start to the end of the first visit that starts after each place."""
    starts = np.flatnonzero(~np.isnan(events.visit_end[places.event]))
    if not len(starts):
        return np.full((len(later), 2), CENSORED)
    start_moment = places.event_moment[starts]
    start_stretch = places.stretch[start_moment]
    end_hours = events.visit_end[places.event[starts]]
    event_keys = time_keys(places.stretch[places.event_moment], events.hours[places.event])
    last_event = np.searchsorted(event_keys, time_keys(start_stretch, end_hours), side="right") - 1
    stop_moment = places.event_moment[last_event] + 1

    following = np.searchsorted(start_moment, later)
    exists = following < len(starts)
    following = following.clip(max=len(starts) - 1)
    is_target = end_hours[following] != NO_TARGET
    is_seen = exists & (start_stretch[following] == places.stretch) & is_target
    return _ranges(start_moment[following], stop_moment[following], is_seen)


def future_ranges(events: EventTokens, places: Places) -> Int[np.ndarray, "places futures 2"]:
    """Finds what each place is to forecast."""
    later = _first_later_moment(places)
    ranges = [_horizon(places, later, hours) for hours in events.clock.horizon_hours]
    if events.clock.next_visit:
        ranges.append(_next_visit(events, places, later))
    return np.array(ranges, int).reshape(len(ranges), len(later), 2).swapaxes(0, 1)
