"""Running sums and maxima of whole numbers, down the rows of a table.

On a CPU, XLA's own take about ten times as long as a loop over the rows, and longer for each entry as rows are added.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mpvaa_jax.model.platforms import target_platform

_Table = Int[Array, "rows columns"]


def _row_by_row(combine: Callable[[Array, Array], Array], table: _Table, start: Int[Array, " columns"]) -> _Table:
    def add_row(so_far: Array, row: Array) -> tuple[Array, Array]:
        combined = combine(so_far, row)
        return combined, combined

    _, running = jax.lax.scan(add_row, start, table)
    return running


def cumulative_sum(table: _Table) -> _Table:
    """Adds up each row and all before it.

    Examples:
        >>> cumulative_sum(jnp.array([[1, 5], [2, -1], [3, 0]])).tolist()
        [[1, 5], [3, 4], [6, 4]]
    """
    if target_platform() != "cpu":
        return jnp.cumsum(table, axis=0)
    return _row_by_row(jnp.add, table, start=jnp.zeros_like(table[0]))


def cumulative_max(table: _Table) -> _Table:
    """Takes the highest entry of each row and all before it.

    Examples:
        >>> cumulative_max(jnp.array([[1, -5], [3, -7], [2, 0]])).tolist()
        [[1, -5], [3, -5], [3, 0]]
    """
    if target_platform() != "cpu":
        return jax.lax.cummax(table)
    return _row_by_row(jnp.maximum, table, start=table[0])
