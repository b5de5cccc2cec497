"""Progress and warnings on standard error, and tables on standard output."""

import contextlib
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from mpvaa_jax.errors import DataWarning
from mpvaa_jax.progress import Advance, Reporter, reporting

_LOG_SECONDS = 20.0
_PIPED_WIDTH = 200


def printable(text: object) -> str:
    """Text from the data must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


class _Terminal(Reporter):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        self._console.print(printable(message))

    def warn(self, message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if str(message) not in self._said:
            self._said.add(str(message))
            self.say(f"{'warning' if category is DataWarning else category.__name__}: {message}")

    @contextlib.contextmanager
    def task(self, title: str, total: int) -> Iterator[Advance]:
        if self._console.is_terminal:
            words = [TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[status]")]
            with Progress(
                words[0],
                BarColumn(),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
                words[1],
                console=self._console,
            ) as bar:
                task = bar.add_task(title, total=total, status="")
                yield lambda done, status: bar.update(task, completed=done, status=printable(status))
            return
        latest = time.monotonic()

        def line(done: int, status: str) -> None:
            nonlocal latest
            if done == total or time.monotonic() - latest > _LOG_SECONDS:
                latest = time.monotonic()
                self.say(f"{title}: {done:,}/{total:,} {status}".rstrip())

        yield line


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
    terminal = _Terminal()
    with reporting(terminal), warnings.catch_warnings():
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = terminal.warn  # type: ignore[assignment]
        with _without_abandoned_reads():
            yield


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(row) for row in rows]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for number, name in enumerate(header):
        numeric = all(isinstance(row[number], int | float) for row in cells)
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(
            *(f"{c:,}" if isinstance(c, int) else f"{c:.3f}" if isinstance(c, float) else printable(c) for c in row)
        )
    if cells:
        console = Console(
            markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH
        )
        console.print(f"\n{printable(title)}", style="bold", soft_wrap=True)
        console.print(table)
