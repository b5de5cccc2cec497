"""The `lab` view (§2.1.3): (item, value) pairs, which are the raw features of eq. 2.

A row of `cohort.labs` becomes one feature, in one of three ways:

- A number that has a reference range is `item=low`, `item=normal` or `item=high`.
- Any other number is `item=q0`, `item=q1` and so on, by the quantiles of the item's training values.
- A result in words is `item=text:words`. A row with no result has no feature.

The lab table is by far a cohort's largest, so it is read in passes and never copied whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables import text
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.histogram import Histogram

_LEVELS = ("low", "normal", "high")
"""The labels of the values 0, 1 and 2 of `cohort.labs.level`, which is -1 in a row that has no range."""
_PASS_ROWS = 1_200_000
"""About how many lab rows one pass handles."""
_MOST_PASSES = 24
"""Each pass of `encode` scans the whole table for its visits' rows, so their number is capped."""
_THREADS = 2


def own_result_key(key: str, items: Mapping[str, str], *, has_number: bool = True) -> str:
    """Spells the key of a result as a model knows it. Only a plain number has a unit that its key does not name."""
    item, sign, words = key.partition("=text:")
    has_unit = item.endswith("]") or (has_number and not words)
    return items.get(item, item) + sign + words if has_unit else key


def _quantile_labels(edge_count: int) -> list[str]:
    return [f"q{number}" for number in range(edge_count + 1)]


def _text_features(cohort: Cohort, rows: Int[np.ndarray, " rows"]) -> pd.Categorical:
    """Names the feature of each of these rows, whose results are in words."""
    columns = [cohort.labs.item.array[rows], cohort.labs.text.array[rows]]
    return text.combine(columns, lambda item, value: item + "=text:" + value)


