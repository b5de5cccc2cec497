"""Dates as people write them. A time is float seconds since 1970, so a birth date 300 years back fits."""

import datetime
import functools
import re
from collections.abc import Callable

import dateutil.parser
import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Shaped

HOUR = 3600.0
DAY = 24 * HOUR
YEAR = 365.25 * DAY
LAST_MOMENT_OF_DAY = DAY - 1e-3
"""In seconds after midnight."""

ANY_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?[- ]?[A-Za-z]{3}[- ]?\d{4}"
"""How a date starts, in its usual spellings."""

_Seconds = Float[np.ndarray, " values"]
_MICROSECONDS_PER_SECOND = 1e6
_MONTHS = 12
_EXCEL_1970 = 25569
"""The number of the first day of 1970 in a spreadsheet."""
_1970 = datetime.datetime(1970, 1, 1)
_OTHER_DAY = datetime.datetime(2000, 3, 3)
_REMEMBERED_VALUES = 1 << 17

_DAY_AND_MONTH = r"^(\d{1,2})[-/. ] ?(\d{1,2})[-/. ] ?(\d{4})"
"""A date such as 03/04/2020, in which either the day or the month may come first."""
_NO_SUCH_MONTH = r"\d{4}\W*(?:1[3-9]|[2-9]\d)"
"""A date such as 2020-13-01, whose day and month dateutil would swap."""
_TIME_OF_DAY = (
    r"(?i)(?:,? at |[ :,_]+|t)(\d\d?:\d\d?(?::\d\d?)?)"  # The clock,
    r"([.,]\d+)?"  # the fraction of a second,
    r"((?: ?[ap]\.?m\.?)?(?: ?(?:z|utc|gmt))?(?: ?[-+][\d:]+)?)"  # and what follows them.
)
_CLOCK = r"(?i)(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?)"
_DOTTED_CLOCK = r"(\d{4}|-\d\d)[ -](\d\d)\.(\d\d)\.(\d\d)"
"""A date's end, and then a time of day as Oracle and Db2 write it."""
_NUMBER = r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"
_COMPACT_DATE = r"(?:19|2[0-2])\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{6})?"
"""A date such as 20200403 or 20200403143000, which looks like a number."""


def seconds(stamps: Shaped[np.ndarray, " values"] | pd.Series | pd.DatetimeIndex) -> Float[np.ndarray, " values"]:
    """Turns timestamps into seconds since 1970, and NaT into NaN.

    Examples:
        >>> seconds(np.array(["1970-01-02", "NaT"], "datetime64[D]"))
        array([86400.,    nan])
    """
    return (np.asarray(stamps).astype("datetime64[us]") - np.datetime64(_1970)) / np.timedelta64(1, "s")


def timestamps(times: Float[np.ndarray, " values"]) -> Shaped[np.ndarray, " values"]:
    """Undoes `seconds`."""
    finite = np.where(np.isfinite(times), times, np.nan)
    return np.round(finite * _MICROSECONDS_PER_SECOND).astype("datetime64[us]")


def is_midnight(times: Float[np.ndarray, " values"]) -> Bool[np.ndarray, " values"]:
    """Finds the times at which a day begins."""
    return times == np.floor(times / DAY) * DAY


def wall_clock(utc: Float[np.ndarray, " values"], timezone: str) -> Float[np.ndarray, " values"]:
    """Moves times from UTC to what a clock showed in a zone such as `Europe/Oslo`, if one is named."""
    if not timezone:
        return utc
    stamps = pd.DatetimeIndex(timestamps(utc), tz="UTC")
    return seconds(stamps.tz_convert(timezone).tz_localize(None))


def cast_local_times(column: pa.Array) -> Float[np.ndarray, " rows"] | None:
    """Reads dates, or ISO 8601 text with no zone, the fast way. Gives None if any value needs `parse_dates`."""
    try:
        microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return microseconds.to_numpy(zero_copy_only=False) / _MICROSECONDS_PER_SECOND
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def are_plain_numbers(text: pd.Series) -> bool:
    """Tells a column of numbers from one of dates."""
    return bool(text.str.fullmatch(_NUMBER).all() and not text.str.fullmatch(_COMPACT_DATE).all())


def date_orders(text: pd.Series) -> set[str]:
    """Finds the orders of day and month that some values prove to be in use."""
    numbers = _date_numbers(text)
    cannot_be_month = {"dmy": numbers.leading > _MONTHS, "mdy": numbers.middle > _MONTHS}
    return {order for order, proofs in cannot_be_month.items() if proofs.any()}


def parse_dates(text: pd.Series, date_format: str, settle: Callable[[str], str]) -> tuple[_Seconds, _Seconds]:
    """Reads dates in any mixture of spellings, as the times that are written and their offsets from UTC, or NaN.

    Only if the order of day and month matters is `settle` asked for it, with the first value such as 03/04/2020.

    Examples:
        >>> text = pd.Series(["03/04/2020", "3rd April 2020", "April 2020"], dtype="string")
        >>> times, _ = parse_dates(text, "", settle=lambda value: "dmy")
        >>> np.datetime_as_string(timestamps(times), "D").tolist()
        ['2020-04-03', '2020-04-03', 'NaT']
    """
    times, offset = _by_format(text, date_format)
    unread = np.isnan(times)
    times[unread], offset[unread] = _by_spelling(_year_first(text[unread], settle))
    return times, offset


