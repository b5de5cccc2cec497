"""Cleans the results of labs: their words, and where their numbers lie against the reference range."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.records.base import HIGH, LOW, NO_RANGE, NORMAL
from mpvaa_jax.records.tables import text

_NO_RESULT = r"_+|#[A-Za-z/0]+[!?]"
"""A masked value, or a spreadsheet's error."""
_LARGEST_VALUE = 3e38
"""About the most that a float32 holds."""


def as_float32(value: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """Narrows numbers without letting any become infinite.

    Args:
        value: The numbers, or NaN, [rows].

    Returns:
        The same in 32 bits, [rows].
    """
    return np.clip(value, -_LARGEST_VALUE, _LARGEST_VALUE).astype(np.float32)


def text_results(words: pd.Categorical, numeric: Bool[np.ndarray, " rows"]) -> pd.Categorical:
    """Cleans the results that are words.

    Args:
        words: The results as they were written, [rows].
        numeric: Which rows have a number, [rows].

    Returns:
        The results in lower case, and missing where the row has a number or the text is no result.
    """

    def clean(results: pd.Series) -> pd.Series:
        return text.without_missing(results.str.lower()).mask(results.str.fullmatch(_NO_RESULT))

    words = pd.Categorical.from_codes(np.where(numeric, -1, words.codes), dtype=words.dtype, validate=False)
    return text.relabel(words, clean)


def levels(
    value: Float[np.ndarray, " rows"], low: Float[np.ndarray, " rows"] | None, high: Float[np.ndarray, " rows"] | None
) -> Int[np.ndarray, " rows"]:
    """Places each value against its reference range, of which one end may be missing.

    Args:
        value: The results, or NaN, [rows].
        low: The lower ends, [rows].
        high: The upper ends, [rows]. The range is used only if both arrays are given.

    Returns:
        `LOW`, `NORMAL`, `HIGH` or `NO_RANGE`, [rows].
    """
    level = np.full(len(value), NO_RANGE, np.int8)
    if low is None or high is None:
        return level
    has_range = ~(np.isnan(low) & np.isnan(high))
    level[~np.isnan(value) & has_range] = NORMAL
    level[value < low] = LOW
    level[value > high] = HIGH
    return level


def lab_keys(item: pd.Series, words: pd.Series) -> pd.Series:
    """Spells lab results as the keys of events.

    Args:
        item: What was measured.
        words: The result in words, or missing where it is a number.

    Returns:
        Keys such as `lab//sodium` and `lab//urine=text:cloudy`.
    """
    return "lab//" + item + ("=text:" + words).fillna("")
