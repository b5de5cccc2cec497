"""The `lab` view (§2.1.3): (item, value) pairs, which are the raw features of eq. 2.

A result in a visit becomes one feature, in one of three ways:

- A number that has a reference range is `item=low`, `item=normal` or `item=high`.
- Any other number is `item=q0`, `item=q1` and so on, by the quantiles of the item's training values.
- A result in words is `item=text:words`. A row with no result has no feature.

Results are by far the most of a cohort's events, so they are read a slice at a time and never copied whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.schema import IN_WORDS, LAB
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.histogram import Histogram, rows_by_key

_LEVELS = ("low", "normal", "high")
"""The labels of the values 0, 1 and 2 of `cohort.labs.level`, which is -1 in a row that has no range."""
_ROWS_AT_ONCE = 1 << 20


def own_result_key(key: str, items: Mapping[str, str], *, has_number: bool = True) -> str:
    """Spells the key of a result as a model knows it. Only a plain number has a unit that its key does not name."""
    item, sign, words = key.partition(IN_WORDS)
    has_unit = item.endswith("]") or (has_number and not words)
    return items.get(item, item) + sign + words if has_unit else key


def _quantile_labels(edge_count: int) -> list[str]:
    return [f"q{number}" for number in range(edge_count + 1)]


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


class _Results(NamedTuple):
    """Some results in visits. `code` is a place among the categories of `cohort.events.code`."""

    visit: Int[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]
    code: Int[np.ndarray, " rows"]
    value: Float[np.ndarray, " rows"]
    level: Int[np.ndarray, " rows"]


def _results(cohort: Cohort, visits: Bool[np.ndarray, " visits"]) -> Iterator[_Results]:
    """Yields the results of some visits, a slice of the events at a time."""
    for first in range(0, len(cohort.events), _ROWS_AT_ONCE):
        events = cohort.events.iloc[first : first + _ROWS_AT_ONCE]
        visit = events.hindsight_visit_id.array.codes
        rows = np.flatnonzero(np.append(visits, False)[visit] & starts_with(events.code, LAB))
        columns = (visit, events.hindsight_time, events.code.array.codes, events.value, events.level)
        yield _Results(*(np.asarray(column)[rows] for column in columns))


def _items(cohort: Cohort) -> tuple[list[str], Int[np.ndarray, " codes"], list[str]]:
    """Gives the distinct codes of the events, the number of each one's item, and the items' keys."""
    codes = cohort.events.code.cat.categories.tolist()
    item, items = pd.factorize(np.array([code.partition(IN_WORDS)[0] for code in codes], object))
    return codes, item, items.tolist()


def _patient_counts(pairs: list[Int[np.ndarray, " _pairs"]]) -> dict[int, int]:
    """Counts the distinct patients of each number, among some `pair_keys` of a number and a patient."""
    keys = np.sort(np.concatenate([np.zeros(0, np.int64), *pairs]))
    number, _ = split_pair_keys(keys[np.diff(keys, prepend=-1) != 0])
    return pd.Series(number).value_counts().to_dict()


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
        """Counts some patients, none of whom has been counted before."""
        codes, item_of_code, items = _items(cohort)
        measured = []
        worded = []
        for results in _results(cohort, training):
            patient = cohort.visit_patient[results.visit]
            has_number = ~np.isnan(results.value)
            item = item_of_code[results.code[has_number]].astype(np.min_scalar_type(-len(items)))
            value = results.value[has_number]
            has_range = results.level[has_number] >= 0
            for number, rows in rows_by_key(item):
                numbers = self._numbers[items[number].removeprefix(LAB)]
                numbers.values.add(value[rows])
                numbers.with_range += int(np.count_nonzero(has_range[rows]))
            measured.append(pd.unique(pair_keys(item, patient[has_number])))
            worded.append(pd.unique(pair_keys(results.code[~has_number], patient[~has_number])))
        for number, patients in _patient_counts(measured).items():
            self._numbers[items[number].removeprefix(LAB)].patients += patients
        for number, patients in _patient_counts(worded).items():
            if IN_WORDS in codes[number]:
                self._texts[codes[number].removeprefix(LAB)] += patients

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


def encode(cohort: Cohort, features: pd.Index, edges: dict[str, list[float]], own: Mapping[str, str]) -> Facts:
    """Finds each visit's lab features, as places in `features`. `own` gives the model's key for an item."""
    codes, item_of_code, items = _items(cohort)
    code_feature = features.get_indexer([own_result_key(code, own).removeprefix(LAB) for code in codes])
    numbered = [place for place, key in enumerate(items) if key.startswith(LAB)]
    names = [own_result_key(items[place], own).removeprefix(LAB) for place in numbered]
    most_edges = max(map(len, edges.values()), default=0)
    labels = [*_LEVELS, *_quantile_labels(most_edges)]
    label_feature = np.full((len(items), len(labels)), -1)
    label_names = [f"{name}={label}" for name in names for label in labels]
    label_feature[numbered] = features.get_indexer(label_names).reshape(-1, len(labels))
    # An item that has fewer edges than the most is padded with edges that no value is above.
    item_edges = np.full((most_edges, len(items)), np.inf)
    for place, name in zip(numbered, names, strict=True):
        item_edges[: len(edges.get(name, ())), place] = edges.get(name, ())

    visits = len(cohort.visits)
    parts = [Facts.empty(visits)]
    for results in _results(cohort, np.ones(visits, bool)):
        item = item_of_code[results.code]
        # The quantiles' labels follow the levels', and a value's quantile is the number of edges below it.
        quantile_label = len(_LEVELS) + (results.value > item_edges[:, item]).sum(axis=0)
        label = np.where(results.level >= 0, results.level, quantile_label)
        feature = np.where(np.isnan(results.value), code_feature[results.code], label_feature[item, label])
        parts.append(Facts.of(results.visit, feature, results.time, visits))
    visit, feature, time = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("owner", "value", "time")
    )
    return Facts.of(visit, feature, time, visits)
