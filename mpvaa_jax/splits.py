"""Divides the patients between training, validation and test."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import SplitConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.splitfile import PARTS, read_split
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.records import Cohort

__all__ = ["PARTS", "split_patients"]

_HASH_RANGE = 2.0**64


def split_patients(cohort: Cohort, config: SplitConfig, fixed: Mapping[str, str] | None = None) -> pd.Series:
    """Gives each patient a part: by `fixed`, else `split.file` or the data set's own split, else a hash of an id.

    The hash depends on nobody else, so adding patients moves no one.

    Args:
        cohort: The records.
        config: The `split.*` settings. A file takes the place of the data set's own split.
        fixed: Parts that must be kept, by patient id, such as those of an earlier run.

    Returns:
        One of `PARTS` for each patient, indexed by `cohort.patient_ids`.

    Raises:
        InputError: `split.file` cannot be read, or names none of the patients, or a split by hospital lacks one.

    Examples:
        >>> parts = split_patients(mpvaa.read("data/records"), SplitConfig(), fixed={"pt0003x": "test"})
        >>> parts["pt0003x"]
        'test'
    """
    patient_ids = cohort.patient_ids
    listed = _listed_parts(cohort, config)
    given = {**listed, **(fixed or {})}
    parts = pd.Series(patient_ids.map(given), patient_ids, dtype=object, name="part")
    if listed and parts.isna().any():
        warn(f"{parts.isna().sum():,} patients are not in the given split, and are placed by split.fractions.")
    hashed = _parts_of_hospitals(cohort, config) if config.by == "hospital" else _hashed_parts(patient_ids, config)
    return parts.where(parts.notna(), hashed)


def _listed_parts(cohort: Cohort, config: SplitConfig) -> dict[str, str]:
    """Gives the parts in `split.file` if there is one, and otherwise the data set's own, which may be empty."""
    if not config.file:
        return cohort.parts if config.by == "patient" else {}
    listed = read_split(Table.of(config.file, "split"))
    if not cohort.patient_ids.isin(list(listed)).any():
        raise InputError(f"split.file {config.file} names none of the cohort's patients.")
    return listed


def _hashed_parts(patient_ids: pd.Index, config: SplitConfig) -> Shaped[np.ndarray, " patients"]:
    """Hashes each id to a point between 0 and 1, and cuts that line by `split.fractions`."""
    points = hash_ids(patient_ids, f"split {config.seed}") / _HASH_RANGE
    boundaries = np.cumsum(config.fractions[:2])
    return np.array(PARTS)[np.searchsorted(boundaries, points, side="right")]


def _parts_of_hospitals(cohort: Cohort, config: SplitConfig) -> Shaped[np.ndarray, " patients"]:
    """A patient of several hospitals takes the last of their parts, so that training sees no held-out hospital."""
    listed = cohort.patients.hospital
    if listed.isna().any():
        raise InputError(
            f"split.by=hospital needs each patient's hospital, and {listed.isna().sum():,} have none. "
            "Give it in the column hospital of a patients table."
        )
    hospitals = listed.str.split("|").explode().str.strip()
    ranks = pd.Index(PARTS).get_indexer(_hashed_parts(pd.Index(hospitals), config))
    return np.array(PARTS)[pd.Series(ranks, hospitals.index).groupby(level=0).max()]
