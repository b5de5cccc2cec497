"""The likelihood of hazards that are constant within bins of time, and the risks that follow from them."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mpvaa_jax.model.inputs import AnyArray

_HIGHEST_LOG_RATE = 10.0
_MOST_EXPECTED = 20.0
"""The loss of an event that fails to come grows only as a log beyond this, so that one quiet record spoils no step."""


def _hours_in_bins(
    hours: Float[AnyArray, "*rows columns"], bin_hours: tuple[float, ...]
) -> Float[Array, "*rows bins columns"]:
    edges = np.array([0, *bin_hours], np.float32).reshape(*[1] * (hours.ndim - 1), -1, 1)
    return (jnp.expand_dims(hours, -2) - edges[..., :-1, :]).clip(0, np.diff(edges, axis=-2))


def mixed(
    shares: Float[AnyArray, "mixes parts"], parts: Float[Array, "slots parts targets"]
) -> Float[Array, "slots mixes targets"]:
    """Takes weighted sums slot by slot, so that no table has to be transposed."""
    return jnp.broadcast_to(shares, (len(parts), *shares.shape)) @ parts


def _capped(log_rates: Array) -> Array:
    """The gradient of `clip` would cost a division for each cell."""
    return jnp.where(log_rates > _HIGHEST_LOG_RATE, _HIGHEST_LOG_RATE, log_rates)


def _rates(log_rates: Array) -> Array:
    return jnp.exp(_capped(log_rates))


def hazard_losses(
    log_rates: Float[Array, "slots bins targets"],
    wait: Float[Array, "slots targets"],
    followed: Float[Array, " slots"],
    bin_hours: tuple[float, ...],
) -> Float[Array, "slots targets"]:
    """Computes rate × exposure − event × log rate. The log of the wait is added, so that no unit of time shows.

    Examples:
        At a rate of 0.5 an hour, one event comes after two hours, and another not in the four that are followed.

        >>> log_rates = jnp.full((1, 1, 2), np.log(0.5))
        >>> hazard_losses(log_rates, jnp.array([[2, np.inf]]), jnp.array([4.0]), (10.0,)).round(3).tolist()
        [[1.0, 2.0]]
    """
    expected = (_rates(log_rates) * _hours_in_bins(jnp.minimum(wait, followed[:, None]), bin_hours)).sum(axis=1)
    expected = expected.clip(max=_MOST_EXPECTED) + _MOST_EXPECTED * jnp.log((expected / _MOST_EXPECTED).clip(1))
    edges = np.array([0, *bin_hours], np.float32)[None, :, None]
    is_in_bin = (wait[:, None] > edges[:, :-1]) & (wait[:, None] <= edges[:, 1:])
    log_wait = jnp.log(jnp.where((wait > 0) & (wait <= bin_hours[-1]), wait, 1))
    return expected - jnp.where(is_in_bin, _capped(log_rates), 0).sum(axis=1) - log_wait


def cumulative_hazards(
    log_rates: Float[Array, "slots bins targets"], hours: tuple[float, ...], bin_hours: tuple[float, ...]
) -> Float[Array, "slots durations targets"]:
    """Adds up each hazard over some durations."""
    return mixed(_hours_in_bins(np.array(hours), bin_hours).T, _rates(log_rates))


def cumulative_risks(
    log_rates: Float[Array, "slots bins events"],
    competing: Float[Array, "slots bins events"],
    hours: Float[AnyArray, " durations"],
    bin_hours: tuple[float, ...],
) -> Float[Array, "slots events durations"]:
    """Gives the chance of each event within some durations, and before whatever has the `competing` log rates.

    Examples:
        In the long run, an event comes first in proportion to its rate.

        >>> log_rates = jnp.log(jnp.array([1.0, 3.0])).reshape(2, 1, 1, 1)
        >>> cumulative_risks(*log_rates, np.array([0.0, 99.0]), (100.0,)).tolist()
        [[[0.0, 0.25]]]
    """
    rates = _rates(log_rates)
    total = (rates + _rates(competing)).clip(1e-30)
    whole_bins = total * np.diff([0, *bin_hours]).astype(np.float32)[None, :, None]
    before = jnp.cumsum(jnp.pad(whole_bins[:, :-1], [(0, 0), (1, 0), (0, 0)]), axis=1)
    ends_in_bin = -jnp.expm1(-total[..., None] * _hours_in_bins(hours, bin_hours)[None, :, None])
    return ((rates / total * jnp.exp(-before))[..., None] * ends_in_bin).sum(axis=1).clip(max=1)
