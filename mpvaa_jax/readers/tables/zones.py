"""Tells whether some times are all on one clock."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float

from mpvaa_jax.readers.tables.dates import is_midnight

ZONES = "zones"
"""The name of the set in `Findings.seen` that has what `zones_of` gave."""
WITH_OFFSET = frozenset({"utc", "offset"})


def zones_of(written: Float[np.ndarray, " rows"], offset: Float[np.ndarray, " rows"]) -> set[str]:
    """Says how some times give their zone."""
    has_time = ~np.isnan(written)
    has_offset = has_time & ~np.isnan(offset)
    is_date = is_midnight(written)
    kinds = {
        "utc": has_offset & (offset == 0),
        "offset": has_offset & (offset != 0),
        "local": has_time & ~has_offset & ~is_date,
        "date": ~has_offset & is_date,
    }
    return {kind for kind, rows in kinds.items() if rows.any()}


def are_mixed(zones: Collection[str]) -> bool:
    """Says whether times cannot be compared without `data.timezone`. Beside times in UTC, a date is a day in UTC."""
    return ("local" in zones and not WITH_OFFSET.isdisjoint(zones)) or ("date" in zones and "offset" in zones)
