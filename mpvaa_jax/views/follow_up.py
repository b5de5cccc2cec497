"""When patients were being followed, which is the only time in which an event could have been seen."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import spans, time_keys
from mpvaa_jax.readers.tables.dates import DAY
from mpvaa_jax.views.encoded import EncodedCohort

FollowUpRule = Literal["recorded", "in hospital", "in the records"]
MEANINGS: dict[FollowUpRule, str] = {
    "recorded": "Follow-up is as the records give it.",
    "in hospital": "Where the records do not say when follow-up ended, it ends with the patient's last event, since "
    'few have a second visit. So a risk means "in hospital, for a patient who stays that long".',
    "in the records": "Where the records do not say when follow-up ended, it lasts until the records as a whole end. "
    'So a risk means "recorded here", and misses what happens to patients who have moved away.',
}
AT_DEATH_HOURS = 24.0
"""What becomes known this soon after a death, as the codes of the last stay do, counts as happening at it."""
_END_OF_RECORDS = 0.999
"""The records end at this quantile of the patients' last events, so that a few wrong dates do not move it."""


def recorded_spans(patients: Int[np.ndarray, " patients"], shard: EncodedCohort) -> pd.DataFrame:
    """Lists a shard's unbroken spans of follow-up, with each patient's first and last event. An end may be NaN."""
    cohort = shard.cohort
    stream = shard.stream
    with_events = np.flatnonzero(np.diff(stream.first))
    people = pd.DataFrame(
        {
            "patient": patients[with_events],
            "first_event": stream.time[stream.first[with_events]],
            "last_event": stream.time[stream.first[with_events + 1] - 1],
            "death": cohort.death[with_events],
            "start": cohort.patients.observed_from.to_numpy()[with_events],
            "end": cohort.patients.observed_until.to_numpy()[with_events],
        }
    )
    gaps = cohort.gaps.assign(patient=patients[cohort.patient_ids.get_indexer(cohort.gaps.patient_id)])
    after_gaps = people.drop(columns="start").merge(gaps[["patient"]].assign(start=gaps.end, broken_at=gaps.start))
    rows = pd.concat([people, after_gaps]).sort_values("patient", kind="stable", ignore_index=True)
    next_break = rows.pop("broken_at").groupby(rows.patient).shift(-1)
    return rows.assign(start=np.fmax(rows.start, rows.first_event), end=next_break.fillna(rows.end))


class FollowUp(NamedTuple):
    """Unbroken spans of follow-up, by patient and then time.

    Attributes:
        patient: Whose each is, [spans].
        start: When it starts, which is not before the patient's first event, [spans].
        end: When it ends, [spans].
        dies: Whether it ends in the patient's death, [spans].
    """

    patient: Int[np.ndarray, " spans"]
    start: Float[np.ndarray, " spans"]
    end: Float[np.ndarray, " spans"]
    dies: Bool[np.ndarray, " spans"]

    @classmethod
    def of(cls, shards: Sequence[pd.DataFrame], rule: FollowUpRule) -> "FollowUp":
        """Joins the `recorded_spans` of all shards, and ends those that have no end by the rule."""
        rows = pd.concat(shards).sort_values("patient", kind="stable")
        if rule == "in hospital":
            stand_in = rows.last_event.mask(rows.death <= rows.last_event + DAY, rows.death)
        else:
            stand_in = rows.last_event.clip(lower=rows.last_event.quantile(_END_OF_RECORDS, interpolation="higher"))
        end = rows.end.fillna(stand_in)
        rows = rows.assign(end=np.minimum(end, rows.death), dies=rows.death <= end)
        rows = rows[rows.end > rows.start]
        return cls(*(rows[name].to_numpy() for name in cls._fields))

    def take(self, patients: Int[np.ndarray, " taken"]) -> "FollowUp":
        """Selects patients, and numbers them from 0."""
        owner, span = spans(np.searchsorted(self.patient, patients), np.searchsorted(self.patient, patients, "right"))
        return FollowUp(owner, self.start[span], self.end[span], self.dies[span])

    def after(
        self, patient: Int[np.ndarray, " times"], time: Float[np.ndarray, " times"]
    ) -> tuple[Float[np.ndarray, " times"], Bool[np.ndarray, " times"]]:
        """Says how long follow-up goes on after some times, or 0 outside it, and whether it then ends in death."""
        span = np.searchsorted(time_keys(self.patient, self.start), time_keys(patient, time), side="right") - 1
        is_own = np.append(self.patient, -1)[span] == patient
        remaining = np.where(is_own, np.append(self.end, 0)[span] - time, 0).clip(0)
        return remaining, np.append(self.dies, False)[span] & (remaining > 0)
