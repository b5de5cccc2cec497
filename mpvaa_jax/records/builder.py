"""Turns a reader's visits and events into a Cohort: the rules that every format shares."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.codes.keys import code_keys
from mpvaa_jax.records.cohort import HIGH, LOW, NO_RANGE, NORMAL, Cohort
from mpvaa_jax.records.placing import Events, Placer
from mpvaa_jax.records.tables import text
from mpvaa_jax.records.tables.table import Reading

PLAUSIBLE = {"age": (0.0, 130.0), "weight_kg": (0.2, 700.0), "height_cm": (20.0, 275.0)}
_NO_RESULT = r"_+|#[A-Za-z/0]+[!?]"
"""A masked value, or a spreadsheet's error."""
_VISIT_COLUMNS = {
    "patient_id": "string", "visit_id": "string", "start": float, "end": float, "age": float,
    "gender": "string", "weight_kg": float, "height_cm": float, "type": "string", "died": bool,
}  # fmt: skip
_TABLES: dict[str, dict[str, Any]] = {
    "codes": {"visit": np.int32, "code": "category", "source": "category", "time": float},
    "labs": {
        "visit": np.int32, "item": "category", "value": np.float32, "text": "category", "level": np.int8,
        "time": float,
    },
    "notes": {"visit": np.int32, "note_id": "category", "text": "string", "time": float},
}  # fmt: skip


