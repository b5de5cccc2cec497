"""Running sums, maxima and latest values, down the rows of a table.

A CPU does best with a loop over the rows, and an accelerator with a few passes over the whole table.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from mpvaa_jax.model.platforms import target_platform


def running(
    combine: Callable[[Array, Array], Array], table: Shaped[Array, " rows *row"], earlier: Int[Array, " rows"]
) -> Shaped[Array, " rows *row"]:
    """Combines each row with the `earlier` rows of its run. The result does not depend on where the run starts.

    Examples:
        >>> running(jnp.add, jnp.array([1, 2, 3, 4]), earlier=jnp.array([0, 1, 2, 0])).tolist()
        [1, 3, 6, 4]
    """
    earlier = jnp.expand_dims(earlier, range(1, table.ndim))

    def add_row(above: Array, below: tuple[Array, Array]) -> tuple[Array, Array]:
        row, count = below
        combined = jnp.where(count > 0, combine(row, above), row)
        return combined, combined

    if target_platform() == "cpu":  # As in `row_by_row`, the gradient computes each row again.
        return jax.lax.scan(jax.checkpoint(add_row, prevent_cse=False), table[0], (table, earlier))[1]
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

    def filled(cells: Array, above: Array) -> Array:
        return jnp.where(cells[..., :1, :] != 0, cells, above)

    def within_run(above: tuple[Array, Array], below: tuple[Array, Array]) -> tuple[Array, Array]:
        cells, own_run = below
        return jnp.where(own_run == above[1], filled(cells, above[0]), cells), own_run

    if target_platform() != "cpu":  # Nothing is rounded here, so a scan with fewer passes gives the same.
        return jax.lax.associative_scan(within_run, (table, run[:, None, None]))[0]
    row = jnp.arange(len(run))
    earlier = row - jax.lax.cummax(row * (run != jnp.roll(run, 1)))
    return jax.lax.cond(earlier.any(), lambda: running(filled, table, earlier), lambda: table)
