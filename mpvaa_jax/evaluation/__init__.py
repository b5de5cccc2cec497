"""Tasks, probes, metrics and the report."""

__all__: list[str] = []
