"""One folder for each network, behind the protocol in `recipes/protocol.py`."""

__all__: list[str] = []
