"""The `dem` view (§2.1.3): age, weight and gender as bins, which are the raw features of eq. 2.

Four more attributes of a visit are binned as well, and serve `model.raw_features` alone.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.readers.tables.dates import DAY
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.facts import Facts

_PUBLISHED = ("age", "weight", "gender")
"""The attributes that the paper uses."""
_DECADES = np.arange(10, 100, 10)
_STAY_DAYS = (1, 3, 7, 14)
_GAP_DAYS = (7, 30, 90, 365)
_TYPES = pd.Index(["inpatient", "emergency", "outpatient"])
_GENDERS = pd.Index(["M", "F"])


class _Attribute(NamedTuple):
    """One attribute of every visit: its bin, or -1 where it is missing, and when it became known."""

    bin: Int[np.ndarray, " visits"]
    time: pd.Series


def _bin_counts(config: ViewsConfig) -> dict[str, int]:
    """Says how many bins each attribute has, in the order of the features. The paper's three come first."""
    return {
        "age": len(config.age_edges) + 1,
        "weight": len(config.bmi_edges) + 1,
        "gender": len(_GENDERS),
        "decade": len(_DECADES) + 1,
        "type": len(_TYPES),
        "stay": len(_STAY_DAYS) + 1,
        "gap": len(_GAP_DAYS) + 1,
    }


def feature_names(config: ViewsConfig) -> list[str]:
    """Names the view's features, which depend on the settings alone.

    Examples:
        >>> feature_names(ViewsConfig())[:6]
        ['age=0', 'age=1', 'age=2', 'age=3', 'weight=0', 'weight=1']
    """
    names: list[str] = []
    for attribute, bins in _bin_counts(config).items():
        names.extend(f"{attribute}={number}" for number in range(bins))
    return names


def dice_features(config: ViewsConfig) -> int:
    """Counts the features that go into eq. 2, which are the first ones."""
    bin_counts = _bin_counts(config)
    return sum(bin_counts[attribute] for attribute in _PUBLISHED)


def _bin(values: pd.Series, edges: tuple[float, ...] | np.ndarray) -> Int[np.ndarray, " visits"]:
    """Gives each value's bin, or -1 if it is missing. A value on an edge goes in the bin above it."""
    return np.where(values.isna(), -1, np.searchsorted(edges, values, side="right"))


def _weight_bin(visits: pd.DataFrame, config: ViewsConfig) -> Int[np.ndarray, " visits"]:
    """Bins the body mass index where the height is known, and the weight itself elsewhere."""
    bmi = visits.weight_kg / (visits.height_cm / 100) ** 2
    return np.where(bmi.notna(), _bin(bmi, config.bmi_edges), _bin(visits.weight_kg, config.weight_edges))


def _attributes(cohort: Cohort, config: ViewsConfig) -> dict[str, _Attribute]:
    """Bins every attribute of every visit."""
    visits = cohort.visits
    # Without dates the times only give the order, so stays and gaps are missing.
    day = DAY if cohort.dated else np.nan
    stay_days = (visits.end - visits.start) / day
    previous_end = visits.end.groupby(cohort.visit_patient).shift()
    gap_days = (visits.start - previous_end).clip(lower=0) / day
    return {
        "age": _Attribute(_bin(visits.age, config.age_edges), visits.start),
        "weight": _Attribute(_weight_bin(visits, config), visits.end),
        "gender": _Attribute(_GENDERS.get_indexer(visits.gender), visits.start),
        "decade": _Attribute(_bin(visits.age, _DECADES), visits.start),
        "type": _Attribute(_TYPES.get_indexer(visits.type), visits.start),
        "stay": _Attribute(_bin(stay_days, _STAY_DAYS), visits.end),
        "gap": _Attribute(_bin(gap_days, _GAP_DAYS), visits.start),
    }


def encode(cohort: Cohort, config: ViewsConfig) -> Facts:
    """Finds each visit's demographic features.

    Returns each visit's features, as places in `feature_names`: one for each attribute that is not missing. The weight
    and the length of stay become known when the visit ends, and the rest when it starts.
    """
    attributes = _attributes(cohort, config)
    features = []
    times = []
    first_feature = 0
    for name, bins in _bin_counts(config).items():
        attribute = attributes[name]
        features.append(np.where(attribute.bin < 0, -1, attribute.bin + first_feature))
        times.append(attribute.time)
        first_feature += bins
    visit_count = len(cohort.visits)
    visit = np.tile(np.arange(visit_count), len(attributes))
    return Facts.of(visit, np.concatenate(features), np.concatenate(times), visit_count)
