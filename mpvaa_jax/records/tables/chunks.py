"""Some rows of a table, read as ids, text, numbers, flags or times. Errors name the file, row and column."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.numbers import decimal_marks, parse_numbers

if TYPE_CHECKING:
    from mpvaa_jax.records.tables.table import _Part

_TRUE = ("1", "1.0", "1,0", "1.00", "true", "t", "yes", "y")
_FALSE = ("0", "0.0", "0,0", "0.00", "false", "f", "no", "n")


class Chunk:
    def __init__(self, part: "_Part", columns: dict[str, pa.Array], rows: Int[np.ndarray, " rows"]) -> None:
        self._part, self._columns, self._rows = part, columns, rows
        self._reading, self._options = part.reading, part.reading.options

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def table(self) -> str:
        return self._part.table_name

    def where(self, mask: Bool[np.ndarray, " rows"]) -> "Chunk":
        if mask.all():
            return self
        keep = pa.array(mask)
        return Chunk(self._part, {name: c.filter(keep) for name, c in self._columns.items()}, self._rows[mask])

    def drop(self, mask: Bool[np.ndarray, " rows"], reason: str) -> "Chunk":
        """Without the masked rows, which are counted under `reason`."""
        if mask.any():
            self._reading.dropped[f"{self.table}: {reason}"] += int(mask.sum())
        return self.where(~mask)

    def blank(self) -> Bool[np.ndarray, " rows"]:
        if not all(column.null_count for column in self._columns.values()):
            return np.zeros(len(self), bool)
        return np.all([c.is_null().to_numpy(zero_copy_only=False) for c in self._columns.values()], axis=0)

    def fail(self, name: str, mask: Bool[np.ndarray, " rows"], problem: str) -> NoReturn:
        at = int(np.argmax(mask))
        value = str(self._columns[name][at].as_py() or "") if name in self else ""
        # A long value in the wrong column may be a note.
        shown = repr(value) if len(value) <= 40 else f"a value of {len(value)} characters"
        raise InputError(f"{self._part.label}, data row {self._rows[at]}, column {name}: {shown} {problem}")

    def strings(self, name: str) -> pa.Array:
        """The column untouched, for long text."""
        column = self._columns.get(name, pa.nulls(len(self)))
        return column if pa.types.is_large_string(column.type) else column.cast(pa.string())

    def text(self, name: str, only: Bool[np.ndarray, " rows"] | None = None) -> pd.Categorical:
        """Trimmed text. With `only`, the other rows are not looked at, and are missing."""
        if name not in self:
            return text.constant(None, len(self))
        strings = self.strings(name)
        if only is None:
            return text.from_arrow(strings)
        some = text.from_arrow(strings.filter(pa.array(only)))
        codes = np.full(len(self), -1, some.codes.dtype)
        codes[only] = some.codes
        return pd.Categorical.from_codes(codes, dtype=some.dtype, validate=False)

    def codes(self, name: str) -> pd.Categorical:
        """Text in which NULL and its like are missing, and whole floats are written as integers."""
        column = self._columns.get(name)
        if column is not None and pa.types.is_floating(column.type):
            values = column.to_numpy(zero_copy_only=False)
            exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
            lossy = ~np.isnan(values) & ((values != np.round(values)) | (np.abs(values) >= exact))
            if lossy.any():
                self.fail(name, lossy, "is stored as a float, which loses digits. Load the column as text.")
            return text.from_arrow(pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.string()))
        values = self.text(name)
        if text.labels(values).str.isdecimal().all():
            return values
        mangled = text.matches(values, r"^-?\d(?:[.,]\d+e\+?|e\+)\d+$")
        if mangled.any() and not self._options.literal_ids:
            self.fail(
                name,
                mangled,
                "was turned into scientific notation, probably by a spreadsheet, and has lost digits. Export "
                "the column as text, or set data.literal_ids=true if the value really is spelled so.",
            )
        return text.relabel(values, text.without_missing)

    def ids(self, name: str) -> pd.Categorical:
        """As `codes`, and 142345.0 is 142345."""
        values = self.codes(name)
        if self._options.literal_ids or text.labels(values).str.isdecimal().all():
            return values
        return text.relabel(values, lambda ids: ids.str.replace(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", regex=True))

    def required_ids(self, name: str) -> pd.Categorical:
        values = self.ids(name)
        if values.isna().any():
            self.fail(name, values.isna(), "is missing, and every row needs one.")
        return values

    def flags(self, name: str) -> Float[np.ndarray, " rows"]:
        """1, 0, or NaN where missing."""
        known = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)
        return self._parsed(name, lambda v: v.str.lower().map(known).to_numpy(float), "is not 1, 0, true or false.")

    def numbers(self, name: str, *, strict: bool = True) -> Float[np.ndarray, " rows"]:
        """NaN where missing, and where a value is no number if not `strict`."""
        column = self._columns.get(name, pa.nulls(len(self)))
        # Where commas may be decimal marks, 1.234 cannot be taken at face value.
        if not self._part.delimiter or (self._part.delimiter == "," and self._options.decimal != ","):
            try:
                if not pa.types.is_boolean(column.type) and (self._options.decimal != "," or not _is_text(column)):
                    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
                    return np.where(np.isfinite(values), values, np.nan)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                pass
        problem = "is not a number." if strict else ""
        return self._parsed(name, lambda v: parse_numbers(v, lambda one: self._decimal(name, one)), problem)

    def holds_numbers(self, name: str) -> bool:
        """Whether a column that may hold dates holds plain numbers instead."""
        if pa.types.is_temporal(self._columns[name].type) or self._options.date_format:
            return False
        values = text.without_missing(text.labels(self.text(name))).dropna()
        compact = values.str.fullmatch(r"(?:19|2[0-2])\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{6})?")
        return bool(values.str.fullmatch(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?").all() and not compact.all())

    def times(self, name: str) -> Float[np.ndarray, " rows"]:
        """Seconds since 1970, NaN where missing."""
        column = self._columns.get(name, pa.nulls(len(self)))
        if column.null_count == len(column):
            return np.full(len(self), np.nan)
        if pa.types.is_timestamp(column.type) and column.type.tz:
            self._reading.zones |= set() if column.type.tz == "UTC" else {"offset"}
            return dates.wall_clock(dates.seconds(column.to_numpy(zero_copy_only=False)), self._options.timezone)
        if pa.types.is_temporal(column.type) or (_is_text(column) and not self._options.date_format):
            try:
                exact = column.cast(pa.timestamp("us"), safe=False)
                self._reading.zones.add("local")
                return exact.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                pass

        def parse(values: pd.Series) -> np.ndarray:
            times, zones = dates.parse_dates(values, self._options, lambda one: self._date_order(name, one))
            self._reading.zones |= zones
            return times

        return self._parsed(
            name,
            parse,
            "is not a date with a day, a month and a four-digit year. For other spellings set data.date_format "
            "to a pattern such as %d/%m/%y, or to excel or unix; write time zones as offsets.",
        )

    def _parsed(self, name: str, parse: Callable[[pd.Series], np.ndarray], problem: str) -> np.ndarray:
        column = text.relabel(self.text(name), text.without_missing)
        values = text.per_row(column, parse(text.labels(column)), np.nan)
        bad = np.isnan(values) & ~column.isna()
        if problem and bad.any():
            self.fail(name, bad, problem)
        return values

    def _whole(self, names: list[str]) -> Iterator[pd.Series]:
        """The distinct values of these columns, over the whole file."""
        for chunk in self._part.chunks(names):
            yield from (text.labels(chunk.text(name)) for name in names)

    def _decimal(self, name: str, example: str) -> str:
        if self._options.decimal != "auto":
            return self._options.decimal
        settled = self._part.settled
        if name not in settled:
            settled[name] = set().union(*map(decimal_marks, self._whole([name])))
        marks = settled[name] or ({"."} if "," not in example and self._part.delimiter != ";" else set())
        if len(marks) != 1:
            self.fail(
                name,
                np.asarray(self.text(name) == example),
                "is ambiguous: its separator may mark decimals or thousands. Set data.decimal to . or ,",
            )
        return next(iter(marks))

    def _date_order(self, name: str, example: str) -> str:
        if self._options.date_order != "auto":
            return self._options.date_order
        settled = self._part.settled
        if "dates" not in settled:
            names = [column for column in self._columns if not column.endswith(("text", "value"))]
            settled["dates"] = set().union(*map(dates.date_orders, self._whole(names)))
            self._reading.date_orders |= settled["dates"]
        orders = settled["dates"] or self._reading.date_orders
        if len(orders) != 1:
            cause = "the dates are written both ways" if orders else "no other date settles it"
            self.fail(
                name,
                text.per_row(self.text(name), text.labels(self.text(name)).str.startswith(example), False),
                f"is ambiguous: day or month may come first, and {cause}. Set data.date_order to dmy or mdy.",
            )
        return next(iter(orders))


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
