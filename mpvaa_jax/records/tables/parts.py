"""Streams one part of a table as Arrow columns, whether it is delimited text, Parquet, a workbook or a DataFrame."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from jaxtyping import Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.delimited import Columns, DelimitedFile, column_name
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.workbooks import read_workbook

_PARQUET_BATCH_ROWS = 1 << 18
_TEXT_BATCHES_JOINED = 3
_UNQUOTED_TABLES = ("concept",)
"""Athena, which serves OMOP's vocabularies, writes tabs and never quotes."""
_LISTS_OF = {"labels": ("label", "categorical_value")}
"""The columns of each table that may hold lists."""


class Part:
    """One file or DataFrame of a table.

    Attributes:
        label: What messages call the part.
        columns: Its column names, as `column_name` spells them and `data.columns` renames them.
        delimiter: The delimiter of a text file, and otherwise empty.
        decimal_marks: For each column that has been searched for them, the decimal marks that its values prove.
        date_orders: The orders of day and month that its values prove, or None until they have been searched for.
    """

    def __init__(
        self,
        table_name: str,
        source: Path | pd.DataFrame,
        expected: Sequence[str],
        reading: Reading,
        constants: dict[str, str | None],
    ) -> None:
        self.table_name = table_name
        self.reading = reading
        self.label = f"The {table_name} table" if isinstance(source, pd.DataFrame) else str(source)
        self.delimiter = ""
        self.decimal_marks: dict[str, set[str]] = {}
        self.date_orders: set[str] | None = None
        if isinstance(source, Path) and source.suffix.lower() == ".xlsx":
            source = read_workbook(source, expected)
        self._source = source
        self._text_file: DelimitedFile | None = None
        if isinstance(source, pd.DataFrame):
            headers = list(source.columns)
        elif source.suffix.lower() == ".parquet":
            headers = _parquet_headers(source)
        else:
            bare_tabs = table_name in _UNQUOTED_TABLES
            self._text_file = DelimitedFile(source, expected, reading.options, bare_tabs=bare_tabs)
            headers = self._text_file.columns
            self.delimiter = self._text_file.delimiter
        self._headers = self._by_name(headers)
        self._constants = {name: constants[header] for name, header in self._by_name(list(constants)).items()}
        self.columns = list(self._headers | self._constants)

    def _by_name(self, headers: list[Any]) -> dict[str, Any]:
        """Gives each header under the name that readers know it by. One that the user renames comes first."""
        rules = self.reading.rules("columns", "visits.end_date=end")
        as_they_are: dict[str, Any] = {}
        renamed = {}
        for header in headers:
            name = column_name(header)
            new_name = rules.get(f"{self.table_name}.{name}")
            if new_name is None:
                as_they_are.setdefault(name, header)
            elif new_name:
                renamed[new_name] = header
        return as_they_are | renamed

    def batches(self, names: Sequence[str]) -> Iterator[tuple[Columns, Int[np.ndarray, " rows"]]]:
        """Reads some columns from the top, many rows at a time.

        Yields the columns of a batch, and the number of each of its rows in the part, from 1, [rows]. A part with no
        rows gives an empty batch.
        """
        # Some column of the file must be read, to count its rows.
        stored = [name for name in names if name in self._headers] or list(self._headers)[:1]
        first_row = 1
        for columns in self._read({name: self._headers[name] for name in stored}):
            columns = {
                name: _joined(values) if name in _LISTS_OF.get(self.table_name, ()) else values
                for name, values in columns.items()
            }
            self._check_values(columns)
            row_count = len(columns[stored[0]])
            for name in set(names) - set(stored):
                columns[name] = pa.repeat(pa.scalar(self._constants[name], pa.string()), row_count)
            yield columns, np.arange(first_row, first_row + row_count)
            first_row += row_count
        if first_row == 1:
            yield {name: pa.array([], pa.string()) for name in names}, np.arange(0)

    def _check_values(self, columns: Columns) -> None:
        limit = self.reading.options.max_field_bytes
        for name, values in columns.items():
            if pa.types.is_nested(values.type):
                raise InputError(f"{self.label}: the column {name} holds lists or records. Give one value a row.")
            if not text.is_text(values) or values.nbytes <= limit:
                continue
            longest = pc.max(pc.binary_length(values)).as_py() or 0
            if longest > limit:
                raise InputError(
                    f"{self.label}: a value of {name} is longer than data.max_field_bytes ({limit:,}). "
                    "Look for a quote that is not closed, or raise the limit."
                )

    def _read(self, headers: dict[str, Any]) -> Iterator[Columns]:
        """Yields some columns in whatever batches suit the source. `headers` has the source's name for each."""
        if self._text_file is not None:
            for columns in _read_ahead(self._text_file.batches(list(headers.values()))):
                yield {name: columns[header] for name, header in headers.items()}
        elif isinstance(self._source, pd.DataFrame):
            places = {name: list(self._source.columns).index(header) for name, header in headers.items()}
            yield {name: _from_pandas(self._source.iloc[:, place]) for name, place in places.items()}
        else:
            yield from _parquet_batches(self._source, headers)


def _joined(values: pa.Array) -> pa.Array:
    """Writes lists of plain values as text with a bar after each member, and leaves any other column as it is."""
    if not hasattr(values.type, "value_type") or pa.types.is_nested(values.type.value_type):
        return values
    members = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    return pc.binary_join_element_wise(members, "", "|")


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is truncated or damaged ({error}). Copy it again.")


def _parquet_headers(path: Path) -> list[str]:
    try:
        return pyarrow.parquet.read_schema(path).names
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from None


def _parquet_batches(path: Path, headers: dict[str, str]) -> Iterator[Columns]:
    """Yields some columns of a Parquet file. `headers` maps each column's name to its spelling in the file."""
    try:
        file = pyarrow.parquet.ParquetFile(path)
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=list(headers.values())):
            yield {name: _plain_array(batch[header]) for name, header in headers.items()}
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from None


def _read_ahead(batches: Generator[Columns, None, None]) -> Iterator[Columns]:
    """Parses the next few batches on another thread, and joins them: each chunk has a fixed cost."""
    with contextlib.closing(batches), ThreadPoolExecutor(1) as pool:
        pending = pool.submit(_join_next, batches)
        while True:
            columns = pending.result()
            if not columns:
                return
            pending = pool.submit(_join_next, batches)
            yield columns


def _join_next(batches: Iterator[Columns]) -> Columns:
    """Puts the next few batches end to end. There are no columns once the batches have run out."""
    taken = list(itertools.islice(batches, _TEXT_BATCHES_JOINED))
    if not taken:
        return {}
    joined = {}
    for name in taken[0]:
        joined[name] = pa.concat_arrays([batch[name] for batch in taken])
    return joined


def _plain_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Gives the values in one piece, and without dictionary encoding."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return values.dictionary_decode()
    return values


def _lists_from_pandas(column: pd.Series) -> pa.Array:
    try:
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
