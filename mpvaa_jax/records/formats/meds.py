"""MEDS 0.4: one stream of events, whose codes say what each is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.builder import Builder
from mpvaa_jax.records.codes.keys import KINDS, code_keys
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.formats.meds_codes import Meaning, interpreter
from mpvaa_jax.records.placing import Events
from mpvaa_jax.records.splitfile import read_split
from mpvaa_jax.records.tables import dates, text
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Folder, Table

_REQUIRED = ["subject_id", "time", "code"]
_MEASURES = ("weight_kg", "height_cm")
_STATIC = ("birth", "death", "gender")
_BOUNDS = ("admission", "discharge")


@dataclass(frozen=True)
class _Stream:
    table: Table
    visit_column: str

    def chunks(self, *values: str) -> Iterator[tuple[Chunk, dict[str, pd.Categorical]]]:
        """Each chunk, with the fields of its codes' meanings row by row."""
        interpret = interpreter(self.table.reading.options.meds_prefixes)
        for chunk in self.table.chunks(_REQUIRED, [self.visit_column, *values]):
            code = chunk.text("code")
            meanings = pd.DataFrame(
                [interpret(name) for name in code.categories], columns=Meaning._fields, dtype="string"
            )
            yield chunk, {field: text.categorical(code.codes, meanings[field]) for field in Meaning._fields}


def read_folder(folder: Folder) -> Cohort:
    table = folder.require("data")
    stream = _Stream(table, *table.pick(["hadm_id", "visit_id", "visit_occurrence_id"]))
    visits, by_id = _visits(stream)
    folder.reading.rows.clear()
    folder.reading.dropped.clear()
    builder = Builder(folder.reading, "visits", visits)
    for chunk, meaning in stream.chunks("numeric_value", "text_value"):
        _add_events(builder, chunk, meaning, stream.visit_column if by_id else "")
    _add_names(builder, folder.find("metadata/codes"))
    splits = folder.find("metadata/subject_splits")
    return builder.finish("meds", parts=read_split(splits) if splits else {})


def _add_events(builder: Builder, chunk: Chunk, meaning: dict[str, pd.Categorical], visit_column: str) -> None:
    role = meaning["role"]

    def select(mask: np.ndarray) -> tuple[Chunk, Events, pd.Categorical]:
        rows = chunk.where(mask)
        billed = np.asarray(role[mask] == "diagnosis") | meaning["system"][mask].isin(["ICD9", "ICD10"])
        return (
            rows,
            Events(rows.table, rows.ids(visit_column), rows.ids("subject_id"), rows.times("time"), billed),
            meaning["code"][mask],
        )

    for reason in meaning["code"][role == "drop"].unique():
        builder.count(chunk.table, reason, np.asarray((role == "drop") & (meaning["code"] == reason)))
    mask = role.isin(KINDS)
    _, events, code = select(mask)
    builder.add_codes(events, role[mask], meaning["system"][mask], code, name=meaning["name"][mask])

    rows, events, item = select(np.asarray(role == "lab"))
    builder.add_labs(events, item, _values(rows), rows.text("text_value", only=np.isnan(rows.numbers("numeric_value"))))
    for name in _MEASURES:
        rows, events, unit = select(np.asarray(role == name))
        builder.add_measures(events, name, _values(rows) * np.asarray(unit, float))
    rows, events, _ = select(np.asarray(role == "note"))
    builder.add_notes(events, events.visit_id, rows.strings("text_value"))


def _values(rows: Chunk) -> np.ndarray:
    """Some pipelines leave a number in `text_value`."""
    value = rows.numbers("numeric_value").copy()
    words = rows.text("text_value", only=np.isnan(value))
    written = pd.to_numeric(text.labels(words), errors="coerce").to_numpy(float, na_value=np.nan)
    return np.where(
        np.isnan(value), text.per_row(words, np.where(np.isfinite(written), written, np.nan), np.nan), value
    )


