"""Counts how often each target occurs in the training patients' futures, which is where its hazard starts from."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import logit

from mpvaa_jax.arrays import pair_keys, spans, split_pair_keys
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.asking import draw_queries
from mpvaa_jax.recipes.timeline.events import NO_TOKEN, EventTokens
from mpvaa_jax.recipes.timeline.profile import event_windows
from mpvaa_jax.recipes.timeline.table import EventTable
from mpvaa_jax.recipes.timeline.targets import Targets
from mpvaa_jax.views.events import RUNGS
from mpvaa_jax.views.follow_up import AT_DEATH_HOURS
from mpvaa_jax.views.histogram import rows_by_key

_PRIOR_EVENTS = 5.0
"""A bin with this many events gets half of its rate from them, and half from the target's other bins."""
_UNSEEN_EVENTS = 0.01
_PAST_SHARE = 0.7
"""A rough guess at the chance that one of a patient's events is in the past of a query."""


def _first_beyond(
    query: Int[np.ndarray, " results"], rungs_passed: Int[np.ndarray, " results"]
) -> tuple[Int[np.ndarray, " _firsts"], Int[np.ndarray, " _firsts"]]:
    """Lists the results of one measure that are the first after their query to pass a rung, and those rungs."""
    floor = query * (RUNGS + 1)
    record = np.maximum.accumulate(floor + rungs_passed)
    return spans(np.maximum(np.append(0, record[:-1]), floor) - floor, record - floor)


def _first_occurrences(
    events: EventTokens, targets: Targets, query: Int[np.ndarray, " later"], event: Int[np.ndarray, " later"]
) -> tuple[Int[np.ndarray, " _firsts"], Int[np.ndarray, " _firsts"]]:
    """Lists the places among some queries' later events at which a target first occurs, and those targets."""
    event_tokens = events.key_tokens[events.key[event]]
    place, which_token = np.nonzero(event_tokens != NO_TOKEN)
    pairs, first = np.unique(pair_keys(query[place], event_tokens[place, which_token]), return_index=True)
    places = [place[first]]
    found = [split_pair_keys(pairs)[1]]
    results = np.flatnonzero(events.position[event] >= 0)
    for token, rows in rows_by_key(event_tokens[results, 0]):
        key = targets.tokens.keys[token]
        quantiles = targets.tokens.events.quantiles[key]
        own = results[rows]
        value = events.value[event[own]]
        above, rung = _first_beyond(query[own], np.searchsorted(quantiles, value))
        below, from_top = _first_beyond(query[own], RUNGS - np.searchsorted(quantiles, value, "right"))
        places += [own[above], own[below]]
        found += [targets.threshold(key, ">", 0) + rung, targets.threshold(key, "<", RUNGS - 1) - from_top]
    return np.concatenate(places), np.concatenate(found)


class _Tally:
    """Each target's events and hours at risk in each bin, after the queries so far."""

    def __init__(self, targets: Targets, bin_hours: tuple[float, ...]) -> None:
        self._targets = targets
        self._edges = np.array([0, *bin_hours])
        self._events = np.zeros((len(targets), len(bin_hours)))
        self._hours_of_all = np.zeros(len(bin_hours))
        self._hours_after_event = np.zeros_like(self._events)

    def _by_bin(self, hours: Float[np.ndarray, " times"]) -> Float[np.ndarray, "times bins"]:
        return (hours[:, None] - self._edges[:-1]).clip(0, np.diff(self._edges))

    def add(
        self,
        events: EventTokens,
        patient: Int[np.ndarray, " queries"],
        hours: Float[np.ndarray, " queries"],
        followed: Float[np.ndarray, " queries"],
        dies: Bool[np.ndarray, " queries"],
    ) -> Int[np.ndarray, " _seen"]:
        """Counts the futures of some queries, and lists the targets that each of them holds."""
        seen_until = events.stops(patient, hours + followed + AT_DEATH_HOURS * dies)
        query, event = spans(events.stops(patient, hours), seen_until)
        place, target = _first_occurrences(events, self._targets, query, event)
        target = np.append(target, np.full(dies.sum(), self._targets.death))
        wait = np.append(events.hours[event[place]] - hours[query[place]], followed[dies])
        until = np.append(followed[query[place]], followed[dies])
        wait = np.minimum(wait, until)

        self._hours_of_all += self._by_bin(followed).sum(axis=0)
        in_bin = np.searchsorted(self._edges[1:], wait)
        for number, after_event in enumerate((self._by_bin(until) - self._by_bin(wait)).T):
            self._events[:, number] += np.bincount(target[in_bin == number], minlength=len(self._events))
            self._hours_after_event[:, number] += np.bincount(target, after_event, len(self._events))
        return target

    def log_rates(self) -> Float[np.ndarray, "targets bins"]:
        """Shrinks each bin's rate towards the target's own level times the shape that all targets share."""
        hours = (self._hours_of_all - self._hours_after_event).clip(1e-3)
        shape = (self._events.sum(axis=0) + 1) / hours.sum(axis=0)
        level = (self._events.sum(axis=1) + _UNSEEN_EVENTS) / (hours @ shape).clip(1e-30)
        return np.log((self._events + _PRIOR_EVENTS) / (hours + _PRIOR_EVENTS / np.outer(level, shape)))


def fit_base(table: EventTable, targets: Targets, patients: Int[np.ndarray, " patients"], seed: int) -> Params:
    """Counts from the start of each patient's follow-up, and from one of the times at which training might ask.

    Returns each target's `log_rates` an hour, [targets, bins], the logit of its being in the `past`, [targets], and
    how many `patients` had it during follow-up, [targets].
    """
    tally = _Tally(targets, table.clock.bin_hours or ())
    seen = np.zeros(len(targets))
    rng = np.random.default_rng(seed)
    for window in event_windows(table.events[patients]):
        events = table.excerpt(patients[window])
        follow_up = table.follow_up.take(patients[window])
        queries = draw_queries(events, follow_up, rng.integers(2**31, size=len(window)))
        _, first, counts = np.unique(queries.stretch, return_index=True, return_counts=True)
        for chosen in (first + rng.integers(counts), first):
            patient = queries.stretch[chosen]
            hours = queries.hours[chosen]
            found = tally.add(events, patient, hours, *follow_up.after(patient, hours))
        seen += np.bincount(found, minlength=len(targets))

    with_target = seen.copy()
    with_target[: targets.death] = targets.tokens.patients
    past = logit(_PAST_SHARE * (with_target / len(patients)).clip(1e-6, 1))
    base = {"past": past, "patients": seen} | ({"log_rates": tally.log_rates()} if table.clock.bin_hours else {})
    return {name: values.astype(np.float32) for name, values in base.items()}
