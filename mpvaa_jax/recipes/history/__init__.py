"""The network that gives one vector for one whole history. The configs `paper` and `default` use it."""

__all__: list[str] = []
