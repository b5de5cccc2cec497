"""Warns of results of a reading that are possible, but more likely a mistake. Each warning says what settles it."""

import contextlib
import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from mpvaa_jax.errors import DataWarning, InputError, unknown, warn
from mpvaa_jax.records.base import NO_RULE, Records
from mpvaa_jax.records.results import UNITS_OF
from mpvaa_jax.records.sorting import Sorter
from mpvaa_jax.records.tables.dates import DAY, YEAR, is_midnight
from mpvaa_jax.records.tables.findings import Findings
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
_NOT_EVENTS = ("lexicon", "annotations")
_LONG_KINDS = "the types of long visits"
_MIDNIGHTS_IN = "midnights in "
_ENDLESS_VISITS = (
    "{count} visits last over two years. "
    "If a date such as 2099-12-31 stands for a missing one, list it in data.missing_dates."
)


def count_signs(records: Records, reading: Reading, written_type: pd.Series, sorter: Sorter) -> None:
    """Counts what `conclude` judges a reading by.

    Args:
        records: What was read.
        reading: The reading.
        written_type: Each visit's type as the records spell it.
        sorter: What placed the rows.
    """
    findings = reading.findings
    signs = findings.signs
    tables = (records.codes, records.labs, records.notes, records.events, records.other_notes)
    signs["events"] += sum(map(len, tables))
    signs["notes"] += len(records.notes) + len(records.other_notes)
    signs["visits"] += len(records.visits)
    signs["open visits"] += 0 if records.stays is None else int(records.stays.open.sum())
    signs["lost rows"] += sorter.lost
    signs["waiting rows"] += sorter.waiting
    signs.update({_MIDNIGHTS_IN + table: count for table, count in sorter.midnights.items()})
    if records.dated:
        _count_long_visits(records.visits, written_type, findings)
        _count_midnight_ends(records, findings)


def conclude(records: Records, reading: Reading) -> None:
    """Judges the reading of a whole data set, and warns of all that it leaves in doubt.

    Args:
        records: What was read. Only its counts of rows are looked at.
        reading: The reading, with its findings.

    Raises:
        InputError: Nothing could be read, a reader refused the data set, or `data.trusted_times` names no table.
    """
    options = reading.options
    findings = reading.findings
    _check_not_empty(records, findings.signs)
    for fact, message in findings.refusals.items():
        if fact not in findings.facts:
            raise InputError(message)
    for table in options.trusted_times:
        if table not in records.rows:
            raise unknown("table in data.trusted_times:", table, records.rows)

    for message, count in (+findings.counted).items():
        warn(message.replace("{count}", f"{count:,}"))
    _open_visits(findings.signs)
    _mixed_units(findings)
    _lost_tables(records)
    for message, counts in findings.odd_values.items():
        if message != _LONG_KINDS:
            warn(message.replace("{values}", commonest(counts)))
    if findings.seen.get("zones") == {"local", "offset"} and not options.timezone:
        warn("Some times have a UTC offset and some have none, and those are read as UTC. Set data.timezone.")
    if findings.signs["starts like a spreadsheet's"] and not findings.signs["other starts"]:
        warn("The visits' start is read as an order. If it holds a spreadsheet's dates, set data.date_format=excel.")
    if (options.lexicon or options.annotations) and not findings.signs["notes"]:
        warn("data.lexicon or data.annotations is set, but the cohort has no notes.")
    _long_visits(findings)
    if options.midnight == "auto":
        _midnights(records, findings.signs)
    _prefixes_without_rule(records)


@contextlib.contextmanager
def holding_doubts() -> Iterator[list[str]]:
    """Keeps the warnings inside the block, in place of showing them.

    Yields:
        A list, which gets each distinct `DataWarning` when the block ends.
    """
    doubts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield doubts
    doubts += dict.fromkeys(str(warning.message) for warning in caught if warning.category is DataWarning)


def with_doubts(read: Callable[[], Records]) -> Records:
    """Runs a reading, and keeps its warnings in place of showing them.

    Args:
        read: The reading.

    Returns:
        Its records, with each distinct `DataWarning` in `doubts`.
    """
    with holding_doubts() as doubts:
        records = read()
    return dataclasses.replace(records, doubts=tuple(doubts))


def repeat_doubts(records: Records) -> None:
    """Shows the warnings of a reading.

    Args:
        records: What it gave.
    """
    for doubt in records.doubts:
        warn(doubt)


