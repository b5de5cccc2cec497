"""Digests of a cohort's tables. They rest on sums of the rows' hashes, and so ignore order and add up over shards."""

import hashlib
from typing import NamedTuple

import pandas as pd

from mpvaa_jax.records.base import Records

_ROWS_HASHED_AT_ONCE = 1 << 20
_NOTES_HASHED_AT_ONCE = 1 << 14
_REVISED = "revised "


class RowSum(NamedTuple):
    """What a table's digest is made from."""

    rows: int = 0
    total: int = 0
    """The sum of the rows' hashes."""

    @property
    def digest(self) -> str:
        """The table's digest."""
        return hashlib.sha256(f"{self.rows}:{self.total % 2**64}".encode()).hexdigest()[:16]


Sums = dict[str, RowSum]


def _row_sum(table: pd.DataFrame, rows_at_once: int = _ROWS_HASHED_AT_ONCE) -> RowSum:
    total = 0
    for first in range(0, len(table), rows_at_once):
        rows = table.iloc[first : first + rows_at_once]
        total += int(pd.util.hash_pandas_object(rows, index=False).to_numpy().sum())
    return RowSum(len(table), total)


def main_sums(records: Records) -> Sums:
    """Hashes the tables that every network reads."""
    return {
        "visits": _row_sum(records.visits),
        "codes": _row_sum(records.codes),
        "labs": _row_sum(records.labs),
        "notes": _row_sum(records.notes.drop(columns="note_id"), _NOTES_HASHED_AT_ONCE),
        "spans": _row_sum(records.spans),
    }


def event_sums(records: Records, stays: pd.DataFrame) -> Sums:
    """Hashes the tables that only the timeline network reads."""
    sums = {
        "stays": _row_sum(stays.reset_index()),
        "events": _row_sum(records.events),
        "other_notes": _row_sum(records.other_notes.drop(columns="note_id"), _NOTES_HASHED_AT_ONCE),
        "other_spans": _row_sum(records.other_spans),
    }
    for name, revisions in records.revisions.items():
        rows = getattr(records, name).iloc[revisions.row].drop(columns="note_id", errors="ignore")
        rows = rows.assign(known_visit=revisions.visit.to_numpy(), known_time=revisions.time.to_numpy())
        sums[_REVISED + name] = _row_sum(rows, _NOTES_HASHED_AT_ONCE)
    return sums


def add_sums(first: Sums, second: Sums) -> Sums:
    """Adds the sums of two sets of patients."""
    added = dict(first)
    for name, more in second.items():
        so_far = added.get(name, RowSum())
        added[name] = RowSum(so_far.rows + more.rows, so_far.total + more.total)
    return added


def event_digest(sums: Sums, other_patients: tuple[str, ...]) -> str:
    """Makes one digest of all that only the timeline network reads."""
    revised = sorted(name for name in sums if name.startswith(_REVISED))
    names = [name for name in sums if name not in revised] + revised
    return hashlib.sha256(repr(([sums[name].digest for name in names], other_patients)).encode()).hexdigest()[:16]