def _quantile_edges(histogram: Histogram, bins: int) -> list[float]:
    """Finds the quantiles, moved to midway between two distinct values so that ties fall on one side.

    Examples:
        >>> _quantile_edges(Histogram.of(np.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0])), bins=3)
        [2.5, 4.5]
        >>> _quantile_edges(Histogram.of(np.array([0.0, 0.0, 0.0, 0.0, 0.0, 1.0])), bins=3)
        [0.5]
    """
    values = histogram.values
    quantiles = histogram.sorted_at((np.arange(1, bins) * len(histogram) - 1) // bins)
    # An edge goes above a quantile's ties, or below them if no value is larger.
    first_above = np.minimum(np.searchsorted(values, quantiles) + 1, len(values) - 1)
    first_above = np.unique(first_above[first_above > 0])
    midpoints = (values[first_above - 1].astype(float) + values[first_above]) / 2
    return midpoints.tolist()


class _SortedSlice(NamedTuple):
    """Some rows of a slice of the lab table, sorted by item. They count from `start`, so that 32 bits hold them."""

    start: int
    rows: Int[np.ndarray, " rows"]
    first_of_item: Int[np.ndarray, " bounds"]

    def rows_of(self, item: int) -> Int[np.ndarray, " item_rows"]:
        rows = self.rows[self.first_of_item[item] : self.first_of_item[item + 1]]
        return rows + np.int64(self.start)


def _numeric_rows_by_item(
    labs: pd.DataFrame, is_training: Bool[np.ndarray, " labs"]
) -> Iterator[tuple[str, Int[np.ndarray, " _rows"]]]:
    """Yields each item's name and its training rows that hold a number, if it has any."""
    if labs.empty:  # A cohort that was cut down to patients without labs still lists the items.
        return
    item_names = labs.item.cat.categories
    item = labs.item.array.codes
    value = labs.value.to_numpy()

    # Rows are sorted by item a slice at a time: one argsort of them all would not fit the memory budget.
    slices = []
    for start in range(0, len(labs), _PASS_ROWS):
        part = slice(start, start + _PASS_ROWS)
        rows: np.ndarray = np.flatnonzero(is_training[part] & ~np.isnan(value[part])).astype(np.int32)
        row_item = item[part][rows]
        sorted_rows = rows[np.argsort(row_item, kind="stable")]
        first_of_item = offsets(np.bincount(row_item, minlength=len(item_names)))
        slices.append(_SortedSlice(start, sorted_rows, first_of_item))

    for number, name in enumerate(item_names):
        rows = np.concatenate([sorted_slice.rows_of(number) for sorted_slice in slices])
        if len(rows):
            yield name, rows


@dataclass
class _Numbers:
    """What the training patients' numbers of one item are like."""

    values: Histogram = field(default_factory=Histogram)
    patients: int = 0
    with_range: int = 0


class LabTally:
    """Counts the training patients' lab results, a shard at a time, and then chooses the view's features."""

    def __init__(self) -> None:
        self._numbers: dict[str, _Numbers] = defaultdict(_Numbers)
        self._texts = Counter[str]()

    def add(self, cohort: Cohort, training: Bool[np.ndarray, " visits"]) -> None:
        """Counts some patients.

        `cohort` is their records. None of them has been counted before.
        """
        visit = cohort.labs.visit.to_numpy()
        value = cohort.labs.value.to_numpy()
        level = cohort.labs.level.to_numpy()
        visit_patient = cohort.visit_patient.astype(np.int32)
        is_training = training[visit]
        for name, rows in _numeric_rows_by_item(cohort.labs, is_training):
            has_item = np.zeros(len(cohort), bool)
            has_item[visit_patient[visit[rows]]] = True
            numbers = self._numbers[name]
            numbers.values.add(value[rows])
            numbers.patients += int(np.count_nonzero(has_item))
            numbers.with_range += int(np.count_nonzero(level[rows] >= 0))

        rows = np.flatnonzero(is_training & np.isnan(value))
        pairs = pd.DataFrame({"feature": _text_features(cohort, rows), "patient": visit_patient[visit[rows]]})
        self._texts.update(pairs.drop_duplicates().feature.value_counts().to_dict())

    def fit(self, config: ViewsConfig) -> tuple[dict[str, int], dict[str, list[float]]]:
        """Chooses the view's features and bins.

        Returns the features, sorted by name, each with its number of training patients; and each item's bin edges. All
        the features of an item's numbers count the patients who have any number for that item.
        """
        features: dict[str, int] = {}
        edges: dict[str, list[float]] = {}
        for name, numbers in sorted(self._numbers.items()):
            edges[name] = _quantile_edges(numbers.values, config.lab_bins)
            labels: list[str] = []
            if numbers.with_range:
                labels += _LEVELS
            if numbers.with_range < len(numbers.values):
                labels += _quantile_labels(len(edges[name]))
            features |= {f"{name}={label}": numbers.patients for label in labels}
        features |= {name: patients for name, patients in self._texts.items() if patients >= config.min_term_patients}
        return dict(sorted(features.items())), edges


class _LabEncoder:
    """Turns lab rows into features, through tables that are built once for all passes."""

    def __init__(
        self, cohort: Cohort, features: pd.Index, edges: dict[str, list[float]], items: Mapping[str, str]
    ) -> None:
        self._items = items
        self._cohort = cohort
        self._features = features
        self._visit = cohort.labs.visit.to_numpy()
        item_names = self._own(cohort.labs.item.cat.categories)
        most_edges = max(map(len, edges.values()), default=0)
        self._labels = [*_LEVELS, *_quantile_labels(most_edges)]

        # An item that has fewer edges than the most is padded with edges that no value is above.
        self._edges = np.full((most_edges, len(item_names)), np.inf)
        feature_names: list[str] = []
        for item, name in enumerate(item_names):
            item_edges = edges.get(name, ())
            self._edges[: len(item_edges), item] = item_edges
            feature_names.extend(f"{name}={label}" for label in self._labels)
        # The feature of each item and label, or -1, at `item * len(labels) + label`.
        self._feature_table = features.get_indexer(feature_names).astype(np.int32)

    def _own(self, names: pd.Index) -> list[str]:
        return [own_result_key(f"lab//{name}", self._items).removeprefix("lab//") for name in names]

    def encode_visits(self, first: int, stop: int) -> Facts:
        """Encodes the rows of the visits in `range(first, stop)`."""
        labs = self._cohort.labs
        rows = np.flatnonzero((self._visit >= first) & (self._visit < stop))
        value = labs.value.to_numpy()[rows]
        feature = self._number_features(rows, value)
        is_text = np.isnan(value)
        names = _text_features(self._cohort, rows[is_text])
        feature[is_text] = text.per_row(names, self._features.get_indexer(self._own(names.categories)), -1)
        return Facts.of(self._visit[rows], feature, labs.time.to_numpy()[rows], len(self._cohort.visits))

    def _number_features(
        self, rows: Int[np.ndarray, " rows"], value: Float[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Gives each row's feature, or -1, as if every row held a number."""
        labs = self._cohort.labs
        item = labs.item.array.codes[rows].astype(np.int32)
        level = labs.level.to_numpy()[rows]
        # The quantiles' labels follow the levels', and a value's quantile is the number of edges below it.
        quantile_label = np.full(len(rows), len(_LEVELS), np.int32)
        for edge_of_item in self._edges:
            quantile_label += value > edge_of_item[item]
        label = np.where(level >= 0, level, quantile_label)
        return self._feature_table[item * len(self._labels) + label]


def encode(cohort: Cohort, features: pd.Index, edges: dict[str, list[float]], items: Mapping[str, str]) -> Facts:
    """Finds each visit's lab features.

    Returns each visit's features, as places in `features`. A result that has no feature there is left out.
    """
    encoder = _LabEncoder(cohort, features, edges, items)
    passes = min(len(cohort.labs) // _PASS_ROWS + 1, _MOST_PASSES)
    visit_bounds = np.linspace(0, len(cohort.visits), passes + 1).astype(np.int32)
    with ThreadPoolExecutor(_THREADS) as pool:
        parts = list(pool.map(encoder.encode_visits, visit_bounds[:-1], visit_bounds[1:]))
    return Facts.merge(parts)
