"""Gathers a cohort's tables into one `Stream`.

Rows are handled as numbers, and only the distinct keys as text. One patient must take a few milliseconds, so the work
is done in NumPy and not in pandas.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.readers.tables.dates import DAY, YEAR
from mpvaa_jax.readers.units import PLAUSIBLE
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.schema import CODE_PREFIXES, FROM_THE_FIRST
from mpvaa_jax.records.vectors import vectors_by_view
from mpvaa_jax.views import notes
from mpvaa_jax.views.labs import own_result_key
from mpvaa_jax.views.projections import vector_key
from mpvaa_jax.views.stream import VISIT_START, Stream
from mpvaa_jax.views.vocabulary import Vocabulary

_AGE = "patient//age"
_MEASURES = ("weight_kg", "height_cm")
_SAID_ONCE = (*CODE_PREFIXES, *(f"patient//{measure}" for measure in _MEASURES))
"""How the keys start whose exact copies at one time count once."""
_SORTED_AT_ONCE = 1024
_SOURCE_SYSTEMS = {"ICD9", "ICD10", "NDC"}


class _Part(NamedTuple):
    """Some events, in any order. One whose time is NaN or infinite is not known. Not every name need occur."""

    patient: Int[np.ndarray, " events"]
    visit: Int[np.ndarray, " events"]
    time: Float[np.ndarray, " events"]
    key: Int[np.ndarray, " events"]
    """Places in `names`."""
    names: list[str]
    value: Float[np.ndarray, " events"] | None = None


def gather_events(cohort: Cohort, vocabulary: Vocabulary) -> Stream:
    """Lists every event of a cohort that is known."""
    columns, keys = _join(_parts(cohort, vocabulary))
    _time_static_events(columns, len(cohort))
    stays = cohort.stays
    visit = columns["visit"]
    tie_of_visit = np.append(np.arange(len(stays)) + stays["shift"].to_numpy(), -1).astype(np.int32)
    starts_then = np.append(stays["start"].to_numpy(), np.nan)[visit] == columns["time"]
    columns["tie"] = np.where(starts_then, tie_of_visit[visit], np.int32(-1))

    del visit
    order = _order(columns)
    _take(columns, order[np.isfinite(columns["time"])[order]])
    is_copy = _copies(columns, keys)
    if is_copy.any():
        _take(columns, np.flatnonzero(~is_copy))
    occurs = np.bincount(columns["key"], minlength=len(keys)) > 0
    columns["key"] = (np.cumsum(occurs, dtype=np.int32) - 1)[columns["key"]]
    return Stream(keys=[keys[place] for place in np.flatnonzero(occurs)], patients=len(cohort), **columns)


def _order(columns: dict[str, np.ndarray]) -> Int[np.ndarray, " events"]:
    """Sorts a few patients' events at a time, which is three times as quick as all at once."""
    order = np.argsort(columns["patient"], kind="stable")
    in_order = columns["patient"][order]
    for rows in np.split(order, np.searchsorted(in_order, in_order[_SORTED_AT_ONCE::_SORTED_AT_ONCE])):
        value, key, tie, time, patient = (columns[name][rows] for name in ("value", "key", "tie", "time", "patient"))
        rows[:] = rows[np.lexsort((value, pair_keys(tie + 1, key), time, patient))]
    return order


def _parts(cohort: Cohort, vocabulary: Vocabulary) -> list[_Part]:
    parts = list(_visit_parts(cohort))
    if len(cohort.events):
        parts.append(_in_own_units(_event_part(cohort.events, vocabulary), vocabulary.own_items(cohort.units)))
    if vocabulary.features.get("notes") and len(cohort.documents):
        parts.append(_note_part(cohort, vocabulary))
    parts.extend(_vector_parts(cohort, vocabulary))
    if vocabulary.reads_patients:
        parts.extend(_patient_parts(cohort))
    return parts


def _in_own_units(part: _Part, items: dict[str, str]) -> _Part:
    """Gives results the keys that the model has for their units. An order without a result has no unit."""
    if not items or part.value is None:
        return part
    with_number = [own_result_key(key, items) for key in part.names]
    without = [own_result_key(key, items, has_number=False) for key in part.names]
    if with_number == without:
        return part._replace(names=without)
    return part._replace(key=part.key + len(without) * np.isnan(part.value), names=with_number + without)


