"""A patient's nearest patients, and a code's nearest codes."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from mpvaa_jax.analysis.histories import at_for, is_time, is_whole
from mpvaa_jax.batching.cuts import patients_of
from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.embedding.tables import vector_table
from mpvaa_jax.errors import InputError, unknown, warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.codes.keys import split_keys
from mpvaa_jax.records.codes.maps import in_code_list, read_code_list
from mpvaa_jax.records.schema import CODE_PREFIXES

_SHORTEST_LENGTH = 1e-12
"""Stands in for the length of a zero vector, to divide by."""
_MOST_CANDIDATES = 5
"""How many keys the error for an ambiguous code names."""


def similar(
    model: Model,
    cohort: Cohort | None = None,
    patient: str | None = None,
    *,
    code: str | None = None,
    top: int = 10,
    at: Any = "patients",
) -> pd.DataFrame:
    """Finds the patients that are most like a patient, or the codes that are most like a code.

    Give a cohort and a patient, or else a code. Likeness is the cosine similarity of the vectors that `Model.embed`
    or `Model.embed_codes` gives. A search for a patient embeds the whole cohort, at every call.

    Args:
        model: A trained model.
        cohort: The patients to search among, who must include `patient`. A search for a code does not use it.
        patient: The id of the patient whose neighbours are wanted.
        code: The code whose neighbours are wanted. It is a whole key, such as "diagnosis/ICD9/4280", or a bare code
            that fits only one key, such as "428.0" or "ICD9:428.0".
        top: The most neighbours to list.
        at: Where the histories end. A time cuts every patient's there, and passes over those of whom nothing is known
            yet. With "visits", or a table as for `Model.embed`, the patient's last row is compared with the others'
            rows, and the neighbours are indexed as their vectors are.

    Returns:
        The neighbours, the nearest first and without the patient or the code itself. The column `similarity` runs
        from -1 to 1. Patients are indexed by `patient_id`, and their column `shared` lists the codes that they have in
        common with the patient, each as its key and its name, the rarest in the cohort first. The list is empty
        if they share no code, however alike their labs are. Codes are indexed by `kind`, `system`, `code` and `name`.

    Raises:
        InputError: The arguments ask for both searches or for neither, `top` is below 1, the cohort has no such
            patient (under `paper` and `sketch`, none with a code), or the code fits none of the model's keys or
            several.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> cohort = mpvaa.read("data/records")
        >>> patients = mpvaa.similar(model, cohort, "pt0003x", top=5)
        >>> len(patients), list(patients.columns)
        (5, ['similarity', 'shared'])
        >>> codes = mpvaa.similar(model, code="428.0", top=3)
        >>> list(codes.reset_index().columns)
        ['kind', 'system', 'code', 'name', 'similarity']
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    if code is not None and patient is None:
        if not is_whole(at):
            raise InputError("A code's vector has no time, so a search for a code takes no `at`.")
        row = _find_code(model, code)
        vectors = model.embed_codes()
        rows, similarity = _nearest(vectors, row, top)
        return pd.DataFrame({"similarity": similarity}, vectors.index[rows])
    if cohort is None or patient is None or code is not None:
        raise InputError("Give a cohort and a patient, or else a code.")
    return _similar_patients(model, cohort, str(patient), top, at)


