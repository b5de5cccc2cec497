"""Columns of text, held as categoricals so that each distinct value is cleaned once.

A categorical has a list of distinct values, here called its labels. Its `codes` give each row's place in that list,
or -1 for a missing value, and have nothing to do with medical codes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, Shaped

MISSING = ("", ".", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "\\n")
"""How programs write a missing value, in lower case."""
_PADDING = " \t\r\n\u00a0\u200b\ufeff"
_QUOTED = r'^=?"([^"]*)"$'


def is_text(column: pa.Array) -> bool:
    """Says whether an Arrow column is stored as text."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def as_strings(column: pa.Array) -> pa.Array:
    """Writes an Arrow column as text. Large strings stay large, since they may not fit the ordinary type."""
    return column if pa.types.is_large_string(column.type) else column.cast(pa.string())


def labels(column: pd.Categorical) -> pd.Series:
    """Lists a column's distinct values."""
    return pd.Series(column.categories, dtype="string")


def categorical(codes: Int[np.ndarray, " rows"], names: Sequence[str] | pd.Series) -> pd.Categorical:
    """Makes the column `names[codes]`, in which repeated names merge and a missing name gives missing values.

    Examples:
        >>> list(categorical(np.array([2, 1, 0]), ["a", "b", "a"]))
        ['a', 'b', 'a']
    """
    code_of_name, distinct_names = pd.factorize(pd.array(names, dtype="string"))
    code_of_name = np.append(code_of_name, -1)  # Code -1 picks this last entry.
    code_of_name = code_of_name.astype(np.min_scalar_type(-2 - len(distinct_names)))
    return pd.Categorical.from_codes(code_of_name.take(codes), distinct_names, validate=False)


def constant(value: str | None, rows: int) -> pd.Categorical:
    """Makes a column that is the same in every row."""
    if value is None:
        return categorical(np.full(rows, -1), [""])
    return categorical(np.full(rows, 0), [value])


def from_arrow(strings: pa.Array) -> pd.Categorical:
    """Makes a column of trimmed cells, in which empty ones are missing and a spreadsheet's ="0389" is 0389."""
    encoded = pc.dictionary_encode(strings)
    names = pc.utf8_trim(encoded.dictionary, _PADDING)
    if pc.any(pc.ends_with(names, '"')).as_py():
        names = pc.replace_substring_regex(names, _QUOTED, r"\1")
    names = pc.if_else(pc.equal(names, ""), None, names)
    codes = encoded.indices.fill_null(-1).to_numpy()
    return categorical(codes, pd.Series(pd.arrays.ArrowStringArray(names)))


def relabel(column: pd.Categorical, change: Callable[[pd.Series], pd.Series]) -> pd.Categorical:
    """Changes a column's values once for each label. Labels may become alike, or missing.

    Examples:
        >>> list(relabel(pd.Categorical(["Na", "NA", "K"]), lambda names: names.str.lower()))
        ['na', 'na', 'k']
    """
    return categorical(column.codes, change(labels(column)))


def per_row(
    column: pd.Categorical, values: Shaped[np.ndarray, " labels"] | pd.Series, missing: object
) -> Shaped[np.ndarray, " rows"]:
    """Spreads one value for each label over the rows.

    Examples:
        >>> per_row(pd.Categorical(["b", None, "a", "b"]), np.array([10, 20]), missing=-1)
        array([20, -1, 10, 20])
    """
    values = np.asarray(values)
    values = np.append(values, np.array(missing, dtype=values.dtype))  # Code -1 picks this last entry.
    return values[column.codes]


def matches(column: pd.Categorical, pattern: str) -> Bool[np.ndarray, " rows"]:
    """Finds the rows that match a pattern in any letter case. Missing values do not."""
    label_matches = labels(column).str.contains(pattern, case=False).to_numpy(bool)
    return per_row(column, label_matches, missing=False)


def is_in(names: pd.Series | pd.Index, wanted: pd.Series | pd.Index) -> Bool[np.ndarray, " names"]:
    """Does what `isin` does for text, which pandas does a value at a time."""
    if names.dtype == "category":
        return per_row(names.array, is_in(names.array.categories, wanted), False)
    values, value_set = (pa.array(column.astype("string"), pa.large_string()) for column in (names, wanted))
    return np.asarray(pc.is_in(values, value_set))


def without_missing(names: pd.Series) -> pd.Series:
    """Turns NULL, NA and their like into missing values."""
    return names.mask(names.str.lower().isin(MISSING))


def choose(mask: Bool[np.ndarray, " rows"], first: pd.Categorical, second: pd.Categorical) -> pd.Categorical:
    """Takes each row from one of two columns, as `np.where` does."""
    both_labels = pd.concat([labels(first), labels(second)])
    second_codes = np.where(second.codes < 0, -1, second.codes.astype(np.int32) + len(first.categories))
    return categorical(np.where(mask, first.codes, second_codes), both_labels)


def combine(columns: Sequence[pd.Categorical], join: Callable[..., pd.Series]) -> pd.Categorical:
    """Computes `join(*columns)` on Series of strings, once for each combination of values that occurs.

    Examples:
        >>> columns = [pd.Categorical(["ICD9", "NDC"]), pd.Categorical(["4280", "51"])]
        >>> list(combine(columns, lambda system, code: system + "/" + code))
        ['ICD9/4280', 'NDC/51']
    """
    # A row's key has one digit for each column: 0 for a missing value, and otherwise the code plus 1.
    bases = [len(column.categories) + 1 for column in columns]
    keys = np.ravel_multi_index([column.codes + 1 for column in columns], bases)
    if math.prod(bases) < len(keys):  # Then a table of every possible key is quicker than hashing them.
        occurs = np.bincount(keys) > 0
        combination = (np.cumsum(occurs) - 1)[keys]
        distinct = np.flatnonzero(occurs)
    else:
        combination, distinct = pd.factorize(keys, sort=True)
    arguments = [
        pd.Series(labels(column).array.take(digits - 1, allow_fill=True))
        for column, digits in zip(columns, np.unravel_index(distinct, bases), strict=True)
    ]
    return categorical(combination, join(*arguments))


def concatenate(columns: Sequence[pd.Categorical]) -> pd.Categorical:
    """Puts columns end to end, with sorted labels that are all in use."""
    names = _used_labels(columns)
    codes = [column.set_categories(names).codes for column in columns]
    return pd.Categorical.from_codes(np.concatenate([np.zeros(0, np.int8), *codes]), names, validate=False)


def _used_labels(columns: Sequence[pd.Categorical]) -> pd.Index:
    """Lists the labels that at least one row has, sorted."""
    used: set[str] = set()
    for column in columns:
        # The codes are moved up by one, so that missing values are counted first and can be cut off.
        row_counts = np.bincount(column.codes + 1, minlength=len(column.categories) + 1)[1:]
        used.update(labels(column)[row_counts > 0])
    return pd.Index(sorted(used), dtype="string")
