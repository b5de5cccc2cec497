"""Progress and warnings on standard error: bars on a terminal, and timestamped lines in a file or a pipe."""

import contextlib
import datetime
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typing_extensions import override

from mpvaa_jax.cli.console import printable
from mpvaa_jax.errors import DataWarning
from mpvaa_jax.progress import Advance, Reporter, reporting

_SECONDS_BETWEEN_LINES = 20.0


class BarReporter(Reporter):
    """Draws a bar for each task, with the time left."""

    def __init__(self, console: Console) -> None:
        self._console = console

    @override
    def say(self, message: str) -> None:
        self._console.print(printable(message))

    @override
    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=self._console) as bar:
            task = bar.add_task(title, total=total, status="")
            yield lambda done, status: bar.update(task, completed=done, status=printable(status))


class LineReporter(Reporter):
    """Writes lines for a log, such as `2024-01-31 12:00:00 Training: 1,200/5,000, 12.5/s, 0:05:04 left, loss 0.731`."""

    def __init__(self, console: Console) -> None:
        self._console = console

    @override
    def say(self, message: str) -> None:
        self._console.print(f"{self._console.get_datetime():%Y-%m-%d %H:%M:%S} {printable(message)}")

    @override
    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        yield _TaskLines(title, total, self.say, self._console.get_time).advance


class _TaskLines:
    """Reports one task every so often, and at its end.

    The rate is measured from the first call of `advance`, and not from the start of the task. The time before that
    call goes into compiling, and the work that it reports may have been done by an earlier launch.
    """

    def __init__(self, title: str, total: int, say: Callable[[str], None], clock: Callable[[], float]) -> None:
        self._title = title
        self._total = total
        self._say = say
        self._clock = clock
        self._last_line_time = clock()
        self._first_call: tuple[float, int] | None = None

    def advance(self, done: int, status: str) -> None:
        now = self._clock()
        rate = self._measure_rate(now, done)
        is_due = now - self._last_line_time > _SECONDS_BETWEEN_LINES
        if done == self._total:
            seconds_left = 0.0
        elif is_due and rate is not None:
            seconds_left = (self._total - done) / rate
        else:
            return
        self._last_line_time = now
        time_left = datetime.timedelta(seconds=round(seconds_left))
        line = f"{self._title}: {done:,}/{self._total:,}, {_format_rate(rate)}/s, {time_left} left"
        self._say(f"{line}, {status}" if status else line)

    def _measure_rate(self, now: float, done: int) -> float | None:
        """Gives the work a second since the first call, or None until there has been some."""
        if self._first_call is None:
            self._first_call = (now, done)
        first_time, first_done = self._first_call
        if now <= first_time or done <= first_done:
            return None
        return (done - first_done) / (now - first_time)


def _format_rate(rate: float | None) -> str:
    """Writes a slow rate to three significant digits, and a fast one in full. A task of one call has none."""
    if rate is None:
        return "?"
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


@contextlib.contextmanager
def _showing_warnings(console: Console) -> Iterator[None]:
    """Shows each distinct warning once, as one line without its place in the code."""
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
        if str(message) in shown:
            return
        shown.add(str(message))
        label = "warning" if category is DataWarning else category.__name__
        console.print(printable(f"{label}: {message}"))

    with warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _without_abandoned_reads() -> Iterator[None]:
    """Orbax gives up a damaged checkpoint with reads in flight, and each would print a traceback over our warning."""
    usual_hook = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual_hook(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual_hook


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Shows progress and warnings on standard error for as long as the context is open."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    reporter = BarReporter(console) if console.is_terminal else LineReporter(console)
    with reporting(reporter), _showing_warnings(console), _without_abandoned_reads():
        yield
