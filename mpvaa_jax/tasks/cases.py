"""The one path from a table of labels to cases, and their split. `eval`, `fit` and a predictor's scoring all take it.

A row is a case if it has a label, the records have its patient or visit, and it is not after the patient's death.
Its history may be empty.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.readers.queries import patients_of_queries
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.splits import split_patients
from mpvaa_jax.tasks.label_table import LabelTable
from mpvaa_jax.views.cuts import hindsight_cuts, is_after_death

BEFORE_DEATH = "that are not after the patient's death"


@dataclass(frozen=True, eq=False)
class Cases:
    """Some labelled moments in known patients' records.

    Attributes:
        moments: Where each history ends, as `QueryTable.read` gives it.
        truth: The labels, as `LabelTable.truth` lays them out, [cases, columns].
        patient_ids: Whose each case is.
        flow: How many rows were left after each rule.
    """

    queries: pd.DataFrame
    truth: Float[np.ndarray, "cases columns"]
    patient_ids: pd.Index
    flow: dict[str, int]

    def __len__(self) -> int:
        return len(self.queries)

    def keep(self, rule: str, passes: Bool[np.ndarray, " cases"]) -> "Cases":
        """Drops the cases that fail a rule, and notes how many are left."""
        flow = self.flow | {rule: int(passes.sum())}
        return Cases(self.queries[passes], self.truth[passes], self.patient_ids[passes], flow)


def find_cases(table: LabelTable, cohort: Cohort, flow: dict[str, int] | None = None) -> Cases:
    """Picks the rows of a table that are cases. `flow` counts how they came about, if they were not read."""
    queries = table.queries[table.has_label]
    patient = patients_of_queries(queries, cohort)
    is_known = patient >= 0
    flow = flow or {"rows read": len(table.queries), "with a label": len(queries)}
    flow = flow | {"of a known patient or visit": int(is_known.sum())}
    cases = Cases(
        queries[is_known], table.truth[table.has_label][is_known], cohort.patient_ids[patient[is_known]], flow
    )

    is_living = np.ones(len(cases), bool)
    for patients, shard in cohort.shards("Finding cases"):
        rows = np.isin(patient[is_known], patients)
        is_living[rows] = ~is_after_death(shard, hindsight_cuts(shard, cases.queries[rows]))
    return cases if is_living.all() else cases.keep(BEFORE_DEATH, is_living)


def _in_words(flow: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {rule}" for rule, count in flow.items())


def warn_of_lost_rows(flow: dict[str, int], name: str) -> None:
    """Warns if some rows of a table of labels are no cases, and says why."""
    rows, *_, cases = flow.values()
    if cases < rows:
        warn(
            f"Only {cases:,} of the {rows:,} rows of {name} are cases, and the others are neither fitted nor scored: "
            f"there are {_in_words(flow)}. `mpvaa predict` gives every row."
        )


def require_cases(table: LabelTable, cohort: Cohort, name: str) -> Cases:
    """Finds a table's cases and warns of its other rows, or raises InputError if it has no case."""
    cases = find_cases(table, cohort)
    if not len(cases):
        raise InputError(
            f"None of the {len(table.queries):,} rows of {name} is a case: there are {_in_words(cases.flow)}. "
            "Check the labels and the ids."
        )
    warn_of_lost_rows(cases.flow, name)
    return cases


def trained_on(model: Model) -> set[str]:
    """Lists the patients that a model is known to have learned from, or to have been chosen on."""
    run = RunFolder(model.path) if model.path else None
    parts = run.parts if run and run.source else {}
    return {patient for patient, part in parts.items() if part != "test"}


def split_as_trained(model: Model, cohort: Cohort, config: Config) -> pd.Series:
    """Gives each patient's part. The stored split comes first, so whoever the model trained on is never tested."""
    run = RunFolder.open(model.path) if model.path else None
    if run and run.source:
        stored_parts = run.parts
    else:
        where = run.path if run else "A model without a run folder"
        warn(f"{where} does not say who the model trained on. If they are in this cohort, the results are too good.")
        stored_parts = {}
    return split_patients(cohort, dataclasses.replace(config.split, file=""), stored_parts)
