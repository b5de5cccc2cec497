"""The one table layer: streams a table, wherever it is stored, in chunks of typed columns."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.listing import partition_columns, table_files
from mpvaa_jax.readers.tables.parts import Part, Source
from mpvaa_jax.readers.tables.reading import Reading

TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame
"""A table as a user gives it: a file, a folder of files, or a DataFrame."""
_MOST_COLUMNS_SHOWN = 30


class Table:
    """A table in a DataFrame, a file, or the files under a `root` folder, whose subfolders' names may give columns.

    Examples:
        >>> table = Table.of(pd.DataFrame({"Patient ID": ["7.0", "8"], "Weight": ["70,5", "NULL"]}), "weights")
        >>> for chunk in table.chunks(["patient_id"], optional=["weight", "height"]):
        ...     print(list(chunk.ids("patient_id")), chunk.numbers("weight"), chunk.numbers("height"))
        ['7', '8'] [70.5  nan] [nan nan]
    """

    def __init__(self, name: str, parts: Sequence[Source], reading: Reading, root: Path | None = None) -> None:
        self.root = root
        self.name = name
        self.parts = parts
        self.reading = reading

    @classmethod
    def of(cls, source: TableLike, name: str, reading: Reading | None = None) -> "Table":
        """Opens a table that the user pointed at, and reads nothing yet. Without `reading` it has default options."""
        reading = reading or Reading()
        if isinstance(source, pd.DataFrame):
            return cls(name, [source], reading)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"{name} must be a DataFrame or a path, not {type(source).__name__}.")
        path = Path(source)
        files = table_files(path) if path.is_dir() else [path]
        if not files or not path.exists():
            raise InputError(f"The {name} file {path} does not exist.")
        return cls(name, files, reading, path if path.is_dir() else None)

    def columns(self, expected: Sequence[str]) -> list[str]:
        """Reads the header of the first part."""
        return self.open(self.parts[0], expected).columns

    def headers(self, expected: Sequence[str]) -> list[list[str]]:
        """Reads the header of every part."""
        return [self.open(source, expected).columns for source in self.parts]

    def pick(self, *alternatives: Sequence[str]) -> list[str]:
        """Picks for each column the first of its names that the header has, or else just the first."""
        header = self.columns([name for names in alternatives for name in names])
        return [next((name for name in names if name in header), names[0]) for names in alternatives]

    def chunks(self, required: Sequence[str], optional: Sequence[str] = ()) -> Generator[Chunk, None, None]:
        """Streams the table, and counts its rows in `reading`. An optional column that it lacks reads as missing."""
        for chunk in self._stored_chunks(required, [*required, *optional]):
            self.reading.rows[self.name] += len(chunk)
            yield chunk.drop(chunk.blank(), "blank row")

    def _stored_chunks(self, required: Sequence[str], wanted: Sequence[str]) -> Iterator[Chunk]:
        for source in self.parts:
            part, names = self._checked_part(source, required, wanted)
            for columns, rows in part.batches(names):
                yield Chunk(part, columns, rows)

    def _checked_part(self, source: Source, required: Sequence[str], wanted: Sequence[str]) -> tuple[Part, list[str]]:
        """Opens a part, and lists the wanted columns that it has."""
        part = self.open(source, wanted)
        _check_columns(part, required, wanted)
        return part, [name for name in dict.fromkeys(wanted) if name in part.columns]

    def frame(
        self,
        convert: Callable[[Chunk], dict[str, object]],
        required: Sequence[str],
        optional: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Reads the whole of a small table, as the columns that `convert` makes, with categoricals as strings."""
        frames = [pd.DataFrame(convert(chunk)) for chunk in self.chunks(required, optional)]
        return pd.concat([_without_categories(frame) for frame in frames], ignore_index=True)

    def open(self, source: Source, expected: Sequence[str]) -> Part:
        """Opens one part."""
        constants = {}
        if isinstance(source, Path):
            self.reading.opened.add(source)
            constants = partition_columns(source.relative_to(self.root)) if self.root else {}
        return Part(self.name, source, expected, self.reading, constants)


def _check_columns(part: Part, required: Sequence[str], wanted: Sequence[str]) -> None:
    """Refuses a part that lacks a required column."""
    absent = [name for name in required if name not in part.columns]
    if not absent:
        return
    message = f"{part.label} has no column {' or '.join(absent)}."
    # Without a match the "header" may be a row of data, and data stays out of messages.
    if any(name in part.columns for name in wanted):
        message += f" Its columns are: {', '.join(part.columns[:_MOST_COLUMNS_SHOWN])}."
    raise InputError(message)


def _without_categories(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), "string"))
