"""Packs one host's share of a training step. It needs no JAX and no cohort, so a worker process can do it."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from mpvaa_jax.arrays import offsets, spans, time_keys
from mpvaa_jax.recipes.batches import stack
from mpvaa_jax.recipes.timeline.events import EventTokens
from mpvaa_jax.recipes.timeline.futures import CENSORED, future_ranges
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.rows import Packer, RowShape, TimelineBatch

_QUERIES_PER_MOMENT = 0.25
"""How many random times are tried for each moment. Those that fall between moments teach what idle time means."""


class Draws(NamedTuple):
    """What is random about a step's patients. It is drawn without their events, so every host draws it for all.

    Attributes:
        skipped: How many of each one's first moments are read as one, [patients].
        phase: The share of a moment by which the bounds between each one's moments are moved, [patients].
        queries: How many times are tried for each, [patients].
        query_share: How far through its patient's record each of those times is, [tries].
    """

    skipped: Int[np.ndarray, " patients"]
    phase: Float[np.ndarray, " patients"]
    queries: Int[np.ndarray, " patients"]
    query_share: Float[np.ndarray, " tries"]

    @classmethod
    def of(cls, moments: Int[np.ndarray, " patients"], limit: int, rng: np.random.Generator, *, dated: bool) -> "Draws":
        """Draws for some patients.

        `limit` is `views.max_tokens`. A longer record gives a random stretch of that many moments. `dated` says whether
        time passes between moments. Otherwise there are no queries.
        """
        skipped = rng.integers((moments - limit).clip(0) + 1)
        phase = rng.random(len(moments))
        queries = rng.binomial(moments.clip(max=limit) - 1, _QUERIES_PER_MOMENT if dated else 0.0)
        return cls(skipped, phase, queries, rng.random(queries.sum()))

    def take(self, patients: Int[np.ndarray, " taken"]) -> "Draws":
        """Selects patients."""
        first = offsets(self.queries)
        _, tries = spans(first[patients], first[patients + 1])
        return Draws(self.skipped[patients], self.phase[patients], self.queries[patients], self.query_share[tries])


class Share(NamedTuple):
    """One host's patients in one step, with all that is needed to pack them.

    Attributes:
        events: Their events. Each patient has at least one.
        draws: What was drawn for them.
        patient_hash: A hash of each one's id, [patients].
        device: The device of this host that each goes to, [patients].
        hidden: The codes to read as the unknown code, [tokens].
        limit: `views.max_tokens`.
    """

    events: EventTokens
    draws: Draws
    patient_hash: UInt32[np.ndarray, " patients"]
    device: Int[np.ndarray, " patients"]
    hidden: Bool[np.ndarray, " tokens"] | None
    limit: int


class Packed(NamedTuple):
    """A host's rows of one step.

    Attributes:
        rounds: For each round, how often the usual shape was doubled, how many rounds of that shape came before it,
            and its rows, with the leading axes [devices, rows].
        totals: What this host adds to the number that each loss's sum is divided by.
        events: How many events it read.
    """

    rounds: list[tuple[int, int, TimelineBatch]]
    totals: dict[str, int]
    events: int


def _stretches(share: Share) -> Stretches:
    events = share.events
    first_moment = events.moment[events.first[:-1]] + share.draws.skipped
    stop = np.minimum(np.searchsorted(events.moment, first_moment + share.limit), events.first[1:])
    earliest = events.hours[np.searchsorted(events.moment, first_moment)]
    return Stretches(np.arange(len(stop)), stop, share.draws.phase, earliest)


def _queries(share: Share, stretches: Stretches) -> Queries:
    """Keeps the drawn times that do not cut a moment in two."""
    events = share.events
    stretch = np.repeat(stretches.patient, share.draws.queries)
    earliest = stretches.earliest[stretch]
    hours = earliest + (events.hours[stretches.stop[stretch] - 1] - earliest) * share.draws.query_share
    stop = np.searchsorted(time_keys(events.patient, events.hours), time_keys(stretch, hours), side="right")
    stop = np.minimum(stop, stretches.stop[stretch] - 1)

    def time_slot(at: Float[np.ndarray, " queries"]) -> Float[np.ndarray, " queries"]:
        return np.floor(at / events.resolution + stretches.phase[stretch])

    is_between = time_slot(events.hours[stop]) > time_slot(events.hours[stop - 1])
    return Queries(stretch[is_between], stop[is_between], hours[is_between])


def _packer(share: Share) -> tuple[Packer, dict[str, int], int]:
    """Builds the places, and gives their packer, the losses' totals and the number of events."""
    stretches = _stretches(share)
    queries = _queries(share, stretches)
    places = build_places(share.events, stretches, queries, hidden=share.hidden)
    futures = future_ranges(share.events, places)
    totals = {"reconstruction": len(places.stop), "forecast": int(np.count_nonzero(futures[..., 0] != CENSORED))}
    return Packer(places, share.patient_hash, np.arange(len(queries.stretch)), futures), totals, len(places.event)


def sizes_of(share: Share) -> Int[np.ndarray, "patients 3"]:
    """Measures a share without packing it."""
    packer, _, _ = _packer(share)
    return packer.sizes


def pack_share(share: Share, shape: RowShape, devices: int, rows_per_device: int) -> Packed:
    """Lays each device's patients in rows. A device's rows do not depend on those of any other.

    `shape` is the usual shape of a row. It is doubled for a device until each of its patients fits.
    """
    packer, totals, events = _packer(share)
    plans: dict[int, dict[int, list[np.ndarray]]] = {}
    for device in np.unique(share.device).tolist():
        patients = np.flatnonzero(share.device == device)
        doublings = int(shape.doublings_for(packer.sizes[patients]).max())
        rows = [members for _, members in packer.plan(patients, shape.doubled(doublings))]
        plans.setdefault(doublings, {})[device] = rows

    def rows_of(planned: list[np.ndarray], number: int, doublings: int) -> TimelineBatch:
        members = planned[number * rows_per_device :][:rows_per_device]
        members += [np.zeros(0, int)] * (rows_per_device - len(members))
        return stack([packer.pack(chosen, shape.doubled(doublings)) for chosen in members])

    rounds = []
    for doublings, by_device in sorted(plans.items()):
        for number in range(math.ceil(max(map(len, by_device.values())) / rows_per_device)):
            batch = stack([rows_of(by_device.get(device, []), number, doublings) for device in range(devices)])
            rounds.append((doublings, number, batch))
    return Packed(rounds, totals, events)
