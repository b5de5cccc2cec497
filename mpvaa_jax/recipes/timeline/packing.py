"""Packs one host's share of a training step. It needs no JAX and no cohort, so a worker process can do it."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from mpvaa_jax.recipes.batches import stack
from mpvaa_jax.recipes.timeline.asking import draw_queries
from mpvaa_jax.recipes.timeline.events import NO_TOKEN, EventTokens
from mpvaa_jax.recipes.timeline.moments import Queries, Stretches, build_places
from mpvaa_jax.recipes.timeline.outcomes import Futures, Outcomes
from mpvaa_jax.recipes.timeline.rows import Packer, RowShape, TimelineBatch
from mpvaa_jax.recipes.timeline.syllabus import Syllabus
from mpvaa_jax.views.follow_up import FollowUp


class TrainingRow(NamedTuple):
    """A row, with what followed its queries."""

    inputs: TimelineBatch
    outcomes: Outcomes


class Draws(NamedTuple):
    """What is random about a step's patients. It is drawn without their events, so every host draws it for all.

    Attributes:
        skipped: How many of each one's first moments are read as one, [patients].
        phase: The share of a moment by which the bounds between each one's moments are moved, [patients].
        seed: The seed of each one's queries, [patients].
        dropped: The views that each one is read without, [patients, views].
    """

    skipped: Int[np.ndarray, " patients"]
    phase: Float[np.ndarray, " patients"]
    seed: Int[np.ndarray, " patients"]
    dropped: Bool[np.ndarray, "patients views"]

    @classmethod
    def of(
        cls,
        moments: Int[np.ndarray, " patients"],
        limit: int,
        dropout: Float[np.ndarray, " views"],
        rng: np.random.Generator,
    ) -> "Draws":
        """Draws for some patients. A record of more than `limit` moments gives a random stretch of that many."""
        skipped = rng.integers((moments - limit).clip(0) + 1)
        phase = rng.random(len(moments))
        seed = rng.integers(2**31, size=len(moments))
        return cls(skipped, phase, seed, rng.binomial(1, dropout, (len(moments), len(dropout))) > 0)

    def take(self, patients: Int[np.ndarray, " taken"]) -> "Draws":
        """Selects patients."""
        return Draws(*(column[patients] for column in self))


class Share(NamedTuple):
    """One host's patients in one step, with all that is needed to pack them.

    Attributes:
        events: Their events. Each patient has at least one.
        follow_up: When they were followed.
        draws: What was drawn for them.
        patient_hash: A hash of each one's id, [patients].
        device: The device of this host that each goes to, [patients].
        hidden: The codes to read as the unknown code, [tokens].
        limit: `views.max_tokens`.
        token_view: Each token's place among the views, [tokens].
    """

    events: EventTokens
    follow_up: FollowUp
    draws: Draws
    patient_hash: UInt32[np.ndarray, " patients"]
    device: Int[np.ndarray, " patients"]
    hidden: Bool[np.ndarray, " tokens"] | None
    limit: int
    token_view: Int[np.ndarray, " tokens"]


class Packed(NamedTuple):
    """A host's rows of one step.

    Attributes:
        rounds: For each round, how often the usual shape was doubled, how many rounds of that shape came before it,
            and its rows, with the leading axes [devices, rows].
        totals: What this host adds to the number that each loss's sum is divided by.
        events: How many events it read.
    """

    rounds: list[tuple[int, int, TrainingRow]]
    totals: dict[str, int]
    events: int


def _stretches(share: Share) -> Stretches:
    events = share.events
    first_moment = events.moment[events.first[:-1]] + share.draws.skipped
    stop = np.minimum(np.searchsorted(events.moment, first_moment + share.limit), events.first[1:])
    earliest = events.hours[np.searchsorted(events.moment, first_moment)]
    return Stretches(np.arange(len(stop)), stop, share.draws.phase, earliest)


def _queries(
    share: Share, stretches: Stretches
) -> tuple[Queries, Float[np.ndarray, " queries"], Bool[np.ndarray, " queries"]]:
    """Draws the queries within each stretch, and says how long each was followed, and whether until death.

    Each stretch is also asked about at its end. Only hindsight finds that, so it is reconstructed and has no future.
    """
    drawn = draw_queries(share.events, share.follow_up, share.draws.seed)
    is_inside = (drawn.hours >= stretches.earliest[drawn.stretch]) & (drawn.stop <= stretches.stop[drawn.stretch])
    drawn = Queries(*(column[is_inside] for column in drawn))
    followed, dies = share.follow_up.after(drawn.stretch, drawn.hours)

    lacks_end = ~np.isin(stretches.stop, drawn.stop)
    stop = stretches.stop[lacks_end]
    ends = Queries(stretches.patient[lacks_end], stop, share.events.hours[stop - 1])
    at = np.searchsorted(drawn.stop, stop)
    queries = Queries(*(np.insert(column, at, added) for column, added in zip(drawn, ends, strict=True)))
    return queries, np.insert(followed, at, 0), np.insert(dies, at, False)


def _packer(share: Share, stretches: Stretches, queries: Queries) -> Packer:
    def is_read(patient: Int[np.ndarray, " events"], event: Int[np.ndarray, " events"]) -> Bool[np.ndarray, " events"]:
        """The events of a dropped view are still forecast."""
        token = share.events.key_tokens[share.events.key[event], 0]
        return (token == NO_TOKEN) | ~share.draws.dropped[patient, share.token_view[token]]

    keep = is_read if share.draws.dropped.any() else None
    places = build_places(share.events, stretches, queries, keep=keep, hidden=share.hidden)
    return Packer(places, share.patient_hash, np.arange(len(queries.stretch)))


def sizes_of(share: Share) -> Int[np.ndarray, "patients 3"]:
    """Measures a share without packing it."""
    stretches = _stretches(share)
    queries, _, _ = _queries(share, stretches)
    return _packer(share, stretches, queries).sizes


def count_occurrences(share: Share, syllabus: Syllabus) -> int:
    """Counts the occurrences that a share's rows would list."""
    return Futures(share.events, *_queries(share, _stretches(share)), syllabus).counts.sum()


