"""The `dem` view (§2.1.3): age, weight and gender as bins."""

import numpy as np
import pandas as pd

from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables.dates import DAY
from mpvaa_jax.views.facts import Facts

_DECADES = np.arange(10, 100, 10)
_STAY_DAYS = (1, 3, 7, 14)
_GAP_DAYS = (7, 30, 90, 365)
_TYPES = pd.Index(["inpatient", "emergency", "outpatient"])
_GENDERS = pd.Index(["M", "F"])


def _bins(config: ViewsConfig) -> dict[str, int]:
    """The paper's three features come first. The rest serve `model.raw_features` alone."""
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
    return [f"{name}={number}" for name, count in _bins(config).items() for number in range(count)]


def dice_features(config: ViewsConfig) -> int:
    """How many features, from the first, go into eq. 2: nine with the default bins."""
    return sum(list(_bins(config).values())[:3])


def _bin(values: pd.Series, edges: tuple[float, ...] | np.ndarray) -> np.ndarray:
    return np.where(values.isna(), -1, np.searchsorted(edges, values, side="right"))


def encode(cohort: Cohort, config: ViewsConfig) -> Facts:
    visits = cohort.visits
    bmi = visits.weight_kg / (visits.height_cm / 100) ** 2
    day = DAY if cohort.dated else np.nan
    previous_end = visits.end.groupby(cohort.visit_patient).shift()
    found = {
        "age": (_bin(visits.age, config.age_edges), visits.start),
        "weight": (
            np.where(bmi.notna(), _bin(bmi, config.bmi_edges), _bin(visits.weight_kg, config.weight_edges)),
            visits.end,
        ),
        "gender": (_GENDERS.get_indexer(visits.gender), visits.start),
        "decade": (_bin(visits.age, _DECADES), visits.start),
        "type": (_TYPES.get_indexer(visits.type), visits.start),
        "stay": (_bin((visits.end - visits.start) / day, _STAY_DAYS), visits.end),
        "gap": (_bin((visits.start - previous_end).clip(lower=0) / day, _GAP_DAYS), visits.start),
    }
    values, first = [], 0
    for name, count in _bins(config).items():
        values.append(np.where(found[name][0] < 0, -1, found[name][0] + first))
        first += count
    times = np.concatenate([time for _, time in found.values()])
    return Facts.of(np.tile(np.arange(len(visits)), len(found)), np.concatenate(values), times, len(visits))