def _join(parts: list[_Part]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Puts the parts end to end, with one sorted list of keys."""
    keys = sorted({name for part in parts for name in part.names})
    places = {name: place for place, name in enumerate(keys)}
    key_pieces = [np.array([places[name] for name in part.names], np.int32)[part.key] for part in parts]
    values = [np.full(len(part.key), np.nan, np.float32) if part.value is None else part.value for part in parts]
    columns = {
        "patient": np.concatenate([part.patient for part in parts], dtype=np.int32),
        "visit": np.concatenate([part.visit for part in parts], dtype=np.int32),
        "time": np.concatenate([part.time for part in parts], dtype=float),
        "key": np.concatenate(key_pieces),
        "value": np.concatenate(values, dtype=np.float32),
    }
    return columns, keys


def _take(columns: dict[str, np.ndarray], rows: Int[np.ndarray, " rows"]) -> None:
    """Selects rows in place, so that only one column is held twice."""
    for name in columns:
        columns[name] = columns[name][rows]


def _time_static_events(columns: dict[str, np.ndarray], patients: int) -> None:
    """Moves each static event to the time of its patient's first other event."""
    time = columns["time"]
    is_static = time == FROM_THE_FIRST
    if is_static.any():
        is_timed = np.isfinite(time)
        first = np.full(patients, np.inf)
        np.minimum.at(first, columns["patient"][is_timed], time[is_timed])
        time[is_static] = first[columns["patient"][is_static]]


def _copies(columns: dict[str, np.ndarray], keys: list[str]) -> Bool[np.ndarray, " events"]:
    """Marks the sorted codes, weights and heights that only repeat the event before them."""
    is_copy = np.array([key.startswith(_SAID_ONCE) for key in keys], bool)[columns["key"]]
    is_copy[:1] = False
    for name in ("patient", "time", "tie", "key"):
        is_copy[1:] &= columns[name][1:] == columns[name][:-1]
    value = columns["value"]
    is_copy[1:] &= (value[1:] == value[:-1]) | np.isnan(value[:-1])
    return is_copy


def _visit_parts(cohort: Cohort) -> Iterator[_Part]:
    """Yields what each visit's start, admission and discharge make known."""
    stays = cohort.stays
    start = stays["start"].to_numpy()
    admitted = stays["admitted"].to_numpy()
    end = stays["end"].to_numpy()
    visit = np.arange(len(stays))

    def single(name: str, time: np.ndarray, value: np.ndarray | None = None) -> _Part:
        rows = visit[~np.isnan(time if value is None else time + value)]
        kept = None if value is None else value[rows]
        return _Part(cohort.visit_patient[rows], rows, time[rows], np.zeros_like(rows), [name], kept)

    def one_of(prefix: str, time: np.ndarray, column: pd.Series) -> _Part:
        key, labels = column.array.factorize()
        rows = visit[key >= 0]
        return _Part(cohort.visit_patient[rows], rows, time[rows], key[rows], [prefix + label for label in labels])

    yield single(VISIT_START, start)
    yield single(_AGE, start, stays["age"].to_numpy())
    yield one_of("patient//", start, stays["gender"])
    yield one_of("visit//", admitted, cohort.visits["type"])
    for measure in _MEASURES:
        yield single(f"patient//{measure}", end, stays[measure].to_numpy())
    length = end - np.where(np.isnan(admitted), start, admitted)
    end_of_stay = np.where(length > 0, end, np.nan)
    yield single("visit//end", end_of_stay)
    if cohort.dated:
        yield single("visit//days", end_of_stay, length / DAY)


def _patient_parts(cohort: Cohort) -> Iterator[_Part]:
    """Yields each patient's gender when they are first seen, and their age when first seen in each year of life.

    A patient is seen when follow-up starts, and at each visit and event. Where that is a visit, it says both itself.
    """
    patients = cohort.patients
    birth = patients["birth"].to_numpy()
    gender, genders = patients["gender"].array.factorize()
    if np.isnan(birth).all() and not len(genders):
        return
    sightings = [(cohort.visit_patient, cohort.stays["start"].to_numpy())]
    sightings.append((np.arange(len(patients)), patients["observed_from"].to_numpy()))
    for table in (cohort.events, cohort.documents, cohort.vectors):
        whose, visit, when = _whose_and_when(table)
        sightings.append((whose[visit < 0], when[visit < 0]))
    patient, time = map(np.concatenate, zip(*sightings, strict=True))
    order = np.lexsort((time, patient))  # It is stable, so a visit comes before all else at its time.
    order = order[np.isfinite(time[order])]
    patient = patient[order]
    time = time[order]
    age = (time - birth[patient]) / YEAR
    is_no_visit = order >= len(cohort.visits)
    is_first = np.diff(patient, prepend=-1) != 0
    is_new_year = is_first | (np.diff(np.floor(age.clip(0)), prepend=0) > 0)

    rows = np.flatnonzero(is_no_visit & is_new_year & (age > -1) & (age <= PLAUSIBLE["age"][1]))
    yield _Part(patient[rows], np.full_like(rows, -1), time[rows], np.zeros_like(rows), [_AGE], age[rows].clip(0))
    rows = np.flatnonzero(is_no_visit & is_first & (gender[patient] >= 0))
    names = [f"patient//{name}" for name in genders]
    yield _Part(patient[rows], np.full_like(rows, -1), time[rows], gender[patient[rows]], names)


def _whose_and_when(
    table: pd.DataFrame,
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Gives the patient, the visit and the time of each event, document or vector."""
    return table["patient_id"].array.codes, table["visit_id"].array.codes, table["time"].to_numpy()


def _labels(column: pd.Categorical, codes: Int[np.ndarray, " labels"]) -> list[str]:
    """Spells some of a column's categories. Code -1, a missing value, is an empty string."""
    labels = np.full(len(codes), "", object)
    labels[codes >= 0] = column.categories.array.take(codes[codes >= 0]).to_numpy(object)
    return list(labels)


def _used_pairs(first: pd.Categorical, second: pd.Categorical) -> tuple[Int[np.ndarray, " rows"], list[str], list[str]]:
    """Numbers the pairs of values that occur in two columns, and lists each side. The second may be missing."""
    number, pairs = pd.factorize(pair_keys(first.codes, second.codes.astype(np.int32) + 1))
    first_codes, second_codes = split_pair_keys(pairs)
    return number.astype(np.int32), _labels(first, first_codes), _labels(second, second_codes - 1)


def _event_part(events: pd.DataFrame, vocabulary: Vocabulary) -> _Part:
    key, names, sources = _used_pairs(events["code"].array, events["source"].array)
    names = _grouped(names, vocabulary)
    if any(sources):
        names = _found_by_source(names, sources, vocabulary)
    return _Part(*_whose_and_when(events), key, names, events["value"].to_numpy())


def _note_part(cohort: Cohort, vocabulary: Vocabulary) -> _Part:
    terms = tuple(vocabulary.features["notes"])
    found = notes.terms_by_note(cohort, terms, vocabulary.note_reading)
    key, used = pd.factorize(found.feature)
    patient, visit, time = (column[found.note] for column in _whose_and_when(cohort.documents))
    return _Part(patient, visit, time, key, [f"note//{terms[place]}" for place in used], found.value.to_numpy())


def _vector_parts(cohort: Cohort, vocabulary: Vocabulary) -> Iterator[_Part]:
    """Yields an event for each vector, and one for each of its components."""
    for view, rows, vectors in vectors_by_view(cohort.vectors):
        patient, visit, time = (column[rows] for column in _whose_and_when(cohort.vectors))
        yield _Part(patient, visit, time, np.zeros(len(rows), np.int32), [vector_key(view)])
        if view in vocabulary.projections:
            values = vocabulary.projections[view].components(vectors, view)
            count = values.shape[1]
            key = np.tile(np.arange(count, dtype=np.int32), len(rows))
            names = [vector_key(view, component) for component in range(count)]
            yield _Part(patient.repeat(count), visit.repeat(count), time.repeat(count), key, names, values.ravel())


def _grouped(keys: list[str], vocabulary: Vocabulary) -> list[str]:
    """Applies the vocabulary's grouping to the keys that are codes."""
    codes = [key for key in keys if key.startswith(CODE_PREFIXES)]
    if not codes or not (vocabulary.icd_stems or vocabulary.groups or vocabulary.stored_spellings):
        return keys
    groups = dict(zip(codes, vocabulary.grouped(codes), strict=True))
    return [groups.get(key, key) for key in keys]


def _found_by_source(keys: list[str], sources: list[str], vocabulary: Vocabulary) -> list[str]:
    """Replaces each code that the vocabulary lacks with its source value's, if exactly one system has that."""
    listed = set(vocabulary.codes[1:])
    lacking = [place for place, source in enumerate(sources) if source and keys[place] not in listed]
    if not lacking:
        return keys
    systems = (_SOURCE_SYSTEMS | {code.split("/", 2)[1] for code in listed}) - {"OMOP", "GROUP"}
    candidates: list[str] = []
    for place in lacking:
        kind, _, _ = keys[place].partition("/")
        candidates.extend(f"{kind}/{system}/{sources[place].replace('.', '')}" for system in systems)
    by_key = np.reshape(_grouped(candidates, vocabulary), (len(lacking), len(systems)))
    found = list(keys)
    for place, spellings in zip(lacking, by_key, strict=True):
        matches = [key for key in spellings if key in listed]
        if len(matches) == 1:
            found[place] = str(matches[0])
    return found
