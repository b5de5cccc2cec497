"""Prepares the next steps' work while the devices run this one's."""

import collections
import contextlib
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from joblib.externals import loky

from mpvaa_jax.config import RuntimeConfig
from mpvaa_jax.errors import TrainingError
from mpvaa_jax.recipes.protocol import Feed, Run, Work, run_here

_IDLE_SECONDS = 120
"""A worker ends after this long without a job, so none outlives a trainer that was killed."""
T = TypeVar("T")
Packers = Callable[[Callable[[int, Run], Work], range], Iterator[Work]]


def prefetch(make: Callable[[int], T], steps: Iterable[int], depth: int, threads: int = 1) -> Generator[T, None, None]:
    """Calls a function with each step's number, on other threads and ahead of need.

    Examples:
        >>> list(prefetch(lambda step: step * step, range(4), depth=2))
        [0, 1, 4, 9]
    """
    with ThreadPoolExecutor(threads, "mpvaa-feed") as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(make, step))
            if len(pending) >= depth + threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _ignore_stop_signals() -> None:
    """A signal to the whole process group is the trainer's to act on, and it needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextlib.contextmanager
def _worker_processes(workers: int) -> Iterator[Run]:
    """Starts processes that import neither JAX nor the user's script."""
    with loky.ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, initializer=_ignore_stop_signals) as pool:

        def run(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return pool.submit(function, *args).result()
            except loky.BrokenProcessPool:
                raise TrainingError("A worker died, perhaps for lack of memory. Lower runtime.workers.") from None

        yield run


def worker_count(feed: Feed, runtime: RuntimeConfig) -> int:
    """Gives `runtime.workers`, but no more than there are cores, and 1 for a feed that cannot use workers."""
    return min(runtime.workers, loky.cpu_count()) if feed.packs_on_workers else 1


@contextlib.contextmanager
def packers(feed: Feed, runtime: RuntimeConfig) -> Iterator[Packers]:
    """Gives what packs numbered pieces of work ahead of need: on a thread, or in `runtime.workers` processes."""
    workers = worker_count(feed, runtime)
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(_worker_processes(workers)) if workers > 1 else run_here

        def pack(make: Callable[[int, Run], Work], numbers: range) -> Iterator[Work]:
            works = prefetch(lambda number: make(number, run), numbers, runtime.prefetch, workers)
            return stack.enter_context(contextlib.closing(works))

        yield pack
