"""One file or DataFrame of a table: its columns by the names that readers ask for, and how it writes its values.

Where a value such as 1,234 or 03/04/2020 could be read two ways and no setting decides, the whole part is read once
more, in search of values that can be read only one way.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from mpvaa_jax.config import DataConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables import dates, numbers
from mpvaa_jax.readers.tables.delimited import Columns, DelimitedFile, column_name
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.typed import ConvertedRows, Frame, ParquetFile, read_workbook
from mpvaa_jax.records import categories
from mpvaa_jax.records.vectors import VECTOR

Source: TypeAlias = Path | pd.DataFrame | ConvertedRows
"""What a part is read from."""
_UNQUOTED_TABLES = ("concept",)
"""Athena, which serves OMOP's vocabularies, writes tabs and never quotes."""
_LISTS_OF = {"labels": ("label", "categorical_value")}
"""The columns of each table that may hold lists."""
_FREE_TEXT_ENDINGS = ("text", "value")
"""A date in a column whose name ends so says nothing of how the file's own dates are written."""


def _open(
    source: Source, table_name: str, expected: Sequence[str], options: DataConfig
) -> DelimitedFile | ParquetFile | Frame | ConvertedRows:
    if isinstance(source, ConvertedRows):
        return source
    if isinstance(source, pd.DataFrame):
        return Frame(source)
    if source.suffix.lower() == ".xlsx":
        return Frame(read_workbook(source, expected))
    if source.suffix.lower() == ".parquet":
        return ParquetFile(source)
    return DelimitedFile(source, expected, options, bare_tabs=table_name in _UNQUOTED_TABLES)


class Part:
    """One file or DataFrame of a table.

    Attributes:
        label: What messages call the part.
        columns: Its column names, as `column_name` spells them and `data.columns` renames them.
        delimiter: The delimiter of a text file, and otherwise empty.
    """

    def __init__(
        self,
        table_name: str,
        source: Source,
        expected: Sequence[str],
        reading: Reading,
        constants: dict[str, str | None],
    ) -> None:
        self.table_name = table_name
        self.reading = reading
        self.label = f"The {table_name} table" if isinstance(source, pd.DataFrame) else str(source)
        self._source = _open(source, table_name, expected, reading.options)
        self.delimiter = self._source.delimiter if isinstance(self._source, DelimitedFile) else ""
        names = [column_name(header) for header in self._source.headers]
        for name in expected:
            if name and names.count(name) > 1:
                raise InputError(f"{self.label} has two columns named {name}. Remove or rename one.")
        self._headers = self._by_name(self._source.headers)
        self._constants = {name: constants[header] for name, header in self._by_name(list(constants)).items()}
        self.columns = list(self._headers | self._constants)
        self._proven_marks: dict[str, set[str]] = {}
        self._proven_orders: set[str] | None = None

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
        """Yields some columns many rows at a time, with the rows' numbers from 1. There is at least one batch."""
        # Some column of the file must be read, to count its rows.
        stored = [name for name in names if name in self._headers] or list(self._headers)[:1]
        first_row = 1
        for batch in self._source.batches([self._headers[name] for name in stored]):
            columns = {name: self._checked(name, batch[self._headers[name]]) for name in stored}
            row_count = len(columns[stored[0]])
            for name in set(names) - set(stored):
                columns[name] = pa.repeat(pa.scalar(self._constants[name], pa.string()), row_count)
            yield columns, np.arange(first_row, first_row + row_count)
            first_row += row_count
        if first_row == 1:
            yield {name: pa.array([], pa.string()) for name in names}, np.arange(0)

    def _checked(self, name: str, values: pa.Array) -> pa.Array:
        """Gives a column with one value of bounded length in each row, or refuses it."""
        if name in _LISTS_OF.get(self.table_name, ()):
            values = _joined(values)
        if (self.table_name, name) == ("vectors", "vector") and _holds_lists_of_numbers(values):
            return values.cast(VECTOR.pyarrow_dtype, safe=False)
        if pa.types.is_nested(values.type):
            raise InputError(f"{self.label}: the column {name} holds lists or records. Give one value a row.")
        limit = self.reading.options.max_field_bytes
        if (
            categories.is_text(values)
            and values.nbytes > limit
            and (pc.max(pc.binary_length(values)).as_py() or 0) > limit
        ):
            raise InputError(
                f"{self.label}: a value of {name} is longer than data.max_field_bytes ({limit:,}). "
                "Look for a quote that is not closed, or raise the limit."
            )
        return values

    def decimal_marks(self, name: str, example: str) -> set[str]:
        """Finds the decimal marks that a column with an ambiguous value may be using."""
        if self.reading.options.decimal != "auto":
            return {self.reading.options.decimal}
        if name not in self._proven_marks:
            self._proven_marks[name] = set().union(*map(numbers.decimal_marks, self._distinct_values([name])))
        if self._proven_marks[name]:
            return self._proven_marks[name]
        # Semicolons part the fields where commas mark decimals, and there 1.234 may be over a thousand.
        return set() if "," in example or self.delimiter == ";" else {"."}

    def date_orders(self, names: Iterable[str]) -> set[str]:
        """Finds the orders of day and month that may be in use. A part that proves none follows the earlier ones."""
        if self.reading.options.date_order != "auto":
            return {self.reading.options.date_order}
        if self._proven_orders is None:
            searched = [name for name in names if not name.endswith(_FREE_TEXT_ENDINGS)]
            self._proven_orders = set().union(*map(dates.date_orders, self._distinct_values(searched)))
            self.reading.date_orders |= self._proven_orders
        return self._proven_orders or self.reading.date_orders

    def _distinct_values(self, names: Sequence[str]) -> Iterator[pd.Series]:
        for columns, _ in self.batches(names):
            for name in names:
                yield categories.labels(categories.from_arrow(categories.as_strings(columns[name])))


def _holds_lists_of_numbers(values: pa.Array) -> bool:
    member = getattr(values.type, "value_type", pa.string())
    return any(is_kind(member) for is_kind in (pa.types.is_floating, pa.types.is_integer, pa.types.is_null))


def _joined(values: pa.Array) -> pa.Array:
    """Writes lists of plain values as text with a bar after each member, and leaves any other column as it is."""
    if not hasattr(values.type, "value_type") or pa.types.is_nested(values.type.value_type):
        return values
    members = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    return pc.binary_join_element_wise(members, "", "|")
