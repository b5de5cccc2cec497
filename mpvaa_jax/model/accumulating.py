"""Running sums, maxima and latest values, down the rows of a table.

On a CPU, XLA's own take about ten times as long as a loop over the rows, and longer for each entry as rows are added.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mpvaa_jax.model.platforms import target_platform

_Table = Int[Array, "rows columns"]


def _row_by_row(combine: Callable[[Any, Any], Any], table: Any, start: Any) -> Any:
    def add_row(so_far: Any, row: Any) -> tuple[Any, Any]:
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


def running(
    combine: Callable[[Array, Array], Array], table: Float[Array, "rows columns"], earlier: Int[Array, "rows 1"]
) -> Float[Array, "rows columns"]:
    """Combines each row with the `earlier` rows of its run. The result does not depend on where the run starts."""

    def add_row(above: tuple[Array, Array], below: tuple[Array, Array]) -> tuple[Array, Array]:
        row, count = below
        return jnp.where(count > 0, combine(row, above[0]), row), count

    if target_platform() == "cpu":
        return _row_by_row(add_row, (table, earlier), start=(table[0], earlier[0]))[0]
    for doublings in range((len(table) - 1).bit_length()):
        reach = 1 << doublings
        table = jnp.where(earlier >= reach, combine(table, jnp.roll(table, reach, axis=0)), table)
    return table


def carried_down(
    table: Float[Array, "rows fields columns"], run: Int[Array, " rows"]
) -> Float[Array, "rows fields columns"]:
    """Fills each cell of zeros from the nearest one above it, within its `run` of rows, whose first field is not 0.

    Examples:
        >>> carried_down(jnp.array([7.0, 0, 8, 0]).reshape(4, 1, 1), run=jnp.array([0, 0, 0, 1])).ravel().tolist()
        [7.0, 7.0, 8.0, 0.0]
    """

    def later(above: tuple[Array, Array], below: tuple[Array, Array]) -> tuple[Array, Array]:
        cells_above, run_above = above
        cells, own_run = below
        return jnp.where((cells[..., :1, :] == 0) & (own_run == run_above), cells_above, cells), own_run

    rows = (table, run[:, None, None])
    if target_platform() != "cpu":
        return jax.lax.associative_scan(later, rows)[0]
    start = (table[0], run[:1, None])
    return jax.lax.cond((run[1:] == run[:-1]).any(), lambda: _row_by_row(later, rows, start)[0], lambda: table)
