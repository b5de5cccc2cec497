"""A table that is collected chunk by chunk, and joined once at the end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.records.tables import text


class GrowingTable:
    """Grows each column of numbers in place, so that the largest table of a data set is never held twice."""

    def __init__(self, dtypes: dict[str, Any]) -> None:
        self._dtypes = dtypes
        self._pieces: dict[str, list[Any]] = {name: [] for name, kind in dtypes.items() if isinstance(kind, str)}
        self._numbers = {name: bytearray() for name in dtypes if name not in self._pieces}

    def append(self, **columns: Any) -> None:
        """Adds some rows."""
        for name, values in columns.items():
            if name in self._pieces:
                self._pieces[name].append(values)
            else:
                self._numbers[name].extend(np.ascontiguousarray(values, self._dtypes[name]).view(np.uint8).data)

    def relabel(self, column: str, change: Callable[[pd.Series], pd.Series]) -> None:
        """Changes the distinct values of a categorical column, a piece at a time."""
        pieces = self._pieces[column]
        for place, piece in enumerate(pieces):
            pieces[place] = text.relabel(piece, change)

    def pop_all(self) -> dict[str, Any]:
        """Gives the columns, and lets go of them. Categories are those that occur, sorted."""
        return {name: self._pop(name, kind) for name, kind in self._dtypes.items()}

    def _pop(self, name: str, kind: Any) -> Any:
        if kind == "category":
            return text.concatenate(self._pieces.pop(name))
        if kind == "string":
            return pd.concat([pd.Series([], dtype=kind), *self._pieces.pop(name)], ignore_index=True)
        return np.frombuffer(self._numbers.pop(name), kind)
