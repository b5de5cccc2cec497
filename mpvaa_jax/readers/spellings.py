"""Reads columns that hold one of a few values, each of which people spell in several ways."""

from collections.abc import Mapping

import pandas as pd

from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.records import categories

# The numbers are OMOP's concept ids.
_GENDERS = {
    **dict.fromkeys(("m", "male", "man", "8507"), "M"),
    **dict.fromkeys(("f", "female", "woman", "w", "8532"), "F"),
    **dict.fromkeys(("u", "o", "x", "?", "0", "8551", "8521", "8570", "unk", "unknown", "unknown/invalid"), None),
    **dict.fromkeys(("other", "non-binary", "nonbinary", "intersex", "undisclosed", "not specified"), None),
}


def one_of(chunk: Chunk, column: str, spellings: Mapping[str, str | None], expected: str) -> pd.Categorical:
    """Reads a column whose values must come from a list, in any letter case.

    `spellings` says what each lower-case spelling stands for. None stands for a missing value. Returns what each row
    stands for, [rows]. An empty cell is missing.
    """
    values = categories.relabel(chunk.ids(column), lambda labels: labels.str.lower())
    unknown = ~values.isin(list(spellings)) & ~values.isna()
    if unknown.any():
        chunk.fail(column, unknown, f"is not {expected}.")
    return categories.relabel(values, lambda labels: labels.map(spellings))


def genders(chunk: Chunk, column: str) -> pd.Categorical:
    """Reads a column of genders."""
    return one_of(chunk, column, _GENDERS, "M, F, male, female, other or unknown")
