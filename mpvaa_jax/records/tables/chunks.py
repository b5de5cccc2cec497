"""Reads the columns of some rows as numbers, flags or times. `rows.py` reads them as text and ids."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float

from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.conventions import possible_date_orders, possible_decimal_marks
from mpvaa_jax.records.tables.numbers import cast_numbers, parse_flags, parse_numbers, without_comparison
from mpvaa_jax.records.tables.rows import Rows
from mpvaa_jax.records.tables.zones import ZONES, zones_of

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
        """The last moment that each row may stand for, [rows]."""
        return self.time + self.is_day * dates.LAST_MOMENT_OF_DAY

    def without(self, mask: Bool[np.ndarray, " rows"]) -> "When":
        """Takes the time off some rows."""
        return When(np.where(mask, np.nan, self.time), self.is_day & ~mask, self.may_be_exact & ~mask)

    def take(self, rows: np.ndarray) -> "When":
        """Selects rows."""
        return When(*(column[rows] for column in self))


class Chunk(Rows):
    """Some rows of a table, whose columns are given a type when they are asked for.

    A column that the table lacks reads as missing values, and `name in chunk` says whether it is there.
    """

    def flags(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads values that are true or false.

        Returns 1, 0, or NaN where the value is missing, [rows].
        """
        return self._parsed(name, parse_flags, "is not 1, 0, true or false.")

    def numbers(self, name: str, *, strict: bool = True) -> Float[np.ndarray, " rows"]:
        """Reads numbers, with either decimal mark.

        `strict` says whether a value that is no number is an error. Otherwise it is missing. Returns the numbers, NaN
        where missing, [rows].
        """
        column = self._column(name)
        if self._has_face_value(column):
            values = cast_numbers(column)
            if values is not None:
                return values
        parse = functools.partial(parse_numbers, settle=functools.partial(self._decimal_mark, name))
        return self._parsed(name, parse, "is not a number." if strict else None)

    def bounds(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads numbers that may be written as bounds, such as an age of 90+ or a lab's limit of <0.5.

        Returns the numbers without those signs, NaN where missing, [rows].
        """
        return self.numbers_within(name, without_comparison)

    def numbers_within(
        self, name: str, strip: Callable[[pd.Series], pd.Series], *, strict: bool = True
    ) -> Float[np.ndarray, " rows"]:
        """Reads numbers that may have signs around them.

        `strip` takes those signs off the column's distinct values. Returns the numbers, NaN where missing, [rows].
        """
        column = self._column(name)
        if not text.is_text(column) or cast_numbers(column) is not None:
            return self.numbers(name, strict=strict)
        bare = pa.array(text.relabel(self.text(name), strip)).dictionary_decode()
        return Chunk(self._part, {name: bare}, self._rows).numbers(name, strict=strict)

    def holds_numbers(self, name: str) -> bool:
        """Says whether a column that may hold dates holds plain numbers instead."""
        if pa.types.is_temporal(self._columns[name].type) or self._options.date_format:
            return False
        values = text.without_missing(text.labels(self.text(name)))
        return dates.are_plain_numbers(values.dropna())

    def times(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads dates and times. Those with a zone are moved to `data.timezone`, or else to UTC.

        Returns seconds since 1970, NaN where missing or among `data.missing_dates`, [rows].
        """
        return self._converted(*self._as_written(name))

    def days(self, name: str) -> Float[np.ndarray, " rows"]:
        """Reads the dates of times, each in the zone that it is written in.

        Returns days since 1970, NaN where missing, [rows].
        """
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
        if may_be_exact.any() and text.is_text(self._column(name)) and not self._options.date_format:
            may_be_exact = text.matches(self.text(name, only=may_be_exact), _WRITTEN_CLOCK)
        return When(time, is_day, may_be_exact)

    def _converted(
        self, written: Float[np.ndarray, " rows"], offset: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, " rows"]:
        """Moves the times that have an offset to `data.timezone`."""
        if np.isnan(offset).all():
            return written
        return np.where(np.isnan(offset), written, dates.wall_clock(written - offset, self._options.timezone))

    def _as_written(self, name: str) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """Gives each time as its own clock showed it, or NaN, and its offset from UTC, or NaN."""
        written, offset = self._parse_times(name)
        if self._options.missing_dates:
            missing_days = np.array(self._options.missing_dates, "datetime64[D]").astype(float)
            written = np.where(np.isin(written // dates.DAY, missing_days), np.nan, written)
        return written, offset

    def _parse_times(self, name: str) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        column = self._column(name)
        nothing = np.full(len(self), np.nan)
        if column.null_count == len(column):
            return nothing, nothing
        if pa.types.is_timestamp(column.type) and column.type.tz:
            utc = dates.seconds(column.to_numpy(zero_copy_only=False))
            written = dates.wall_clock(utc, column.type.tz)
            return written, np.round(written - utc)
        may_be_iso_text = text.is_text(column) and not self._options.date_format
        if pa.types.is_temporal(column.type) or may_be_iso_text:
            times = dates.cast_local_times(column)
            if times is not None:
                return times, nothing

        values = text.relabel(self.text(name), text.without_missing)
        settle = functools.partial(self._date_order, name)
        written, offset = dates.parse_dates(text.labels(values), self._options.date_format, settle)
        written = text.per_row(values, written, np.nan)
        if (np.isnan(written) & ~values.isna()).any():
            self.fail(name, np.isnan(written) & ~values.isna(), _NO_DATE)
        return written, text.per_row(values, offset, np.nan)

    def _has_face_value(self, column: pa.Array) -> bool:
        """Says whether 1.234 can be taken at face value, which it cannot where commas may be decimal marks."""
        if pa.types.is_boolean(column.type):
            return False
        if self._options.decimal == ",":
            return not self._part.delimiter and not text.is_text(column)
        return self._part.delimiter in ("", ",")

    def _parsed(
        self, name: str, parse: Callable[[pd.Series], np.ndarray], problem: str | None
    ) -> Float[np.ndarray, " rows"]:
        """Parses each distinct value once. One that `parse` makes NaN is an error if there is a `problem` to name."""
        column = text.relabel(self.text(name), text.without_missing)
        values = text.per_row(column, parse(text.labels(column)), np.nan)
        unreadable = np.isnan(values) & ~column.isna()
        if problem and unreadable.any():
            self.fail(name, unreadable, problem)
        return values

    def _decimal_mark(self, name: str, example: str) -> str:
        """Gives a column's decimal mark, or refuses the example that needs it."""
        marks = possible_decimal_marks(self._part, name, example)
        if len(marks) != 1:
            is_example = np.asarray(self.text(name) == example)
            problem = "is ambiguous: its separator may mark decimals or thousands. Set data.decimal to . or ,"
            self.fail(name, is_example, problem)
        return next(iter(marks))

    def _date_order(self, name: str, example: str) -> str:
        """Gives the file's order of day and month, or refuses the example that needs it."""
        orders = possible_date_orders(self._part, self._columns)
        if len(orders) != 1:
            column = self.text(name)
            is_example = text.per_row(column, text.labels(column).str.startswith(example), False)
            cause = "the dates are written both ways" if orders else "no other date settles it"
            problem = f"is ambiguous: day or month may come first, and {cause}. Set data.date_order to dmy or mdy."
            self.fail(name, is_example, problem)
        return next(iter(orders))
