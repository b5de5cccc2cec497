"""A table that is collected chunk by chunk, and joined once at the end."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.records.tables import text


class GrowingTable:
    """Holds each column as a list of pieces, so that joining them needs room for only one more column."""

    def __init__(self, dtypes: dict[str, Any]) -> None:
        self._dtypes = dtypes
        self._pieces: dict[str, list[Any]] = defaultdict(list)

    def append(self, **columns: Any) -> None:
        """Adds some rows."""
        for column, values in columns.items():
            self._pieces[column].append(values)

    def relabel(self, column: str, change: Callable[[pd.Series], pd.Series]) -> None:
        """Changes the values of a categorical column, a piece at a time.

        `change` gives a new value for each distinct one.
        """
        pieces = self._pieces[column]
        for place, piece in enumerate(pieces):
            pieces[place] = text.relabel(piece, change)

    def pop_all(self) -> pd.DataFrame:
        """Joins the pieces, and lets go of them.

        Returns the rows in the order that they were added. Categories are those that occur, sorted.
        """
        columns = {column: _join(self._pieces.pop(column, []), dtype) for column, dtype in self._dtypes.items()}
        return pd.DataFrame(columns, copy=False)


def _join(pieces: list[Any], dtype: Any) -> Any:
    if dtype == "category":
        return text.concatenate(pieces)
    # An empty first piece gives the column its type when there is no other.
    if dtype == "string":
        return pd.concat([pd.Series([], dtype=dtype), *pieces], ignore_index=True)
    return np.concatenate([np.zeros(0, dtype), *pieces], dtype=dtype)
