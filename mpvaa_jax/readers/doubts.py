"""Warns of results of a reading that are possible, but more likely a mistake. Each warning says what settles it."""

import contextlib
import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import pandas as pd

from mpvaa_jax.errors import DataWarning, InputError, unknown, warn
from mpvaa_jax.readers.building.sorting import Sorter
from mpvaa_jax.readers.codes.naming import warn_of_unused
from mpvaa_jax.readers.item_units import without_unit
from mpvaa_jax.readers.stand_ins import check_stand_ins
from mpvaa_jax.readers.tables.dates import DAY, YEAR
from mpvaa_jax.readers.tables.findings import Findings
from mpvaa_jax.readers.tables.reading import Reading, commonest
from mpvaa_jax.readers.tables.zones import ZONES, are_mixed
from mpvaa_jax.readers.visit_types import visit_type_spellings
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.schema import Description

NO_RULE = "no rule for prefix"
"""With a prefix after it, this is a reason in `Cohort.timeline_only`."""
NO_RECORDS = "no visit and no event"
"""Why a patient who is listed is not in the cohort."""
_LONG_VISIT_DAYS = 2
_LONG_SHARE = 0.1
_BY_CHOICE = re.compile(
    rf"^not a |blank row|filtered out|not in data\.|is not used|only\)$|^repeat|negated|suppressed|"
    rf"^marked as|{NO_RECORDS}"
)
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
_CLOCKS_IN = "clocks in "
_MAY_BE_ADMISSIONS = "If they are admissions"
_ENDLESS_VISITS = (
    "{count} visits last over two years. "
    "If a date such as 2099-12-31 stands for a missing one, list it in data.missing_dates."
)


def count_signs(records: Cohort, reading: Reading, written_type: pd.Series, sorter: Sorter) -> None:
    """Counts what `conclude` judges a reading by."""
    findings = reading.findings
    signs = findings.signs
    signs["events"] += len(records.events) + len(records.documents) + len(records.vectors)
    signs["notes"] += len(records.documents)
    signs["visits"] += len(records.visits)
    signs["open visits"] += int(records.open.sum())
    signs["lost rows"] += sorter.lost
    signs["waiting rows"] += sorter.waiting
    signs.update({_MIDNIGHTS_IN + table: count for table, count in sorter.midnights.items()})
    signs.update({_CLOCKS_IN + table: count for table, count in sorter.clocks.items()})
    if records.dated:
        _count_long_visits(records.visits, written_type, reading)


def conclude(records: Description, reading: Reading) -> None:
    """Judges the reading of a whole data set, and warns of all that it leaves in doubt."""
    options = reading.options
    findings = reading.findings
    _check_not_empty(records, findings.signs)
    for fact, message in findings.refusals.items():
        if fact not in findings.facts:
            raise InputError(message)
    for table in options.trusted_times:
        if table not in records.rows:
            raise unknown("table in data.trusted_times:", table, records.rows)
    if are_mixed(findings.seen.get(ZONES, ())) and not options.timezone:
        raise InputError(
            "Some times have a UTC offset and some have none. Say which zone those without are in, as in "
            "data.timezone=America/New_York or data.timezone=UTC."
        )
    check_stand_ins(findings.signs)

    for message, count in (+findings.counted).items():
        warn(message.replace("{count}", f"{count:,}"))
    _open_visits(findings.signs)
    if not options.split_units:
        _several_units(records)
    _lost_tables(records)
    for message, counts in findings.odd_values.items():
        if message != _LONG_KINDS:
            warn(message.replace("{values}", commonest(counts)))
    if findings.signs["starts like a spreadsheet's"] and not findings.signs["other starts"]:
        warn("The visits' start is read as an order. If it holds a spreadsheet's dates, set data.date_format=excel.")
    if (options.lexicon or options.annotations) and not findings.signs["notes"]:
        warn("data.lexicon or data.annotations is set, but the cohort has no notes.")
    warn_of_unused(records.matched, reading)
    _long_visits(findings)
    if records.dated:
        _midnights(records, findings.signs)
    _prefixes_without_rule(records)


