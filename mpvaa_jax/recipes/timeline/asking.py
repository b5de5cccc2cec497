"""Draws the times at which training asks about a patient's future.

The chance of asking at a time depends only on what was known by then. Otherwise the choice would give the future
away: a fixed number of times for each patient, for one, would crowd just before the early deaths.
"""

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.recipes.timeline.events import EventTokens
from mpvaa_jax.recipes.timeline.moments import Queries
from mpvaa_jax.views.follow_up import FollowUp

_FIRST_CHANCE = 0.7
_LEAST_CHANCE = 0.1
"""The chance of asking at a moment falls from the first to this, since a long record's moments are much alike."""


def _distinct(events: EventTokens, patient: Int[np.ndarray, " times"], hours: Float[np.ndarray, " times"]) -> Queries:
    keys = np.unique(time_keys(patient, hours))
    patient = keys.real.astype(int)
    return Queries(patient, events.stops(patient, keys.imag), keys.imag)


def draw_queries(events: EventTokens, follow_up: FollowUp, seeds: Int[np.ndarray, " patients"]) -> Queries:
    """Asks when follow-up starts, at some of the times of events, and at random delays after some others.

    Without dates it asks after every visit.
    """
    keys, time_of_event = np.unique(events.time_keys, return_inverse=True)
    patient = keys.real.astype(int)
    hours = keys.imag
    if not events.clock.resolution_hours:
        return _distinct(events, patient, hours)

    is_first = np.diff(patient, prepend=-1) != 0
    share_of_moment = np.where(is_first, 1, np.diff(hours, prepend=0) / events.resolution).clip(max=1)
    share_of_moment[time_of_event[events.bound < 0]] = 1  # Users often ask at a discharge.
    share_of_moment *= follow_up.after(patient, hours)[0] > 0
    moments = np.cumsum(share_of_moment) - share_of_moment
    moments -= moments[is_first][np.cumsum(is_first) - 1]
    chance = share_of_moment * np.maximum(_FIRST_CHANCE / np.sqrt(1 + moments), _LEAST_CHANCE)

    counts = np.bincount(patient, minlength=len(seeds))
    draws = [np.random.default_rng(seed).random((count, 3)) for seed, count in zip(seeds, counts, strict=True)]
    at_once, later, delay_share = np.concatenate([np.zeros((0, 3)), *draws]).T
    shortest = events.resolution / 2
    delay = shortest * (max(events.clock.bin_hours or [shortest]) / shortest) ** delay_share
    patient = np.concatenate([follow_up.patient, patient[at_once < chance], patient[later < chance]])
    hours = np.concatenate([follow_up.start, hours[at_once < chance], (hours + delay)[later < chance]])
    is_followed = follow_up.after(patient, hours)[0] > 0
    return _distinct(events, patient[is_followed], hours[is_followed])
