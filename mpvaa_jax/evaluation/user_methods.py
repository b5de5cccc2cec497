"""A user's own vectors behind the baselines' protocol."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.study import Embedder, Method, Study
from mpvaa_jax.views.cuts import Cuts, patients_of


def of_user(name: str, given: Any) -> Method:
    """Wraps an entry of `mpvaa.evaluate`'s `methods`, which must give exactly one finite vector for every case."""

    def method(study: Study) -> Embedder:
        cohort = study.cohort
        if hasattr(given, "fit") and hasattr(given, "embed"):
            given.fit(cohort.select(cohort.patient_ids[study.training]))
        return functools.partial(_embed, name, given, cohort)

    return method


def _embed(name: str, given: Any, cohort: Cohort, cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
    at, wanted = _as_request(cohort, cuts)
    if isinstance(given, pd.DataFrame):
        return _pick_rows(name, given, wanted)
    embed = getattr(given, "embed", given)
    return _pick_rows(name, embed(cohort, at), wanted)


def _as_request(cohort: Cohort, cuts: Cuts) -> tuple[str | pd.DataFrame, pd.MultiIndex]:
    """Gives the `at` that asks for these cuts, and the index that each will have in the answer."""
    patient_ids = cohort.patient_ids[patients_of(cohort, cuts)].astype(str)
    visits = cohort.visits.reindex(cuts.visit)
    if (visits.end.to_numpy() == cuts.time).all():
        return "visits", pd.MultiIndex.from_arrays([patient_ids, visits.visit_id.astype(str)])
    time = dates.timestamps(cuts.time) if cohort.dated else cuts.time
    queries = patient_ids.to_frame(index=False).assign(time=time)
    return queries.drop_duplicates(), pd.MultiIndex.from_frame(queries)


def _indexed_by(name: str, table: Any, keys: list[str]) -> pd.DataFrame:
    """Indexes a user's table by the keys, which it may have as columns or in its index."""
    if isinstance(table, pd.DataFrame) and set(keys) <= set(table.index.names):
        table = table.reset_index()
    if not isinstance(table, pd.DataFrame) or not set(keys) <= set(table.columns):
        raise InputError(f"The vectors of {name!r} must be a DataFrame indexed by {' and '.join(keys)}.")
    id_types = {key: str for key in keys if key != "time"}
    table = table.astype(id_types).set_index(keys)
    if not table.index.is_unique:
        _, visit_or_time = keys
        raise InputError(f"The vectors of {name!r} repeat a {visit_or_time}.")
    return table


def _pick_rows(name: str, table: Any, wanted: pd.MultiIndex) -> Float[np.ndarray, "cuts width"]:
    """Takes the wanted vectors from a user's table, in the wanted order."""
    table = _indexed_by(name, table, list(wanted.names))
    rows = table.index.get_indexer(wanted)
    is_missing = rows < 0
    if is_missing.any():
        example = wanted[is_missing][0]
        raise InputError(f"The vectors of {name!r} lack {is_missing.sum():,} of the cases, such as {example}.")
    vectors = table.to_numpy(np.float32)[rows]
    if not np.isfinite(vectors).all():
        raise InputError(f"The vectors of {name!r} are not all finite.")
    return vectors
