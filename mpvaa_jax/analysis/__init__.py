"""Similar patients, attributions and scores."""

__all__: list[str] = []
