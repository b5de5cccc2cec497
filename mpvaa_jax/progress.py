"""How long steps report progress. The library is silent until a caller installs a reporter."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Advance = Callable[[int, str], None]
"""Called with the work done so far and a short status."""


class Reporter:
    """Shows nothing. The command line's subclass draws bars."""

    def say(self, message: str) -> None:
        return None

    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        yield lambda done, status: None


_SILENT = Reporter()
_current = contextvars.ContextVar("reporter", default=_SILENT)


def reporter() -> Reporter:
    return _current.get()


@contextlib.contextmanager
def reporting(to: Reporter) -> Iterator[None]:
    token = _current.set(to)
    try:
        yield
    finally:
        _current.reset(token)
