"""The one rule for when an event is known. A reader says only what a row is, and docs/data.md has the rule as a table.

`placing.py` and `known_times.py` find the discharge that the rule needs, with hindsight and without.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.config import DataConfig
from mpvaa_jax.readers.tables.chunks import When
from mpvaa_jax.readers.tables.dates import LAST_MOMENT_OF_DAY
from mpvaa_jax.records import categories

BILLING_SYSTEMS = (
    r"(?:ICD.*|CIM10.*|KCD\d|CPT[- ]?4?|HCPCS.*|CDT|.*DRG.*|HCFA|APR|MDC|APC|REVENUE[- _]?CODES?|UB04.*|"
    r"OPCS[- ]?4?|OPS|CCAM|ACHI|CCI|EDI|CCSR?)"
)
"""The systems in which coders classify care afterwards: those among OMOP's vocabularies, and their usual names."""


@dataclass(frozen=True)
class SourceRows:
    """What a reader says of some rows of a table. Any row may lack any of its ids and times."""

    table: str
    """The table's name, for messages and for `data.trusted_times`."""
    visit_id: pd.Categorical
    """Each row's visit, [rows]."""
    patient_id: pd.Categorical
    """Each row's patient, [rows]."""
    when: When
    """When it happened, by the row's own account."""
    entered: When | None = None
    """When it was entered in the record, if the table says so."""
    is_billing: bool | Bool[np.ndarray, " rows"] = False
    """Which rows come from a claim or a bill. Their codes need not show it."""
    is_summary: bool | Bool[np.ndarray, " rows"] = False
    """Which rows are, or come from, the record of a discharge."""
    is_static: bool | Bool[np.ndarray, " rows"] = False
    """Which rows describe their patient from the first. They have neither a time nor a visit."""

    def take(self, rows: Int[np.ndarray, " taken"]) -> "SourceRows":
        """Selects or repeats rows."""
        return dataclasses.replace(
            self,
            visit_id=self.visit_id[rows],
            patient_id=self.patient_id[rows],
            when=self.when.take(rows),
            entered=None if self.entered is None else self.entered.take(rows),
            is_billing=np.broadcast_to(self.is_billing, len(self.visit_id))[rows],
            is_summary=np.broadcast_to(self.is_summary, len(self.visit_id))[rows],
            is_static=np.broadcast_to(self.is_static, len(self.visit_id))[rows],
        )


class Timing(NamedTuple):
    """What the rule makes of some rows, before their visits are looked up."""

    time: Float[np.ndarray, " rows"]
    is_day: Bool[np.ndarray, " rows"]
    waits: Bool[np.ndarray, " rows"]
    """Which rows are not known before discharge."""
    entered: Float[np.ndarray, " rows"] | None

    def known(self, discharge: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        """Says when the rows became known.

        `discharge` is that of each row's visit, [rows]. It is NaN without a visit, and infinite while one is open.
        Returns the times, or NaN where nothing tells, [rows].
        """
        time = self.time
        if self.is_day.any():
            end_of_day = time + LAST_MOMENT_OF_DAY
            leaves_that_day = (time <= discharge) & (discharge < end_of_day)
            time = np.select([self.is_day & leaves_that_day, self.is_day], [discharge, end_of_day], time)
        time = np.where(self.waits, np.fmax(time, discharge), time)
        return time if self.entered is None else np.fmax(time, self.entered)


def is_billing_code(keys: pd.Categorical) -> Bool[np.ndarray, " rows"]:
    """Says which codes are assigned after the care that they describe: every diagnosis, and all of a billing system.

    Examples:
        >>> is_billing_code(pd.Categorical(["diagnosis//x", "procedure/CPT4/99213", "procedure/SNOMED/1"]))
        array([ True,  True, False])
    """
    return categories.matches(keys, rf"^(?:diagnosis/|[^/]*/{BILLING_SYSTEMS}/)")


def timing_of(events: SourceRows, options: DataConfig) -> Timing:
    """Decides what each row waits for."""
    time, is_day, may_be_exact = events.when
    waits = np.isnan(time)
    if events.table in options.trusted_times:
        return Timing(time, is_day, waits, None)
    waits = waits | events.is_billing | events.is_summary
    if events.entered is None:
        return Timing(time, is_day, waits, None)
    # A row is known once it is stored, whatever its 00:00 means.
    is_settled = may_be_exact & (events.entered.time >= time)
    return Timing(time, is_day & ~is_settled, waits, events.entered.latest)
