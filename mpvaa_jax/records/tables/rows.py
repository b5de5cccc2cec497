"""Some rows of a table, selected and read as text or ids. Errors name the file, the row and the column."""

import copy
from typing import NoReturn, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.delimited import Columns
from mpvaa_jax.records.tables.parts import Part

_LONGEST_SHOWN_VALUE = 40
_SCIENTIFIC_NOTATION = r"^-?\d(?:[.,]\d+e\+?|e\+)\d+$"
_ZERO_FRACTION = r"^(-?\d+)(?:\.0+|,00?)$"


class Rows:
    """Some rows of a table. A column that the table lacks reads as missing values."""

    def __init__(self, part: Part, columns: Columns, rows: Int[np.ndarray, " rows"]) -> None:
        self._part = part
        self._columns = columns
        self._rows = rows
        self._reading = part.reading
        self._options = part.reading.options

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def table(self) -> str:
        """The name of the table."""
        return self._part.table_name

    def where(self, mask: Bool[np.ndarray, " rows"]) -> Self:
        """Selects rows, and does not count the others as left out."""
        if mask.all():
            return self
        keep = pa.array(mask)
        selected = copy.copy(self)
        selected._columns = {name: column.filter(keep) for name, column in self._columns.items()}
        selected._rows = self._rows[mask]
        return selected

    def drop(self, mask: Bool[np.ndarray, " rows"], reason: str) -> Self:
        """Leaves rows out, and counts them for the user."""
        if mask.any():
            self._reading.dropped[f"{self.table}: {reason}"] += int(mask.sum())
        return self.where(~mask)

    def blank(self) -> Bool[np.ndarray, " rows"]:
        """Finds the blank rows."""
        columns = self._columns.values()
        if any(column.null_count == 0 for column in columns):
            return np.zeros(len(self), bool)
        is_null = [column.is_null().to_numpy(zero_copy_only=False) for column in columns]
        return np.all(is_null, axis=0)

    def fail(self, name: str, mask: Bool[np.ndarray, " rows"], problem: str) -> NoReturn:
        """Refuses the table because of its first bad value."""
        first_bad = int(np.argmax(mask))
        cell = self._column(name)[first_bad].as_py()
        value = "" if cell is None else str(cell)
        # A long value in the wrong column may be a note.
        shown = repr(value) if len(value) <= _LONGEST_SHOWN_VALUE else f"a value of {len(value)} characters"
        raise InputError(f"{self._part.label}, data row {self._rows[first_bad]}, column {name}: {shown} {problem}")

    def strings(self, name: str) -> pa.Array:
        """Reads long text, such as notes, without trimming it or looking for repeats."""
        return text.as_strings(self._column(name))

    def text(self, name: str, only: Bool[np.ndarray, " rows"] | None = None) -> pd.Categorical:
        """Reads short text.

        `only` says which rows to read, [rows]. The others are not looked at, and are missing. By default all are read.
        Returns the trimmed values. Empty cells are missing.
        """
        if name not in self:
            return text.constant(None, len(self))
        strings = self.strings(name)
        if only is None:
            return text.from_arrow(strings)
        selected = text.from_arrow(strings.filter(pa.array(only)))
        codes = np.full(len(self), -1, selected.codes.dtype)
        codes[only] = selected.codes
        return pd.Categorical.from_codes(codes, dtype=selected.dtype, validate=False)

    def codes(self, name: str) -> pd.Categorical:
        """Reads codes, in which every character counts.

        Returns text in which NULL and its like are missing. A column that is stored as floats is written as integers.
        """
        if pa.types.is_floating(self._column(name).type):
            return self._floats_as_codes(name)
        values = self.text(name)
        if _all_digits(values):
            return values
        mangled = text.matches(values, _SCIENTIFIC_NOTATION)
        if mangled.any() and not self._options.literal_ids:
            self.fail(
                name,
                mangled,
                "was turned into scientific notation, probably by a spreadsheet, and has lost digits. Export "
                "the column as text, or set data.literal_ids=true if the value really is spelled so.",
            )
        return text.relabel(values, text.without_missing)

    def ids(self, name: str) -> pd.Categorical:
        """Reads ids. They are read as codes are, and 142345.0 is 142345 unless `data.literal_ids` is set."""
        values = self.codes(name)
        if self._options.literal_ids or _all_digits(values):
            return values
        return text.relabel(values, lambda ids: ids.str.replace(_ZERO_FRACTION, r"\1", regex=True))

    def stores_text(self, name: str) -> bool:
        """Says whether a column has the type of text. In a delimited file, no column has a type."""
        return not self._part.delimiter and text.is_text(self._column(name))

    def required_ids(self, name: str) -> pd.Categorical:
        """Reads ids that every row must have."""
        values = self.ids(name)
        if values.isna().any():
            self.fail(name, values.isna(), "is missing, and every row needs one.")
        return values

    def _column(self, name: str) -> pa.Array:
        """Gives a column as it is stored, or nulls if the table lacks it."""
        return self._columns[name] if name in self else pa.nulls(len(self))

    def _floats_as_codes(self, name: str) -> pd.Categorical:
        """Writes a column of floats as integers, and refuses it if that may not give the original digits."""
        values = self._columns[name].to_numpy(zero_copy_only=False)
        exact_below = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        has_fraction = ~np.isnan(values) & (values != np.round(values))
        lossy = has_fraction | (np.abs(values) >= exact_below)
        if lossy.any():
            self.fail(name, lossy, "is stored as a float, which loses digits. Load the column as text.")
        strings = pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.string())
        return text.from_arrow(strings)


def _all_digits(column: pd.Categorical) -> bool:
    return bool(text.labels(column).str.isdecimal().all())
