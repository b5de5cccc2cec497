"""Reads plain tables, with the columns of docs/data.md."""

from mpvaa_jax.readers.formats.plain.reader import EVENT_TABLES, read_folder, read_tables

__all__ = ["EVENT_TABLES", "read_folder", "read_tables"]
