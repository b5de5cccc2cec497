"""Says which kind of device a program is being traced for, since the best way to compute differs between them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_target = contextvars.ContextVar("platform", default="")


def target_platform() -> str:
    """Gives `cpu`, `gpu` or `tpu`."""
    return _target.get() or jax.default_backend()


def row_by_row(function: Callable[[Any], Any], tables: Any) -> Any:
    """Maps a function over rows. A CPU loops, so that what all rows share stays in its cache, with its gradient."""
    if target_platform() == "cpu":  # Computing a row again for its gradient is quicker than storing its parts.
        return jax.lax.map(jax.checkpoint(function, prevent_cse=False), tables)
    return jax.vmap(function)(tables)


def laid_out(table: Float[Array, " rows *row"]) -> Float[Array, " rows *row"]:
    """Copies a transposed table in a loop. On a CPU, XLA would otherwise transpose it again at every use of a cell."""
    return row_by_row(jnp.copy, table)


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Makes the networks compute as on another kind of device. Functions that were traced before are not affected.

    Examples:
        >>> with tracing_for("tpu"):
        ...     target_platform()
        'tpu'
    """
    token = _target.set(platform)
    try:
        yield
    finally:
        _target.reset(token)