@contextlib.contextmanager
def holding_doubts() -> Iterator[list[str]]:
    """Keeps the warnings inside the block, in place of showing them."""
    doubts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield doubts
    doubts += dict.fromkeys(str(warning.message) for warning in caught if warning.category is DataWarning)


def with_doubts(read: Callable[[], Cohort]) -> Cohort:
    """Runs a reading, and keeps its warnings in place of showing them."""
    with holding_doubts() as doubts:
        records = read()
    return dataclasses.replace(records, doubts=tuple(doubts))


def repeat_doubts(records: Description) -> None:
    """Shows the warnings of a reading."""
    for doubt in records.doubts:
        warn(doubt)


def _check_not_empty(records: Description, signs: Counter[str]) -> None:
    """Visits alone make a cohort, unless there were events and none of them could be placed."""
    if signs["events"] or (signs["visits"] and not signs["lost rows"]):
        return
    message = "The cohort is empty: no patient has a code, a lab result, a note or another event."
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


def _several_units(records: Description) -> None:
    counts = Counter(without_unit(key, records.units) for key in records.units)
    several = {item: count for item, count in counts.items() if count > 1}
    if several:
        warn(f"These items come in several units, each of which is read as an item of its own: {commonest(several)}.")


def _prefixes_without_rule(records: Description) -> None:
    start = f"data: {NO_RULE} "
    counts = {key.removeprefix(start): count for key, count in records.timeline_only.items() if key.startswith(start)}
    if 2 * sum(counts.values()) > records.rows.get("data", 0):
        warn(
            f"Most events are read as neither codes, labs nor notes, as their prefixes have no rule: "
            f"{commonest(counts)}. Give rules, as in data.meds_prefixes=RX//=medication."
        )


def _lost_tables(records: Description) -> None:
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


def _count_long_visits(visits: pd.DataFrame, written_type: pd.Series, reading: Reading) -> None:
    """Counts the long visits whose type is not inpatient, unless it is a home or the user has ruled on it."""
    findings = reading.findings
    length = visits.end - visits.start
    written = written_type.astype("string").str.lower()
    is_unknown = written.notna() & ~written.isin(list(visit_type_spellings(reading)))
    is_long = (length >= _LONG_VISIT_DAYS * DAY) & (visits.type.isin(["emergency", "outpatient"]) | is_unknown)
    is_long &= ~written.isin(["outpatient", *reading.rules("visit_type_rules", "8870=inpatient")])
    findings.signs["inpatient stays"] += int((visits.type == "inpatient").sum())
    findings.odd_values.setdefault(_LONG_KINDS, Counter()).update(written_type[is_long].tolist())
    findings.counted[_ENDLESS_VISITS] += int((length > 2 * YEAR).sum())


def _long_visits(findings: Findings) -> None:
    kinds = findings.odd_values.get(_LONG_KINDS, Counter())
    if kinds.total() > _LONG_SHARE * findings.signs["inpatient stays"]:
        commonest_first = sorted(kinds, key=lambda kind: (-kinds[kind], kind))
        rules = ",".join(f"{kind}=inpatient" for kind in commonest_first[:3])
        warn(
            f"{kinds.total():,} visits that are not inpatient stays last {_LONG_VISIT_DAYS} days or more, so "
            f"readmissions cannot be counted. {_MAY_BE_ADMISSIONS}, set data.visit_type_rules={rules}. "
            "If not, give their own types in that setting."
        )


def doubt_about_stays(records: Description) -> str:
    """Says whether many admissions may be hidden among the visits of other types."""
    return next((doubt for doubt in records.doubts if _MAY_BE_ADMISSIONS in doubt), "")


def _midnights(records: Description, signs: Counter[str]) -> None:
    for table in records.rows:
        count = signs[_MIDNIGHTS_IN + table]
        if count and signs[_CLOCKS_IN + table]:
            warn(
                f"{count:,} rows of {table} are timed at 00:00, among others that have a time of day, and are known "
                "when their day ends. Set data.midnight to unknown if that is right, and otherwise to exact."
            )
