"""The tables that reading produces, with one meaning whatever format they came from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mpvaa_jax.records.growing import GrowingTable

# Where a lab value lies against the reference range on its own row.
NO_RANGE = -1
LOW = 0
NORMAL = 1
HIGH = 2
FROM_THE_FIRST = -np.inf
"""The time of a static event, which is known from its patient's first other event."""
NO_RULE = "no rule for prefix"
"""With a prefix after it, this is a reason in `Records.timeline_only`."""
EVENT_COLUMNS = {
    "patient": np.int32,
    "visit": np.int32,
    "time": float,
    "key": "category",
    "value": np.float32,
    "source": "category",
}
_OTHER_NOTE_COLUMNS = {"patient": np.int32, "visit": np.int32, "time": float, "note_id": "category", "text": "string"}


def no_spans() -> pd.DataFrame:
    """Makes a table of spans for notes that have none.

    Returns the columns of `Records.spans`, without rows.
    """
    return GrowingTable({"note": np.int32, "start": np.int32, "stop": np.int32, "concept": "category"}).pop_all()


def revisions_table(
    row: Int[np.ndarray, " rows"], visit: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]
) -> pd.DataFrame:
    """Makes one table of `Records.revisions`.

    Returns the three as columns.
    """
    return pd.DataFrame({"row": row, "visit": visit, "time": time})


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """The contents of a `Cohort`, as the readers make them and the cache keeps them.

    In the tables of events, `visit` is a row of `visits`, and `time` is when the event became known.

    The `paper` and `sketch` networks read the tables from `visits` to `sources`. The timeline network also reads those
    from `stays` on. There, `patient` is a place in `Cohort.patient_ids`, `visit` is -1 outside every visit, and `time`
    is infinite for a row that still waits for a discharge.
    """

    visits: pd.DataFrame
    """patient_id, visit_id, start, end, age, gender, weight_kg, height_cm, type and died, by patient and then time."""
    codes: pd.DataFrame
    """visit, code (its key) and time. There is one row for each pair of a visit and a code, and they are sorted."""
    labs: pd.DataFrame
    """visit, item, value, text (where the result is in words), level (against the row's range) and time."""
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
    units: dict[str, str] = field(default_factory=dict)
    """The unit of each item that has one, by the key of its events, such as `lab//sodium`."""
    zones: tuple[str, ...] = ()
    """How the times gave their zones, as `zones.zones_of` names the ways."""
    parts: dict[str, str] = field(default_factory=dict)
    """The data set's own split, by patient id."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many rows were read from each table."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many rows no network reads, under `<table>: <reason>`."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The folder, under `path`, and the `options` that it was read with."""
    stays: pd.DataFrame | None = None
    """The rows of `visits` without hindsight, as `stays.make_stays` describes them. None takes them as they are."""
    events: pd.DataFrame = field(default_factory=lambda: GrowingTable(EVENT_COLUMNS).pop_all())
    """patient, visit, time, key, value and source of the events that `codes` and `labs` lack."""
    other_notes: pd.DataFrame = field(default_factory=lambda: GrowingTable(_OTHER_NOTE_COLUMNS).pop_all())
    """patient, visit, time, note_id and text of the notes that `notes` lacks."""
    other_spans: pd.DataFrame = field(default_factory=no_spans)
    """The spans of `other_notes`."""
    other_patients: tuple[str, ...] = ()
    """The ids of the patients who have events and no visit, sorted."""
    revisions: dict[str, pd.DataFrame] = field(default_factory=dict)
    """For codes, labs and notes, the row, visit and time of those that the timeline takes otherwise, or never."""
    timeline_only: dict[str, int] = field(default_factory=dict)
    """How many rows the timeline network reads and `paper` and `sketch` do not, under `<table>: <reason>`."""
    deaths: dict[str, float] = field(default_factory=dict)
    """When each patient who died did so, by id. No network sees it. It only keeps later records out of the targets."""
    doubts: tuple[str, ...] = ()
    """The reading's warnings, each with the setting that settles it."""
    unread: tuple[str, ...] = ()
    """The files in the folder that look like tables and were not read."""
