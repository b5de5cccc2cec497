"""A seeded cohort in MIMIC-III's tables. Hidden chronic conditions drive its codes, labs and notes.

Every patient, code name and note in it is made up.
"""

from mpvaa_jax.readers.synthetic.tables import synthetic_tables
from mpvaa_jax.readers.synthetic.writing import write_synthetic

__all__ = ["synthetic_tables", "write_synthetic"]
