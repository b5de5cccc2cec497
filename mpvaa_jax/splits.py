"""Patients to train, validation and test."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import SplitConfig
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.splitfile import PARTS, read_split
from mpvaa_jax.records.tables.table import Table

__all__ = ["PARTS", "split_patients"]


def split_patients(cohort: Cohort, config: SplitConfig, fixed: Mapping[str, str] | None = None) -> pd.Series:
    """Each patient's part: by `fixed`, else `split.file`, else the data set's own split, else a hash of the id.

    The hash depends on nobody else, so adding patients moves no one.
    """
    ids = cohort.patient_ids
    share = hash_ids(ids, f"split {config.seed}") / 2.0**64
    hashed = np.array(PARTS)[np.searchsorted(np.cumsum(config.fractions[:2]), share, side="right")]
    listed = cohort.parts
    if config.file:
        listed = read_split(Table.of(config.file, "split"))
        if not ids.isin(list(listed)).any():
            raise InputError(f"split.file {config.file} names none of the cohort's patients.")
    parts = pd.Series(ids.map({**listed, **(fixed or {})}), ids, dtype=object, name="part")
    if listed and parts.isna().any():
        warn(f"{parts.isna().sum():,} patients are not in the given split, and are placed by split.fractions.")
    return parts.where(parts.notna(), hashed)
