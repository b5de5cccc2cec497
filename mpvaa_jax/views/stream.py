"""Every event of a cohort, in the order in which it became known.

An event has a key of the form `kind/system/code`, and perhaps a number. The kinds are:

- `diagnosis`, `procedure` and `medication`, for codes.
- `lab`: `lab//sodium` with its number, or `lab//urine=text:cloudy` for a result in words.
- `note`: `note//concept:heart failure`, for each term of a note that the vocabulary lists.
- `event`, for what a format records and no other kind covers, with or without a number.
- `view`: `view/wearable/steps`, for a row of the plain table `events`, with or without a number.
- `vector`: `vector/ecg/` for a vector of that view, and `vector/ecg/0` and so on with the numbers of its components.
- `visit`: `visit//start`, its type such as `visit//inpatient`, `visit//end`, and `visit//days` with the length of stay.
- `patient`: `patient//age`, `patient//weight_kg` and `patient//height_cm` with numbers, `patient//F` and `patient//M`.

The events that are known by some time, and their order, do not depend on any later row of the records.
"""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float, Int

from mpvaa_jax.arrays import offsets, time_keys

VISIT_START = "visit//start"


@dataclass(frozen=True, eq=False)
class Stream:
    """A cohort's events, sorted by patient, `time`, `tie`, the text of the key, and `value`.

    Attributes:
        keys: The distinct keys, sorted. Codes have the vocabulary's grouping, whether it lists them or not.
        patients: How many patients the cohort has.
        patient: Each event's patient, as a place in `cohort.patient_ids`, [events].
        time: When it became known, on the cohort's clock, [events]. It is finite.
        key: Its place in `keys`, [events].
        value: Its number, or NaN, [events].
        visit: Its row of `cohort.visits`, or -1 if it is outside every visit, [events].
        tie: `visit` if that visit starts just as the event becomes known, and otherwise -1, [events]. It keeps the
            second of two visits on one day out of a history that ends with the first. Visits that start together swap
            their numbers where that is needed to order them without knowing when they will end.
    """

    keys: list[str]
    patients: int
    patient: Int[np.ndarray, " events"]
    time: Float[np.ndarray, " events"]
    key: Int[np.ndarray, " events"]
    value: Float[np.ndarray, " events"]
    visit: Int[np.ndarray, " events"]
    tie: Int[np.ndarray, " events"]

    def __len__(self) -> int:
        return len(self.time)

    @functools.cached_property
    def first(self) -> Int[np.ndarray, " bounds"]:
        """Patient `i` has the events from `first[i]` up to `first[i + 1]`, [patients + 1]."""
        return offsets(np.bincount(self.patient, minlength=self.patients))

    @functools.cached_property
    def time_keys(self) -> Complex[np.ndarray, " events"]:
        """Each event's patient and time as one rising key, to search in, [events]."""
        return time_keys(self.patient, self.time)

    def key_counts(self) -> dict[str, int]:
        """Counts the events that have each key."""
        return dict(zip(self.keys, np.bincount(self.key, minlength=len(self.keys)).tolist(), strict=True))

    def stops(
        self, patient: Int[np.ndarray, " cuts"], time: Float[np.ndarray, " cuts"], visit: Int[np.ndarray, " cuts"]
    ) -> Int[np.ndarray, " cuts"]:
        """Finds where some histories end.

        `visit` is its latest visit, or -1, [cuts]. A later visit that starts exactly at `time` is left out. Returns one
        past each history's last event, [cuts]. The history is the events from `first[patient]` up to there.
        """
        low = self.first[patient]
        high = self.first[patient + 1]
        while len(cuts := np.flatnonzero(low < high)):  # A binary search within each one's patient.
            middle = (low[cuts] + high[cuts]) // 2
            is_tied_in = (self.time[middle] == time[cuts]) & (self.tie[middle] <= visit[cuts])
            is_known = (self.time[middle] < time[cuts]) | is_tied_in
            low[cuts[is_known]] = middle[is_known] + 1
            high[cuts[~is_known]] = middle[~is_known]
        return low
