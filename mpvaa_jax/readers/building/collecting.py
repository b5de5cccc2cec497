"""Collects the rows of a cohort's events and notes, chunk by chunk."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from pandas.api.extensions import ExtensionArray

from mpvaa_jax.readers.building.sorting import Placed
from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import COLUMNS, NO_RANGE, in_document_order

_NUMBERED_IDS = {"patient_id": np.int32, "visit_id": np.int32, "hindsight_visit_id": np.int32}
"""Until the end, a patient and a visit are held as their numbers."""


class Collector:
    """Gathers a cohort's events, documents and vectors. Each method takes a chunk, and keeps the rows that count."""

    def __init__(self) -> None:
        self._events = GrowingTable(COLUMNS["events"] | _NUMBERED_IDS)
        self._documents = GrowingTable(COLUMNS["documents"] | _NUMBERED_IDS)
        self._vectors = GrowingTable({name: _NUMBERED_IDS.get(name, kind) for name, kind in COLUMNS["vectors"].items()})

    def add_events(
        self,
        placed: Placed,
        code: pd.Categorical,
        value: Float[np.ndarray, " rows"] | None = None,
        *,
        level: Int[np.ndarray, " rows"] | None = None,
        source: pd.Categorical | None = None,
    ) -> None:
        """Adds codes, results or measures."""
        kept = _kept_rows(placed)
        count = int(placed.is_kept.sum())
        self._events.append(
            **_placing_columns(placed),
            code=code[kept],
            value=np.full(count, np.nan) if value is None else value[kept],
            level=np.full(count, NO_RANGE) if level is None else level[kept],
            source=categories.constant(None, count) if source is None else source[kept],
        )

    def add_documents(self, placed: Placed, note_id: pd.Categorical, body: pd.Series) -> None:
        """Adds notes."""
        self._documents.append(**_placing_columns(placed), note_id=note_id[placed.is_kept], text=body[placed.is_kept])

    def add_vectors(self, placed: Placed, view: pd.Categorical, vector: ExtensionArray) -> None:
        """Adds vectors."""
        kept = _kept_rows(placed)
        columns = {name: column for name, column in _placing_columns(placed).items() if name in COLUMNS["vectors"]}
        self._vectors.append(**columns, view=view[kept], vector=pd.Series(vector[kept], copy=False))

    def rename_events(self, change: Callable[[pd.Series], pd.Series]) -> None:
        """Changes the distinct codes of the events so far."""
        self._events.relabel("code", change)

    def finish(self, numbered: Iterable[str], patient_ids: pd.Index, visit_ids: pd.Index) -> list[pd.DataFrame]:
        """Gives the three tables. `numbered` lists the patients as `Placed.patient` counts them."""
        place = patient_ids.get_indexer(pd.Index(numbered, dtype="string")).astype(np.int32)

        def with_ids(columns: dict[str, Any]) -> pd.DataFrame:
            columns["patient_id"] = pd.Categorical.from_codes(place[columns["patient_id"]], patient_ids, validate=False)
            for name in columns.keys() & {"visit_id", "hindsight_visit_id"}:
                columns[name] = pd.Categorical.from_codes(columns[name], visit_ids, validate=False)
            return pd.DataFrame(columns, copy=False)

        events, documents, vectors = (with_ids(own.pop_all()) for own in (self._events, self._documents, self._vectors))
        return [events, in_document_order(documents), vectors]


def _kept_rows(placed: Placed) -> Any:
    """Gives an index of the rows that count. Where all do, it copies nothing."""
    return slice(None) if placed.is_kept.all() else placed.is_kept


def _placing_columns(placed: Placed) -> dict[str, np.ndarray]:
    kept = _kept_rows(placed)
    return {
        "patient_id": placed.patient[kept],
        "time": placed.time[kept],
        "visit_id": placed.visit[kept],
        "hindsight_visit_id": placed.hindsight_visit[kept],
        "hindsight_time": placed.hindsight_time[kept],
    }


class GrowingTable:
    """Grows each column of numbers on its own, so that the largest table of a data set is never held twice."""

    def __init__(self, dtypes: dict[str, Any]) -> None:
        self._dtypes = dtypes
        self._pieces: dict[str, list[Any]] = {name: [] for name, kind in dtypes.items() if not isinstance(kind, type)}
        self._numbers = {name: np.empty(0, kind) for name, kind in dtypes.items() if name not in self._pieces}
        self._rows = 0

    def append(self, **columns: Any) -> None:
        """Adds some rows."""
        first = self._rows
        self._rows += len(next(iter(columns.values())))
        for name, values in columns.items():
            if name in self._pieces:
                self._pieces[name].append(values)
                continue
            if self._rows > len(self._numbers[name]):
                # Room that is never written to takes no memory.
                larger = np.empty(2 * self._rows, self._dtypes[name])
                larger[:first] = self._numbers[name][:first]
                self._numbers[name] = larger
            self._numbers[name][first : self._rows] = values

    def relabel(self, column: str, change: Callable[[pd.Series], pd.Series]) -> None:
        """Changes the distinct values of a categorical column, a piece at a time."""
        pieces = self._pieces[column]
        for place, piece in enumerate(pieces):
            pieces[place] = categories.relabel(piece, change)

    def pop_all(self) -> dict[str, Any]:
        """Gives the columns, and lets go of them. Categories are those that occur, sorted."""
        return {name: self._pop(name, kind) for name, kind in self._dtypes.items()}

    def _pop(self, name: str, kind: Any) -> Any:
        if kind == "category":
            return categories.concatenate(self._pieces.pop(name))
        if name in self._pieces:
            return pd.concat([pd.Series([], dtype=kind), *self._pieces.pop(name)], ignore_index=True)
        return self._numbers.pop(name)[: self._rows]