def _visits(stream: _Stream) -> tuple[pd.DataFrame, bool]:
    """By visit id if there is one, else by admission and discharge events, else one a day."""
    marks, spans, days = [], [], []
    for chunk, meaning in stream.chunks():
        ids = {"patient_id": chunk.required_ids("subject_id"), "visit_id": chunk.ids(stream.visit_column)}
        rows = pd.DataFrame(ids | {"time": chunk.times("time"), "role": meaning["role"], "code": meaning["code"]})
        marks.append(rows[rows.role.isin(_STATIC + _BOUNDS)].astype(dict.fromkeys([*ids, "role", "code"], "string")))
        span = rows.groupby(list(ids), observed=True).time.agg(start="min", end="max").reset_index()
        spans.append(span.astype(dict.fromkeys(ids, "string")))
        day = rows[rows.role.isin([*KINDS, "lab", "note"])].assign(day=lambda r: r.time // dates.DAY)
        days.append(day[["patient_id", "day"]].dropna().drop_duplicates().astype({"patient_id": "string"}))
    marked = pd.concat(marks, ignore_index=True)
    admissions, discharges = (marked[marked.role == role].dropna(subset="time") for role in _BOUNDS)
    visits = pd.concat(spans).groupby(["patient_id", "visit_id"]).agg({"start": "min", "end": "max"}).reset_index()
    by_id = len(visits) > 0
    if by_id:
        opened = visits.visit_id.map(admissions.groupby("visit_id").time.min()).astype(float)
        closed = visits.visit_id.map(discharges.groupby("visit_id").time.max()).astype(float)
        kind = visits.visit_id.map(admissions.groupby("visit_id").code.min())
        visits = visits.assign(start=opened.fillna(visits.start), end=closed.fillna(visits.end), type=kind)
    elif len(admissions):
        visits = _paired(admissions, discharges)
    else:
        found = pd.concat(days).drop_duplicates()
        visits = pd.DataFrame({"patient_id": found.patient_id, "start": found.day * dates.DAY})
        visits["end"] = visits.start + dates.DAY - 1e-3
    if visits.empty:
        raise InputError("The cohort is empty: no MEDS event has a time and a known prefix. Set data.meds_prefixes.")
    if not by_id:
        stamp = np.datetime_as_string(dates.timestamps(visits.start.to_numpy()), "s")
        visits["visit_id"] = visits.patient_id + "@" + pd.Series(stamp, visits.index, dtype="string")

    def static(role: str, column: str) -> pd.Series:
        return visits.patient_id.map(marked[marked.role == role].groupby("patient_id")[column].min())

    age = (visits.start - static("birth", "time").astype(float)) / dates.YEAR
    died = static("death", "time").astype(float) // dates.DAY <= visits.end // dates.DAY
    return visits.assign(age=age, gender=static("gender", "code"), died=died).reset_index(drop=True), by_id


def _paired(admissions: pd.DataFrame, discharges: pd.DataFrame) -> pd.DataFrame:
    """Each admission with the first discharge that follows it."""
    starts = admissions.sort_values(["time", "code"]).drop_duplicates(["patient_id", "time"])
    starts = starts.rename(columns={"time": "start", "code": "type"})[["patient_id", "start", "type"]]
    ends = discharges.sort_values("time").rename(columns={"time": "end"})[["patient_id", "end"]]
    visits = pd.merge_asof(starts, ends, left_on="start", right_on="end", by="patient_id", direction="forward")
    # Where two admissions would share a discharge, the earlier one has none of its own.
    unclosed = visits.duplicated(["patient_id", "end"], keep="last") | visits.end.isna()
    if unclosed.any():
        warn(f"{unclosed.sum():,} admissions have no discharge event, and end when they start.")
    return visits.assign(end=visits.end.mask(unclosed, visits.start))


def _add_names(builder: Builder, table: Table | None) -> None:
    if table is None or "description" not in table.columns(["code", "description"]):
        return
    interpret = interpreter(builder.reading.options.meds_prefixes)
    for chunk in table.chunks(["code", "description"]):
        meanings = pd.DataFrame(
            [interpret(str(code)) for code in chunk.text("code")], columns=Meaning._fields, dtype="string"
        )
        keys = code_keys(meanings.role, meanings.system, meanings.code).mask(
            meanings.role == "lab", "lab/" + meanings.code
        )
        names = (
            pd.Series(chunk.text("description"))
            .astype("string")
            .map(lambda n: re.sub(r"\s*\n.*", "", n, flags=re.S), na_action="ignore")
        )
        builder.add_names(keys, names)
