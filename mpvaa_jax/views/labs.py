"""The `lab` view (§2.1.3): (item, value) pairs, with numbers binned by the row's range or by quantile."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mpvaa_jax.arrays import offsets
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables import text
from mpvaa_jax.views.facts import Facts

_LEVELS = ("low", "normal", "high")
_PASS_ROWS = 1_200_000
_THREADS = 2
_MOST_PASSES = 24


def _edges(values: Float[np.ndarray, " rows"], bins: int) -> list[float]:
    """Quantiles, moved to midway between two distinct values so that ties fall on one side."""
    values = np.sort(values)
    at = values[(np.arange(1, bins) * len(values) - 1) // bins]
    above = np.searchsorted(values, at, side="right")
    above = np.where(above == len(values), np.searchsorted(values, at), above)
    above = np.unique(above[above > 0])
    return [float(edge) for edge in (values[above - 1].astype(float) + values[above]) / 2]


def _text_features(cohort: Cohort, rows: np.ndarray) -> pd.Categorical:
    columns = [cohort.labs.item.array[rows], cohort.labs.text.array[rows]]
    return text.combine(columns, lambda item, value: item + "=text:" + value)


def fit(
    cohort: Cohort, training: Bool[np.ndarray, " visits"], config: ViewsConfig
) -> tuple[dict[str, int], dict[str, list[float]]]:
    """The features, each with the number of training patients behind it, and each item's bin edges."""
    labs = cohort.labs
    visit, value, level = (labs[name].to_numpy() for name in ("visit", "value", "level"))
    items, item, used = labs.item.cat.categories, labs.item.array.codes, training[visit]
    patient = cohort.visit_patient.astype(np.int32)
    features: dict[str, int] = {}
    edges: dict[str, list[float]] = {}

    # Rows are sorted by item a slice at a time: one argsort of them all would not fit the memory budget.
    slices = []
    for start in range(0, len(labs), _PASS_ROWS):
        part = slice(start, start + _PASS_ROWS)
        rows: np.ndarray = np.flatnonzero(used[part] & ~np.isnan(value[part])).astype(np.int32)
        own = item[part][rows]
        slices.append((start, rows[np.argsort(own, kind="stable")], offsets(np.bincount(own, minlength=len(items)))))
    for number, name in enumerate(items):
        rows = np.concatenate(
            [start + np.int64(0) + r[first[number] : first[number + 1]] for start, r, first in slices]
        )
        if not len(rows):
            continue
        seen = np.zeros(len(cohort.patient_ids), bool)
        seen[patient[visit[rows]]] = True
        patients = int(np.count_nonzero(seen))
        edges[name] = _edges(value[rows], config.lab_bins)
        ranged = level[rows] >= 0
        bins = [] if ranged.all() else [f"q{place}" for place in range(len(edges[name]) + 1)]
        features |= {f"{name}={label}": patients for label in (*(_LEVELS if ranged.any() else ()), *bins)}

    rows = np.flatnonzero(used & np.isnan(value))
    pairs = pd.DataFrame({"feature": _text_features(cohort, rows), "patient": patient[visit[rows]]})
    counts = pairs.drop_duplicates().feature.value_counts()
    features |= {name: int(count) for name, count in counts.items() if count >= config.min_term_patients}
    return dict(sorted(features.items())), edges


def encode(cohort: Cohort, features: pd.Index, edges: dict[str, list[float]]) -> Facts:
    labs, visits = cohort.labs, len(cohort.visits)
    items, visit = labs.item.cat.categories, labs.visit.to_numpy()
    most = max(map(len, edges.values()), default=0)
    limits = np.full((most, len(items)), np.inf)
    for number, name in enumerate(items):
        limits[: len(edges.get(name, ())), number] = edges.get(name, ())
    slots = [*_LEVELS, *(f"q{place}" for place in range(most + 1))]
    table = features.get_indexer([f"{name}={slot}" for name in items for slot in slots]).astype(np.int32)

    def some_visits(first: int, stop: int) -> Facts:
        rows = np.flatnonzero((visit >= first) & (visit < stop))
        item = labs.item.array.codes[rows].astype(np.int32)
        value, level = labs.value.to_numpy()[rows], labs.level.to_numpy()[rows]
        quantile = sum((value > limit[item] for limit in limits), start=np.int32(len(_LEVELS)))
        feature = table[item * len(slots) + np.where(level >= 0, level, quantile)]
        worded = np.isnan(value)
        names = _text_features(cohort, rows[worded])
        feature[worded] = text.per_row(names, features.get_indexer(names.categories), -1)
        return Facts.of(visit[rows], feature, labs.time.to_numpy()[rows], visits)

    cuts = np.linspace(0, visits, min(len(labs) // _PASS_ROWS + 1, _MOST_PASSES) + 1).astype(np.int32)
    with ThreadPoolExecutor(_THREADS) as pool:
        return Facts.merge(list(pool.map(some_visits, cuts[:-1], cuts[1:])))
