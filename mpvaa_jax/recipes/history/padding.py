"""Copies some histories' part of each table into arrays of a fixed length."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int, Shaped

from mpvaa_jax.arrays import offsets, spans
from mpvaa_jax.config import VIEWS
from mpvaa_jax.recipes.history.histories import TABLES, Histories


def pad(
    values: Shaped[np.ndarray, " used *rest"], length: int, fill: int = 0, dtype: type = np.int32
) -> Shaped[np.ndarray, " length *rest"]:
    """Lengthens an array's first axis.

    Examples:
        >>> pad(np.array([5, 6]), 4, fill=-1).tolist()
        [5, 6, -1, -1]
    """
    shape = (length, *values.shape[1:])
    # `np.zeros` need not write to its memory, as `np.full` does, and most of an edge list is padding.
    padded: np.ndarray = np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)
    padded[: len(values)] = values
    return padded


class PaddedTables:
    """The tables of the histories that share a row, each padded to its limit as it is read."""

    def __init__(self, histories: Histories, chosen: Int[np.ndarray, " chosen"], limits: Mapping[str, int]) -> None:
        self._columns = histories.columns
        self._limits = limits
        # For each table: the rows that are copied, the slot of each, and how far each slot's rows move.
        self._rows = {}
        self._slots = {}
        self._shifts = {}
        for table, sizes in zip(TABLES, histories.sizes.T, strict=True):
            old_first = offsets(sizes)
            new_first = offsets(sizes[chosen])[:-1]
            self._slots[table], self._rows[table] = spans(old_first[chosen], old_first[chosen + 1])
            self._shifts[table] = new_first - old_first[chosen]

    def column(
        self, name: str, *, points_to: str = "", fill: int = 0, dtype: type = np.int32
    ) -> Shaped[np.ndarray, "limit ..."]:
        """Reads one column. One that the histories were built without is all padding.

        `points_to` is the table whose rows the column holds, if any. They are renumbered to places in this row.
        """
        table, _, _ = name.partition(".")
        if name in self._columns:
            values = self._columns[name][self._rows[table]]
            if points_to:
                values = values + self._shifts[points_to][self._slots[table]]
        elif name == "pairs.weight":
            values = np.zeros((0, len(VIEWS)))
        else:
            values = np.zeros(0)
        return pad(values, self._limits[table], fill, dtype)

    def slots(self, table: str) -> Int[np.ndarray, " limit"]:
        """Gives the slot of the history that each row of a table belongs to. Padding points one past the last."""
        return pad(self._slots[table], self._limits[table], fill=self._limits["slots"])

    def used(self, table: str) -> Int[np.ndarray, ""]:
        """Counts a table's rows that are not padding."""
        return np.array(len(self._rows[table]), np.int32)
