"""Running sums, maxima and latest values, down the rows of a table.

On a CPU, XLA's own take about ten times as long as a loop over the rows, and longer for each entry as rows are added.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from mpvaa_jax.model.platforms import target_platform

_Table = Int[Array, "rows columns"]


def _row_by_row(
    combine: Callable[[Array, Array], Array], table: Shaped[Array, " rows *row"], start: Shaped[Array, " *row"]
) -> Shaped[Array, " rows *row"]:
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


def carried_down(table: Float[Array, "rows fields columns"]) -> Float[Array, "rows fields columns"]:
    """Fills each cell whose first field is 0 from the nearest one above it that is not so. Nothing is gathered.

    Examples:
        >>> carried_down(jnp.array([[[1.0], [7.0]], [[0.0], [0.0]], [[2.0], [8.0]]]))[:, 1, 0].tolist()
        [7.0, 7.0, 8.0]
    """

    def later(above: Array, below: Array) -> Array:
        return jnp.where(below[..., :1, :] != 0, below, above)

    if target_platform() != "cpu":
        return jax.lax.associative_scan(later, table)
    return _row_by_row(later, table, start=table[0])
