"""Prepares a reader's visits: joins them to their patients, checks them, and puts them in history order."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.dropped import count_dropped
from mpvaa_jax.records.tables.dates import DAY, is_midnight
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import Table
from mpvaa_jax.records.units import PLAUSIBLE

LAST_SECOND_OF_DAY = DAY - 1
_COLUMNS = {
    "patient_id": "string",
    "visit_id": "string",
    "start": float,
    "end": float,
    "age": float,
    "gender": "string",
    "weight_kg": float,
    "height_cm": float,
    "type": "string",
    "died": bool,
}
_WHOLE_LAST_DAYS = (
    "{count} visits have a time of day at their start, and only a date or midnight at their end. "
    "They end when that day does. Set data.midnight to unknown if that is right, and otherwise to exact."
)
_IMPOSSIBLE_AGES = (
    f"{{count}} visits are before their patient's birth or over {PLAUSIBLE['age'][1]:g} years after it, and "
    "get no age. Check data.date_format, and list dates that stand for none in data.missing_dates."
)


def join_patients(visits: pd.DataFrame, patients: pd.DataFrame, table: Table) -> pd.DataFrame:
    """Adds each patient's columns to their visits. A visit whose patient is not listed stays, and is counted.

    Args:
        visits: The visits, with patient_id.
        patients: The patients, with patient_id. Exact copies of a row do no harm.
        table: The table that the visits were read from.

    Returns:
        The visits in the same order, with the columns of both.

    Raises:
        InputError: A patient has two rows that disagree.
    """
    patients = patients.drop_duplicates()
    repeated = patients.patient_id[patients.patient_id.duplicated()]
    if len(repeated):
        raise InputError(f"Patient {repeated.iloc[0]!r} has two rows that disagree in the table of patients.")
    unknown = ~visits.patient_id.isin(patients.patient_id)
    count_dropped(table.reading, table.name, "unknown patient (age and gender only)", unknown)
    return visits.merge(patients, on="patient_id", how="left")


def with_whole_last_days(visits: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Moves each discharge whose midnight stands for a whole day to the end of that day.

    Where starts and ends are both dates, all of a day counts as one moment, and nothing moves.

    Args:
        visits: start and end, and perhaps `end_is_day` and `stays.INFERRED_COLUMNS`.
        reading: The reading that is under way.

    Returns:
        The visits with those ends.
    """
    if reading.options.midnight == "exact":
        return visits
    start = visits.start.to_numpy()
    end = visits.end.to_numpy()
    moves = is_midnight(end)
    if reading.options.midnight == "auto":
        is_day = visits.get("end_is_day", False)
        moves = moves & ~is_midnight(start) & np.asarray(is_day | ((end < start) & (start < end + DAY)))
        reading.findings.counted[_WHOLE_LAST_DAYS] += int(moves.sum())
    visits = visits.copy()
    for column in {"end", "discharged", "settled"}.intersection(visits):
        visits[column] = visits[column].mask(moves & (visits[column] == end), end + LAST_SECOND_OF_DAY)
    return visits


def tidy_visits(visits: pd.DataFrame, table: str, reading: Reading) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Leaves out unusable visits and impossible values, and sorts the rest by patient and time.

    Args:
        visits: patient_id, visit_id and start, and any of a cohort's other visit columns.
        table: The name of their table, for messages.
        reading: The reading that is under way, which counts what is left out.

    Returns:
        The visits with all of a cohort's visit columns. Then the visit_id of those left out, with `barred_from`, which
        is the start of one whose type the user excludes, and otherwise infinite.

    Raises:
        InputError: A visit id occurs twice.
    """
    _check_unique_ids(visits, table)
    visits = visits.reindex(columns=list(_COLUMNS))
    visits = visits.assign(end=visits.end.fillna(visits.start), died=visits.died == 1)
    visits = visits.astype(_COLUMNS)

    unusable = _unusable(visits, table, reading)
    is_excluded = ~visits.type.isin(reading.options.visit_types) & bool(reading.options.visit_types)
    barred_from = visits.start.where(is_excluded, np.inf)
    left_out = pd.DataFrame({"visit_id": visits.visit_id, "barred_from": barred_from})[unusable]
    visits = visits[~unusable].copy()
    for column, (lowest, highest) in PLAUSIBLE.items():
        impossible = (visits[column] < lowest) | (visits[column] > highest)
        count_dropped(reading, table, f"impossible {column} (the value only)", impossible)
        visits[column] = visits[column].mask(impossible)
        if column == "age":
            reading.findings.counted[_IMPOSSIBLE_AGES] += int(impossible.sum())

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
