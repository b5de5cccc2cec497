"""The one table layer: finds a table in a folder, and streams it in chunks of typed columns."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.parts import Part
from mpvaa_jax.records.tables.reading import Reading

TABLE_SUFFIX = re.compile(r"\.(?:[ct]sv(?:\.gz)?|parquet)$", re.IGNORECASE)
"""The ending of a table's file."""
TableLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame
"""A table as a user gives it: a file, a folder of files, or a DataFrame."""
_MOST_COLUMNS_SHOWN = 30
_HIDDEN_PREFIXES = (".", "_")


class Table:
    """A table in one or more files, or in a DataFrame.

    Args:
        name: What messages and row counts call the table.
        parts: The files or DataFrames that hold its rows, in order.
        reading: What the data set's tables share.

    Examples:
        >>> table = Table.of(pd.DataFrame({"Patient ID": ["7.0", "8"], "Weight": ["70,5", "NULL"]}), "weights")
        >>> for chunk in table.chunks(["patient_id"], optional=["weight", "height"]):
        ...     print(list(chunk.ids("patient_id")), chunk.numbers("weight"), chunk.numbers("height"))
        ['7', '8'] [70.5  nan] [nan nan]
    """

    def __init__(self, name: str, parts: Sequence[Path | pd.DataFrame], reading: Reading) -> None:
        self.name = name
        self.parts = parts
        self.reading = reading

    @classmethod
    def of(cls, source: TableLike, name: str, reading: Reading | None = None) -> "Table":
        """Opens a table that the user pointed at directly. Nothing is read yet.

        Args:
            source: A file, a folder whose files are the table's parts, or a DataFrame.
            name: What messages and row counts call the table.
            reading: What the data set's tables share. Without it the table stands alone, with default options.

        Returns:
            The table.

        Raises:
            InputError: The source is of another type, or does not exist.
        """
        reading = reading or Reading()
        if isinstance(source, pd.DataFrame):
            return cls(name, [source], reading)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"{name} must be a DataFrame or a path, not {type(source).__name__}.")
        path = Path(source)
        files = _table_files(path) if path.is_dir() else [path]
        if not files or not path.exists():
            raise InputError(f"The {name} file {path} does not exist.")
        return cls(name, files, reading)

    def columns(self, expected: Sequence[str]) -> list[str]:
        """Reads the header of the first part.

        Args:
            expected: Column names that help to find the header under title rows.

        Returns:
            The column names, in lower case and with underscores for spaces and hyphens.

        Raises:
            InputError: The header cannot be read.
        """
        return Part(self.name, self.parts[0], expected, self.reading).columns

    def pick(self, *alternatives: Sequence[str]) -> list[str]:
        """Finds out which of their several names some columns go by here.

        Args:
            *alternatives: For each column, the names that it may have.

        Returns:
            For each column, the first of its names that the table has, or else its first name.

        Raises:
            InputError: The header cannot be read.
        """
        every_name: list[str] = []
        for names in alternatives:
            every_name.extend(names)
        header = self.columns(every_name)
        picked = []
        for names in alternatives:
            present = [name for name in names if name in header]
            picked.append(present[0] if present else names[0])
        return picked

    def chunks(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        """Streams the table, and counts its rows in `reading`.

        Args:
            required: The columns that the table must have.
            optional: Other columns to read. One that the table lacks reads as missing values.

        Yields:
            The rows that are not blank, in at least one chunk for each part.

        Raises:
            InputError: A required column is absent, or a file is damaged.
        """
        wanted = [*required, *optional]
        for source in self.parts:
            part = Part(self.name, source, wanted, self.reading)
            _check_columns(part, required, wanted)
            names = [name for name in dict.fromkeys(wanted) if name in part.columns]
            for columns, rows in part.batches(names):
                chunk = Chunk(part, columns, rows)
                self.reading.rows[self.name] += len(chunk)
                yield chunk.drop(chunk.blank(), "blank row")

    def frame(
        self,
        convert: Callable[[Chunk], dict[str, object]],
        required: Sequence[str],
        optional: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Reads the whole of a small table.

        Args:
            convert: Makes the result's columns from a chunk.
            required: The columns that the table must have.
            optional: Other columns that `convert` reads.

        Returns:
            The converted chunks end to end, with categorical columns as strings.

        Raises:
            InputError: A required column is absent, a file is damaged, or `convert` meets a bad value.
        """
        frames = [pd.DataFrame(convert(chunk)) for chunk in self.chunks(required, optional)]
        return pd.concat([_without_categories(frame) for frame in frames], ignore_index=True)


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
    categorical = [name for name in frame if frame[name].dtype == "category"]
    return frame.astype(dict.fromkeys(categorical, "string"))


def _table_files(folder: Path) -> list[Path]:
    """Lists the table files in a folder and its subfolders, apart from hidden ones."""
    files = []
    for path in folder.rglob("*"):
        is_hidden = any(name.startswith(_HIDDEN_PREFIXES) for name in path.relative_to(folder).parts)
        if not is_hidden and TABLE_SUFFIX.search(path.name) and path.is_file():
            files.append(path)
    return sorted(files)


def _holds_table(path: Path) -> bool:
    """Says whether a path is a table's file, or a folder of them."""
    if path.is_dir():
        return bool(_table_files(path))
    return bool(TABLE_SUFFIX.search(path.name))


def _entries(folders: Sequence[Path]) -> Iterator[Path]:
    """Yields what lies directly in each folder."""
    for folder in folders:
        yield from folder.iterdir()


def _without_unpacked_archives(paths: Sequence[Path]) -> list[Path]:
    """Leaves out each archive that lies beside its own unpacked file, since the two are one table."""
    unpacked = {path for path in paths if path.suffix.lower() == ".gz" and path.with_suffix("") in paths}
    return [path for path in paths if path not in unpacked]


class Folder:
    """A data set's folder.

    Args:
        path: The folder.
        reading: What its tables share.
    """

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self.reading = reading

    def find(self, name: str, *others: str) -> Table | None:
        """Looks for a table, whose file or folder may be named in any letter case.

        Args:
            name: The table's name, in lower case and with no suffix. It may start with a subfolder, as in
                `hosp/admissions`.
            *others: Names to try next.

        Returns:
            The first of these tables that exists, or None.

        Raises:
            InputError: Two files or folders have the table's name.
        """
        for candidate in (name, *others):
            *subfolders, stem = candidate.split("/")
            paths = self._paths_named(subfolders, stem)
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1].name} are both the {stem} table. Remove one.")
            if paths:
                return Table.of(paths[0], stem, self.reading)
        return None

    def find_or_warn(self, name: str) -> Table | None:
        """Looks for a table of codes that a data set nearly always has, and warns if it is absent.

        Args:
            name: The table's name, as `find` takes it.

        Returns:
            The table, or None.

        Raises:
            InputError: Two files or folders have the table's name.
        """
        table = self.find(name)
        if table is None:
            warn(f"{self.path} has no {name} table, so the cohort has none of its codes.")
        return table

    def require(self, name: str, *others: str) -> Table:
        """Finds a table that the data set must have.

        Args:
            name: The table's name, as `find` takes it.
            *others: Names to try next.

        Returns:
            The first of these tables that exists.

        Raises:
            InputError: None exists, or two files or folders have the table's name.
        """
        table = self.find(name, *others)
        if table is None:
            raise InputError(f"{self.path} has no {name} table (.csv, .tsv, either gzipped, or .parquet).")
        return table

    def _paths_named(self, subfolders: Sequence[str], stem: str) -> list[Path]:
        """Lists the files and folders that could be the table `stem`, at the end of a chain of subfolders."""
        folders = [self.path]
        for subfolder in subfolders:
            folders = [path for path in _entries(folders) if path.name.lower() == subfolder and path.is_dir()]
        named = sorted(path for path in _entries(folders) if TABLE_SUFFIX.sub("", path.name).lower() == stem)
        tables = [path for path in named if _holds_table(path)]
        return _without_unpacked_archives(tables)
