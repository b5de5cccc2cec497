"""Numbers the patients, visits and notes of several shards as one reading of them all would, and joins the shards."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.arrays import offsets
from mpvaa_jax.records.base import Records
from mpvaa_jax.records.cohort import Cohort
from mpvaa_jax.records.tables import text

_ORDERED_BY = {"codes": "visit", "notes": "visit", "spans": "note", "other_notes": "patient", "other_spans": "note"}
_IN_ANY_ORDER = ("labs", "sources", "events")


def _owners(cohort: Cohort) -> dict[str, Int[np.ndarray, " _rows"]]:
    """Gives the patient of each row, in the tables whose rows others point at. Each is sorted by patient."""
    return {
        "visits": cohort.visit_patient,
        "notes": cohort.visit_patient[cohort.notes.visit.to_numpy()],
        "other_notes": cohort.other_notes.patient.to_numpy(),
    }


def patient_sizes(cohort: Cohort) -> pd.DataFrame:
    """Counts each patient's rows.

    Returns patient_id, and how many visits, notes and other_notes each has. `events` counts all of the rest.
    """
    sizes = {name: np.bincount(owner, minlength=len(cohort)) for name, owner in _owners(cohort).items()}
    events = np.bincount(cohort.events.patient, minlength=len(cohort))
    for table in (cohort.codes, cohort.labs):
        events += np.bincount(cohort.visit_patient[table.visit.to_numpy()], minlength=len(cohort))
    return pd.DataFrame({"patient_id": cohort.patient_ids, **sizes, "events": events})


def in_cohort_order(sizes: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Puts the patients of several shards in the order of `Cohort.patient_ids`.

    Returns one such table, with the column `shard`. Patients with a visit come first, and both kinds are sorted by id.
    """
    patients = pd.concat([table.assign(shard=number) for number, table in enumerate(sizes)])
    patients = patients.assign(has_no_visit=patients.visits == 0)
    return patients.sort_values(["has_no_visit", "patient_id"], ignore_index=True).drop(columns="has_no_visit")


def renumbered(shard: Cohort, number: int, patients: pd.DataFrame) -> Records:
    """Points a shard's rows at the places that their patients, visits and notes have among all shards.

    Returns the same rows in the same order. `visits` and `stays` are indexed by their places.
    """
    patient = np.flatnonzero(patients.shard == number)
    places = {"patients": patient}
    for name, owner in _owners(shard).items():
        among_own = np.arange(len(owner)) - np.searchsorted(owner, owner)
        places[name] = offsets(patients[name].to_numpy())[patient[owner]] + among_own

    def moved(table: pd.DataFrame, **targets: str) -> pd.DataFrame:
        # Place -1 stands for none, and stays.
        columns = {
            column: np.append(places[target], -1)[table[column].to_numpy()] for column, target in targets.items()
        }
        return table.assign(**columns).astype(table.dtypes[list(columns)].to_dict())

    return dataclasses.replace(
        shard,
        visits=shard.visits.set_axis(places["visits"]),
        stays=shard.known_visits.set_axis(places["visits"]),
        codes=moved(shard.codes, visit="visits"),
        labs=moved(shard.labs, visit="visits"),
        notes=moved(shard.notes, visit="visits"),
        sources=moved(shard.sources, visit="visits"),
        spans=moved(shard.spans, note="notes"),
        events=moved(shard.events, patient="patients", visit="visits"),
        other_notes=moved(shard.other_notes, patient="patients", visit="visits"),
        other_spans=moved(shard.other_spans, note="other_notes"),
        revisions={name: moved(table, visit="visits") for name, table in shard.revisions.items()},
    )


def _end_to_end(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    columns = {}
    for name, dtype in tables[0].dtypes.items():
        pieces = [table[name] for table in tables]
        if dtype == "category":
            columns[name] = text.concatenate([piece.array for piece in pieces])
        else:
            columns[name] = pd.concat(pieces, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def _joined_revisions(shards: Sequence[Records], name: str, new_row: Int[np.ndarray, " rows"]) -> pd.DataFrame:
    """`new_row` says where each row of the shards' tables of this name goes, once they are end to end."""
    first_rows = offsets(np.array([len(getattr(shard, name)) for shard in shards]))
    tables = []
    for shard, first_row in zip(shards, first_rows, strict=False):
        if name in shard.revisions:
            revisions = shard.revisions[name]
            tables.append(revisions.assign(row=new_row[first_row + revisions.row.to_numpy()]))
    return pd.concat(tables, ignore_index=True)


def join(cohorts: Sequence[Cohort]) -> Records:
    """Joins the records of different patients.

    `cohorts` is at least one cohort. No patient is in two. Returns the records of them all. Their names and their
    counts of rows are the first one's.
    """
    patients = in_cohort_order(map(patient_sizes, cohorts))
    shards = [renumbered(cohort, number, patients) for number, cohort in enumerate(cohorts)]
    tables = {}
    for name in ("visits", "stays"):
        tables[name] = pd.concat([getattr(shard, name) for shard in shards]).sort_index(ignore_index=True)
    new_rows = {}
    for name in (*_ORDERED_BY, *_IN_ANY_ORDER):
        table = _end_to_end([getattr(shard, name) for shard in shards])
        if name in _ORDERED_BY:
            table = table.sort_values(_ORDERED_BY[name], kind="stable")
        new_rows[name] = np.argsort(table.index, kind="stable")
        tables[name] = table.reset_index(drop=True)
    links = pd.concat([shard.links for shard in shards]).drop_duplicates()
    revised = {name for shard in shards for name in shard.revisions}
    return dataclasses.replace(
        shards[0],
        **tables,
        links=links.sort_values(["concept", "code"], ignore_index=True),
        revisions={name: _joined_revisions(shards, name, new_rows[name]) for name in sorted(revised)},
        other_patients=tuple(patients.patient_id[patients.visits == 0]),
        parts={patient: part for shard in shards for patient, part in shard.parts.items()},
        deaths={patient: time for shard in shards for patient, time in shard.deaths.items()},
    )
