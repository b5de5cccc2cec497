"""Reads the eICU Collaborative Research Database, version 2.0."""

from mpvaa_jax.readers.formats.eicu.reader import read_folder

__all__ = ["read_folder"]
