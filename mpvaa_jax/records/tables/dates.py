"""Dates as people write them. A time is float seconds since 1970, so a birth date 300 years back fits."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.config import DataConfig

HOUR = 3600.0
DAY = 24 * HOUR
YEAR = 365.25 * DAY

_EXCEL_1970 = 25569
_DAY_AND_MONTH = r"^(\d{1,2})[-/. ] ?(\d{1,2})[-/. ] ?(\d{4})"
_ZONE = r"(?i)(\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?) ?(?:z|utc|gmt|(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?)$"
# A four-digit year and a day must be spelled out: the fallback parser would make up what is absent.
_COMPLETE = (
    r"(?i)^\d{4}[-/.]\d\d?[-/.]\d\d?(?:$|[ t,])|^\d{8}(?:$|t| |\d{6}$)"
    r"|\d\d?(?:st|nd|rd|th)?[-/., ]*[a-z]{3,}[-/., ]*\d{4}|[a-z]{3,}[-/., ]*\d\d?(?:st|nd|rd|th)?[-/., ]+\d{4}"
    r"|^\d{4}[-/ ][a-z]{3,}[-/ ]\d"
)


def seconds(stamps: np.ndarray | pd.Series) -> Float[np.ndarray, " values"]:
    exact = np.asarray(stamps).astype("datetime64[us]")
    return np.where(np.isnat(exact), np.nan, exact.astype(np.int64) / 1e6)


def timestamps(times: Float[np.ndarray, " values"]) -> np.ndarray:
    """The inverse of `seconds`."""
    known = np.isfinite(times)
    exact = np.round(np.where(known, times, 0) * 1e6).astype(np.int64).astype("datetime64[us]")
    return np.where(known, exact, np.datetime64("NaT", "us"))


def wall_clock(utc: Float[np.ndarray, " values"], timezone: str) -> Float[np.ndarray, " values"]:
    if not timezone:
        return utc
    return seconds(pd.DatetimeIndex(timestamps(utc), tz="UTC").tz_convert(timezone).tz_localize(None))


def date_orders(text: pd.Series) -> set[str]:
    """The orders of day and month that some value here proves to be in use."""
    parts = text.str.extract(_DAY_AND_MONTH).dropna().astype(int)
    return {order for order, column in (("dmy", 0), ("mdy", 1)) if (parts[column] > 12).any()}


def parse_dates(
    text: pd.Series, options: DataConfig, settle: Callable[[str], str]
) -> tuple[Float[np.ndarray, " values"], set[str]]:
    """Times, NaN where a value is no date, and which of `local` and `offset` times were seen.

    `settle` gives the order, dmy or mdy, for a value such as 03/04/2020.
    """
    times = _by_format(text, options.date_format)
    rest = text[np.isnan(times)]
    zone = rest.str.extract(_ZONE)
    zoned = zone[0].notna().to_numpy()
    sign = np.where(zone[1].fillna("+") == "-", -1, 1)
    shift = sign * (zone[2].fillna("0").astype(int) * HOUR + zone[3].fillna("0").astype(int) * 60).to_numpy()
    rest = rest.str.replace(_ZONE, r"\1", regex=True)

    parts = rest.str.extract(_DAY_AND_MONTH).dropna().astype(int)
    unclear = parts[parts[0] != parts[1]]
    order = settle(rest[unclear.index[0]]) if len(unclear) else "dmy"
    rest = rest.str.replace(_DAY_AND_MONTH, r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2", regex=True)
    rest = rest.where(rest.str.contains(_COMPLETE))

    parsed = seconds(pd.to_datetime(rest, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None))
    left = np.isnan(parsed) & rest.notna().to_numpy()
    parsed[left] = [_spelled_out(value) for value in rest[left]]
    times[np.isnan(times)] = np.where(zoned, wall_clock(parsed - shift, options.timezone), parsed)
    seen = {"offset": shift.any(), "local": (~zoned & ~np.isnan(parsed)).any()}
    return times, {kind for kind, found in seen.items() if found}


def _by_format(text: pd.Series, date_format: str) -> Float[np.ndarray, " values"]:
    if not date_format:
        return np.full(len(text), np.nan)
    if date_format in ("excel", "unix"):
        numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(float, na_value=np.nan)
        return numbers.copy() if date_format == "unix" else np.round((numbers - _EXCEL_1970) * DAY)
    return seconds(pd.to_datetime(text, format=date_format, errors="coerce", utc=True).dt.tz_localize(None))


def _spelled_out(value: str) -> float:
    year_first = re.match(r"\d{4}[-/.](\d\d?)[-/.]", value)
    if year_first and int(year_first[1]) > 12:
        return np.nan
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # A zone name such as EST is dropped with only a warning.
            stamp = pd.Timestamp(value)
    except (ValueError, OverflowError, Warning):
        return np.nan
    return np.nan if stamp.tzinfo else float(seconds(np.array([stamp.to_datetime64()]))[0])
