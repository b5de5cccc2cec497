"""A patient's nearest patients, and a code's nearest codes."""

import numpy as np
import pandas as pd

from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import split_keys
from mpvaa_jax.records.codes.maps import in_code_list, read_code_list


def _nearest(vectors: pd.DataFrame, row: int, top: int) -> pd.DataFrame:
    values = vectors.to_numpy(float)
    values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
    cosine = values @ values[row]
    order = np.argsort(-cosine, kind="stable")
    order = order[order != row][:top]
    return pd.DataFrame({"similarity": cosine[order]}, vectors.index[order])


def similar(
    model: Model,
    cohort: Cohort | None = None,
    patient: str | None = None,
    *,
    code: str | None = None,
    top: int = 10,
) -> pd.DataFrame:
    """The nearest by cosine similarity: patients, with the codes that they share (rarest first), or codes."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    if code is not None and patient is None:
        return _nearest(model.embed_codes(), _find_code(model, code), top)
    if cohort is None or patient is None or code is not None:
        raise InputError("Give a cohort and a patient, or else a code.")
    patient, vectors = str(patient), model.embed(cohort)
    if patient not in vectors.index:
        raise InputError(f"The cohort has no patient {patient!r} with a code.")
    found = _nearest(vectors, vectors.index.get_loc(patient), top)
    codes = cohort.codes.code
    owner = cohort.visit_patient[cohort.codes.visit.to_numpy()]
    rarest_first = codes[owner == cohort.patient_ids.get_loc(patient)].drop_duplicates().astype(str)
    rarest_first = rarest_first.iloc[np.argsort(codes.value_counts()[rarest_first].to_numpy(), kind="stable")]
    shared = [
        rarest_first[rarest_first.isin(codes[owner == cohort.patient_ids.get_loc(other)])] for other in found.index
    ]
    return found.assign(shared=[[f"{key} {cohort.names.get(key, '')}".strip() for key in keys] for keys in shared])


def _find_code(model: Model, code: str) -> int:
    """Its row in `embed_codes`."""
    keys = model.vocabulary.codes[1:]
    if code in keys:
        return keys.index(code)
    parts = split_keys(keys)
    rows = np.flatnonzero(parts.code == code)
    if not len(rows) and " " not in code and code.strip(","):
        rows = np.flatnonzero(in_code_list(keys, read_code_list(code).assign(kind=None)))
    if len(rows) > 1:
        raise InputError(f"{code!r} may be {' or '.join(keys[row] for row in rows[:5])}. Give the whole key.")
    if not len(rows):
        raise unknown("code", code, keys if "/" in code else parts.code)
    return int(rows[0])
