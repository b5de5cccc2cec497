"""Prepares the next steps' work while the devices run this one's."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(make: Callable[[int], T], steps: Iterable[int], depth: int) -> Iterator[T]:
    """Calls a function for each step, on another thread and ahead of need.

    Args:
        make: Makes a step's work from its number.
        steps: The numbers.
        depth: How many steps to keep ready.

    Yields:
        What `make` gives, in the order of `steps`.

    Examples:
        >>> list(prefetch(lambda step: step * step, range(4), depth=2))
        [0, 1, 4, 9]
    """
    with ThreadPoolExecutor(1, "mpvaa-feed") as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
