"""Prepares a reader's visits: joins them to their patients, checks them, and puts them in history order."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.dates import DAY, YEAR, timestamps
from mpvaa_jax.readers.tables.reading import Reading, count_dropped
from mpvaa_jax.readers.units import PLAUSIBLE
from mpvaa_jax.records.schema import COLUMNS

LAST_SECOND_OF_DAY = DAY - 1
_WHOLE_LAST_DAYS = (
    "{count} visits have a time of day at their start, and only a date or midnight at their end. "
    "They end when that day does. Set data.midnight to unknown if that is right, and otherwise to exact."
)
_UNKNOWN_STARTS = (
    "{count} visits are left out, as they start before their patient's birth or on a date that stands for none. "
    "Check the births and data.date_format, and list such dates in data.missing_dates."
)
_UNKNOWN_ENDS = (
    "{count} visits end decades later, on a date such as 2099-12-31, and are read as having no end. "
    "List such dates in data.missing_dates."
)
_LONGEST_VISIT_YEARS = 30


def with_whole_last_days(visits: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Moves each discharge whose midnight stands for a whole day to the end of that day.

    Where a start and an end are both dates, all of a day counts as one moment, and nothing moves.

    `visits` has start, end, start_is_day and end_is_day, and perhaps `stays.INFERRED_COLUMNS`. Returns the visits with
    those ends.
    """
    end = visits.end
    moves = visits.end_is_day
    if reading.options.midnight == "auto":
        moves = moves & ~visits.start_is_day
        reading.findings.counted[_WHOLE_LAST_DAYS] += int(moves.sum())
    visits = visits.copy()
    for column in {"end", "discharged", "settled"}.intersection(visits):
        visits[column] = visits[column].mask(moves & (visits[column] == end), end + LAST_SECOND_OF_DAY)
    return visits


def without_stand_in_dates(visits: pd.DataFrame, earliest: pd.Series, reading: Reading) -> pd.DataFrame:
    """Blanks each start before a birth, and each date such as 1900-01-01 or 2099-12-31 that makes a visit endless.

    `visits` has patient_id, start and end, and perhaps `stays.INFERRED_COLUMNS`. Returns the visits without those
    dates.
    """

    def is_turn_of_year(times: pd.Series) -> np.ndarray:
        days = pd.DatetimeIndex(timestamps(times.to_numpy(float)))
        return (days.dayofyear == 1) | ((days.month == 12) & (days.day >= 30))

    is_endless = visits.end - visits.start > _LONGEST_VISIT_YEARS * YEAR
    no_start = is_endless & is_turn_of_year(visits.start) & (visits.start < DAY)
    no_start |= visits.start < visits.patient_id.map(earliest).astype(float)
    no_end = is_endless & ~no_start & (is_turn_of_year(visits.end) | (visits.end - visits.start > 100 * YEAR))
    reading.findings.counted.update({_UNKNOWN_STARTS: int(no_start.sum()), _UNKNOWN_ENDS: int(no_end.sum())})
    visits = visits.assign(start=visits.start.mask(no_start), end=visits.end.mask(no_end))
    if "open" in visits:
        blanked = {column: visits[column].mask(no_end) for column in ("discharged", "settled")}
        visits = visits.assign(open=visits.open | no_end, **blanked)
    return visits


def tidy_visits(visits: pd.DataFrame, table: str, reading: Reading) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Leaves out unusable visits and impossible values, and sorts the rest by patient and time.

    `visits` has patient_id, visit_id and start, and any of a cohort's other visit columns. Returns the visits with all
    of a cohort's visit columns. Then the visit_id of those left out, with `barred_from`, which is the start of one
    whose type the user excludes, and otherwise infinite.
    """
    _check_unique_ids(visits, table)
    visits = visits.reindex(columns=list(COLUMNS["visits"]))
    visits = visits.assign(end=visits.end.fillna(visits.start), died=visits.died == 1)
    visits = visits.astype(COLUMNS["visits"])

    unusable = _unusable(visits, table, reading)
    is_excluded = ~visits.type.isin(reading.options.visit_types) & bool(reading.options.visit_types)
    barred_from = visits.start.where(is_excluded, np.inf)
    left_out = pd.DataFrame({"visit_id": visits.visit_id, "barred_from": barred_from})[unusable]
    visits = visits[~unusable].copy()
    for column, (lowest, highest) in PLAUSIBLE.items():
        impossible = (visits[column] < lowest) | (visits[column] > highest)
        count_dropped(reading, table, f"impossible {column} (the value only)", impossible)
        visits[column] = visits[column].mask(impossible)

    # Numeric ids break ties as numbers, so that visit 9 comes before visit 10.
    visits["digits"] = visits.visit_id.str.len().where(visits.visit_id.str.isdecimal(), 0)
    visits = visits.sort_values(["patient_id", "start", "end", "digits", "visit_id"], ignore_index=True)
    return visits.drop(columns="digits"), left_out


def _check_unique_ids(visits: pd.DataFrame, table: str) -> None:
    repeated = visits.visit_id[visits.visit_id.duplicated()]
    if len(repeated):
        raise InputError(
            f"The {table} table repeats visit id {repeated.iloc[0]!r} ({len(repeated)} repeats in all). "
            "A visit id must be unique across all patients: remove the copies, or add the patient id to it."
        )


def _unusable(visits: pd.DataFrame, table: str, reading: Reading) -> Bool[np.ndarray, " visits"]:
    """Marks the visits to leave out, and counts each under the first reason that applies."""
    problems = {"no start": visits.start.isna(), "discharge before admission": visits.end < visits.start}
    if reading.options.visit_types:
        problems["type not in data.visit_types"] = ~visits.type.isin(reading.options.visit_types)
    unusable = np.zeros(len(visits), bool)
    for reason, mask in problems.items():
        count_dropped(reading, table, reason, mask & ~unusable)
        unusable |= mask.to_numpy()
    return unusable
