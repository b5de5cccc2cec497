"""The sources whose columns have types: DataFrames, Parquet files, Excel workbooks, and what a reader converts."""

import contextlib
import tempfile
import weakref
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.tables.delimited import HEAD_LINES, Columns, column_name

PLACE = "place_in_source"
"""The column of converted rows that says where each came from, for messages."""
_PARQUET_BATCH_ROWS = 1 << 18
_PARQUET_BATCH_BYTES = 1 << 26
_CONVERTED_BATCH_ROWS = 1 << 15


class Frame:
    """A DataFrame, which is read as one batch."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        self.headers = list(frame.columns)

    def batches(self, headers: list[Any]) -> Iterator[Columns]:
        yield {header: _from_pandas(self._frame.iloc[:, self.headers.index(header)]) for header in headers}


class ParquetFile:
    """A Parquet file, which is read many rows at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.headers = file.schema_arrow.names
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = sum(group.total_byte_size for group in groups) / max(1, file.metadata.num_rows)
        self._batch_rows = min(_PARQUET_BATCH_ROWS, int(_PARQUET_BATCH_BYTES / (1 + row_bytes)) + 1)

    def batches(self, headers: list[str]) -> Iterator[Columns]:
        with self._opened() as file:
            for batch in file.iter_batches(self._batch_rows, columns=headers):
                yield {header: _plain_array(batch[header]) for header in headers}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        try:
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self._path} is truncated or damaged ({error}). Copy it again.") from None


class ConvertedRows:
    """Rows that a reader made of files that are no tables. They wait, as text, in a temporary file without a name."""

    def __init__(self, label: str, headers: list[str]) -> None:
        self._label = label
        self.headers = headers
        self._waiting: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __str__(self) -> str:
        return self._label

    def add(self, row: dict[str, Any]) -> None:
        """Adds a row of plain values, before any is read. It may lack columns."""
        if any(isinstance(value, dict | list) for value in row.values()):
            raise TypeError("A cell holds one value.")
        self._waiting.append(row)
        if len(self._waiting) == _CONVERTED_BATCH_ROWS:
            self._write()

    def _write(self) -> None:
        cells = {name: [row.get(name) for row in self._waiting] for name in self.headers}
        columns = {name: [None if cell is None else str(cell) for cell in own] for name, own in cells.items()}
        packed = pa.BufferOutputStream()
        pyarrow.parquet.write_table(
            pa.table({name: pa.array(own, pa.string()) for name, own in columns.items()}), packed
        )
        self._sizes.append(self._file.write(packed.getvalue()))
        self._waiting = []

    def batches(self, headers: list[str]) -> Iterator[Columns]:
        if self._waiting:
            self._write()
        for number, size in enumerate(self._sizes):
            self._file.seek(sum(self._sizes[:number]))
            rows = pyarrow.parquet.ParquetFile(pa.BufferReader(self._file.read(size))).read(headers, use_threads=False)
            yield {header: _plain_array(rows[header]) for header in headers}


def _plain_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Gives the values in one piece, and without dictionary encoding."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return values.dictionary_decode()
    return values


def _lists_from_pandas(column: pd.Series) -> pa.Array:
    try:
        if len({cell.dtype for cell in column if isinstance(cell, np.ndarray)}) > 1:  # Arrow takes arrays of one type.
            column = column.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
        return pa.array(column, from_pandas=True)
    except pa.ArrowException:  # Lists are mixed with other values, so the column is refused for its type.
        return pa.nulls(len(column), pa.list_(pa.list_(pa.string())))


def _from_pandas(column: pd.Series) -> pa.Array:
    if column.dtype == object:
        if any(issubclass(kind, list | tuple | set | dict | np.ndarray) for kind in set(map(type, column))):
            return _lists_from_pandas(column)
        # Inference would give every timestamp the first one's zone, and rejects numbers mixed with text.
        column = column.astype("string")
    return _plain_array(pa.array(column, from_pandas=True))


def read_workbook(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Reads what lies below the top row with the most expected names, and warns of the other sheets."""
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""], engine="openpyxl"
        )
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError):
        raise InputError(f"{path} is damaged, locked by a password, or no .xlsx workbook. Save it again.") from None
    sheets = {title: cells.dropna(how="all") for title, cells in sheets.items() if cells.notna().any(axis=None)}
    if not sheets:
        raise InputError(f"{path} is empty: it has no header row.")

    expected_names = {}
    for title, cells in sheets.items():
        for row, header in enumerate(cells[:HEAD_LINES].to_numpy()):
            expected_names[title, row] = len(set(map(column_name, header)) & set(expected))
    title, row = max(expected_names, key=expected_names.__getitem__)
    for (other, _), count in expected_names.items():
        if other != title and count == expected_names[title, row] > 1:
            raise InputError(f"{path} has the table's columns in both {title!r} and {other!r}. Keep one sheet.")
    others = [repr(other) for other in sheets if other != title]
    if others:
        warn(f"Of {path}, the sheet {title!r} was read, and not {', '.join(others)}. Give each table its own file.")
    cells = sheets[title]
    return cells[row + 1 :].set_axis(cells.iloc[row].fillna(""), axis="columns").infer_objects()
