"""Reads a table of moments in patients' histories: the times to embed at, or labels."""

import numpy as np
import pandas as pd
from jaxtyping import Int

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
    moments = read_moment_table(source, cohort, labelled=labelled)
    warn_of_instants(count_instant_visits(moments, cohort), len(moments), "labels" if labelled else "times")
    return moments


def read_moment_table(source: TableLike, cohort: Cohort, *, labelled: bool) -> pd.DataFrame:
    """Does what `read_moments` does, without looking at the cohort's tables.

    Args:
        source: A DataFrame, or the path of a table.
        cohort: The records that the moments are in.
        labelled: Whether each moment has a label of 0 or 1.

    Returns:
        The moments.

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
    return table.frame(convert, required, [patient_column])


def patients_of_moments(moments: pd.DataFrame, cohort: Cohort) -> Int[np.ndarray, " moments"]:
    """Says whose some moments are, without loading all of a store.

    Args:
        moments: What `read_moment_table` gave.
        cohort: The records.

    Returns:
        Each one's place in `cohort.patient_ids`, or -1 if the cohort lacks the id, [moments].
    """
    if "visit_id" not in moments:
        return cohort.patient_ids.get_indexer(moments.patient_id)
    asked, visit_ids = pd.factorize(moments.visit_id)
    patient = np.full(len(visit_ids), -1)
    for patients, shard in cohort.shards("Finding visits"):
        place = visit_ids.get_indexer(shard.visits.visit_id)
        patient[place[place >= 0]] = patients[shard.visit_patient[place >= 0]]
    return patient[asked]


def count_instant_visits(moments: pd.DataFrame, cohort: Cohort) -> int:
    """Counts the times that fall on a coded visit which ends as it starts.

    Args:
        moments: What `read_moment_table` gave.
        cohort: The records.

    Returns:
        How many do. Moments that are given as visits never do.
    """
    start = cohort.visits["start"].to_numpy()
    is_instant = (start == cohort.visits["end"].to_numpy()) & cohort.coded & ~cohort.open
    if "time" not in moments or not is_instant.any():
        return 0
    asked = time_keys(cohort.patient_ids.get_indexer(moments.patient_id), moments.time.to_numpy(float))
    return int(np.isin(asked, time_keys(cohort.visit_patient[is_instant], start[is_instant])).sum())


def warn_of_instants(count: int, total: int, name: str) -> None:
    """Warns that such a visit is wholly known at its start, which is rarely what a label at that time means.

    Args:
        count: What `count_instant_visits` gave. At 0 there is no warning.
        total: How many moments there are.
        name: What the message calls them.
    """
    if count:
        warn(
            f"{count:,} of {total:,} {name} are at the very start of a visit that has no later end, so their "
            "vectors hold that visit's codes. To predict the visit, ask a second earlier, or give it its end."
        )
