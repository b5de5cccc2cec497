"""Reads a table of moments in patients' histories: the times to embed at, or labels."""

import numpy as np
import pandas as pd

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.tables.chunks import Chunk
from mpvaa_jax.records.tables.reading import Reading
from mpvaa_jax.records.tables.table import Table, TableLike

# The names that each column may have. The first that a table has is used.
_PATIENT_COLUMNS = ["patient_id", "subject_id"]
_MOMENT_COLUMNS = ["time", "prediction_time", "visit_id", "hadm_id"]
_LABEL_COLUMNS = ["label", "boolean_value"]


def read_moments(source: TableLike, cohort: Cohort, *, labelled: bool) -> pd.DataFrame:
    """Reads moments, each given as a patient and a time, or as a visit.

    Args:
        source: A DataFrame, or the path of a table.
        cohort: The records that the moments are in. Ids and dates are read with the same options as theirs.
        labelled: Whether each moment has a label of 0 or 1.

    Returns:
        The columns label (if asked for, and NaN where missing), patient_id, and either time or visit_id.
        With visit_id, patient_id may be missing.

    Raises:
        InputError: A column, an id or a time is missing, or a value cannot be read.
    """
    options = Config.from_stored({"data": cohort.origin.get("options", {})}).data
    table = Table.of(source, "labels" if labelled else "times", Reading(options))
    patient_column, moment_column, label_column = table.pick(_PATIENT_COLUMNS, _MOMENT_COLUMNS, _LABEL_COLUMNS)
    if moment_column not in table.columns([*_PATIENT_COLUMNS, *_MOMENT_COLUMNS, *_LABEL_COLUMNS]):
        raise InputError(f"The {table.name} table needs a column visit_id, or patient_id with time.")
    by_visit = moment_column.endswith("_id")

    def convert(chunk: Chunk) -> dict[str, object]:
        columns: dict[str, object] = {}
        if labelled:
            columns["label"] = chunk.flags(label_column)
        if by_visit:
            return columns | {"patient_id": chunk.ids(patient_column), "visit_id": chunk.required_ids(moment_column)}
        time = chunk.times(moment_column) if cohort.dated else chunk.numbers(moment_column)
        if pd.isna(time).any():
            chunk.fail(moment_column, pd.isna(time), "is missing, and every row needs a time.")
        return columns | {"patient_id": chunk.required_ids(patient_column), "time": time}

    required = [moment_column]
    if not by_visit:
        required.append(patient_column)
    if labelled:
        required.append(label_column)
    moments = table.frame(convert, required, [patient_column])
    if not by_visit:
        _warn_of_instant_visits(moments, cohort, table.name)
    return moments


def _warn_of_instant_visits(moments: pd.DataFrame, cohort: Cohort, name: str) -> None:
    """A visit that ends as it starts is wholly known at its start, which is rarely what a label at that time means."""
    start = cohort.visits["start"].to_numpy()
    is_instant = (start == cohort.visits["end"].to_numpy()) & cohort.coded & ~cohort.open
    if not is_instant.any():
        return
    asked = time_keys(cohort.patient_ids.get_indexer(moments.patient_id), moments.time.to_numpy(float))
    count = np.isin(asked, time_keys(cohort.visit_patient[is_instant], start[is_instant])).sum()
    if count:
        warn(
            f"{count:,} of {len(moments):,} {name} are at the very start of a visit that has no later end, so their "
            "vectors hold that visit's codes. To predict the visit, ask a second earlier, or give it its end."
        )
