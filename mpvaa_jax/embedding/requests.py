"""The histories that a table of queries asks for. Every command finds them here, a shard at a time."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.queries import check_times, patients_of_queries, warn_of_instants
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.recipes.protocol import Recipe
from mpvaa_jax.views.cuts import Cuts, cuts_at, has_code, hindsight_cuts, patients_of
from mpvaa_jax.views.encoded import EncodedCohort


class Request(NamedTuple):
    """Some of the histories that were asked for, all of one shard.

    Attributes:
        encoded: The encoded shard.
        cuts: Where the histories end.
        ids: A name for each.
        places: Each one's row in the whole result, rising, [cuts].
    """

    encoded: EncodedCohort
    cuts: Cuts
    ids: pd.Index
    places: Int[np.ndarray, " cuts"]

    def take(self, rows: Any) -> "Request":
        """Selects histories, by a slice, a mask or their numbers."""
        return Request(self.encoded, self.cuts[rows], self.ids[rows], self.places[rows])


class Requests:
    """The queries that get a vector: those of a known patient or visit, with a code by then if the recipe needs one.

    Attributes:
        rows: Their rows in the table of queries.
        has_known_id: Whether the cohort has the patient or the visit of any query.
        ids: A name for each: `patient_id`, with `visit_id` or `time` if the queries have one.
    """

    def __init__(self, recipe: Recipe, encoded: EncodedCohort, queries: pd.DataFrame) -> None:
        if recipe.needs_codes:
            encoded = dataclasses.replace(encoded, cohort=encoded.cohort.whole())
        self._recipe = recipe
        self._timeline = encoded
        self._asked = len(queries)
        cohort = encoded.cohort
        patient = patients_of_queries(queries, cohort)
        self.has_known_id = bool((patient >= 0).any())
        is_answered = has_code(cohort, hindsight_cuts(cohort, queries)) if recipe.needs_codes else patient >= 0
        self.rows = np.flatnonzero(is_answered)
        self._queries = queries if is_answered.all() else queries.iloc[self.rows]
        self._patient = patient[self.rows]
        self.ids = self._names()

    def __len__(self) -> int:
        return len(self.rows)

    def _names(self) -> pd.Index:
        cohort = self._timeline.cohort
        patient_ids = cohort.patient_ids[self._patient].astype(str)
        if "visit_id" in self._queries:
            return pd.MultiIndex.from_arrays([patient_ids, self._queries.visit_id.astype(str)])
        if "time" in self._queries:
            time = self._queries.time.to_numpy(float)
            level = pd.Index(dates.timestamps(time) if cohort.dated else time, name="time")
            return pd.MultiIndex.from_arrays([patient_ids, level])
        return patient_ids

    def warn_of_left_out(self) -> None:
        """Warns of the queries that get no vector, and raises InputError if none does."""
        needs_codes = self._recipe.needs_codes
        if not len(self):
            lack = "has a code. Check the ids and the times" if needs_codes else "is in the cohort. Check the ids"
            raise InputError(f"None of the {self._asked:,} requested histories {lack}.")
        if len(self) < self._asked:
            why = "no such id, or no code known by then" if needs_codes else "no such id"
            warn(f"{self._asked - len(self):,} of {self._asked:,} histories get no vector: {why}.")

    def select(self, is_wanted: Bool[np.ndarray, " histories"]) -> Iterator[Request]:
        """Cuts some of the histories, and loads only the shards that have one. It warns of nothing."""
        cohort = self._timeline.cohort
        for number in range(cohort.shard_count):
            places = np.flatnonzero(is_wanted & np.isin(self._patient, cohort.shard_patients(number)))
            if len(places):
                if cohort.shard_count > 1:
                    reporter().say(f"Reading shard {number + 1:,} of {cohort.shard_count:,}.")
                yield self._request(self._timeline.shard(number), places)

    def _request(self, shard: EncodedCohort, places: Int[np.ndarray, " histories"]) -> Request:
        queries = self._queries if len(places) == len(self) else self._queries.iloc[places]
        return Request(shard, cuts_at(shard, queries, needs_codes=self._recipe.needs_codes), self.ids[places], places)

    def of_host(self, host: int = 0, hosts: int = 1) -> Iterator[Request]:
        """Cuts one host's share of the histories, and warns about what the model cannot use of them."""
        cohort = self._timeline.cohort
        keys = Counter[str]()
        instants = 0
        for request in self.select(self._share(host, hosts)):
            if cohort.shard_count > 1:
                keys.update(request.encoded.stream.key_counts())
            else:
                self._recipe.warn_about_gaps(request.encoded)
            if "time" in self._queries:
                instants += check_times(self._queries.iloc[request.places], request.encoded.cohort)
            self._recipe.warn_about_long(request.encoded, request.cuts)
            yield request
            del request  # Or its shard would stay in memory while the next is read.
        if keys:
            self._recipe.warn_about_keys(keys, self._timeline)
        warn_of_instants(instants, self._asked, "times")

    def _share(self, host: int, hosts: int) -> Bool[np.ndarray, " histories"]:
        """Gives each host whole shards in turn, or an equal run of the histories if there is only one shard."""
        cohort = self._timeline.cohort
        if cohort.shard_count == 1 or hosts == 1:
            return np.arange(len(self)) * hosts // max(len(self), 1) == host
        own = [cohort.shard_patients(number) for number in range(host, cohort.shard_count, hosts)]
        return np.isin(self._patient, np.concatenate([np.zeros(0, int), *own]))

    def with_history(self) -> Iterator[Request]:
        """Does what `of_host` does, without the histories that are empty. `places` are then rows of the queries."""
        for request in self.of_host():
            request = request._replace(places=self.rows[request.places])
            if not self._recipe.needs_codes:
                stream = request.encoded.stream
                cuts = request.cuts
                patient = patients_of(request.encoded.cohort, cuts)
                request = request.take(stream.stops(patient, cuts.time, cuts.visit) > stream.first[patient])
            yield request
