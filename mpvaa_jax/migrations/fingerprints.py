"""The fingerprints in runs of formats 1 and 2 and in their predictors, which hashed row numbers, and not ids."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.records import Cohort
from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.fingerprints import row_hashes
from mpvaa_jax.records.schema import CODE_PREFIXES, LAB

_OUTSIDE_VISITS = "events outside visits, or in when its events became known"


def changed_records(source: Mapping[str, Any], cohort: Cohort) -> list[str]:
    """Names the kinds of record that differ from those whose fingerprint `source` holds, in any format."""
    stored = source["fingerprint"]
    if "spans" not in stored:
        return [name for name, digest in stored.items() if cohort.fingerprint.get(name) != digest]
    of_tables, of_events = numbered_fingerprints(cohort)
    changed = [name for name, digest in of_tables.items() if stored[name] != digest]
    return [_OUTSIDE_VISITS] if not changed and source.get("event_fingerprint", of_events) != of_events else changed


def numbered_fingerprints(cohort: Cohort) -> tuple[dict[str, str], str]:
    """Gives the old digests of the tables of visits, and of all else. Only a store of version 1 need not be loaded."""
    store_file = Path(cohort.origin.get("path", ""), "mpvaa-store.json")
    info = json.loads(store_file.read_bytes()) if "path" in cohort.origin and store_file.exists() else {}
    if info.get("format_version") == 1:
        return info["fingerprint"], info["event_fingerprint"]
    cohort = cohort.whole()
    return {name: _digest(table) for name, table in _main_tables(cohort).items()}, _event_digest(cohort)


def _digest(table: pd.DataFrame) -> str:
    return hashlib.sha256(f"{len(table)}:{int(row_hashes(table).sum())}".encode()).hexdigest()[:16]


def _spans(cohort: Cohort, notes: pd.DataFrame) -> pd.DataFrame:
    """Gives the spans of some rows of `cohort.documents`, numbered among those rows."""
    note = notes.index.get_indexer(cohort.span_documents).astype(np.int32)
    return cohort.spans.assign(note=note)[["note", "start", "stop", "concept"]][note >= 0]


def _main_tables(cohort: Cohort) -> dict[str, pd.DataFrame]:
    return {
        "visits": cohort.visits,
        "codes": cohort.codes,
        "labs": cohort.labs,
        "notes": cohort.notes.drop(columns="note_id"),
        "spans": _spans(cohort, cohort.documents[cohort.documents.hindsight_visit_id.notna()]),
    }


def _numbered(table: pd.DataFrame) -> pd.DataFrame:
    ids = {"patient": "patient_id", "visit": "visit_id", "hindsight_visit": "hindsight_visit_id"}
    return table.assign(**{name: table[column].cat.codes.astype(np.int32) for name, column in ids.items()})


def _revised(table: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Gives the rows of a table of visits that were known otherwise, from the events or documents behind it."""
    table = table.assign(known_visit=rows.visit.to_numpy(), known_time=rows.time.to_numpy())
    return table[(table.known_visit != table.visit) | (table.known_time != table.time)]


def _event_digest(cohort: Cohort) -> str:
    """Digests what the timeline network read besides the tables of visits."""
    events = _numbered(cohort.events)
    documents = _numbered(cohort.documents)
    in_visit = events.hindsight_visit >= 0
    codes = events[in_visit & starts_with(events.code, CODE_PREFIXES)]
    by_pair = codes.groupby(["hindsight_visit", "code"], observed=True)
    was_in_codes = (codes.visit == codes.hindsight_visit) & (codes.time == by_pair.hindsight_time.transform("min"))
    was_in_codes &= codes.source.isna()
    never_known = cohort.codes[np.bincount(by_pair.ngroup()[was_in_codes], minlength=len(cohort.codes)) == 0]
    other_events = pd.concat([events[~in_visit], codes[~was_in_codes]])
    other_notes = documents[documents.hindsight_visit < 0]
    revised = [
        never_known.assign(known_visit=np.int32(-1), known_time=np.inf),
        _revised(cohort.labs, events[in_visit & starts_with(events.code, LAB)]),
        _revised(cohort.notes.drop(columns="note_id"), documents[documents.hindsight_visit >= 0]),
    ]
    tables = [
        cohort.stays.drop(columns="patient_id").reset_index(),
        other_events[["patient", "visit", "time", "code", "value", "source"]],
        other_notes[["patient", "visit", "time", "text"]],
        _spans(cohort, other_notes),
        *(table for table in revised if len(table)),
    ]
    without_visits = tuple(cohort.patient_ids[cohort.visit_counts == 0])
    return hashlib.sha256(repr((list(map(_digest, tables)), without_visits)).encode()).hexdigest()[:16]
