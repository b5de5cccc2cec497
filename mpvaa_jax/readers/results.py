"""Cleans the results of labs: their words, their numbers, and where those lie against the reference range."""

import functools
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.readers.item_units import UNIT_NAMES, unit_name
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import HIGH, LOW, NO_RANGE, NORMAL

_QUANTITY = re.compile(
    r"(?P<number>[-+\N{MINUS SIGN}]?[\d.,'’\s]*\d\.?(?:[eE][-+]?\d+)?) ?(?P<unit>[^\d\s.,/:+-]\S*(?: Hg)?)?"
)
_REMEMBERED_RESULTS = 1 << 16
_NO_RESULT = r"_+|#[A-Za-z/0]+[!?]"
"""A masked value, or a spreadsheet's error."""
_BOUND = r"^(?:[<>]=?|[≤≥]) ?(?P<number>-?\d*\.?\d+)$"
_PLAIN_LETTERS = {0xA0: 0x20} | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_LARGEST_VALUE = 3e38
"""About the most that a float32 holds."""


class Results(NamedTuple):
    """What some rows say was found."""

    value: Float[np.ndarray, " rows"]
    """The number, or NaN."""
    words: pd.Categorical
    """The result as text, where it is no number."""
    unit: pd.Categorical
    """The unit as it is written, or missing."""


def read_results(chunk: Chunk, value: Float[np.ndarray, " rows"], text_column: str, unit: pd.Categorical) -> Results:
    """Completes some results from their text, which may be a number, with or without its unit."""
    words = chunk.text(text_column, only=np.isnan(value))
    pieces = [_number_and_unit(word) for word in words.categories.tolist()]
    has_number = categories.per_row(words, np.array([number is not None for number, _ in pieces], bool), False)
    if not has_number.any():
        return Results(value, words, unit)
    value = value.copy()
    value[has_number] = chunk.where(has_number).numbers_within(
        text_column, lambda values: values.map(lambda word: _number_and_unit(word)[0]), strict=False
    )
    own_unit = categories.categorical(np.where(np.isnan(value), -1, words.codes), pd.Series([own for _, own in pieces]))
    return Results(value, words, categories.choose(own_unit.isna(), unit, own_unit))


@functools.lru_cache(_REMEMBERED_RESULTS)
def _number_and_unit(word: str) -> tuple[str | None, str | None]:
    """Splits a result that seems to be a number, with or without a unit. Any other has neither."""
    found = _QUANTITY.fullmatch(word)
    if not found:
        return None, None
    number, unit = found.groups()
    if unit is None or "/" in unit or "%" in unit or (len(unit) > 1 and unit_name(unit) in UNIT_NAMES):
        return number, unit
    return None, None


def item_names(items: pd.Series) -> pd.Series:
    """Gives each lab item one spelling."""
    return items.str.translate(_PLAIN_LETTERS).str.normalize("NFC").str.lower()


def as_float32(value: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """Narrows numbers without letting any become infinite."""
    return np.clip(value, -_LARGEST_VALUE, _LARGEST_VALUE).astype(np.float32)


def text_results(words: pd.Categorical, numeric: Bool[np.ndarray, " rows"]) -> pd.Categorical:
    """Cleans the results that are words."""

    def clean(results: pd.Series) -> pd.Series:
        return categories.without_missing(results.str.lower()).mask(results.str.fullmatch(_NO_RESULT))

    words = pd.Categorical.from_codes(np.where(numeric, -1, words.codes), dtype=words.dtype, validate=False)
    return categories.relabel(words, clean)


def levels(
    value: Float[np.ndarray, " rows"], low: Float[np.ndarray, " rows"], high: Float[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """Places each value against its reference range, of which one end may be missing."""
    level = np.full(len(value), NO_RANGE, np.int8)
    has_range = ~(np.isnan(low) & np.isnan(high))
    level[~np.isnan(value) & has_range] = NORMAL
    level[value < low] = LOW
    level[value > high] = HIGH
    return level


def bounded_results(
    words: pd.Categorical, low: Float[np.ndarray, " rows"], high: Float[np.ndarray, " rows"]
) -> tuple[Float[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Places results such as >6 against their reference range, where all that they allow lies on one side of it.

    Returns the bound and its level, each [rows]. They are NaN and `NO_RANGE` where the range does not settle the level.

    Examples:
        >>> bounded_results(pd.Categorical([">6", "<=6", ">3"]), np.zeros(3), np.full(3, 6.0))[1].tolist()
        [2, 1, -1]
    """
    pieces = categories.labels(words).str.extract(_BOUND)
    bound = categories.per_row(words, pieces.number.to_numpy(float, na_value=np.nan), np.nan)
    is_above = categories.matches(words, "^[>≥]")
    is_strict = categories.matches(words, "^[<>][^=]")
    nearest = np.where(is_strict, np.nextafter(bound, np.where(is_above, np.inf, -np.inf)), bound)
    # A result that is only known to be small is taken to be no less than zero.
    farthest = np.where(is_above, np.inf, np.minimum(nearest, 0))
    level = levels(nearest, low, high)
    is_settled = (level != NO_RANGE) & (level == levels(farthest, low, high))
    return np.where(is_settled, bound, np.nan), np.where(is_settled, level, NO_RANGE).astype(np.int8)
