"""The pmapped step and the loop."""

__all__: list[str] = []
