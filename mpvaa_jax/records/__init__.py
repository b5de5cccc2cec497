"""Files -> Cohort: one reader a format, over one table layer. No JAX."""

from mpvaa_jax.records.cohort import Cohort

__all__ = ["Cohort"]
