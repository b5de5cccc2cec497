"""Reads MEDS 0.4, which is one stream of events whose codes say what each is."""

from mpvaa_jax.readers.formats.meds.reader import read_folder

__all__ = ["read_folder"]
