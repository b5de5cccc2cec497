"""A fitted probe, and the search for the best of many."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from mpvaa_jax.baselines.study import Vectors

_TOLERANCE = 1e-4
"""A probe is worse than the best so far only if it falls short by more than this."""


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
