"""Estimates and metrics for durations of which some are censored."""

import numpy as np
from jaxtyping import Bool, Float

from mpvaa_jax.tasks.metrics import Bootstrap, Replicates, row_blocks

Durations = Float[np.ndarray, " cases"]
Observed = Bool[np.ndarray, " cases"]
"""Which durations ended in the event. The others were censored."""
_TIED_RISK = 1e-8


def _at_risk(durations: Durations, amounts: Float[np.ndarray, " cases"], times: np.ndarray) -> np.ndarray:
    """Sums an amount over the cases that last at least until each time."""
    order = np.argsort(durations)
    from_here_on = np.append(np.cumsum(amounts[order][::-1])[::-1], 0)
    return from_here_on[np.searchsorted(durations[order], times)]


def cumulative_hazard(
    durations: Durations, events: Observed, risk: Float[np.ndarray, " cases"], at: Float[np.ndarray, " times"]
) -> Float[np.ndarray, " times"]:
    """Computes Breslow's estimate of the baseline, which is Nelson and Aalen's if every risk is 0."""
    times, counts = np.unique(durations[events], return_counts=True)
    steps = counts / _at_risk(durations, np.exp(risk), times)
    return np.append(0, np.cumsum(steps))[np.searchsorted(times, at, side="right")]


def cox_loss(
    durations: Durations, events: Observed, risk: Float[np.ndarray, " cases"]
) -> tuple[float, Float[np.ndarray, " cases"]]:
    """Computes Cox's negative log partial likelihood with Breslow's rule for ties, and its gradient in `risk`."""
    risk = (risk - risk.max()).clip(-600)
    loss = (np.log(_at_risk(durations, np.exp(risk), durations[events])) - risk[events]).sum()
    return float(loss), np.exp(risk) * cumulative_hazard(durations, events, risk, durations) - events


def kaplan_meier(
    durations: Durations, events: Observed, at: Float[np.ndarray, " times"], *, of_censoring: bool = False
) -> Float[np.ndarray, " times"]:
    """Estimates the share of cases that last beyond some times, or that are uncensored. At a tie, events come first."""
    times, counts = np.unique(durations[events != of_censoring], return_counts=True)
    at_risk = _at_risk(durations, np.ones(len(durations)), times)
    if of_censoring:
        at_risk = at_risk - _at_risk(durations, events.astype(float), times)
        at_risk += _at_risk(durations, events.astype(float), np.nextafter(times, np.inf))
    return np.append(1, np.cumprod(1 - counts / at_risk))[np.searchsorted(times, at, side="right")]


def outcome_weights(durations: Durations, events: Observed, horizon: float) -> Float[np.ndarray, " cases"]:
    """Weighs each case whose outcome by a horizon is known by the inverse of its chance of being so."""
    # At a tie events come first, so an event only had to escape the censoring before its time.
    last_chance = np.minimum(np.nextafter(durations, -np.inf), horizon)
    uncensored = kaplan_meier(durations, events, last_chance, of_censoring=True)
    is_known = (events | (durations > horizon)) & (uncensored > 0)
    return np.divide(1, uncensored, out=np.zeros(len(durations)), where=is_known)


def concordance(
    durations: Durations, events: Observed, risk: Float[np.ndarray, " cases"], weights: Bootstrap
) -> Replicates:
    """Computes Harrell's C: of the pairs whose order is known, the share in which the earlier has the higher risk.

    A tie counts as half, and a replicate with no such pair gets NaN.
    """
    ordered = np.zeros(weights.shape[1])
    pairs = np.zeros(weights.shape[1])
    with_event = np.flatnonzero(events)
    for block in row_blocks(len(with_event), len(durations)):
        first = with_event[block, None]
        is_later = (durations > durations[first]) | ((durations == durations[first]) & ~events)
        lead = risk[first] - risk
        credit = np.where(np.abs(lead) <= _TIED_RISK, np.float32(0.5), lead > 0) * is_later
        ordered += (weights[first[:, 0]] * (credit @ weights)).sum(axis=0, dtype=float)
        pairs += (weights[first[:, 0]] * (is_later.astype(np.float32) @ weights)).sum(axis=0, dtype=float)
    with np.errstate(invalid="ignore"):
        return ordered / pairs
