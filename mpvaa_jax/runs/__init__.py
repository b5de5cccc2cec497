"""The run folder: its format version, its Orbax items and its lock."""

__all__: list[str] = []
