"""A fitted probe, and the search for the best of many."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mpvaa_jax.baselines.study import Vectors
from mpvaa_jax.evaluation.metrics import Bootstrap, Replicates

_TOLERANCE = 1e-4
"""A probe is worse than the best so far only if it falls short by more than this."""
_FEWEST_CASES_FOR_THREADS = 30_000
_thread_pools = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class Probe:
    """A fitted model from vectors to scores.

    Attributes:
        predict: Gives the scores of some cases' vectors, with a row for each case.
        choice: The settings that it was fitted with, in words for the report.
        quality: How good it is on validation cases, once it has been judged.
    """

    predict: Callable[[Vectors], np.ndarray]
    choice: str
    quality: float = -np.inf


Judge = Callable[[Probe], float]
"""Measures a probe on validation cases. Higher is better."""


def best_of(paths: Iterable[Iterable[Probe]], judge: Judge, patience: int = 2) -> Probe:
    """Follows each path of probes until it stops improving, and picks the best probe of all.

    `paths` are series of probes that fit ever more closely, such as under falling penalties. A path that is a generator
    fits no more probes than are judged.
    """
    best: list[Probe] = []
    for path in paths:
        best_quality = -np.inf
        worse_in_a_row = 0
        for probe in path:
            quality = judge(probe)
            best = [max([*best, dataclasses.replace(probe, quality=quality)], key=lambda judged: judged.quality)]
            if quality < best_quality - _TOLERANCE:
                worse_in_a_row += 1
            else:
                worse_in_a_row = 0
            best_quality = max(best_quality, quality)
            if worse_in_a_row == patience:
                break
    return best[0]


def threads_for(cases: int) -> AbstractContextManager[Any]:
    """Keeps a fit on few cases to one thread, since more would slow it down."""
    return _thread_pools().limit(limits=1 if cases < _FEWEST_CASES_FOR_THREADS else None)


def judge_by(quality: Callable[[Any, Bootstrap], Replicates], validation: Vectors) -> Judge:
    """Makes a judge of probes from a measure of their validation scores. Where that is NaN, all probes tie."""
    once_each = np.ones((validation.shape[0], 1), np.float32)
    return lambda probe: float(np.nan_to_num(quality(probe.predict(validation), once_each)[0]))


def as_column(probe: Probe) -> Probe:
    """Makes a probe that gives one number a case give a column of them."""
    return dataclasses.replace(probe, predict=lambda vectors: probe.predict(vectors).astype(float)[:, None])
