"""Finds a data set's tables in its folder, and names the files that nothing read."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.tables.listing import READABLE_KINDS, TABLE_SUFFIX, table_files, table_like_files, without_copies
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table
from mpvaa_jax.readers.tables.typed import ConvertedRows

_MOST_FILES_SHOWN = 10
_NEAR_NAME = 0.85
"""How alike two names must be, for difflib, that one may be a slip for the other. `labels` is not `labs`."""


def some_of(names: Sequence[str]) -> str:
    """Lists files for a message."""
    more = len(names) - _MOST_FILES_SHOWN
    return ", ".join(names[:_MOST_FILES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _holds_table(path: Path) -> bool:
    """Says whether a path is a table's file, or a folder of them."""
    if path.is_dir():
        return bool(table_files(path))
    return bool(TABLE_SUFFIX.search(path.name))


def _entries(folders: Sequence[Path]) -> Iterator[Path]:
    """Yields what lies directly in each folder."""
    for folder in folders:
        yield from folder.iterdir()


class Folder:
    """A data set's folder."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self.reading = reading

    def find(self, name: str, *others: str) -> Table | None:
        """Finds the first of some tables, such as `hosp/admissions`, whose files may be in any letter case."""
        for candidate in (name, *others):
            *subfolders, stem = candidate.split("/")
            self.reading.sought.add(stem)
            paths = self._paths_named(subfolders, stem)
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1].name} are both the {stem} table. Remove one.")
            if paths:
                return Table.of(paths[0], stem, self.reading)
        return None

    def find_or_warn(self, name: str) -> Table | None:
        """Finds a table of codes that a data set nearly always has, and warns if it is absent."""
        table = self.find(name)
        if table is None:
            warn(f"{self.path} has no {name} table, so the cohort has none of its codes.")
        return table

    def require(self, name: str, *others: str) -> Table:
        """Finds a table that the data set must have."""
        table = self.find(name, *others)
        if table is None:
            raise InputError(f"{self.path} has no {name} table ({READABLE_KINDS}).{self.passed_over()}")
        return table

    def converted(self, convert: Callable[["Folder"], dict[str, ConvertedRows]]) -> dict[str, Table]:
        """Gives the tables that a reader makes of files that are none."""
        return {name: Table(name, [rows], self.reading) for name, rows in convert(self).items()}

    def unread(self) -> list[str]:
        """Lists the files that look like tables, and that nothing has read."""
        given = [Path(path) for path in self.reading.options.files]
        unread = []
        for path in table_like_files(self.path):
            if path not in self.reading.opened and not any(map(path.is_relative_to, given)):
                unread.append(str(path.relative_to(self.path)))
        return unread

    def passed_over(self) -> str:
        """Names the unread files that seem to be, or to be part of, a table that was looked for."""
        missed = [path for path in self.unread() if self._seems_sought(Path(path))]
        if not missed:
            return ""
        return f" These files were not read: {some_of(missed)}."

    def _seems_sought(self, path: Path) -> bool:
        if self.path / path.with_suffix("") in self.reading.opened:
            return False  # It is the archive of a file that was read.
        names = [name.lower().partition(".")[0] for name in path.parts]
        # A table's name with a number, as in labs_2020, may be one of its parts.
        names = [name.strip("0123456789_-() ") for name in names]
        return any(difflib.get_close_matches(name, self.reading.sought, cutoff=_NEAR_NAME) for name in names)

    def _paths_named(self, subfolders: Sequence[str], stem: str) -> list[Path]:
        """Lists the files and folders that could be the table `stem`, at the end of a chain of subfolders."""
        folders = [self.path]
        for subfolder in subfolders:
            folders = [path for path in _entries(folders) if path.name.lower() == subfolder and path.is_dir()]
        named = sorted(path for path in _entries(folders) if TABLE_SUFFIX.sub("", path.name).lower() == stem)
        tables = [path for path in named if _holds_table(path)]
        return without_copies(tables)
