"""Finds subtypes: clusters of patients, how stable they are, and what sets each apart."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from mpvaa_jax.analysis.histories import at_for
from mpvaa_jax.analysis.subtypes.page import PatientMap, check_outputs, draw_map, render_page, write_outputs
from mpvaa_jax.analysis.subtypes.partitions import LEAST_VALLEY, STABLE_OVERLAP, Division, divide, nearest_centre
from mpvaa_jax.analysis.subtypes.places import Points, amount_of_record, place
from mpvaa_jax.analysis.subtypes.shuffling import shuffled_records
from mpvaa_jax.analysis.subtypes.traits import OUTCOME_COLUMNS, find_traits, headline, outcomes_by_cluster
from mpvaa_jax.embedding import Model
from mpvaa_jax.embedding.pieces import join_in_memory
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.files import PathLike
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.queries import patients_of_queries
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.choosing import name_label_tables
from mpvaa_jax.tasks.label_table import LabelTable, read_labels

_MOST_CLUSTERS = 10
"""The most that are tried if the user gives no number."""
_PATIENTS_A_CLUSTER = 10
_SHUFFLES = 5
_MOST_FITTED = 5000
"""The clusters are found in a sample of this many patients, and every patient then goes to the nearest."""


@dataclass(frozen=True, eq=False, repr=False)
class Subtypes:
    """Clusters of patients. Get one from `cluster`. They are numbered from 1, about in order of size.

    Attributes:
        stable: Whether they come back under resampling, are better separated than chance, and have a valley between
            them. If not, the tables describe a division that was tried, and not subtypes.
        verdict: The same in words.
        assignments: Each patient's `cluster`, and their place `x` and `y` on the map, indexed by `patient_id`.
        clusters: Each one's number of `patients`, its `stability` from 0 to 1, whether it is `stable`, and its
            strongest `traits` in words, indexed by `cluster`.
        traits: What sets each `cluster` apart, the strongest first. A row has a `group` (codes, labs, notes or
            demographics), a `key` and a `name`. Its `measure` is the "share" of patients who have it, or the "mean" of
            their numbers, `in_cluster` and `in_others`. `effect` is the difference in standard deviations.
        outcomes: For each `label`, `outcome` and `cluster`: its `cases`, and their `value` from `low` to `high`.
        candidates: For each number `k` that was tried: the mean `stability`, the `silhouette`, the
            `chance_silhouette`, the deepest `valley` around a cluster in standard errors, and whether that is `stable`.
    """

    stable: bool
    verdict: str
    assignments: pd.DataFrame
    clusters: pd.DataFrame
    traits: pd.DataFrame
    outcomes: pd.DataFrame
    candidates: pd.DataFrame
    _map: PatientMap = field(repr=False)

    @functools.cached_property
    def figures(self) -> dict[str, Any]:
        """The page's plot as a matplotlib figure, under the name `map`."""
        return {"map": draw_map(self._map)}

    def _repr_html_(self) -> str:
        return render_page(self, self._map, inline=True)

    def __repr__(self) -> str:
        return f"Subtypes({len(self.clusters)} clusters of {len(self.assignments):,} patients, stable={self.stable})"


class _Histories:
    """One history of each patient of whom the model can read anything, with its `vectors` and its `patient_ids`."""

    def __init__(self, model: Model, cohort: Cohort, at: Any) -> None:
        self._requests = model.requests_at(cohort, at_for(cohort.patient_ids, at))
        patient_ids = self._requests.ids.get_level_values("patient_id")
        if patient_ids.has_duplicates:
            example = patient_ids[patient_ids.duplicated()][0]
            raise InputError(f"`at` must have one row for each patient, and has several for {example!r}.")
        vectors, _ = join_in_memory(model.pieces_of(self._requests.of_host()), len(self._requests))
        self._is_read = np.asarray(vectors.any(axis=1))
        unread = (~self._is_read).sum()
        if unread:
            warn(f"{unread:,} of {len(vectors):,} patients have no history by then, and are in no cluster.")
        self.vectors = vectors[self._is_read]
        self.patient_ids = patient_ids[self._is_read]

    def by_shard(self) -> Iterator[Request]:
        """Cuts them again, with their rows in `vectors` as their places."""
        row = np.cumsum(self._is_read) - 1
        return (request._replace(places=row[request.places]) for request in self._requests.select(self._is_read))


