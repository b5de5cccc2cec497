"""The column of `Cohort.vectors`: lists of float32, which stay in Arrow's memory or in a store's mapped file."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int

VECTOR = pd.ArrowDtype(pa.large_list(pa.float32()))
_ROWS_AT_ONCE = 1 << 12


def vectors_by_view(
    table: pd.DataFrame,
) -> Iterator[tuple[str, Int[np.ndarray, " _rows"], Float[np.ndarray, "_rows _width"]]]:
    """Goes through `Cohort.vectors` a few thousand at a time. Yields a view, some of its rows, and their vectors."""
    for first in range(0, len(table), _ROWS_AT_ONCE):
        piece = table.iloc[first : first + _ROWS_AT_ONCE]
        for view, rows in piece.groupby("view", observed=True).indices.items():
            lists = pa.chunked_array([pa.array(piece.vector)]).combine_chunks().take(rows)
            yield str(view), first + rows, lists.flatten().to_numpy().reshape(len(rows), -1)
