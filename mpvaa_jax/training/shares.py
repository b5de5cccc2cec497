"""Completes the work of hosts that have each packed only their own patients."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from mpvaa_jax.arrays import one_behind
from mpvaa_jax.recipes.protocol import Work
from mpvaa_jax.training.state import DEVICE_AXIS, for_each_device, to_host

_SIZES = 32
"""No row is doubled this often."""


@functools.cache
def _gather() -> Callable[[Any], Any]:
    return jax.pmap(lambda counts: jax.lax.all_gather(counts, DEVICE_AXIS), DEVICE_AXIS)


def counts_of(share: Work) -> Int[np.ndarray, " counts"]:
    """Lists what a host tells the others about its share."""
    rounds = np.bincount(np.array(share.sizes, int), minlength=_SIZES)
    return np.array([*rounds, share.tokens, *share.totals.values()], np.int32)


def completed(share: Work, counts: Int[np.ndarray, "hosts counts"]) -> Work:
    """Gives a share the totals of all hosts, and blank rounds, since every host must run the same programs in turn."""
    if share.blank_round is None:
        return share
    rounds = []
    for size, most in enumerate(counts[:, :_SIZES].max(axis=0).tolist()):
        own = [rows for rows, its_size in zip(share.rounds, share.sizes, strict=True) if its_size == size]
        rounds += own + [share.blank_round(size) for _ in range(most - len(own))]
    tokens, *totals = counts[:, _SIZES:].sum(axis=0, dtype=int).tolist()
    return Work(rounds, dict(zip(share.totals, totals, strict=True)), tokens)


def with_other_hosts(works: Iterable[Work]) -> Iterator[Work]:
    """Completes each share. The hosts exchange a step's counts before the step ahead of it runs, so none waits."""
    if jax.process_count() == 1:
        yield from works
        return
    exchanges = ((work, _gather()(for_each_device(counts_of(work)))) for work in works)
    for work, by_device in one_behind(exchanges):
        # Each host's counts come once for each of its devices.
        yield completed(work, to_host(by_device)[:: jax.local_device_count()])
