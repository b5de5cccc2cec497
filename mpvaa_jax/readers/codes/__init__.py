"""Code keys, and the tables that group or list codes."""

__all__: list[str] = []
