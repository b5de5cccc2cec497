"""Reads some rows of a table as text, ids, numbers or times. Errors name the file, the row and the column."""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.delimited import Columns
from mpvaa_jax.readers.tables.numbers import cast_numbers, parse_flags, parse_numbers, without_comparison
from mpvaa_jax.readers.tables.parts import Part
from mpvaa_jax.readers.tables.reading import LONGEST_SHOWN_VALUE
from mpvaa_jax.readers.tables.typed import PLACE
from mpvaa_jax.readers.tables.zones import ZONES, zones_of
from mpvaa_jax.records import categories

_Seconds = Float[np.ndarray, " rows"]
_SCIENTIFIC_NOTATION = r"^-?\d(?:[.,]\d+e\+?|e\+)\d+$"
_ZERO_FRACTION = r"^(-?\d+)(?:\.0+|,00?)$"
_WRITTEN_CLOCK = r"\d:\d\d|000000$"
_NO_DATE = (
    "is not a date with a day, a month and a four-digit year. For other spellings set data.date_format "
    "to a pattern such as %d/%m/%y, or to excel or unix; write time zones as offsets."
)


class When(NamedTuple):
    """When some rows happened."""

    time: Float[np.ndarray, " rows"]
    """Seconds since 1970, or NaN."""
    is_day: Bool[np.ndarray, " rows"]
    """Which rows are taken to give only a date. Their `time` is its midnight."""
    may_be_exact: Bool[np.ndarray, " rows"]
    """Which of those are written with the clock 00:00, and so might mean it."""

    @property
    def latest(self) -> Float[np.ndarray, " rows"]:
        """The last moment that each row may stand for."""
        return self.time + self.is_day * dates.LAST_MOMENT_OF_DAY

    def without(self, mask: Bool[np.ndarray, " rows"]) -> "When":
        """Takes the time off some rows."""
        return When(np.where(mask, np.nan, self.time), self.is_day & ~mask, self.may_be_exact & ~mask)

    def take(self, rows: np.ndarray) -> "When":
        """Selects rows."""
        return When(*(column[rows] for column in self))


