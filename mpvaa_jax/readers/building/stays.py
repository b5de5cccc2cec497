"""What was known about each visit while it was under way.

`Cohort.visits` describes a visit with hindsight: a blank end is its start, and its weight is the median of the stay.
The table made here has the same rows, and nothing in it depends on a later row of the files.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.readers.tables.dates import DAY
from mpvaa_jax.readers.units import PLAUSIBLE
from mpvaa_jax.records.schema import table_of

LONGEST_STAY_DAYS = 90
"""A visit that starts more than this long after one with no discharge shows that the earlier one is over."""
INFERRED_COLUMNS = ["first_seen", "admitted", "discharged", "open", "settled", "first_age", "first_gender"]
"""What a reader adds to its visits if it infers them from events. `make_stays` explains them."""


def make_stays(visits: pd.DataFrame, written: pd.DataFrame, *, dated: bool) -> pd.DataFrame:
    """Describes each visit without hindsight.

    `written` is the visits as the reader gave them, in which `end` may be blank. With `INFERRED_COLUMNS`, those take
    the place of start, admitted, end, open, settled, age and gender in the result.

    Returns a row for each visit, with these columns:

    - `start` is when the visit first shows in the records, and `age` and `gender` are what was known then.
    - `admitted` is when it began as a stay, and its type became known. It is NaN if it never did.
    - `end` is its discharge, or NaN. `weight_kg` and `height_cm` are its own columns, which are known then.
    - `open` says that a discharge is still to come.
    - `settled` is when the rows that wait for its discharge become known. It is infinite until then.
    - `shift`, added to the row's number, orders the visits that start together whenever they may end.
    """
    written = written.iloc[pd.Index(written.visit_id).get_indexer(visits.visit_id)].reset_index(drop=True)
    stays = _inferred(written) if "first_seen" in written else _listed(visits, written)
    patient, _ = pd.factorize(visits.patient_id)
    lapse = _lapse(patient, stays.start.to_numpy(), LONGEST_STAY_DAYS * DAY if dated else 0.0)
    stays["settled"] = np.where(stays.settled.isna(), lapse, stays.settled)
    stays["shift"] = _shift(patient, stays, visits.visit_id)
    return table_of("stays", stays.join(visits[["patient_id", "weight_kg", "height_cm"]]))


def tie_ranks(visit_id: pd.Series, lasts: Bool[np.ndarray, " visits"]) -> Int[np.ndarray, " visits"]:
    """Ranks visits that begin together, without hindsight: first those that are over at once, and then by id."""
    digits = visit_id.str.len().where(visit_id.str.isdecimal(), 0).to_numpy(int)
    alphabetical, _ = pd.factorize(visit_id, sort=True)
    return np.argsort(np.lexsort((alphabetical, digits, lasts)))


def _listed(visits: pd.DataFrame, written: pd.DataFrame) -> pd.DataFrame:
    """Describes visits that have a table of their own. An outpatient visit needs no end."""
    is_open = written.end.isna().to_numpy() & ~visits.type.isin(["outpatient"]).to_numpy()
    end = visits.end.mask(is_open)
    columns = {"start": visits.start, "admitted": visits.start, "end": end, "open": is_open, "settled": end}
    return pd.DataFrame(columns).assign(age=visits.age, gender=visits.gender)


def _inferred(written: pd.DataFrame) -> pd.DataFrame:
    names = {"first_seen": "start", "discharged": "end", "first_age": "age", "first_gender": "gender"}
    stays = written[INFERRED_COLUMNS].rename(columns=names)
    stays = stays.astype(dict.fromkeys(stays.columns, float) | {"open": bool, "gender": "string"})
    return stays.assign(age=stays.age.where(stays.age.between(*PLAUSIBLE["age"])))


def _lapse(
    patient: Int[np.ndarray, " visits"], start: Float[np.ndarray, " visits"], longest: float
) -> Float[np.ndarray, " visits"]:
    """Gives the start of the patient's first visit that is over `longest` after each one, or infinity."""
    starts = np.append(np.sort(time_keys(patient, start)), -1)
    later = starts[np.searchsorted(starts[:-1], time_keys(patient, start + longest), side="right")]
    return np.where(later.real == patient, later.imag, np.inf)


def _shift(patient: Int[np.ndarray, " visits"], stays: pd.DataFrame, visit_id: pd.Series) -> Int[np.ndarray, " visits"]:
    """Gives how far each visit moves when those that start together are put in the order of `tie_ranks`."""
    start = stays.start.to_numpy()
    wanted = np.lexsort((tie_ranks(visit_id, stays.end.to_numpy() != start), start, patient))
    places = np.lexsort((start, patient))
    shift = np.zeros(len(patient), np.int32)
    shift[wanted] = places - wanted
    return shift
