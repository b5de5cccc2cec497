"""Warns of results of a reading that are possible, but more likely a mistake. Each warning says what settles it."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from mpvaa_jax.errors import DataWarning, unknown, warn
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.tables.dates import DAY, YEAR, is_midnight
from mpvaa_jax.records.tables.reading import Reading, commonest

_LONG_VISIT_DAYS = 2
_LONG_SHARE = 0.1
_MIDNIGHT_SHARE = 0.3
"""Even a clock that is read only every six hours shows midnight less often than this."""
_MIDNIGHT_END_SHARE = 0.1
_BY_CHOICE = re.compile(r"^not a |blank row|filtered out|not in data\.|is not used|only\)$|^repeat|negated|suppressed")
"""The reasons for leaving rows out that are no loss."""
_REMEDIES = {
    "unknown visit": "Check the visit ids, or place the rows by their times with data.unknown_visits=by_time.",
    "no visit id, and no visit at its time": "Check their patient ids and times, or raise data.join_hours.",
    "discharge before admission": "Check data.date_order and data.missing_dates.",
    "no start": "Check data.columns and data.missing_dates.",
}
_USUAL_REMEDY = "Check the files, and rename columns with data.columns."


def warn_of_doubts(records: Records, reading: Reading, written_type: pd.Series, midnights: Mapping[str, int]) -> None:
    """Warns of all that a finished reading leaves in doubt.

    Args:
        records: What was read.
        reading: The reading.
        written_type: Each visit's type as the records spell it.
        midnights: For each table, how many rows have a time of 00:00 that was taken as exact.

    Raises:
        InputError: `data.trusted_times` names a table that was not read.
    """
    options = reading.options
    for table in options.trusted_times:
        if table not in records.rows:
            raise unknown("table in data.trusted_times:", table, records.rows)
    _lost_tables(records)
    for message, counts in reading.odd_values.items():
        warn(message.replace("{values}", commonest(counts)))
    if reading.zones == {"local", "offset"} and not options.timezone:
        warn("Some times have a UTC offset and some have none, and those are read as UTC. Set data.timezone.")
    if records.dated:
        _long_visits(records.visits, written_type)
    if records.dated and options.midnight == "auto":
        _midnight_ends(records)
        _midnight_events(records, midnights)


def with_doubts(read: Callable[[], Records]) -> Records:
    """Runs a reading, and keeps its warnings in place of showing them.

    Args:
        read: The reading.

    Returns:
        Its records, with each distinct `DataWarning` in `doubts`.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        records = read()
    messages = [str(warning.message) for warning in caught if warning.category is DataWarning]
    return dataclasses.replace(records, doubts=tuple(dict.fromkeys(messages)))


def repeat_doubts(records: Records) -> None:
    """Shows the warnings of a reading.

    Args:
        records: What it gave.
    """
    for doubt in records.doubts:
        warn(doubt)


def _lost_tables(records: Records) -> None:
    lost: dict[str, Counter[str]] = {table: Counter() for table in records.rows}
    # The timeline network reads some rows of unknown visits, but only by their times.
    unplaced = {key: count for key, count in records.timeline_only.items() if key.endswith(": unknown visit")}
    for key, count in [*records.dropped.items(), *unplaced.items()]:
        table, _, reason = key.partition(": ")
        if table in lost and not _BY_CHOICE.search(reason):
            lost[table][reason] += count
    for table, reasons in lost.items():
        if 2 * reasons.total() > records.rows[table]:
            ((reason, _),) = reasons.most_common(1)
            warn(
                f"Most of the {table} table is left out: {reasons.total():,} of {records.rows[table]:,} rows, "
                f"mostly for '{reason}'. {_REMEDIES.get(reason, _USUAL_REMEDY)}"
            )


def _long_visits(visits: pd.DataFrame, written_type: pd.Series) -> None:
    length = visits.end - visits.start
    is_long = (length >= _LONG_VISIT_DAYS * DAY) & visits.type.isin(["emergency", "outpatient"])
    long_count = int(is_long.sum())
    if long_count > _LONG_SHARE * (visits.type == "inpatient").sum():
        kinds = written_type[is_long].value_counts()
        rules = ",".join(f"{kind}=inpatient" for kind in kinds.index[:3])
        warn(
            f"{long_count:,} emergency and outpatient visits last {_LONG_VISIT_DAYS} days or more, and readmission "
            f"counts only inpatient stays. If they are admissions, set data.visit_type_rules={rules}."
        )
    endless = length > 2 * YEAR
    if endless.any():
        warn(
            f"{endless.sum():,} visits last over two years. "
            "If a date such as 2099-12-31 stands for a missing one, list it in data.missing_dates."
        )


def _midnight_ends(records: Records) -> None:
    start = records.visits.start.to_numpy()
    end = records.visits.end.to_numpy()
    starts_by_clock = ~is_midnight(start)
    suspect = is_midnight(end) & starts_by_clock
    if suspect.sum() <= _MIDNIGHT_END_SHARE * starts_by_clock.sum():
        suspect[:] = False
    for table in (records.codes, records.labs, records.notes):
        visit = table.visit.to_numpy()
        rows = np.flatnonzero(is_midnight(end)[visit])
        after_end = table.time.to_numpy()[rows] - end[visit[rows]]
        suspect[visit[rows[(after_end > 0) & (after_end < DAY)]]] = True
    if suspect.any():
        warn(
            f"{suspect.sum():,} visits end at midnight, though their starts or their events have a time of day. If "
            "00:00 means that the time is unknown, their billing codes are known too early: set data.midnight=unknown."
        )


def _midnight_events(records: Records, midnights: Mapping[str, int]) -> None:
    for table, count in midnights.items():
        if count > _MIDNIGHT_SHARE * records.rows.get(table, np.inf):
            warn(
                f"{count:,} rows of {table} are timed at 00:00, among others that have a time of day. "
                "Set data.midnight to unknown if that stands for a whole day, and otherwise to exact."
            )
