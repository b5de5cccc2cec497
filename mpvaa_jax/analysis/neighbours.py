"""A patient's nearest patients, and a code's nearest codes."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.analysis.histories import at_for, is_time, is_whole
from mpvaa_jax.embedding import Model
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import InputError, unknown, warn
from mpvaa_jax.readers.codes.keys import split_keys
from mpvaa_jax.readers.codes.maps import in_code_list, read_code_list
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.schema import CODE_PREFIXES
from mpvaa_jax.views.cuts import patients_of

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
    or `Model.embed_codes` gives. A search for a patient embeds the whole cohort at every call, a shard at a
    time.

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
        similarity = _cosines(vectors.to_numpy(), _direction(vectors.to_numpy()[row], vectors.index[row]))
        rows = _nearest(similarity, np.arange(len(vectors)) != row, top)
        return pd.DataFrame({"similarity": similarity[rows]}, vectors.index[rows])
    if cohort is None or patient is None or code is not None:
        raise InputError("Give a cohort and a patient, or else a code.")
    return _similar_patients(model, cohort, str(patient), top, at)


def _direction(vector: Float[np.ndarray, " width"], name: object) -> Float[np.ndarray, " width"]:
    if not vector.any():
        warn(f"The vector of {name!r} is zero, so every similarity is 0 and their order means nothing.")
    return vector / max(float(np.linalg.norm(vector.astype(float))), _SHORTEST_LENGTH)


def _cosines(vectors: Float[np.ndarray, "rows width"], direction: Float[np.ndarray, " width"]) -> np.ndarray:
    vectors = vectors.astype(float)
    return vectors @ direction / np.maximum(np.linalg.norm(vectors, axis=1), _SHORTEST_LENGTH)


def _nearest(similarity: np.ndarray, is_candidate: np.ndarray, top: int) -> np.ndarray:
    nearest_first = np.argsort(-similarity, kind="stable")
    return nearest_first[is_candidate[nearest_first]][:top]


def _similar_patients(model: Model, cohort: Cohort, patient: str, top: int, at: Any) -> pd.DataFrame:
    requests = model.requests_at(cohort, at_for(cohort.patient_ids, at))
    ids = requests.ids.droplevel("time") if is_time(at) else requests.ids
    is_own = requests.ids.get_level_values("patient_id") == patient
    if not is_own.any():
        which = " with a code" if model.recipe.needs_codes else ""
        raise InputError(f"The cohort has no patient {patient!r}{which}{'' if is_whole(at) else ' at that time'}.")
    (own,) = requests.select(is_own)
    own = own.take(np.lexsort((own.cuts.visit, own.cuts.time))[-1:])
    (vector,) = model.vectors(model.batches_at(own.encoded, own.cuts))
    direction = _direction(vector.astype(float), ids[own.places[0]])

    similarity = np.zeros(len(requests))
    is_candidate = ~is_own
    latest = -np.inf
    for request in requests.of_host():
        latest = max(latest, request.cuts.time.max())
        for places, _, vectors in model.pieces_of([request]):
            similarity[places] = _cosines(vectors, direction)
            is_candidate[places] &= is_whole(at) | vectors.any(axis=1)
    rows = _nearest(similarity, is_candidate, top)

    counts = Counter[str]()
    for _, shard in cohort.shards("Counting codes"):
        codes = _every_code(model, shard)
        counts.update(codes.key[codes.time <= latest].value_counts().to_dict())
    (own_codes,) = _codes_by_place(model, own).values()
    rarest_first = sorted(own_codes, key=lambda key: (counts[key], key))
    codes_of: dict[int, set[str]] = {}
    for request in requests.select(np.isin(np.arange(len(requests)), rows)):
        codes_of |= _codes_by_place(model, request)
    shared = [
        [f"{key} {cohort.names.get(key, '')}".strip() for key in rarest_first if key in codes_of[row]] for row in rows
    ]
    return pd.DataFrame({"similarity": similarity[rows], "shared": shared}, ids[rows])


def _every_code(model: Model, cohort: Cohort) -> pd.DataFrame:
    """Lists the key, patient, visit and time of each code that the model reads."""
    if model.recipe.needs_codes:
        return cohort.codes.assign(patient=cohort.visit_patient[cohort.codes.visit.to_numpy()], key=cohort.codes.code)
    codes = cohort.events[starts_with(cohort.events.code, CODE_PREFIXES)]
    return codes.assign(patient=codes.patient_id.cat.codes, visit=codes.visit_id.cat.codes, key=codes.code)


def _codes_by_place(model: Model, request: Request) -> dict[int, set[str]]:
    """Lists the codes of each of some histories."""
    cohort = request.encoded.cohort
    codes = _every_code(model, cohort)

    def codes_of(patient: int, visit: int, time: float) -> set[str]:
        is_known = (codes.time < time) | ((codes.time == time) & (codes.visit <= visit))
        return set(codes.key[(codes.patient == patient) & is_known])

    found = map(codes_of, patients_of(cohort, request.cuts), request.cuts.visit, request.cuts.time)
    return dict(zip(request.places.tolist(), found, strict=True))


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
