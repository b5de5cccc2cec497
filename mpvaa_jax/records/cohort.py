"""The Cohort: records as a few columnar tables, with one meaning whatever format they came from."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError

NO_RANGE, LOW, NORMAL, HIGH = -1, 0, 1, 2


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Make one with `mpvaa_jax.read` or `Cohort.from_frames`.

    Times are float seconds since 1970 if `dated`, and otherwise only give the order. In the event
    tables `visit` is a row of `visits`, and `time` is when the event became known.
    """

    visits: pd.DataFrame
    """patient_id, visit_id, start, end, age, gender, weight_kg, height_cm, type, died; in history order."""
    codes: pd.DataFrame
    """visit, code (its key), time; one row for each pair, sorted."""
    labs: pd.DataFrame
    """visit, item, value, text (where the value is no number), level (against the row's range), time."""
    notes: pd.DataFrame
    """visit, note_id, text, time."""
    spans: pd.DataFrame
    """note (a row of `notes`), start, stop (in words), concept: from a lexicon or from annotations."""
    links: pd.DataFrame
    """concept, code: the note concepts that name billing codes."""
    sources: pd.DataFrame
    """visit, code, source: the source value behind a mapped code."""
    dated: bool = True
    format: str = "plain"
    synthetic: bool = False
    names: dict[str, str] = field(default_factory=dict)
    """Names of codes by key, and of lab items under `lab/<item>`."""
    parts: dict[str, str] = field(default_factory=dict)
    """The data set's own split, by patient id."""
    rows: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    """The folder and the options that it was read with."""

    @classmethod
    def from_frames(
        cls,
        visits: pd.DataFrame,
        codes: pd.DataFrame,
        labs: pd.DataFrame | None = None,
        notes: pd.DataFrame | None = None,
        **options: Any,
    ) -> "Cohort":
        """A cohort from DataFrames with the plain tables' columns. Keywords are the `data.*` options."""
        from mpvaa_jax.records.sources import read_frames

        return read_frames(visits, codes, labs, notes, Config().replace({"data": options}).data)

    def __repr__(self) -> str:
        kind = f"synthetic {self.format}" if self.synthetic else self.format
        return f"Cohort({kind}: {len(self):,} patients, {self.coded.sum():,} visits, {len(self.codes):,} codes)"

    def __deepcopy__(self, memo: Any) -> "Cohort":
        """Nothing changes a cohort, so scikit-learn's `clone` can share it."""
        return self

    def __len__(self) -> int:
        """The number of patients who have a code."""
        return len(np.unique(self.visit_patient[self.coded]))

    @functools.cached_property
    def patient_ids(self) -> pd.Index:
        return pd.Index(self.visits.patient_id.unique(), name="patient_id")

    @functools.cached_property
    def visit_patient(self) -> Int[np.ndarray, " visits"]:
        """Each visit's place in `patient_ids`."""
        return pd.factorize(self.visits.patient_id)[0]

    @functools.cached_property
    def coded(self) -> Bool[np.ndarray, " visits"]:
        return np.bincount(self.codes.visit, minlength=len(self.visits)) > 0

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of each table, which the order of the source's rows does not change."""
        tables = {name: getattr(self, name) for name in ("visits", "codes", "labs", "notes", "spans")}
        tables["notes"] = self.notes.drop(columns="note_id")
        return {name: _digest(table) for name, table in tables.items()}

    def select(self, patient_ids: Any) -> "Cohort":
        """The cohort of these patients alone."""
        wanted = pd.Index([patient_ids] if isinstance(patient_ids, str | int) else patient_ids).astype(str)
        absent = wanted[~wanted.isin(self.patient_ids)]
        if len(absent):
            raise InputError(f"The cohort has no patient {absent[0]!r} ({len(absent)} of those asked for).")
        visits = self.visits.patient_id.isin(wanted).to_numpy()
        tables = {n: _keep(getattr(self, n), "visit", visits) for n in ("codes", "labs", "notes", "sources")}
        spans = _keep(self.spans, "note", visits[self.notes.visit.to_numpy()])
        kept = self.visits[visits].reset_index(drop=True)
        return dataclasses.replace(
            self, visits=kept, spans=spans, origin={"options": self.origin.get("options", {})}, **tables
        )


def _keep(table: pd.DataFrame, column: str, kept: Bool[np.ndarray, " parents"]) -> pd.DataFrame:
    table = table[kept[table[column].to_numpy()]].reset_index(drop=True)
    return table.assign(**{column: (np.cumsum(kept) - 1).astype(np.int32)[table[column].to_numpy()]})


def _digest(table: pd.DataFrame) -> str:
    total, step = 0, 1 << 14 if "text" in table and "item" not in table else 1 << 20
    for first in range(0, len(table), step):
        total += int(pd.util.hash_pandas_object(table.iloc[first : first + step], index=False).to_numpy().sum())
    return hashlib.sha256(f"{len(table)}:{total % 2**64}".encode()).hexdigest()[:16]
