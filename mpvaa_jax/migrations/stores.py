"""Stores of version 1, whose tables pointed at each other by row number.

Such a shard has `codes`, `labs` and `notes` for what lies in visits, `events` and `other_notes` for the rest, and a
table `revised_<name>` for the rows of the first three that were known at another time without hindsight.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.records import categories
from mpvaa_jax.records.schema import IN_WORDS, LAB, NO_RANGE, end_to_end, in_document_order, spans_of, table_of


def upgraded_info(info: dict[str, Any]) -> dict[str, Any]:
    """Gives the content of mpvaa-store.json today's form. Its fingerprint is then taken when it is needed."""
    sizes = info["sizes"]
    return info | {
        "description": info["facts"],
        "sizes": sizes | {name: sizes[name] + sizes[f"other_{name}"] for name in ("notes", "spans")},
        "fingerprint": None,
    }


def upgraded_index(index: pd.DataFrame) -> pd.DataFrame:
    """Gives the list of a store's patients today's columns."""
    return index.assign(rows=index[["visits", "notes", "other_notes", "events"]].sum(axis=1))


def upgraded_tables(old: Mapping[str, pd.DataFrame], info: Mapping[str, Any]) -> dict[str, pd.DataFrame]:
    """Makes today's tables from those of one shard, and from its shard.json."""
    visits = old["visits"]
    patient_ids = pd.Index([*visits.patient_id.unique(), *info["other_patients"]], dtype="string")
    visit_patient = patient_ids.get_indexer(visits.patient_id)

    def in_visits(name: str, table: pd.DataFrame) -> pd.DataFrame:
        known = table[["visit", "time"]].copy()
        if f"revised_{name}" in old:
            revised = old[f"revised_{name}"]
            known.loc[revised.row, "visit"] = revised.visit.to_numpy(np.int32)
            known.loc[revised.row, "time"] = revised.time.to_numpy()
        patient = visit_patient[table.visit.to_numpy()]
        return table.assign(patient=patient, hindsight_visit=table.visit, hindsight_time=table.time, **known)

    def with_ids(name: str, table: pd.DataFrame) -> pd.DataFrame:
        defaults = {"hindsight_visit": -1, "level": NO_RANGE}
        table = table.assign(**{column: value for column, value in defaults.items() if column not in table})
        ids = {
            "patient_id": categories.categorical(table.patient.to_numpy(), patient_ids),
            "visit_id": categories.categorical(table.visit.to_numpy(), visits.visit_id),
            "hindsight_visit_id": categories.categorical(table.hindsight_visit.to_numpy(), visits.visit_id),
        }
        return table_of(name, table.assign(**ids))

    labs = old["labs"]
    lab_code = categories.combine(
        [labs.item.array, labs.text.array], lambda item, words: LAB + item + (IN_WORDS + words).fillna("")
    )
    # The timeline read each row that has a source value from `events`, so these are for hindsight alone.
    sources = in_visits("sources", old["sources"].merge(old["codes"])).assign(time=np.nan, visit=-1)
    events = [in_visits("codes", old["codes"]), in_visits("labs", labs.assign(code=lab_code)), sources]
    events.append(old["events"].rename(columns={"key": "code"}))

    documents = end_to_end(
        [with_ids("documents", in_visits("notes", old["notes"])), with_ids("documents", old["other_notes"])]
    )
    for column, ids in (("patient_id", patient_ids), ("hindsight_visit_id", visits.visit_id)):
        documents[column] = documents[column].cat.set_categories(ids)
    documents = in_document_order(documents.reset_index(names="old_row"))
    spans = end_to_end([old["spans"], old["other_spans"].assign(note=old["other_spans"].note + len(old["notes"]))])
    spans["note"] = np.argsort(documents.pop("old_row").to_numpy())[spans.note.to_numpy()]

    patients = pd.DataFrame({"patient_id": patient_ids})
    patients = patients.assign(
        death=patients.patient_id.map(info["deaths"]), part=patients.patient_id.map(info["parts"])
    )
    return {
        "patients": table_of("patients", patients),
        "visits": visits,
        "stays": table_of("stays", old["stays"].assign(patient_id=visits.patient_id)),
        "events": end_to_end([with_ids("events", table) for table in events]),
        "documents": documents,
        "spans": spans_of(documents, spans),
        "links": old["links"],
    }