def _check_not_empty(records: Records, signs: Counter[str]) -> None:
    """Visits alone make a cohort, unless there were events and none of them could be placed."""
    if signs["events"] or (signs["visits"] and not signs["lost rows"]):
        return
    message = "The cohort is empty: no patient has a code, a lab result or a note."
    reasons = [f"{reason} ({count:,})" for reason, count in records.dropped.items()]
    if reasons:
        message += f" Rows left out: {'; '.join(reasons)}."
    raise InputError(message)


def _open_visits(signs: Counter[str]) -> None:
    if signs["open visits"] or signs["waiting rows"]:
        warn(
            f"{signs['open visits']:,} visits have no discharge, and are open. The timeline network does not see "
            f"what is known only at discharge ({signs['waiting rows']:,} rows so far), and paper and sketch do. "
            "Give an end to each visit that is over."
        )


def _mixed_units(findings: Findings) -> None:
    units = {name.removeprefix(UNITS_OF): seen for name, seen in findings.seen.items() if name.startswith(UNITS_OF)}
    mixed = {item: len(seen) for item, seen in units.items() if len(seen) > 1}
    if mixed:
        warn(
            f"These lab items come in several units, which are not converted: {commonest(mixed)}. "
            "Set data.split_units=true to keep the units apart."
        )


def _prefixes_without_rule(records: Records) -> None:
    start = f"data: {NO_RULE} "
    counts = {key.removeprefix(start): count for key, count in records.timeline_only.items() if key.startswith(start)}
    if 2 * sum(counts.values()) > records.rows.get("data", 0):
        warn(
            f"Most events are read as neither codes, labs nor notes, as their prefixes have no rule: "
            f"{commonest(counts)}. Give rules, as in data.meds_prefixes=RX//=medication."
        )


def _lost_tables(records: Records) -> None:
    lost: dict[str, Counter[str]] = {table: Counter() for table in records.rows if table not in _NOT_EVENTS}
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


def _count_long_visits(visits: pd.DataFrame, written_type: pd.Series, findings: Findings) -> None:
    length = visits.end - visits.start
    is_long = (length >= _LONG_VISIT_DAYS * DAY) & visits.type.isin(["emergency", "outpatient"])
    findings.signs["inpatient stays"] += int((visits.type == "inpatient").sum())
    findings.odd_values.setdefault(_LONG_KINDS, Counter()).update(written_type[is_long].tolist())
    findings.counted[_ENDLESS_VISITS] += int((length > 2 * YEAR).sum())


def _long_visits(findings: Findings) -> None:
    kinds = findings.odd_values.get(_LONG_KINDS, Counter())
    if kinds.total() > _LONG_SHARE * findings.signs["inpatient stays"]:
        commonest_first = sorted(kinds, key=lambda kind: (-kinds[kind], kind))
        rules = ",".join(f"{kind}=inpatient" for kind in commonest_first[:3])
        warn(
            f"{kinds.total():,} emergency and outpatient visits last {_LONG_VISIT_DAYS} days or more, and readmission "
            f"counts only inpatient stays. If they are admissions, set data.visit_type_rules={rules}."
        )


def _count_midnight_ends(records: Records, findings: Findings) -> None:
    end = records.visits.end.to_numpy()
    starts_by_clock = ~is_midnight(records.visits.start.to_numpy())
    by_start = is_midnight(end) & starts_by_clock
    by_events = np.zeros(len(end), bool)
    for table in (records.codes, records.labs, records.notes):
        visit = table.visit.to_numpy()
        rows = np.flatnonzero(is_midnight(end)[visit])
        after_end = table.time.to_numpy()[rows] - end[visit[rows]]
        by_events[visit[rows[(after_end > 0) & (after_end < DAY)]]] = True
    findings.signs["starts by the clock"] += int(starts_by_clock.sum())
    findings.signs["midnight ends after such starts"] += int(by_start.sum())
    findings.signs["midnight ends before events"] += int(by_events.sum())
    findings.signs["midnight ends of either kind"] += int((by_start | by_events).sum())


def _midnights(records: Records, signs: Counter[str]) -> None:
    are_common = signs["midnight ends after such starts"] > _MIDNIGHT_END_SHARE * signs["starts by the clock"]
    suspect = signs["midnight ends of either kind" if are_common else "midnight ends before events"]
    if suspect:
        warn(
            f"{suspect:,} visits end at midnight, though their starts or their events have a time of day. If "
            "00:00 means that the time is unknown, their billing codes are known too early: set data.midnight=unknown."
        )
    for table, rows in records.rows.items():
        count = signs[_MIDNIGHTS_IN + table]
        if count > _MIDNIGHT_SHARE * rows:
            warn(
                f"{count:,} rows of {table} are timed at 00:00, among others that have a time of day. "
                "Set data.midnight to unknown if that stands for a whole day, and otherwise to exact."
            )
