"""The tables that reading produces, with one meaning whatever format they came from."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

# Where a lab value lies against the reference range on its own row.
NO_RANGE = -1
LOW = 0
NORMAL = 1
HIGH = 2


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """The contents of a `Cohort`, as the readers make them and the cache keeps them.

    In the tables of events, `visit` is a row of `visits`, and `time` is when the event became known.
    """

    visits: pd.DataFrame
    """patient_id, visit_id, start, end, age, gender, weight_kg, height_cm, type and died, by patient and then time."""
    codes: pd.DataFrame
    """visit, code (its key) and time. There is one row for each pair of a visit and a code, and they are sorted."""
    labs: pd.DataFrame
    """visit, item, value, text (where the value is no number), level (against the row's range) and time."""
    notes: pd.DataFrame
    """visit, note_id, text and time."""
    spans: pd.DataFrame
    """note (a row of `notes`), start and stop (in words), and concept, from a lexicon or from annotations."""
    links: pd.DataFrame
    """concept and code, for the note concepts that name billing codes."""
    sources: pd.DataFrame
    """visit, code and source, which is the source value behind a mapped code."""
    dated: bool = True
    """Whether times are float seconds since 1970. Otherwise they only give the order."""
    format: str = "plain"
    """The format that was read: plain, mimic3, mimic4, meds or omop."""
    synthetic: bool = False
    """Whether the folder is marked as holding made-up patients."""
    names: dict[str, str] = field(default_factory=dict)
    """The names of codes by key, and of lab items under `lab/<item>`."""
    parts: dict[str, str] = field(default_factory=dict)
    """The data set's own split, by patient id."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many rows were read from each table."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many rows were left out, under `<table>: <reason>`."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The folder, under `path`, and the `options` that it was read with."""
