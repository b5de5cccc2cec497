"""Cleans the results of labs: their words, their units, and where their numbers lie against the reference range."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.records.base import HIGH, LOW, NO_RANGE, NORMAL
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.reading import Reading

UNITS_OF = "units of "
"""With a lab item after it, this names one of the sets in `Findings.seen`."""
_NO_RESULT = r"_+|#[A-Za-z/0]+[!?]"
"""A masked value, or a spreadsheet's error."""
_BOUND = r"^(?:[<>]=?|[≤≥]) ?(?P<number>-?\d*\.?\d+)$"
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


def bounded_results(
    words: pd.Categorical, low: Float[np.ndarray, " rows"], high: Float[np.ndarray, " rows"]
) -> tuple[Float[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Places results such as >6 against their reference range, where all that they allow lies on one side of it.

    Args:
        words: The results that are no numbers, [rows].
        low: The range's lower ends, or NaN, [rows].
        high: Its upper ends, or NaN, [rows].

    Returns:
        The bound and its level, each [rows]. They are NaN and `NO_RANGE` where the range does not settle the level.

    Examples:
        >>> bounded_results(pd.Categorical([">6", "<=6", ">3"]), np.zeros(3), np.full(3, 6.0))[1].tolist()
        [2, 1, -1]
    """
    pieces = text.labels(words).str.extract(_BOUND)
    bound = text.per_row(words, pieces.number.to_numpy(float, na_value=np.nan), np.nan)
    is_above = text.matches(words, "^[>≥]")
    is_strict = text.matches(words, "^[<>][^=]")
    nearest = np.where(is_strict, np.nextafter(bound, np.where(is_above, np.inf, -np.inf)), bound)
    # A result that is only known to be small is taken to be no less than zero.
    farthest = np.where(is_above, np.inf, np.minimum(nearest, 0))
    level = levels(nearest, low, high)
    is_settled = (level != NO_RANGE) & (level == levels(farthest, low, high))
    return np.where(is_settled, bound, np.nan), np.where(is_settled, level, NO_RANGE).astype(np.int8)


class LabUnits:
    """Keeps track of the units that each lab item comes in.

    Args:
        reading: The reading that is under way.
    """

    def __init__(self, reading: Reading) -> None:
        self._splits = reading.options.split_units
        self._findings = reading.findings

    def items(self, item: pd.Categorical, unit: pd.Categorical) -> pd.Categorical:
        """Notes the units of some results.

        Args:
            item: What was measured, [rows].
            unit: Its unit, or missing, [rows].

        Returns:
            The items. With `data.split_units`, each has its unit in brackets.
        """
        unit = text.relabel(unit, lambda units: text.without_missing(units.str.lower()))
        with_unit = text.combine([item, unit], lambda item, unit: item + (" [" + unit + "]").fillna(""))
        if self._splits:
            return with_unit
        _, rows = np.unique(with_unit.codes, return_index=True)
        for name, its_unit in pd.DataFrame({"item": item[rows], "unit": unit[rows]}).dropna().to_numpy():
            self._findings.see(UNITS_OF + name, [its_unit])
        return item


def lab_keys(item: pd.Series, words: pd.Series) -> pd.Series:
    """Spells lab results as the keys of events.

    Args:
        item: What was measured.
        words: The result in words, or missing where it is a number.

    Returns:
        Keys such as `lab//sodium` and `lab//urine=text:cloudy`.
    """
    return "lab//" + item + ("=text:" + words).fillna("")