def times_of_day(text: pd.Series) -> Float[np.ndarray, " values"]:
    """Reads the clock in each value as seconds since midnight, or NaN if it has none.

    Examples:
        >>> times_of_day(pd.Series(["00:01", "1900-01-01 1:00 pm", "2021-03-03"], dtype="string")).tolist()
        [60.0, 46800.0, nan]
    """
    clocks = text.str.extract(_CLOCK, expand=False).fillna("")
    return np.array([_parse(clock, _1970)[0] for clock in clocks], float)


def _date_numbers(text: pd.Series) -> pd.DataFrame:
    """Gives the three numbers of each value such as 03/04/2020. Other values get no row."""
    numbers = text.str.extract(_DAY_AND_MONTH).dropna().astype(int)
    return numbers.set_axis(["leading", "middle", "year"], axis="columns")


def _by_format(text: pd.Series, date_format: str) -> tuple[_Seconds, _Seconds]:
    """Gives what `parse_dates` does for the values that fit `data.date_format`, and NaN for the others."""
    offset = np.full(len(text), np.nan)
    if not date_format:
        return offset.copy(), offset
    if date_format not in ("excel", "unix"):
        utc = seconds(pd.to_datetime(text, format=date_format, errors="coerce", utc=True).dt.tz_localize(None))
        if "%z" not in date_format:
            return utc, offset
        written = seconds(pd.to_datetime(text, format=date_format.replace("%z", ""), errors="coerce", exact=False))
        return written, written - utc
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(float, na_value=np.nan)
    if date_format == "unix":
        return numbers.copy(), offset  # pandas may give a read-only array, and the caller fills in the gaps.
    return np.round((numbers - _EXCEL_1970) * DAY), offset


def _year_first(text: pd.Series, settle: Callable[[str], str]) -> pd.Series:
    """Rewrites each value such as 03/04/2020 as year, month and day."""
    numbers = _date_numbers(text)
    order_matters = numbers.index[numbers.leading != numbers.middle]
    order = settle(text[order_matters[0]]) if len(order_matters) else "dmy"
    year_month_day = r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"
    return text.str.replace(_DAY_AND_MONTH, year_month_day, regex=True)


def _by_spelling(text: pd.Series) -> tuple[_Seconds, _Seconds]:
    """Gives each value's time as it is written, and its offset from UTC or NaN, both in seconds.

    dateutil is slow, so it reads days and times of day apart: each has few distinct values.
    """
    text = text.str.replace(_DOTTED_CLOCK, r"\1 \2:\3:\4", regex=True)
    pieces = text.str.extract(_TIME_OF_DAY).set_axis(["clock", "fraction", "ending"], axis="columns")
    days = text.str.replace(_TIME_OF_DAY, "", regex=True)
    clocks = pieces.clock.fillna("0:00") + pieces.ending.fillna("").str.replace(".", "")
    fraction = pieces.fraction.fillna("0").str.replace(",", ".").to_numpy(float)
    day, day_offset = np.reshape([_day(value) for value in days], (-1, 2)).T
    clock, clock_offset = np.reshape([_parse(value, _1970) for value in clocks], (-1, 2)).T
    return day + clock + fraction, np.fmax(day_offset, clock_offset)


@functools.lru_cache(_REMEMBERED_VALUES)
def _day(value: str) -> tuple[float, float]:
    """Reads a date as `_parse` does, unless dateutil would have to make up its day, its month or its century."""
    time, offset = _parse(value, _1970)
    is_whole = time == _parse(value, _OTHER_DAY)[0]
    if is_whole and f"{(_1970 + datetime.timedelta(seconds=time)).year:04}" in value:
        return (np.nan if re.match(_NO_SUCH_MONTH, value) else time), offset
    return np.nan, np.nan


@functools.lru_cache(_REMEMBERED_VALUES)
def _parse(value: str, default: datetime.datetime) -> tuple[float, float]:
    """Gives a time as it is written, and its offset or NaN. Both are NaN if it is no time."""
    # dateutil takes GMT+2 for two hours behind, as POSIX does and no export does.
    value = re.sub(r"(?i)(?:utc|gmt) ?(?=[-+])", "", value).upper()
    try:
        stamp = dateutil.parser.parse(value, default=default, tzinfos=_zone)
        offset = stamp.utcoffset()
    except (ValueError, OverflowError):
        return np.nan, np.nan
    time = (stamp.replace(tzinfo=None) - _1970).total_seconds()
    return time, np.nan if offset is None else offset.total_seconds()


def _zone(name: str | None, offset: int | None) -> int | None:
    """Refuses a zone such as CST, which has several meanings."""
    if name and offset is None:
        raise ValueError(name)
    return offset
