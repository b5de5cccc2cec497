"""How long steps report progress. The library is silent until a caller installs a reporter."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Advance = Callable[[int, str], None]
"""Called with the work done so far and a short status."""


class Reporter:
    """Receives progress, and shows nothing. The command line's subclasses draw bars or write lines."""

    def say(self, message: str) -> None:
        """Reports what the program is doing."""

    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        """Follows a piece of work, and yields the function that takes how much is done, earlier launches included."""
        yield lambda done, status: None


_SILENT = Reporter()
_current = contextvars.ContextVar("reporter", default=_SILENT)


def reporter() -> Reporter:
    """Finds where progress goes."""
    return _current.get()


@contextlib.contextmanager
def reporting(to: Reporter) -> Iterator[None]:
    """Sends progress to a reporter for as long as the context is open.

    Examples:
        >>> class Printer(Reporter):
        ...     def say(self, message):
        ...         print(message)
        >>> with reporting(Printer()):
        ...     reporter().say("Reading.")
        Reading.
    """
    token = _current.set(to)
    try:
        yield
    finally:
        _current.reset(token)
