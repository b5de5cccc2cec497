"""The `Cohort`: the one form that records have, in memory and on disk. `schema.py` lists its tables."""

from mpvaa_jax.records.cohort import Cohort

__all__ = ["Cohort"]
