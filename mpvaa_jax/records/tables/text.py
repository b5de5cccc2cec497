"""Columns of text, held as categoricals so that each distinct value is cleaned once."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n")
_PADDING = " \t\r\n\u00a0\u200b\ufeff"


def labels(column: pd.Categorical) -> pd.Series:
    return pd.Series(column.categories, dtype="string")


def categorical(codes: Int[np.ndarray, " rows"], names: Sequence[str] | pd.Series) -> pd.Categorical:
    """`names[codes]`. Repeated names merge; a missing name, or code -1, gives a missing value."""
    merged, unique = pd.factorize(pd.array(names, dtype="string"))
    return pd.Categorical.from_codes(np.append(merged, -1).astype(np.int32)[codes], unique, validate=False)


def constant(value: str | None, rows: int) -> pd.Categorical:
    return categorical(np.full(rows, -1 if value is None else 0), [value or ""])


def from_arrow(strings: pa.Array) -> pd.Categorical:
    """Trimmed text, with empty cells missing. A spreadsheet's ="0389" is 0389."""
    encoded = pc.dictionary_encode(strings)
    names = pc.utf8_trim(encoded.dictionary, _PADDING)
    if pc.any(pc.ends_with(names, '"')).as_py():
        names = pc.replace_substring_regex(names, r'^=?"([^"]*)"$', r"\1")
    names = pc.if_else(pc.equal(names, ""), None, names)
    return categorical(encoded.indices.fill_null(-1).to_numpy(), pd.Series(pd.arrays.ArrowStringArray(names)))


def relabel(column: pd.Categorical, change: Callable[[pd.Series], pd.Series]) -> pd.Categorical:
    return categorical(column.codes, change(labels(column)))


def per_row(column: pd.Categorical, values: np.ndarray | pd.Series, missing: object) -> np.ndarray:
    """Spreads one value a category over the rows."""
    values = np.asarray(values)
    return np.append(values, np.array(missing, dtype=values.dtype))[column.codes]


def matches(column: pd.Categorical, pattern: str) -> Bool[np.ndarray, " rows"]:
    """Which rows hold the regular expression, in any letter case."""
    return per_row(column, labels(column).str.contains(pattern, case=False).to_numpy(bool), False)


def without_missing(names: pd.Series) -> pd.Series:
    """Turns NULL, NA and their like into missing values."""
    return names.mask(names.str.lower().isin(MISSING))


def choose(mask: Bool[np.ndarray, " rows"], first: pd.Categorical, second: pd.Categorical) -> pd.Categorical:
    shifted = np.where(second.codes < 0, -1, second.codes.astype(np.int32) + len(first.categories))
    return categorical(np.where(mask, first.codes, shifted), pd.concat([labels(first), labels(second)]))


def combine(columns: Sequence[pd.Categorical], join: Callable[..., pd.Series]) -> pd.Categorical:
    """`join(*columns)`, computed once for each combination that occurs."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        key = key * (len(column.categories) + 1) + column.codes + 1
    _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
    return categorical(inverse, join(*(pd.Series(column[first]).astype("string") for column in columns)))


def concatenate(columns: Sequence[pd.Categorical]) -> pd.Categorical:
    """The columns end to end, with the categories that occur, sorted."""
    used = [labels(c)[np.bincount(c.codes + 1, minlength=len(c.categories) + 1)[1:] > 0] for c in columns]
    names = pd.Index(sorted(set().union(*used)), dtype="string")
    small = np.int16 if len(names) < 2**15 - 1 else np.int32
    codes = [per_row(column, names.get_indexer(column.categories).astype(small), -1) for column in columns]
    return pd.Categorical.from_codes(np.concatenate([np.zeros(0, small), *codes]), names, validate=False)
