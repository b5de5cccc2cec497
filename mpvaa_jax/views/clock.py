"""The scale of time that suits a cohort: how long a moment is, and how far ahead to forecast."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.readers.tables.dates import HOUR
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.follow_up import FollowUp, FollowUpRule, recorded_spans
from mpvaa_jax.views.histogram import Histogram
from mpvaa_jax.views.stream import VISIT_START

_RESOLUTIONS = np.array([0.25, 0.5, 1, 2, 4, 6, 12, 24])
"""The hours that a moment may last. A day is the most, so that an outpatient visit is a moment of its own."""
_TIMES_IN_A_MOMENT = 3
_LONG_RECORD_QUANTILE = 0.75
_FEWEST_RETURNING_SHARE = 0.01
_LONG_FOLLOW_UP_QUANTILE = 0.95
_FEWEST_BINS = 6
_MOST_BINS = 14
UNDATED_HOURS = 24.0
"""Where visits have only an order, each starts this long after the one before."""


@dataclass(frozen=True)
class Clock:
    """How a model divides time, and which futures it forecasts.

    Attributes:
        resolution_hours: How long a moment is. It is 0 where visits have only an order, and each is a moment.
        horizon_hours: The durations whose risks go into the vector, rising. Without dates there are none.
        next_visit: Whether patients return for another visit.
        bin_hours: Where the bins end within which a hazard is constant, rising. Format 2 had no hazards, and has None.
        follow_up: What stands in for an end of follow-up that the records do not give.
    """

    resolution_hours: float
    horizon_hours: tuple[float, ...]
    next_visit: bool
    bin_hours: tuple[float, ...] | None = None
    follow_up: FollowUpRule = "recorded"


def _bin_hours(follow_up: FollowUp, spans: pd.DataFrame, resolution: float) -> tuple[float, ...]:
    """Divides the time for which one patient in twenty was followed into bins that grow from one moment."""
    hours = (follow_up.end - follow_up.start) / HOUR
    if spans.end.isna().any():  # Where dates are shifted by patient, the end of the records may be decades away.
        lengths = np.fmax(spans.last_event, spans.end) - spans.first_event
        hours = hours.clip(max=lengths.max() / HOUR)
    longest = np.ceil(np.quantile(hours, _LONG_FOLLOW_UP_QUANTILE, method="higher")) if len(hours) else 0.0
    if longest < 2 * resolution:
        return (float(longest),) if longest else ()
    bins = int(np.clip(np.log2(longest / resolution), min(_FEWEST_BINS, longest // resolution), _MOST_BINS))
    power = np.log(longest / resolution) / np.log(bins)
    return tuple((longest * (np.arange(1, bins + 1) / bins) ** power).round(2).tolist())


def measure_clock(encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> Clock:
    """Takes a clock from the training patients' events.

    A moment holds about three of the times at which a patient has events. The long horizon is half of a long record,
    so that a good share of moments have that much record ahead of them. The short one lies midway, on a log scale,
    between that and the usual gap between moments.
    """
    visit_counts = np.zeros(len(training), int)
    record_hours = np.zeros(len(training))
    gaps = Histogram()
    shard_spans = []
    for patients, shard in encoded.shards("Measuring time"):
        stream = shard.stream
        shard_spans.append(recorded_spans(patients, shard))
        is_start = np.isin(stream.key, np.flatnonzero(np.array(stream.keys, object) == VISIT_START))
        visit_counts[patients] = np.bincount(stream.patient[is_start], minlength=len(patients))
        hours = np.diff(stream.time) / HOUR
        is_gap = (np.diff(stream.patient) == 0) & (hours > 0) & training[patients][stream.patient[1:]]
        gaps.add(hours[is_gap])
        record_hours[patients] = np.bincount(stream.patient[1:][is_gap], hours[is_gap], len(patients))

    next_visit = bool(np.count_nonzero(visit_counts[training] > 1) > _FEWEST_RETURNING_SHARE * training.sum())
    if not encoded.cohort.dated:
        return Clock(0.0, (), next_visit, (UNDATED_HOURS,) if next_visit else (), "in the records")

    resolution = _RESOLUTIONS[-1]
    horizons = set()
    if len(gaps):
        usual_gap = gaps.sorted_at(np.array([len(gaps) - 1, len(gaps)]) // 2).mean()
        resolution = _RESOLUTIONS[np.abs(np.log(_RESOLUTIONS / (_TIMES_IN_A_MOMENT * usual_gap))).argmin()]
        long = np.quantile(record_hours[record_hours > 0], _LONG_RECORD_QUANTILE) / 2
        short = np.sqrt(long * max(resolution, usual_gap))
        horizons = {float(f"{hours:.2g}") for hours in (short, long) if hours >= resolution}

    spans = pd.concat(shard_spans)
    rule: FollowUpRule = "recorded"
    if spans.end.isna().any():
        rule = "in hospital" if visit_counts.any() and not next_visit else "in the records"
    follow_up = FollowUp.of(shard_spans, rule).take(np.flatnonzero(training))
    bins = _bin_hours(follow_up, spans[training[spans.patient]], resolution)
    return Clock(float(resolution), tuple(sorted(horizons)), next_visit, bins, rule)
