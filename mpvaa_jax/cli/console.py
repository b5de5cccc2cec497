"""Safe text and tables for the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 200
"""How wide a table may be in a file or a pipe."""


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return repr(character).strip("'")


def printable(text: object) -> str:
    r"""Makes text from the data safe to print, so that it cannot steer the terminal.

    Examples:
        >>> print(printable("red\x1b[31m"))
        red\x1b[31m
    """
    return "".join(_escaped(character) for character in str(text))


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.3f}"
    return printable(value)


def print_table(title: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a table on standard output, with columns of numbers aligned right. One without rows prints nothing."""
    cells = [list(row) for row in rows]
    if not cells:
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column, name in enumerate(header):
        is_numeric = all(isinstance(row[column], int | float) for row in cells)
        table.add_column(name, justify="right" if is_numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(_format_cell, row))
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    console.print(f"\n{printable(title)}", style="bold", soft_wrap=True)
    console.print(table)
