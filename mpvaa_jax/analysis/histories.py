"""What `at=` means for the analyses, which take a single time as well as what `Model.embed` does."""

import datetime
import numbers
import os
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.queries import QueryTable, patients_of_queries
from mpvaa_jax.records import Cohort


def is_whole(at: Any) -> bool:
    """Says whether `at` asks for each patient's whole history."""
    return at is None or (isinstance(at, str) and at == "patients")


def is_time(at: Any) -> bool:
    """Tells a single time from a word or a table."""
    if isinstance(at, str):
        return at[:1].isdigit() and not os.path.exists(at)
    return isinstance(at, datetime.date | np.datetime64 | numbers.Real)


def at_for(patient_ids: Any, at: Any) -> Any:
    """Turns a single time into a table that gives it to some patients."""
    if is_time(at):
        return pd.DataFrame({"patient_id": list(patient_ids), "time": at})
    return "patients" if at is None else at


def one_history(model: Model, cohort: Cohort, patient: str, at: Any) -> Batches:
    """Packs one history of one patient."""
    alone = cohort.select([patient])
    if is_whole(at):
        return model.batches(alone)
    if isinstance(at, str) and at.isalpha():
        raise InputError(f"`at` must be patients, a time, or a table with one row for the patient, not {at!r}.")
    queries = QueryTable(at_for([patient], at), alone, "times").read()
    queries = queries[patients_of_queries(queries, alone) >= 0]
    if len(queries) != 1:
        raise InputError(f"`at` must have one row for patient {patient}, and has {len(queries):,}.")
    found = [request for request in model.requests(alone, queries).with_history() if len(request.cuts)]
    if not found:
        raise InputError(f"The model can read nothing of patient {patient} by that time.")
    return model.batches_at(found[0].encoded, found[0].cuts)
