"""Reads files into a `Cohort`, with one reader for each format over one table layer. Nothing here needs JAX.

`sources` picks a reader in `formats`. The reader hands visits and events to a `builder.Builder`, which applies the
rules that all formats share and gives a `Cohort`.
"""

from mpvaa_jax.records.cohort import Cohort

__all__ = ["Cohort"]
