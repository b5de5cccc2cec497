"""One reader for each format. No reader imports another."""

__all__: list[str] = []