class Builder:
    def __init__(self, reading: Reading, table: str, visits: pd.DataFrame, *, dated: bool = True) -> None:
        """`visits` has patient_id, visit_id and start, and any of a Cohort's other visit columns."""
        self.reading, self.dated = reading, dated
        self.names: dict[str, str] = {}
        visits, left_out = self._check_visits(table, visits)
        self.visits = visits
        self._placer = Placer(visits, left_out, reading.options.join_hours if dated else None)
        self._columns: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in _TABLES}
        self._measures: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def count(self, table: str, reason: str, mask: Bool[np.ndarray, " rows"] | pd.Series) -> None:
        if mask.any():
            self.reading.dropped[f"{table}: {reason}"] += int(mask.sum())

    def _check_visits(self, table: str, visits: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
        repeated = visits.visit_id[visits.visit_id.duplicated()]
        if len(repeated):
            raise InputError(
                f"The {table} table repeats visit id {repeated.iloc[0]!r} ({len(repeated)} repeats in all). "
                "A visit id must be unique across all patients: remove the copies, or add the patient id to it."
            )
        visits = visits.reindex(columns=list(_VISIT_COLUMNS))
        visits = visits.assign(end=visits.end.fillna(visits.start), died=visits.died == 1).astype(_VISIT_COLUMNS)
        types = self.reading.options.visit_types
        out = np.zeros(len(visits), bool)
        for reason, mask in (
            ("no start", visits.start.isna()),
            ("discharge before admission", visits.end < visits.start),
            ("type not in data.visit_types", ~visits.type.isin(types) & bool(types)),
        ):
            self.count(table, reason, mask & ~out)
            out |= mask.to_numpy()
        left_out, visits = visits.visit_id[out], visits[~out].copy()
        for name, (low, high) in PLAUSIBLE.items():
            impossible = (visits[name] < low) | (visits[name] > high)
            self.count(table, f"impossible {name} (the value only)", impossible)
            visits[name] = visits[name].mask(impossible)
        # Numeric ids break ties as numbers, so that visit 9 comes before visit 10.
        visits["digits"] = visits.visit_id.str.len().where(visits.visit_id.str.isdecimal(), 0)
        visits = visits.sort_values(["patient_id", "start", "end", "digits", "visit_id"], ignore_index=True)
        return visits.drop(columns="digits"), left_out

    def _place(
        self, events: Events, unusable: Bool[np.ndarray, " rows"], reason: str
    ) -> tuple[Int[np.ndarray, " kept"], Float[np.ndarray, " kept"], Bool[np.ndarray, " rows"]]:
        visit, problems = self._placer.place(events)
        self.count(events.table, reason, unusable)
        for problem, mask in problems.items():
            self.count(events.table, problem, mask & ~unusable)
        kept = (visit >= 0) & ~unusable
        visit = visit[kept]
        end = self.visits.end.to_numpy()[visit]
        time = end if events.time is None else events.time[kept]
        late = np.isnan(time) | (np.broadcast_to(events.at_discharge, kept.shape)[kept] & (time < end))
        return visit, np.where(late, end, time), kept

    def _append(self, table: str, **columns: Any) -> None:
        for name, values in columns.items():
            self._columns[table][name].append(values)

    def add_codes(
        self,
        events: Events,
        kind: str | pd.Categorical,
        system: str | pd.Categorical,
        code: pd.Categorical,
        *,
        name: pd.Categorical | None = None,
        source: pd.Categorical | None = None,
    ) -> None:
        parts = [text.constant(part, len(code)) if isinstance(part, str) else part for part in (kind, system)]
        key = text.combine([*parts, code], code_keys)
        visit, time, kept = self._place(events, key.isna(), "no code")
        source = text.constant(None, len(code)) if source is None else source
        self._append("codes", visit=visit, code=key[kept], source=source[kept], time=time)
        if name is not None:
            self.add_names(key, name)

    def add_names(self, keys: pd.Categorical | pd.Series, names: pd.Categorical | pd.Series) -> None:
        """Of several names for a key the first in the alphabet stays, whatever the order of the rows."""
        pairs = pd.DataFrame({"key": keys, "name": names}).drop_duplicates().dropna()
        for key, name in zip(pairs.key, pairs["name"], strict=True):
            key = key.lower() if key.startswith("lab/") else key
            self.names[key] = min(name, self.names.get(key, name))

    def add_labs(
        self,
        events: Events,
        item: pd.Categorical,
        value: Float[np.ndarray, " rows"],
        words: pd.Categorical,
        low: Float[np.ndarray, " rows"] | None = None,
        high: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        """`words` is the result as text, and is used where `value` is NaN."""
        item, numeric = text.relabel(item, lambda items: items.str.lower()), ~np.isnan(value)
        words = pd.Categorical.from_codes(np.where(numeric, -1, words.codes), dtype=words.dtype, validate=False)
        words = text.relabel(words, lambda v: text.without_missing(v.str.lower()).mask(v.str.fullmatch(_NO_RESULT)))
        level = np.full(len(value), NO_RANGE, np.int8)
        if low is not None and high is not None:
            level[numeric & ~(np.isnan(low) & np.isnan(high))] = NORMAL
            level[value < low], level[value > high] = LOW, HIGH
        visit, time, kept = self._place(events, item.isna() | (~numeric & words.isna()), "no item or value")
        value = np.clip(value[kept], -3e38, 3e38).astype(np.float32)
        self._append("labs", visit=visit, item=item[kept], value=value, text=words[kept], level=level[kept], time=time)

    def add_notes(self, events: Events, note_id: pd.Categorical, body: pa.Array) -> None:
        notes = pd.Series(body, dtype="string")
        visit, time, kept = self._place(events, (notes.fillna("").str.strip() == "").to_numpy(bool), "no text")
        self._append("notes", visit=visit, note_id=note_id[kept], text=notes[kept], time=time)

    def add_measures(self, events: Events, name: str, value: Float[np.ndarray, " rows"]) -> None:
        """Weights or heights. A visit without one takes the median of those known by its discharge."""
        low, high = PLAUSIBLE[name]
        visit, time, kept = self._place(events, ~((value >= low) & (value <= high)), f"impossible {name}")
        late = time > self.visits.end.to_numpy()[visit]
        self.count(events.table, f"{name} charted after discharge", late)
        self._measures[name].append(pd.DataFrame({"visit": visit, "value": value[kept]})[~late])

    def carry_forward(self, name: str, rows: pd.DataFrame) -> None:
        """Gives each visit the latest `value` that its patient had by discharge. `rows` has patient_id and time."""
        rows = rows.astype({"patient_id": "string"}).groupby(["time", "patient_id"]).value.median().reset_index()
        ends = self.visits[["patient_id", "end"]].sort_values("end").reset_index()
        latest = pd.merge_asof(ends, rows, left_on="end", right_on="time", by="patient_id")
        self.visits[name] = self.visits[name].fillna(latest.set_index("index").value)

    def settle_measures(self) -> None:
        """Fills visits from the measures so far, so that later ones only fill what is still unknown."""
        for name, frames in self._measures.items():
            self.visits[name] = self.visits[name].fillna(pd.concat(frames).groupby("visit").value.median())
        self._measures.clear()

    def _table(self, name: str) -> pd.DataFrame:
        columns = {}
        for column, kind in _TABLES[name].items():
            pieces = self._columns[name].pop(column, [])
            if kind == "category":
                columns[column] = text.concatenate(pieces)
            elif kind == "string":
                columns[column] = pd.concat([pd.Series([], dtype=kind), *pieces], ignore_index=True)
            else:
                columns[column] = np.concatenate([np.zeros(0, kind), *pieces], dtype=kind)
        return pd.DataFrame(columns, copy=False)

    def finish(self, format: str, **details: Any) -> Cohort:
        self.settle_measures()
        pa.default_memory_pool().release_unused()
        rows = self._table("codes")
        codes = rows.groupby(["visit", "code"], observed=True).time.min().reset_index()
        self.count("codes", "repeat of a code within its visit", np.arange(len(rows)) >= len(codes))
        self._check_codes(codes)
        labs = self._table("labs")
        notes = self._table("notes").sort_values(["visit", "time", "text"], ignore_index=True)
        if self.reading.zones == {"local", "offset"} and not self.reading.options.timezone:
            warn("Some times have a UTC offset and some have none, and those are read as UTC. Set data.timezone.")
        used = {*codes.code.cat.categories, *(f"lab/{item}" for item in labs.item.cat.categories)}
        none, nothing = np.zeros(0, np.int32), text.concatenate([])
        return Cohort(
            visits=self.visits,
            codes=codes,
            labs=labs,
            notes=notes,
            spans=pd.DataFrame({"note": none, "start": none, "stop": none, "concept": nothing}),
            links=pd.DataFrame({"concept": [], "code": []}, dtype="string"),
            sources=rows.drop(columns="time").dropna().drop_duplicates(ignore_index=True),
            dated=self.dated,
            format=format,
            names={key: name for key, name in sorted(self.names.items()) if key in used},
            rows=dict(self.reading.rows),
            dropped=dict(sorted(self.reading.dropped.items())),
            **details,
        )

    def _check_codes(self, codes: pd.DataFrame) -> None:
        if codes.empty:
            why = "; ".join(f"{reason} ({count:,})" for reason, count in self.reading.dropped.items())
            raise InputError(f"The cohort is empty: no visit has a code.{f' Rows left out: {why}.' if why else ''}")
        counts, limit = np.bincount(codes.visit), self.reading.options.max_codes_per_visit
        if counts.max() > limit:
            raise InputError(
                f"Visit {self.visits.visit_id.iloc[int(counts.argmax())]!r} has {counts.max():,} distinct codes, "
                f"above data.max_codes_per_visit ({limit:,}). Check the visit ids, or raise the limit."
            )