def pack_share(
    share: Share, syllabus: Syllabus, shape: RowShape, occurrence_room: int, devices: int, rows_per_device: int
) -> Packed:
    """Lays each device's patients in rows. A device's rows do not depend on those of any other.

    `shape` is the usual shape of a row. It is doubled for a device until each of its patients fits. A row holds
    `occurrence_room` occurrences for each entry, and a patient who has more takes up more entries.
    """
    stretches = _stretches(share)
    queries, followed, dies = _queries(share, stretches)
    futures = Futures(share.events, queries, followed, dies, syllabus)
    packer = _packer(share, stretches, queries)
    packer.sizes[:, -1] = np.maximum(packer.sizes[:, -1], -(-futures.counts // occurrence_room))
    plans: dict[int, dict[int, list[np.ndarray]]] = {}
    for device in np.unique(share.device).tolist():
        patients = np.flatnonzero(share.device == device)
        doublings = int(shape.doublings_for(packer.sizes[patients]).max())
        rows = [members for _, members in packer.plan(patients, shape.doubled(doublings))]
        plans.setdefault(doublings, {})[device] = rows

    def training_row(chosen: Int[np.ndarray, " chosen"], shape: RowShape) -> TrainingRow:
        row = packer.pack(chosen, shape)
        seed = int(row.patient[0])
        return TrainingRow(row, futures.of_row(row.index[row.mask], shape.slots, occurrence_room * shape.entries, seed))

    def rows_of(planned: list[np.ndarray], number: int, doublings: int) -> TrainingRow:
        members = planned[number * rows_per_device :][:rows_per_device]
        members += [np.zeros(0, int)] * (rows_per_device - len(members))
        return stack([training_row(chosen, shape.doubled(doublings)) for chosen in members])

    rounds = []
    for doublings, by_device in sorted(plans.items()):
        for number in range(math.ceil(max(map(len, by_device.values())) / rows_per_device)):
            batch = stack([rows_of(by_device.get(device, []), number, doublings) for device in range(devices)])
            rounds.append((doublings, number, batch))
    totals = {"reconstruction": len(followed), "forecast": int(np.count_nonzero(followed))}
    return Packed(rounds, totals, int((stretches.stop - share.events.first[:-1]).sum()))
