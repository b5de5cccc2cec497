"""Reads a table of moments in patients' histories: the times to embed at, or labels."""

import pandas as pd

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.table import Reading, Table, TableLike


def read_moments(source: TableLike, cohort: Cohort, *, labelled: bool) -> pd.DataFrame:
    """Columns patient_id, then time or visit_id, and label (NaN where missing) if asked for."""
    options = Config.from_stored({"data": cohort.origin.get("options", {})}).data
    table = Table.of(source, "labels" if labelled else "times", Reading(options))
    names = (
        ["patient_id", "subject_id"],
        ["time", "prediction_time", "visit_id", "hadm_id"],
        ["label", "boolean_value"],
    )
    who, when, label = table.pick(*names)
    if when not in table.columns([name for options in names for name in options]):
        raise InputError(f"The {table.name} table needs a column visit_id, or patient_id with time.")
    by_visit = when.endswith("_id")

    def convert(chunk: Chunk) -> dict[str, object]:
        columns: dict[str, object] = {"label": chunk.flags(label)} if labelled else {}
        if by_visit:
            return columns | {"patient_id": chunk.ids(who), "visit_id": chunk.required_ids(when)}
        time = chunk.times(when) if cohort.dated else chunk.numbers(when)
        if pd.isna(time).any():
            chunk.fail(when, pd.isna(time), "is missing, and every row needs a time.")
        return columns | {"patient_id": chunk.required_ids(who), "time": time}

    return table.frame(convert, [when, *([] if by_visit else [who]), *([label] if labelled else [])], [who])
