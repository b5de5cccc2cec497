"""Reads a user's labels. `table.py` is the place to start, and `layout.py` finds out which kind a table holds."""

__all__: list[str] = []