class Chunk:
    """Some rows of a table, whose columns are given a type when they are asked for.

    A column that the table lacks reads as missing values, and `name in chunk` says whether it is there.
    """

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

    def where(self, mask: Bool[np.ndarray, " rows"]) -> "Chunk":
        """Selects rows, and does not count the others as left out."""
        if mask.all():
            return self
        keep = pa.array(mask)
        columns = {name: column.filter(keep) for name, column in self._columns.items()}
        return Chunk(self._part, columns, self._rows[mask])

    def drop(self, mask: Bool[np.ndarray, " rows"], reason: str) -> "Chunk":
        """Leaves rows out, and counts them for the user."""
        if mask.any():
            self._reading.dropped[f"{self.table}: {reason}"] += int(mask.sum())
        return self.where(~mask)

    def blank(self) -> Bool[np.ndarray, " rows"]:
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
        shown = repr(value) if len(value) <= LONGEST_SHOWN_VALUE else f"a value of {len(value)} characters"
        shown = "the list" if isinstance(cell, list) else shown
        place = self._column(PLACE)[first_bad].as_py() or f"data row {self._rows[first_bad]}"
        raise InputError(f"{self._part.label}, {place}, column {name}: {shown} {problem}")

    def strings(self, name: str) -> pa.Array:
        """Reads long text, such as notes, without trimming it or looking for repeats."""
        return categories.as_strings(self._column(name))

    def text(self, name: str, only: Bool[np.ndarray, " rows"] | None = None) -> pd.Categorical:
        """Reads short text, trimmed. Empty cells are missing, and so are the rows outside `only`."""
        if name not in self:
            return categories.constant(None, len(self))
        strings = self.strings(name)
        if only is None:
            return categories.from_arrow(strings)
        selected = categories.from_arrow(strings.filter(pa.array(only)))
        codes = np.full(len(self), -1, selected.codes.dtype)
        codes[only] = selected.codes
        return pd.Categorical.from_codes(codes, dtype=selected.dtype, validate=False)

    def codes(self, name: str) -> pd.Categorical:
        """Reads codes, in which every character counts. NULL and its like are missing."""
        if pa.types.is_floating(self._column(name).type):
            return self._floats_as_codes(name)
        values = self.text(name)
        if _all_digits(values):
            return values
        mangled = categories.matches(values, _SCIENTIFIC_NOTATION)
        if mangled.any() and not self._options.literal_ids:
            self.fail(
                name,
                mangled,
                "was turned into scientific notation, probably by a spreadsheet, and has lost digits. Export "
                "the column as text, or set data.literal_ids=true if the value really is spelled so.",
            )
        return categories.relabel(values, categories.without_missing)

    def ids(self, name: str) -> pd.Categorical:
        """Reads ids. They are read as codes are, and 142345.0 is 142345 unless `data.literal_ids` is set."""
        values = self.codes(name)
        if self._options.literal_ids or _all_digits(values):
            return values
        return categories.relabel(values, lambda ids: ids.str.replace(_ZERO_FRACTION, r"\1", regex=True))

    def stores_text(self, name: str) -> bool:
        """Says whether a column has the type of text. In a delimited file, no column has a type."""
        return not self._part.delimiter and categories.is_text(self._column(name))

    def required_ids(self, name: str) -> pd.Categorical:
        """Reads ids that every row must have."""
        values = self.ids(name)
        if values.isna().any():
            self.fail(name, values.isna(), "is missing, and every row needs one.")
        return values

    def flags(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads true and false as 1 and 0, and a missing value as NaN."""
        return self._parsed(name, parse_flags, "is not 1, 0, true or false.")

    def numbers(self, name: str, *, strict: bool = True) -> Float[np.ndarray, " rows"]:
        """Reads numbers with either decimal mark. Other text is an error if `strict`, and otherwise NaN."""
        column = self._column(name)
        if self._has_face_value(column):
            values = cast_numbers(column)
            if values is not None:
                return values
        parse = functools.partial(parse_numbers, settle=functools.partial(self._decimal_mark, name))
        return self._parsed(name, parse, "is not a number." if strict else None)

    def number_lists(self, name: str) -> pa.Array:
        """Reads lists of float32, which may be written as text such as [0.1, 0.2]. What is no number becomes NaN."""
        column = self._column(name)
        if pa.types.is_nested(column.type):
            return column
        text = pd.Series(self.strings(name), dtype="string").fillna("").str.strip("[](){} \t\r\n")
        text = text.where(text.str.contains(","), text.str.replace(r"[;\s]+", ",", regex=True))
        lists = pc.split_pattern(pa.array(text.to_numpy(object), pa.large_string()), ",")
        numbers = pd.to_numeric(pd.Series(lists.flatten(), dtype="string").str.strip(), errors="coerce")
        members = pa.array(numbers.to_numpy(float, na_value=np.nan)).cast(pa.float32(), safe=False)
        return pa.LargeListArray.from_arrays(lists.offsets.cast(pa.int64()), members)

    def bounds(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads numbers that may be written as bounds, such as an age of 90+ or a lab's limit of <0.5."""
        return self.numbers_within(name, without_comparison)

    def numbers_within(
        self, name: str, strip: Callable[[pd.Series], pd.Series], *, strict: bool = True
    ) -> Float[np.ndarray, " rows"]:
        """Reads numbers once `strip` has taken off the signs around them."""
        column = self._column(name)
        if not categories.is_text(column) or cast_numbers(column) is not None:
            return self.numbers(name, strict=strict)
        bare = pa.array(categories.relabel(self.text(name), strip)).dictionary_decode()
        return Chunk(self._part, {name: bare}, self._rows).numbers(name, strict=strict)

    def holds_numbers(self, name: str) -> bool:
        """Says whether a column that may hold dates holds plain numbers instead."""
        if pa.types.is_temporal(self._columns[name].type) or self._options.date_format:
            return False
        values = categories.without_missing(categories.labels(self.text(name)))
        return dates.are_plain_numbers(values.dropna())

    def times(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads times as seconds since 1970. Those with a zone are moved to `data.timezone`, or else to UTC."""
        return self._converted(*self._as_written(name))

    def days(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads the date of each time as days since 1970, in the zone that it is written in."""
        written, _ = self._as_written(name)
        return written // dates.DAY

    def when(self, name: str) -> When:
        """Reads the times of events, and notes their zones. Midnight stands for a day, unless `data.midnight=exact`."""
        written, offset = self._as_written(name)
        time = self._converted(written, offset)
        is_day = dates.is_midnight(written)
        self._reading.findings.see(ZONES, zones_of(written, offset))
        if self._options.timezone:
            is_day |= dates.is_midnight(time)
        is_day &= self._options.midnight != "exact"
        may_be_exact = is_day & (self._options.midnight == "auto") & (not pa.types.is_date(self._column(name).type))
        if may_be_exact.any() and categories.is_text(self._column(name)) and not self._options.date_format:
            may_be_exact = categories.matches(self.text(name, only=may_be_exact), _WRITTEN_CLOCK)
        return When(time, is_day, may_be_exact)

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
        return categories.from_arrow(strings)

    def _converted(self, written: _Seconds, offset: _Seconds) -> _Seconds:
        """Moves the times that have an offset to `data.timezone`."""
        if np.isnan(offset).all():
            return written
        return np.where(np.isnan(offset), written, dates.wall_clock(written - offset, self._options.timezone))

    def _as_written(self, name: str) -> tuple[_Seconds, _Seconds]:
        """Gives each time as its own clock showed it, NaN if it is missing, and its offset from UTC, if any."""
        written, offset = self._parse_times(name)
        if self._options.missing_dates:
            missing_days = np.array(self._options.missing_dates, "datetime64[D]").astype(float)
            written = np.where(np.isin(written // dates.DAY, missing_days), np.nan, written)
        return written, offset

    def _parse_times(self, name: str) -> tuple[_Seconds, _Seconds]:
        column = self._column(name)
        nothing = np.full(len(self), np.nan)
        if column.null_count == len(column):
            return nothing, nothing
        if pa.types.is_timestamp(column.type) and column.type.tz:
            utc = dates.seconds(column.to_numpy(zero_copy_only=False))
            written = dates.wall_clock(utc, column.type.tz)
            return written, np.round(written - utc)
        may_be_iso_text = categories.is_text(column) and not self._options.date_format
        if pa.types.is_temporal(column.type) or may_be_iso_text:
            times = dates.cast_local_times(column)
            if times is not None:
                return times, nothing

        values = categories.relabel(self.text(name), categories.without_missing)
        settle = functools.partial(self._date_order, name)
        written, offset = dates.parse_dates(categories.labels(values), self._options.date_format, settle)
        written = categories.per_row(values, written, np.nan)
        unreadable = np.isnan(written) & ~values.isna()
        if unreadable.any():
            self.fail(name, unreadable, _NO_DATE)
        return written, categories.per_row(values, offset, np.nan)

    def _has_face_value(self, column: pa.Array) -> bool:
        """Says whether 1.234 can be taken at face value, which it cannot where commas may be decimal marks."""
        if pa.types.is_boolean(column.type):
            return False
        if self._options.decimal == ",":
            return not self._part.delimiter and not categories.is_text(column)
        return self._part.delimiter in ("", ",")

    def _parsed(
        self, name: str, parse: Callable[[pd.Series], np.ndarray], problem: str | None
    ) -> Float[np.ndarray, " rows"]:
        """Parses each distinct value once. One that `parse` makes NaN is an error if there is a `problem` to name."""
        column = categories.relabel(self.text(name), categories.without_missing)
        values = categories.per_row(column, parse(categories.labels(column)), np.nan)
        unreadable = np.isnan(values) & ~column.isna()
        if problem and unreadable.any():
            self.fail(name, unreadable, problem)
        return values

    def _decimal_mark(self, name: str, example: str) -> str:
        """Gives a column's decimal mark, or refuses the example that needs it."""
        marks = self._part.decimal_marks(name, example)
        if len(marks) != 1:
            is_example = np.asarray(self.text(name) == example)
            problem = "is ambiguous: its separator may mark decimals or thousands. Set data.decimal to . or ,"
            self.fail(name, is_example, problem)
        return next(iter(marks))

    def _date_order(self, name: str, example: str) -> str:
        """Gives the file's order of day and month, or refuses the example that needs it."""
        orders = self._part.date_orders(self._columns)
        if len(orders) != 1:
            column = self.text(name)
            is_example = categories.per_row(column, categories.labels(column).str.startswith(example), False)
            cause = "the dates are written both ways" if orders else "no other date settles it"
            problem = f"is ambiguous: day or month may come first, and {cause}. Set data.date_order to dmy or mdy."
            self.fail(name, is_example, problem)
        return next(iter(orders))


def _all_digits(column: pd.Categorical) -> bool:
    return bool(categories.labels(column).str.isdecimal().all())
