"""Draws the patients to evaluate on from a store, since the floors and the probes hold their cases in memory."""

from collections.abc import Iterable

import numpy as np

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import Config
from mpvaa_jax.errors import warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.moments import MomentTable, patients_of_moments
from mpvaa_jax.records.store.cohort import StoredCohort
from mpvaa_jax.records.tables.table import TableLike


def in_memory(cohort: Cohort, config: Config, label_tables: Iterable[TableLike]) -> Cohort:
    """Loads a store, or if it is too large, a random sample of its patients, which is gathered a shard at a time.

    The records of a folder are in memory already, and are not sampled. `label_tables` is the user's own labels. Their
    patients are drawn before any others.
    """
    if not isinstance(cohort, StoredCohort):
        return cohort
    rows = cohort.patients[["visits", "notes", "other_notes", "events"]].sum(axis=1).to_numpy()
    if rows.sum() <= config.eval.store_rows:
        return cohort.whole()
    is_labelled = np.zeros(len(cohort), bool)
    for table in label_tables:
        patient = patients_of_moments(MomentTable(table, cohort, "labels").read(), cohort)
        is_labelled[patient[patient >= 0]] = True
    order = np.lexsort((hash_ids(cohort.patient_ids, f"sample {config.split.seed}"), ~is_labelled))
    drawn = order[: max(1, int(np.searchsorted(np.cumsum(rows[order]), config.eval.store_rows, side="right")))]
    labelled = (
        f", and {is_labelled[drawn].sum():,} of the {is_labelled.sum():,} with labels" if is_labelled.any() else ""
    )
    warn(
        f"The evaluation takes a random {len(drawn):,} of the store's {len(cohort):,} patients{labelled}. "
        f"For more, raise eval.store_rows ({config.eval.store_rows:,}); they have {rows.sum():,} rows in all."
    )
    return cohort.select(cohort.patient_ids[drawn])
