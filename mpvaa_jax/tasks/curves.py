"""Compares predictions with what happened: calibration, net benefit, and the course of groups of equal risk."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mpvaa_jax.tasks.censoring import Durations, outcome_weights
from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, interval, mean

Curves = dict[str, Any]
"""What is drawn of one prediction.

- `calibration`: the mean `predicted` value in each tenth of the cases, and the observed `value`, `low` and `high`.
- `decision`, of a chance: at each `threshold`, the net benefit of acting on the `model`, and of acting for `all`.
- `groups`, of a chance with a horizon: the share of each quarter of the cases that was `observed` by some `times`.
"""

_CALIBRATION_POINTS = 10
_FEWEST_FOR_A_POINT = 30
_RISK_GROUPS = 4
_STEPS = 30
_HIGHEST_THRESHOLD = 0.95
_UNSEEN_EVENTS = 3
"""Where no case had the outcome, the bootstrap shows no doubt. The 95% bound is then this many (the rule of three)."""


class Outcomes(NamedTuple):
    """What happened to some cases.

    Attributes:
        value: 1 for the event and otherwise 0, or an amount, [cases].
        durations: How long each was followed, [cases].
        is_settled: Whether the event ended that, or something that rules it out. The others are censored, [cases].
        horizon: The duration that the prediction is for.
    """

    value: Float[np.ndarray, " cases"]
    durations: Durations
    is_settled: Bool[np.ndarray, " cases"]
    horizon: float

    @classmethod
    def untimed(cls, value: Float[np.ndarray, " cases"]) -> "Outcomes":
        """Makes outcomes that are all known."""
        return cls(value, np.zeros(len(value)), np.ones(len(value), bool), 0.0)

    def of(self, cases: Bool[np.ndarray, " cases"]) -> "Outcomes":
        """Selects cases."""
        return Outcomes(self.value[cases], self.durations[cases], self.is_settled[cases], self.horizon)

    def observed(self, group: Int[np.ndarray, " members"], draws: Bootstrap) -> Replicates:
        """Averages a group's outcomes by the horizon, allowing for its own censoring. It is NaN if none is known."""
        durations = self.durations[group]
        weights = draws[group]
        if self.horizon:
            weights = weights * outcome_weights(durations, self.is_settled[group], self.horizon)[:, None]
            # An event is not the group's whole story if everyone else was lost before the horizon.
            weights *= durations.max() >= self.horizon or self.is_settled[group][durations.argmax()]
        with np.errstate(invalid="ignore"):
            return mean(self.value[group] * (durations <= self.horizon), weights)


def _groups(predicted: Float[np.ndarray, " cases"], most: int) -> list[Int[np.ndarray, " _members"]]:
    count = int(np.clip(len(predicted) // _FEWEST_FOR_A_POINT, 1, most))
    return np.array_split(np.argsort(predicted, kind="stable"), count)


def _calibration(
    predicted: Float[np.ndarray, " cases"], outcomes: Outcomes, draws: Bootstrap, *, is_chance: bool
) -> list[dict[str, float]]:
    points = []
    for group in _groups(predicted, _CALIBRATION_POINTS):
        point = {"predicted": float(predicted[group].mean())} | interval(outcomes.observed(group, draws))
        if is_chance and point["value"] in (0, 1):
            doubt = min(1, _UNSEEN_EVENTS / len(group))
            point |= {"low": max(0, point["value"] - doubt), "high": min(1, point["value"] + doubt)}
        if not np.isnan(point["value"]):
            points.append(point)
    return points


def _decision(predicted: Float[np.ndarray, " cases"], outcomes: Outcomes, once: Bootstrap) -> list[dict[str, float]]:
    """Net benefit is true positives less false ones, which count by the threshold's odds (Vickers and Elkin 2006)."""
    (overall,) = outcomes.observed(np.arange(len(predicted)), once).tolist()
    points = []
    for threshold in np.linspace(0, min(np.quantile(predicted, 0.98), _HIGHEST_THRESHOLD), _STEPS).tolist():
        called = np.flatnonzero(predicted >= threshold)
        (observed,) = outcomes.observed(called, once).tolist()
        benefit = len(called) / len(predicted) * (observed - threshold) / (1 - threshold)
        points.append({"threshold": threshold, "model": benefit, "all": (overall - threshold) / (1 - threshold)})
    return [point for point in points if not np.isnan(point["model"] + point["all"])]


def _course(predicted: Float[np.ndarray, " cases"], outcomes: Outcomes, once: Bootstrap) -> list[dict[str, Any]]:
    times = np.linspace(0, outcomes.horizon, _STEPS + 1)[1:]
    courses = []
    for group in _groups(predicted, _RISK_GROUPS):
        observed = np.concatenate([outcomes._replace(horizon=time).observed(group, once) for time in times])
        is_known = ~np.isnan(observed)
        course = {"times": [0, *times[is_known].tolist()], "observed": [0, *observed[is_known].tolist()]}
        courses.append({"predicted": float(predicted[group].mean())} | course)
    return courses


def curves_of(
    predicted: Float[np.ndarray, " cases"], outcomes: Outcomes, draws: Bootstrap, *, is_chance: bool = True
) -> Curves:
    """Computes the curves of one prediction.

    Examples:
        Ten of twenty cases are called, and eight of those have the outcome. At even odds that is (8 - 2) / 20.

        >>> had = Outcomes.untimed(np.repeat([0.0, 1.0], [12, 8]))
        >>> curves = curves_of(np.repeat([0.1, 0.5], 10), had, np.ones((20, 1)))
        >>> {name: round(value, 3) for name, value in curves["decision"][-1].items()}
        {'threshold': 0.5, 'model': 0.3, 'all': -0.2}
    """
    curves: Curves = {"calibration": _calibration(predicted, outcomes, draws, is_chance=is_chance)}
    if is_chance:
        curves["decision"] = _decision(predicted, outcomes, draws[:, :1])
    if outcomes.horizon:
        curves["groups"] = _course(predicted, outcomes, draws[:, :1])
    return curves
