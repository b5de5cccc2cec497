"""Reads a table of moments in patients' histories: the times to embed at, or labels."""

import contextlib
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.building.visits import LAST_SECOND_OF_DAY
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.chunks import Chunk
from mpvaa_jax.readers.tables.dates import DAY, is_midnight
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.readers.tables.table import Table, TableLike
from mpvaa_jax.readers.tables.zones import WITH_OFFSET, ZONES, are_mixed
from mpvaa_jax.records import categories
from mpvaa_jax.records.cohort import Cohort

_NAMES_A_MOMENT = (
    r"(?:index|pred(?:ict(?:ion)?)?|anchor|cut_?off|landmark|query|as_?of|ref(?:erence)?|label)_?"
    r"(?:date|time|timestamp|datetime|hours?|days?|offset|at|dt)"
    r"|date|time|timestamp|datetime|hours?|cut_?off|as_?of|t0?|landmark|offset"
)
_OF_AN_END = r"(?:^|_)(?:end|stop)|disch|outtime"
_OF_A_START = r"start|admi|intime|regtime"
_OF_A_LIFE = r"birth|death|^do[bd]$"

# The names that each column may have. The first that a table has is used.
_PATIENT_COLUMNS = ["patient_id", "subject_id"]
_QUERY_COLUMNS = ["time", "prediction_time", "visit_id", "hadm_id"]

Convert = Callable[[Chunk], dict[str, object]]
"""Makes some columns from a chunk of a table."""


class QueryTable:
    """A table whose rows are moments, each given as a patient and a time, or as a visit.

    `cohort` is the records that the moments are in. Ids and dates are read with the same options as theirs.

    Attributes:
        table: The table.
        header: The names of all its columns.
        key_names: What the table calls those of patient_id, time and visit_id that it has.
    """

    def __init__(
        self, source: TableLike, cohort: Cohort, name: str, others: Sequence[str] = (), *, timeless: bool = False
    ) -> None:
        options = Config.from_stored({"data": cohort.origin.get("options", {})}).data
        self._cohort = cohort
        self.table = Table.of(source, name, Reading(options))
        self.header = self.table.columns([*_PATIENT_COLUMNS, *_QUERY_COLUMNS, *others])
        patient_column, moment_column, _ = self.table.pick(_PATIENT_COLUMNS, _QUERY_COLUMNS, [*others, ""])
        if {"time", "prediction_time"} <= set(self.header):
            raise InputError(f"The {name} table has both time and prediction_time. Keep the one to cut histories at.")
        if moment_column.endswith("_id") or moment_column not in self.header:
            known = [*_PATIENT_COLUMNS, *_QUERY_COLUMNS, *others]
            check_no_other_times(self.table, self.header, [column for column in self.header if column not in known])
        if moment_column not in self.header and not timeless:
            raise InputError(f"The {name} table needs a column visit_id, or patient_id with time.")
        self.key_names = {}
        if patient_column in self.header or not moment_column.endswith("_id"):
            self.key_names["patient_id"] = patient_column
        if moment_column in self.header:
            self.key_names["visit_id" if moment_column.endswith("_id") else "time"] = moment_column

    def read(self, columns: Sequence[str] = (), convert: Convert = lambda chunk: {}) -> pd.DataFrame:
        """Reads the rows, without looking at the cohort's tables.

        Returns what `convert` gives, patient_id, and either time or visit_id. With visit_id, patient_id may be missing.
        """
        required = [*self.key_names.values(), *columns]
        rows = self.table.frame(lambda chunk: convert(chunk) | self._keys(chunk), required)
        self._check_zones()
        return rows

    def _check_zones(self) -> None:
        own = self.table.reading.findings.seen.get(ZONES, set())
        of_records = set(self._cohort.zones)
        only_own_have_one = bool(own & WITH_OFFSET and of_records and not of_records & WITH_OFFSET)
        if (only_own_have_one or are_mixed(own | of_records)) and not self.table.reading.options.timezone:
            raise InputError(
                f"Of the times in the records and in the {self.table.name} table, some have a UTC offset and some have "
                "none. Say which zone those without are in, as in data.timezone=America/New_York or data.timezone=UTC."
            )

    def _keys(self, chunk: Chunk) -> dict[str, object]:
        names = self.key_names
        if "visit_id" in names:
            patient = chunk.ids(names.get("patient_id", "patient_id"))
            return {"patient_id": patient, "visit_id": chunk.required_ids(names["visit_id"])}
        keys: dict[str, object] = {"patient_id": chunk.required_ids(names["patient_id"])}
        if "time" in names:
            time = chunk.when(names["time"]).time if self._cohort.dated else chunk.numbers(names["time"])
            if pd.isna(time).any():
                chunk.fail(names["time"], pd.isna(time), "is missing, and every row needs a time.")
            keys["time"] = time
        return keys


