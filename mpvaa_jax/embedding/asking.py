"""Finds the histories that a user asks for, a shard at a time if the cohort is a store."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.batching.cuts import Cuts, check_known, check_word, every_cut_at, known_cuts_at
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.protocol import Recipe
from mpvaa_jax.records.moments import MomentTable, check_times, patients_of_moments, warn_of_instants
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.views.timeline import Timeline, encode


class Request(NamedTuple):
    """Some of the histories that were asked for, all of one shard.

    Attributes:
        timeline: The encoded shard.
        cuts: Where the histories end.
        ids: A name for each.
        places: Each one's row in the whole result, rising, [cuts].
    """

    timeline: Timeline
    cuts: Cuts
    ids: pd.Index
    places: Int[np.ndarray, " cuts"]

    def take(self, rows: slice) -> "Request":
        """Selects histories."""
        return Request(self.timeline, self.cuts[rows], self.ids[rows], self.places[rows])


class ShardRequests:
    """What is asked of a store, for a recipe that reads the stream.

    `timeline` is the store in the model's vocabulary. None of its tables is built.

    Attributes:
        count: How many histories get a vector.
    """

    def __init__(self, recipe: Recipe, timeline: Timeline, at: TableLike) -> None:
        self._recipe = recipe
        self._timeline = timeline
        self._at = at
        self._moments: pd.DataFrame | None = None
        cohort = timeline.cohort
        check_word(at)
        if isinstance(at, str) and at in ("patients", "visits"):
            self._first = offsets(cohort.visit_counts if at == "visits" else np.ones(len(cohort), int))
            self.count = int(self._first[-1])
            is_known = np.ones(self.count, bool)
        else:
            moments = MomentTable(at, cohort, "times").read()
            patient = patients_of_moments(moments, cohort)
            is_known = patient >= 0
            self._moments = moments.assign(patient=patient)[is_known].reset_index(drop=True)
            self.count = len(self._moments)
        if not is_known.all() or not self.count:
            check_known(is_known)

    def of_shards(self, numbers: range) -> Iterator[Request]:
        """Goes through some shards, and then warns about what the model could not use of them."""
        cohort = self._timeline.cohort
        keys = Counter[str]()
        instants = 0
        for number in numbers:
            places = self._places(cohort.shard_patients(number))
            if not len(places):
                continue
            reporter().say(f"Reading shard {number + 1:,} of {cohort.shard_count:,}.")
            shard = encode(cohort.shard(number), self._timeline.vocabulary, self._timeline.config)
            keys.update(shard.stream.key_counts())
            if self._moments is None:
                cuts, ids = every_cut_at(shard, self._at)
            else:
                cuts, ids = known_cuts_at(shard, self._moments.iloc[places])
                instants += check_times(self._moments.iloc[places], shard.cohort)
            yield Request(shard, cuts, ids, places)
        if keys:
            self._recipe.warn_about_keys(keys, dated=cohort.dated)
        warn_of_instants(instants, self.count, "times")

    def _places(self, patients: Int[np.ndarray, " patients"]) -> Int[np.ndarray, " _cuts"]:
        if self._moments is not None:
            return np.flatnonzero(self._moments.patient.isin(patients))
        _, places = spans(self._first[patients], self._first[patients + 1])
        return places