def _nearest(vectors: pd.DataFrame, row: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Finds the `top` other rows with the highest cosine similarity to this one, and gives that too."""
    directions = vectors.to_numpy(float)
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    if not directions[row].any():
        warn(f"The vector of {vectors.index[row]!r} is zero, so every similarity is 0 and their order means nothing.")
    directions = directions / np.maximum(lengths, _SHORTEST_LENGTH)
    similarity = directions @ directions[row]
    nearest_first = np.argsort(-similarity, kind="stable")
    neighbours = nearest_first[nearest_first != row][:top]
    return neighbours, similarity[neighbours]


def _similar_patients(model: Model, cohort: Cohort, patient: str, top: int, at: Any) -> pd.DataFrame:
    batches = model.batches(cohort, at_for(cohort.patient_ids, at))
    vectors = vector_table(model.vectors(batches), batches.ids)
    is_own = batches.ids.get_level_values("patient_id") == patient
    if not is_own.any():
        which = " with a code" if model.recipe.needs_codes else ""
        raise InputError(f"The cohort has no patient {patient!r}{which}{'' if is_whole(at) else ' at that time'}.")
    own = np.flatnonzero(is_own)[np.lexsort((batches.cuts.visit[is_own], batches.cuts.time[is_own]))[-1]]
    is_candidate = ~is_own if is_whole(at) else ~is_own & vectors.to_numpy().any(axis=1)
    rows = np.append(own, np.flatnonzero(is_candidate))
    if is_time(at):
        vectors = vectors.droplevel("time")
    places, similarity = _nearest(vectors.iloc[rows], 0, top)
    shared = _shared_codes(model, batches, np.append(own, rows[places]))
    return pd.DataFrame({"similarity": similarity, "shared": shared}, vectors.index[rows[places]])


def _every_code(model: Model, cohort: Cohort) -> pd.DataFrame:
    """Lists the key, patient, visit and time of each code in a visit, and of any others that the model reads."""
    if model.recipe.needs_codes:
        return cohort.codes.assign(patient=cohort.visit_patient[cohort.codes.visit.to_numpy()], key=cohort.codes.code)
    codes = cohort.events[starts_with(cohort.events.code, CODE_PREFIXES)]
    return codes.assign(patient=codes.patient_id.cat.codes, visit=codes.visit_id.cat.codes, key=codes.code)


def _shared_codes(model: Model, batches: Batches, rows: Int[np.ndarray, " rows"]) -> list[list[str]]:
    """Lists, for each history but the first, the keys and names of the first's codes that it has too, rarest first."""
    cohort = batches.timeline.cohort
    codes = _every_code(model, cohort)
    cuts = batches.cuts[rows]

    def codes_of(patient: int, visit: int, time: float) -> pd.Series:
        is_known = (codes.time < time) | ((codes.time == time) & (codes.visit <= visit))
        return codes.key[(codes.patient == patient) & is_known]

    own, *others = map(codes_of, patients_of(cohort, cuts), cuts.visit, cuts.time)
    own = own.drop_duplicates().astype(str)
    cohort_counts = codes.key[codes.time <= batches.cuts.time.max()].value_counts()[own].to_numpy()
    rarest_first = own.iloc[np.argsort(cohort_counts, kind="stable")]
    shared = [rarest_first[rarest_first.isin(keys)] for keys in others]
    return [[f"{key} {cohort.names.get(key, '')}".strip() for key in keys] for keys in shared]


def _find_code(model: Model, code: str) -> int:
    """Finds a code's row in `embed_codes`: by its whole key, by its bare code, or as a code list would spell it."""
    keys = model.vocabulary.codes[1:]  # The unknown code, which comes first, has no row.
    if not keys:
        raise InputError("This model knows no code, so it cannot find similar ones.")
    if code in keys:
        return keys.index(code)
    bare_codes = split_keys(keys).code
    rows = np.flatnonzero(bare_codes == code)
    reads_as_code_list = " " not in code and code.strip(",") != ""
    if not len(rows) and reads_as_code_list:
        of_any_kind = read_code_list(code).assign(kind=None)
        rows = np.flatnonzero(in_code_list(keys, of_any_kind))

    if len(rows) > 1:
        candidates = " or ".join(keys[row] for row in rows[:_MOST_CANDIDATES])
        raise InputError(f"{code!r} may be {candidates}. Give the whole key.")
    if not len(rows):
        raise unknown("code", code, keys if "/" in code else bare_codes)
    return int(rows[0])
