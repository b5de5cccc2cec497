"""Reads the OMOP Common Data Model. `concepts.py` has the ids whose meaning the reader depends on."""

from mpvaa_jax.readers.formats.omop.reader import read_folder

__all__ = ["read_folder"]