def _counts_to_try(k: int | None, vectors: np.ndarray) -> list[int]:
    if k is not None and (not isinstance(k, int | np.integer) or k < 2):
        raise InputError(f"k must be a whole number from 2, not {k!r}.")
    distinct = len(np.unique(vectors[:_MOST_FITTED], axis=0))
    most = min(distinct, min(len(vectors), _MOST_FITTED) // _PATIENTS_A_CLUSTER)
    if most < (k or 2):
        raise InputError(
            f"{len(vectors):,} patients, with {distinct:,} distinct vectors, are too few for {k or 2} clusters. "
            f"Each needs {_PATIENTS_A_CLUSTER} patients, and a vector of its own."
        )
    return [k] if k else list(range(2, min(most, _MOST_CLUSTERS) + 1))


def _places(model: Model, histories: _Histories, sample: np.ndarray, seed: int) -> tuple[Points, list[Points]]:
    """Places the patients, and places each shuffle of the sample's records in the same way, to stand for chance."""
    vectors = histories.vectors
    total = np.zeros_like(vectors)
    sampled = np.zeros((_SHUFFLES, len(sample), model.width), vectors.dtype)
    generators = [np.random.default_rng([seed, number]) for number in range(_SHUFFLES)]
    for encoded, cuts, _, places in histories.by_shard():
        in_sample = pd.Index(sample).get_indexer(places)
        for number, rng in enumerate(generators):
            records = dataclasses.replace(encoded, cohort=shuffled_records(encoded.cohort, rng))
            shuffled = model.vectors(model.batches_at(records, cuts))
            total[places] += shuffled
            sampled[number, in_sample[in_sample >= 0]] = shuffled[in_sample >= 0]
    by_chance = []
    for shuffled in sampled:
        mean_of_others = (total[sample] - shuffled) / (_SHUFFLES - 1)
        by_chance.append(place(shuffled, amount_of_record(mean_of_others)))
    return place(vectors, amount_of_record(total / _SHUFFLES)), by_chance


def _chosen(divisions: list[Division]) -> Division:
    """Picks the stable division that is best separated beyond chance, or if none is stable, the best of the others."""
    stable = [division for division in divisions if division.is_stable]
    if not stable:
        return max(divisions, key=lambda division: division.lead)
    # Cutting a true cluster in two hardly changes the lead, but its halves are not stable.
    return max(stable, key=lambda division: (division.stand_apart.all(), division.lead * division.stability.min()))


def _verdict(division: Division, *, is_only: bool) -> str:
    count = len(division.centres)
    figures = (
        f"stability {division.stability.mean():.2f}, where {STABLE_OVERLAP} is needed; "
        f"silhouette {division.silhouette:.2f}, against {division.chance_silhouette:.2f} by chance; "
        f"a valley of {max(0, division.valley.max()):.1f} standard errors, where {LEAST_VALLEY:g} are needed"
    )
    if not division.is_stable:
        tried = f"The division into {count}" if is_only else f"The best division, into {count},"
        flaw = "only cuts through one cloud" if division.valley.max() < LEAST_VALLEY else "is no evidence of subtypes"
        return f"There are no stable clusters. {tried} {flaw} ({figures})."
    stable = int(division.stand_apart.sum())
    found = f"{count} stable clusters" if stable == count else f"{count} clusters, {stable} of them stable"
    return f"There are {found} ({figures})."


def _outcomes(tables: dict[str, LabelTable], cohort: Cohort, assigned: pd.Series, model: Model) -> pd.DataFrame:
    cluster_of = np.append(assigned.reindex(cohort.patient_ids, fill_value=-1), -1)
    found = []
    for name, table in tables.items():
        patient = patients_of_queries(table.queries, cohort)
        found.append(outcomes_by_cluster(name, table, cluster_of[patient], patient, model.config.eval))
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame(columns=OUTCOME_COLUMNS)


def cluster(
    model: Model,
    cohort: Cohort,
    *,
    k: int | None = None,
    labels: Any = None,
    at: Any = "patients",
    out: PathLike | None = None,
    seed: int = 0,
) -> Subtypes:
    """Finds subtypes of patients by k-means on their vectors, and says whether they are stable.

    What the mere amount of a record explains is first taken out of the vectors, as docs/subtypes.md describes.

    Args:
        model: A trained model.
        cohort: The records.
        k: How many clusters. By default the best number from 2 to 10 is chosen.
        labels: Outcomes to show by cluster, as `evaluate` takes them. They need no time, and change no cluster.
        at: Where each patient's history ends: "patients", a time, or a table with one row for each.
        out: A folder for the tables as CSV, and for one offline page. Without one, nothing is written.
        seed: The seed of the clustering and of the resampling.

    Returns:
        The clusters.

    Raises:
        InputError: The patients are too few for `k`, `at` or the labels cannot be read, or an output would replace a
            file that is not the program's own.

    Examples:
        >>> subtypes = mpvaa.cluster(mpvaa.restore("runs/first"), mpvaa.read("data/records"), k=4)
        >>> list(subtypes.clusters.columns), len(subtypes.assignments)
        (['patients', 'stability', 'stable', 'traits'], 300)
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise InputError(f"seed must be a whole number from 0 to 2**31, not {seed!r}.")
    output = None if out is None else check_outputs(out)
    tables = {name: read_labels(source, cohort, timeless=True) for name, source in name_label_tables(labels).items()}
    histories = _Histories(model, cohort, at)
    vectors = histories.vectors
    sample = np.random.default_rng(seed).permutation(len(vectors))[:_MOST_FITTED]
    counts = _counts_to_try(k, vectors[sample])

    reporter().say(f"Embedding {_SHUFFLES} shuffles of the records, to see what their amount and chance explain.")
    points, by_chance = _places(model, histories, sample, seed)
    reporter().say(f"Clustering {len(sample):,} patients, and resampling them.")
    # A resample may have fewer distinct patients than there are clusters, which its overlaps then show.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        divisions = divide(points[sample], by_chance, counts, seed)
    division = _chosen(divisions)

    assigned = pd.Series(nearest_centre(points, division.centres) + 1, histories.patient_ids, name="cluster")
    traits = find_traits(histories.by_shard(), assigned.to_numpy(), cohort.names)
    numbers = pd.RangeIndex(1, len(division.centres) + 1, name="cluster")
    clusters = {
        "patients": assigned.value_counts().reindex(numbers, fill_value=0),
        "stability": division.stability,
        "stable": division.is_stable & division.stand_apart,
        "traits": [headline(traits[traits.cluster == number]) for number in numbers],
    }
    candidates = [
        (tried.stability.mean(), tried.silhouette, tried.chance_silhouette, tried.valley.max(), tried.is_stable)
        for tried in divisions
    ]
    places = np.pad(points, ((0, 0), (0, 3)))  # Zeros stand in where there are fewer than four components.
    subtypes = Subtypes(
        stable=division.is_stable,
        verdict=_verdict(division, is_only=len(divisions) == 1),
        assignments=assigned.to_frame().assign(x=places[:, 0], y=places[:, 1]),
        clusters=pd.DataFrame(clusters, numbers),
        traits=traits,
        outcomes=_outcomes(tables, cohort, assigned, model),
        candidates=pd.DataFrame(
            candidates, pd.Index(counts, name="k"), ["stability", "silhouette", "chance_silhouette", "valley", "stable"]
        ),
        _map=PatientMap(places[sample, :4], assigned.to_numpy()[sample], cohort.synthetic),
    )
    if output:
        write_outputs(output, subtypes, subtypes._map)
    return subtypes
