"""The tables of a `Cohort`, which mean the same whatever format they came from, in memory and on disk.

Every row names its patient by id, so selecting patients is a filter, and joining cohorts puts rows end to end.
Times are float seconds since 1970, or only an order if the cohort is not `dated`. NaN is an unknown time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from mpvaa_jax.records import categories
from mpvaa_jax.records.vectors import VECTOR

# Where a lab value lies against the reference range on its own row.
NO_RANGE = -1
LOW = 0
NORMAL = 1
HIGH = 2
FROM_THE_FIRST = -np.inf
"""The time of a static event, which is known from its patient's first other event."""
KINDS = ("diagnosis", "procedure", "medication")
"""The kinds of medical code. The key of such a code is `kind/system/code`."""
CODE_PREFIXES = tuple(f"{kind}/" for kind in KINDS)
LAB = "lab//"
"""How the key of a lab result starts."""
IN_VIEW = "view/"
"""How the key of a row of the plain table `events` starts, before its view and its code."""
IN_WORDS = "=text:"
"""What stands between an item and its result in words, as in `lab//urine=text:cloudy`."""

_WHEN_KNOWN = {"patient_id": "category", "time": float, "visit_id": "category"}
_WITH_HINDSIGHT = {"hindsight_visit_id": "category", "hindsight_time": float}
"""Where and when `paper` and `sketch` see a row. They read finished visits, and no row that lacks these two."""

COLUMNS: dict[str, dict[str, Any]] = {
    "patients": {
        "patient_id": "string",
        "birth": float,
        "gender": "string",
        "death": float,
        "observed_from": float,
        "observed_until": float,
        "hospital": "string",
        "part": "string",
    },
    "gaps": {"patient_id": "string", "start": float, "end": float},
    "visits": {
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
    },
    "stays": {
        "patient_id": "string",
        "start": float,
        "admitted": float,
        "end": float,
        "open": bool,
        "settled": float,
        "age": float,
        "gender": "string",
        "shift": np.int32,
        "weight_kg": float,
        "height_cm": float,
    },
    "events": {
        **_WHEN_KNOWN,
        "code": "category",
        "value": np.float32,
        "level": np.int8,
        "source": "category",
        **_WITH_HINDSIGHT,
    },
    "documents": {**_WHEN_KNOWN, "note_id": "category", "text": "string", **_WITH_HINDSIGHT},
    "vectors": {**_WHEN_KNOWN, "view": "category", "vector": VECTOR},
    "spans": {"patient_id": "string", "note": np.int32, "start": np.int32, "stop": np.int32, "concept": "category"},
    "links": {"concept": "string", "code": "string"},
}
"""Each table's columns and their types. `Cohort` says what they hold."""


def table_of(name: str, rows: pd.DataFrame | None = None) -> pd.DataFrame:
    """Gives some rows, or none, the columns of a table. A column that they lack is missing in each."""
    types = COLUMNS[name]
    rows = pd.DataFrame(columns=list(types)) if rows is None else rows
    table = rows.reindex(columns=list(types)).reset_index(drop=True)
    categorical = [column for column, kind in types.items() if kind == "category"]
    table = table.astype({column: kind for column, kind in types.items() if column not in categorical})
    return table.assign(**{column: _sorted_categories(table[column]) for column in categorical})


def in_cohort_order(patients: pd.DataFrame, has_visit: pd.Series | Bool[np.ndarray, " patients"]) -> pd.DataFrame:
    """Sorts a table that has a row for each patient as `Cohort.patient_ids` is sorted."""
    patients = patients.assign(has_no_visit=~np.asarray(has_visit))
    return patients.sort_values(["has_no_visit", "patient_id"], ignore_index=True).drop(columns="has_no_visit")


def end_to_end(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Joins tables that have the same columns, whatever categories those have."""
    columns = {}
    for name, dtype in tables[0].dtypes.items():
        pieces = [table[name] for table in tables]
        if dtype == "category":
            columns[name] = categories.concatenate([piece.array for piece in pieces])
        else:
            columns[name] = pd.concat(pieces, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def in_document_order(documents: pd.DataFrame) -> pd.DataFrame:
    """Sorts notes by patient and visit, and then so that the order of the source's rows does not show."""
    keys = ["patient_id", "hindsight_visit_id", "hindsight_time", "time", "text"]
    return documents.sort_values(keys, ignore_index=True)


def spans_of(documents: pd.DataFrame, spans: pd.DataFrame) -> pd.DataFrame:
    """Makes a cohort's table of spans, from some whose `note` is a row of its documents."""
    spans = spans.sort_values(["note", "start", "stop", "concept"])
    row = spans.note.to_numpy(int)
    patient = documents.patient_id.array
    among_own = row - np.searchsorted(patient.codes, patient.codes[row])
    return table_of("spans", spans.assign(patient_id=patient[row], note=among_own))


def _sorted_categories(column: pd.Series) -> pd.Categorical:
    return categories.concatenate([pd.Categorical(column if column.dtype == "category" else column.astype("string"))])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Description:
    """What a `Cohort` holds besides its tables. A store keeps it as JSON."""

    dated: bool = True
    """Whether times are float seconds since 1970. Otherwise they only give the order."""
    format: str = "plain"
    """The format that was read: plain, mimic3, mimic4, meds, omop, eicu or fhir."""
    synthetic: bool = False
    """Whether the folder is marked as holding made-up patients."""
    names: dict[str, str] = field(default_factory=dict)
    """The names of codes by key, and of lab items under `lab/<item>`."""
    units: dict[str, str] = field(default_factory=dict)
    """The unit of each item that has one, by the key of its events, such as `lab//sodium`."""
    matched: dict[str, str] = field(default_factory=dict)
    """What `data.matches` renames each key to. One that it only keeps from being read by name has an empty match."""
    zones: tuple[str, ...] = ()
    """The ways in which the times gave their zones."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many rows were read from each table."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many rows no network reads, under `<table>: <reason>`."""
    timeline_only: dict[str, int] = field(default_factory=dict)
    """How many rows the timeline network reads and `paper` and `sketch` do not, under `<table>: <reason>`."""
    doubts: tuple[str, ...] = ()
    """The reading's warnings, each with the setting that settles it."""
    unread: tuple[str, ...] = ()
    """The files in the folder that look like tables and were not read."""

    def described(self) -> Mapping[str, Any]:
        """Gives these fields by name, without the tables of a cohort."""
        return {name: getattr(self, name) for name in Description.__annotations__}
