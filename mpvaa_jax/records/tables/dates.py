"""Dates as people write them. A time is float seconds since 1970, so a birth date 300 years back fits."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Shaped

from mpvaa_jax.config import DataConfig

HOUR = 3600.0
DAY = 24 * HOUR
YEAR = 365.25 * DAY

_MINUTE = 60
_MICROSECONDS_PER_SECOND = 1e6
_MONTHS = 12
_EXCEL_1970 = 25569
"""The number of the first day of 1970 in a spreadsheet."""

_DAY_AND_MONTH = r"^(\d{1,2})[-/. ] ?(\d{1,2})[-/. ] ?(\d{4})"
"""A date such as 03/04/2020, in which either the day or the month may come first."""
_YEAR_AND_MONTH = r"\d{4}[-/.](?P<month>\d\d?)[-/.]"
_ZONE = (
    r"(?i)(\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?)"  # The end of a time of day,
    r" ?(?:z|utc|gmt|(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?)$"  # then UTC, or an offset's sign, hours and minutes.
)
# A four-digit year and a day must be spelled out: the fallback parser would make up what is absent.
_COMPLETE = (
    r"(?i)^\d{4}[-/.]\d\d?[-/.]\d\d?(?:$|[ t,])"  # 2020-04-03
    r"|^\d{8}(?:$|t| |\d{6}$)"  # 20200403
    r"|\d\d?(?:st|nd|rd|th)?[-/., ]*[a-z]{3,}[-/., ]*\d{4}"  # 3rd April 2020
    r"|[a-z]{3,}[-/., ]*\d\d?(?:st|nd|rd|th)?[-/., ]+\d{4}"  # April 3, 2020
    r"|^\d{4}[-/ ][a-z]{3,}[-/ ]\d"  # 2020-Apr-03
)
_NUMBER = r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"
_COMPACT_DATE = r"(?:19|2[0-2])\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{6})?"
"""A date such as 20200403 or 20200403143000, which looks like a number."""


def seconds(stamps: Shaped[np.ndarray, " values"] | pd.Series | pd.DatetimeIndex) -> Float[np.ndarray, " values"]:
    """Turns timestamps into times.

    Args:
        stamps: Values of a `datetime64` type, with no zone, [values].

    Returns:
        Seconds since 1970, NaN for NaT, [values].

    Examples:
        >>> seconds(np.array(["1970-01-02", "NaT"], "datetime64[D]"))
        array([86400.,    nan])
    """
    exact = np.asarray(stamps).astype("datetime64[us]")
    return np.where(np.isnat(exact), np.nan, exact.astype(np.int64) / _MICROSECONDS_PER_SECOND)


def timestamps(times: Float[np.ndarray, " values"]) -> Shaped[np.ndarray, " values"]:
    """Undoes `seconds`.

    Args:
        times: Seconds since 1970, [values].

    Returns:
        Values of type `datetime64[us]`, NaT where a time is not finite, [values].
    """
    known = np.isfinite(times)
    microseconds = np.round(np.where(known, times, 0) * _MICROSECONDS_PER_SECOND).astype(np.int64)
    return np.where(known, microseconds.view("datetime64[us]"), np.datetime64("NaT", "us"))


def wall_clock(utc: Float[np.ndarray, " values"], timezone: str) -> Float[np.ndarray, " values"]:
    """Moves times from UTC to what a clock in some zone showed.

    Args:
        utc: Seconds since 1970 in UTC, [values].
        timezone: A name such as `Europe/Oslo`. If it is empty, the times stay as they are.

    Returns:
        The local times, [values].
    """
    if not timezone:
        return utc
    stamps = pd.DatetimeIndex(timestamps(utc), tz="UTC")
    return seconds(stamps.tz_convert(timezone).tz_localize(None))


def cast_local_times(column: pa.Array) -> Float[np.ndarray, " rows"] | None:
    """Reads a column the fast way, which works if it is stored as dates or written in ISO 8601, with no zone.

    Args:
        column: The values.

    Returns:
        The times, NaN where missing, [rows]. None if any value needs `parse_dates`.
    """
    try:
        microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return microseconds.to_numpy(zero_copy_only=False) / _MICROSECONDS_PER_SECOND
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def are_plain_numbers(text: pd.Series) -> bool:
    """Tells a column of numbers from one of dates.

    Args:
        text: The values, as strings, with none missing.

    Returns:
        Whether all are numbers, and not all are dates such as 20200403.
    """
    return bool(text.str.fullmatch(_NUMBER).all() and not text.str.fullmatch(_COMPACT_DATE).all())


def date_orders(text: pd.Series) -> set[str]:
    """Finds the orders of day and month that some values prove to be in use.

    Args:
        text: The values, as strings.

    Returns:
        `dmy` if some date starts with a number over 12, and `mdy` if some date has one in the middle.
    """
    numbers = _date_numbers(text)
    orders = set()
    if (numbers.leading > _MONTHS).any():
        orders.add("dmy")
    if (numbers.middle > _MONTHS).any():
        orders.add("mdy")
    return orders


def parse_dates(
    text: pd.Series, options: DataConfig, settle: Callable[[str], str]
) -> tuple[Float[np.ndarray, " values"], set[str]]:
    """Reads dates in any mixture of spellings.

    Args:
        text: The values, as strings.
        options: The settings. `date_format` is tried before any other spelling, and times with a zone are moved to
            `timezone`, or else to UTC.
        settle: Gives the order, `dmy` or `mdy`. It is called only if the order matters, with the first value such as
            03/04/2020.

    Returns:
        The times, NaN where a value is no date, [values]; and which of `local` and `offset` times were seen.

    Examples:
        >>> text = pd.Series(["03/04/2020", "3rd April 2020", "April 2020"], dtype="string")
        >>> times, zones = parse_dates(text, DataConfig(), settle=lambda value: "dmy")
        >>> np.datetime_as_string(timestamps(times), "D").tolist()
        ['2020-04-03', '2020-04-03', 'NaT']
    """
    times = _by_format(text, options.date_format)
    unread = np.isnan(times)
    rest, has_zone, offset = _split_zones(text[unread])
    rest = _year_first(rest, settle)
    as_written = _by_spelling(rest)
    times[unread] = np.where(has_zone, wall_clock(as_written - offset, options.timezone), as_written)
    zones = set()
    if offset.any():
        zones.add("offset")
    if (~has_zone & ~np.isnan(as_written)).any():
        zones.add("local")
    return times, zones


def _date_numbers(text: pd.Series) -> pd.DataFrame:
    """Gives the three numbers of each value such as 03/04/2020. Other values get no row."""
    numbers = text.str.extract(_DAY_AND_MONTH).dropna().astype(int)
    return numbers.set_axis(["leading", "middle", "year"], axis="columns")


def _by_format(text: pd.Series, date_format: str) -> Float[np.ndarray, " values"]:
    """Reads the values that fit `data.date_format`. The others are NaN."""
    if not date_format:
        return np.full(len(text), np.nan)
    if date_format not in ("excel", "unix"):
        return _by_pandas(text, date_format)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(float, na_value=np.nan)
    if date_format == "unix":
        return numbers.copy()  # pandas may give a read-only array, and the caller fills in the gaps.
    return np.round((numbers - _EXCEL_1970) * DAY)


def _by_pandas(text: pd.Series, date_format: str) -> Float[np.ndarray, " values"]:
    """Reads the values that fit a format of `pd.to_datetime`. The others are NaN."""
    stamps = pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
    return seconds(stamps.dt.tz_localize(None))


def _split_zones(text: pd.Series) -> tuple[pd.Series, Bool[np.ndarray, " values"], Float[np.ndarray, " values"]]:
    """Gives the values without their zones, which of them had one, and its offset from UTC in seconds."""
    zone = text.str.extract(_ZONE).set_axis(["time", "sign", "hours", "minutes"], axis="columns")
    has_zone = zone.time.notna().to_numpy()
    sign = np.where(zone.sign.fillna("+") == "-", -1, 1)
    hours = zone.hours.fillna("0").astype(int)
    minutes = zone.minutes.fillna("0").astype(int)
    offset = sign * (hours * HOUR + minutes * _MINUTE).to_numpy()
    return text.str.replace(_ZONE, r"\1", regex=True), has_zone, offset


def _year_first(text: pd.Series, settle: Callable[[str], str]) -> pd.Series:
    """Rewrites each value such as 03/04/2020 as year, month and day."""
    numbers = _date_numbers(text)
    order_matters = numbers.index[numbers.leading != numbers.middle]
    order = settle(text[order_matters[0]]) if len(order_matters) else "dmy"
    year_month_day = r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"
    return text.str.replace(_DAY_AND_MONTH, year_month_day, regex=True)


def _by_spelling(text: pd.Series) -> Float[np.ndarray, " values"]:
    """Reads the complete dates: those in ISO 8601 all at once, and the others one by one."""
    complete = text.where(text.str.contains(_COMPLETE))
    times = _by_pandas(complete, "ISO8601")
    unread = np.isnan(times) & complete.notna().to_numpy()
    times[unread] = [_spelled_out(value) for value in complete[unread]]
    return times


def _spelled_out(value: str) -> float:
    """Reads one date with the fallback parser. It is NaN if the parser fails, or would guess."""
    year_first = re.match(_YEAR_AND_MONTH, value)
    if year_first and int(year_first["month"]) > _MONTHS:
        return np.nan
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # A zone name such as EST is dropped with only a warning.
            stamp = pd.Timestamp(value)
    except (ValueError, OverflowError, Warning):
        return np.nan
    if stamp.tzinfo:
        return np.nan
    return seconds(np.array([stamp.to_datetime64()])).item()
