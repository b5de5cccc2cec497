"""Counts the rows that reading leaves out, so that none is lost silently."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.records.tables.reading import Reading


def count_dropped(reading: Reading, table: str, reason: str, mask: Bool[np.ndarray, " rows"] | pd.Series) -> None:
    """Adds some rows to `reading.dropped`. A reason that applies to no row is not listed."""
    if mask.any():
        reading.dropped[f"{table}: {reason}"] += int(mask.sum())
