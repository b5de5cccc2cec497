"""Waits until Arrow's threads have let go of Python's functions.

A parser reads ahead, and is taken apart, on threads of its own. One that calls into Python while the program ends
aborts or hangs it.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

_LONGEST_WAIT_SECONDS = 10


class Lender:
    """Hands out functions, and knows when nobody holds them any more."""

    def __init__(self) -> None:
        self._returned: list[threading.Event] = []

    def lend(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function for Arrow. The caller must keep no reference to the result."""
        lent = functools.partial(function)
        self._returned.append(threading.Event())
        weakref.finalize(lent, self._returned[-1].set)
        return lent

    def wait(self) -> None:
        """Returns once Arrow has dropped all that it was lent."""
        for returned in self._returned:
            returned.wait(_LONGEST_WAIT_SECONDS)
