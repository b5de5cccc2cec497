"""Finds a table in a folder, and streams it as typed columns."""

__all__: list[str] = []