def is_word(at: TableLike) -> bool:
    """Tells "patients" and "visits" from a table, and refuses any other word that is unlikely to be a file's name."""
    if not isinstance(at, str) or not at.isalpha():
        return False
    if at not in ("patients", "visits"):
        raise InputError(f"`at` must be patients, visits or a table of times, not {at!r}.")
    return True


def read_queries(at: TableLike, cohort: Cohort) -> pd.DataFrame:
    """Makes the table of queries that `at` stands for: one for each patient, each visit, or each row of a table."""
    if not is_word(at):
        return QueryTable(at, cohort, "times").read()
    if at == "patients":
        return cohort.patient_ids.to_frame(index=False)
    if not cohort.visit_counts.any():
        raise InputError("These records have no visits. Ask at patients, or give a table of patient_id and time.")
    by_shard = [
        shard.visits[["patient_id", "visit_id"]].set_axis(patients[shard.visit_patient])
        for patients, shard in cohort.shards("Listing visits")
    ]
    return pd.concat(by_shard).sort_index(kind="stable").reset_index(drop=True)


def patients_of_queries(queries: pd.DataFrame, cohort: Cohort) -> Int[np.ndarray, " moments"]:
    """Gives each query's place in `cohort.patient_ids`, or -1 for an unknown id, without loading all of a store."""
    if "visit_id" not in queries:
        return cohort.patient_ids.get_indexer(queries.patient_id)
    asked, visit_ids = pd.factorize(queries.visit_id)
    patient = np.full(len(visit_ids), -1)
    for patients, shard in cohort.shards("Finding visits"):
        place = visit_ids.get_indexer(shard.visits.visit_id)
        patient[place[place >= 0]] = patients[shard.visit_patient[place >= 0]]
    return patient[asked]


def check_times(queries: pd.DataFrame, cohort: Cohort) -> int:
    """Checks that the records can say what was known at some times, and counts those on a coded visit of no length."""
    if "time" not in queries:
        return 0
    start = cohort.visits["start"].to_numpy()
    end = cohort.visits["end"].to_numpy()
    patient = cohort.patient_ids.get_indexer(queries.patient_id)
    time = queries.time.to_numpy(float)

    def at_end_of(visits: Bool[np.ndarray, " visits"], times: Float[np.ndarray, " moments"]) -> np.ndarray:
        return np.isin(time_keys(patient, times), time_keys(cohort.visit_patient[visits], end[visits]))

    has_only_dates = is_midnight(start).all() and cohort.origin.get("options", {}).get("midnight") != "exact"
    if has_only_dates and "local" in cohort.zones:
        within_day = (time % DAY > 0) & (time % DAY < LAST_SECOND_OF_DAY)
        in_doubt = within_day & at_end_of(is_midnight(end) & ~cohort.open, time // DAY * DAY)
        if in_doubt.any():
            raise InputError(
                f"{in_doubt.sum():,} times fall within the last day of a visit that has only dates, so nothing says "
                "whether it had ended. Set data.midnight=unknown to end such visits when their day does."
            )
    return int(at_end_of((start == end) & cohort.coded & ~cohort.open, time).sum())


def warn_of_instants(count: int, total: int, name: str) -> None:
    """Warns of the times that `check_times` counted: all of such a visit is known then, which a label rarely means."""
    if count:
        warn(
            f"{count:,} of {total:,} {name} are at the very start of a visit that has no later end, so their "
            "vectors hold that visit's codes. To predict how the visit goes, give it its end."
        )


def check_no_other_times(table: Table, header: Sequence[str], unread: Sequence[str]) -> None:
    """Checks a table whose histories run to the end of a visit or of a record.

    Its columns may describe the visit or the patient, as those of a table of visits do.
    """
    has_end = any(re.search(_OF_AN_END, name) for name in header)
    harmless = "|".join([_OF_AN_END, _OF_A_LIFE, *[_OF_A_START] * has_end])
    names = [name for name in unread if name and not re.search(harmless, name)]
    suspects = [name for name in names if re.fullmatch(_NAMES_A_MOMENT, name)] or _with_dates(table, names)
    if suspects:
        name = suspects[0]
        raise InputError(
            f"The {table.name} table has a column {name}, and none named time. Without one, each history runs to its "
            f"very end. To cut them at {name}, name it time and give patient_id. Otherwise leave it out, or set "
            f"data.columns={table.name}.{name}="
        )


def _with_dates(table: Table, names: list[str]) -> list[str]:
    """Finds the columns whose first rows hold dates. One that cannot be read, such as a column of lists, holds none."""
    with contextlib.suppress(InputError), contextlib.closing(table.chunks([], names)) as chunks:
        for chunk in chunks if names else ():
            values = {name: categories.without_missing(categories.labels(chunk.text(name))).dropna() for name in names}
            return [name for name in names if len(values[name]) and values[name].str.match(dates.ANY_DATE).all()]
    return []
