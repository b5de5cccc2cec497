"""The network that gives one vector for one whole history. The configs `paper` and `sketch` use it."""

__all__: list[str] = []
