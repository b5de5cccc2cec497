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
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.base import FROM_THE_FIRST
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.tables.dates import DAY
from mpvaa_jax.views import notes
from mpvaa_jax.views.labs import own_result_key
from mpvaa_jax.views.stream import VISIT_START, Stream
from mpvaa_jax.views.vocabulary import Vocabulary

_CODE_PREFIXES = tuple(f"{kind}/" for kind in KINDS)
_MEASURES = ("weight_kg", "height_cm")
_SAID_ONCE = (*_CODE_PREFIXES, *(f"patient//{measure}" for measure in _MEASURES))
"""How the keys start whose exact copies at one time count once."""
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
    stays = cohort.known_visits
    visit = columns["visit"]
    tie_of_visit = np.append(np.arange(len(stays)) + stays["shift"].to_numpy(), -1).astype(np.int32)
    starts_then = np.append(stays["start"].to_numpy(), np.nan)[visit] == columns["time"]
    columns["tie"] = np.where(starts_then, tie_of_visit[visit], np.int32(-1))

    within_time = pair_keys(columns["tie"] + 1, columns["key"])
    order = np.lexsort((columns["value"], within_time, columns["time"], columns["patient"]))
    del within_time, visit
    _take(columns, order[np.isfinite(columns["time"])[order]])
    is_copy = _copies(columns, keys)
    if is_copy.any():
        _take(columns, np.flatnonzero(~is_copy))
    occurs = np.bincount(columns["key"], minlength=len(keys)) > 0
    columns["key"] = (np.cumsum(occurs, dtype=np.int32) - 1)[columns["key"]]
    return Stream(keys=[keys[place] for place in np.flatnonzero(occurs)], patients=len(cohort), **columns)


def _parts(cohort: Cohort, vocabulary: Vocabulary) -> list[_Part]:
    parts = list(_visit_parts(cohort))
    if len(cohort.codes):
        key, names = _used(cohort.codes["code"].array)
        parts.append(_Part(*_whose_and_when(cohort, "codes"), key, _grouped(names, vocabulary)))
    items = vocabulary.own_items(cohort.units)
    if len(cohort.labs):
        parts.append(_in_own_units(_lab_part(cohort), items))
    if len(cohort.events):
        parts.append(_in_own_units(_event_part(cohort.events, vocabulary), items))
    if vocabulary.features.get("notes") and len(cohort.notes) + len(cohort.other_notes):
        parts.append(_note_part(cohort, vocabulary))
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
    stays = cohort.known_visits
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
    yield single("patient//age", start, stays["age"].to_numpy())
    yield one_of("patient//", start, stays["gender"])
    yield one_of("visit//", admitted, cohort.visits["type"])
    for measure in _MEASURES:
        yield single(f"patient//{measure}", end, stays[measure].to_numpy())
    length = end - np.where(np.isnan(admitted), start, admitted)
    end_of_stay = np.where(length > 0, end, np.nan)
    yield single("visit//end", end_of_stay)
    if cohort.dated:
        yield single("visit//days", end_of_stay, length / DAY)


def _whose_and_when(
    cohort: Cohort, name: str
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Gives the patient, the visit and the time of each row of a main table, without hindsight."""
    table = getattr(cohort, name)
    visit = table["visit"].to_numpy()
    time = table["time"].to_numpy()
    patient = cohort.visit_patient.astype(np.int32)[visit]
    if name in cohort.revisions:
        revisions = cohort.revisions[name]
        row = revisions["row"].to_numpy()
        visit = visit.copy()
        time = time.copy()
        visit[row] = revisions["visit"].to_numpy()
        time[row] = revisions["time"].to_numpy()
    return patient, visit, time


def _labels(column: pd.Categorical, codes: Int[np.ndarray, " labels"]) -> list[str]:
    """Spells some of a column's categories. Code -1, a missing value, is an empty string."""
    labels = np.full(len(codes), "", object)
    labels[codes >= 0] = column.categories.array.take(codes[codes >= 0]).to_numpy(object)
    return list(labels)


def _used(column: pd.Categorical) -> tuple[Int[np.ndarray, " rows"], list[str]]:
    """Numbers the values that occur in a column, and lists them."""
    number, codes = pd.factorize(column.codes)
    return number, _labels(column, codes)


def _used_pairs(first: pd.Categorical, second: pd.Categorical) -> tuple[Int[np.ndarray, " rows"], list[str], list[str]]:
    """Numbers the pairs of values that occur in two columns, and lists each side. The second may be missing."""
    number, pairs = pd.factorize(pair_keys(first.codes, second.codes.astype(np.int32) + 1))
    first_codes, second_codes = split_pair_keys(pairs)
    return number.astype(np.int32), _labels(first, first_codes), _labels(second, second_codes - 1)


def _lab_part(cohort: Cohort) -> _Part:
    key, items, results = _used_pairs(cohort.labs["item"].array, cohort.labs["text"].array)
    names = [f"lab//{item}{words and '=text:'}{words}" for item, words in zip(items, results, strict=True)]
    return _Part(*_whose_and_when(cohort, "labs"), key, names, cohort.labs["value"].to_numpy())


def _event_part(events: pd.DataFrame, vocabulary: Vocabulary) -> _Part:
    key, names, sources = _used_pairs(events["key"].array, events["source"].array)
    names = _grouped(names, vocabulary)
    if any(sources):
        names = _found_by_source(names, sources, vocabulary)
    patient = events["patient"].to_numpy()
    visit = events["visit"].to_numpy()
    time = events["time"].to_numpy()
    return _Part(patient, visit, time, key, names, events["value"].to_numpy())


def _note_part(cohort: Cohort, vocabulary: Vocabulary) -> _Part:
    terms = list(vocabulary.features["notes"])
    note, term = notes.terms_by_note(cohort, terms, list(vocabulary.dictionary), annotated=vocabulary.annotated)
    patient, visit, time = _whose_and_when(cohort, "notes")
    others = cohort.other_notes
    key, used = pd.factorize(term)
    return _Part(
        np.append(patient, others["patient"].to_numpy())[note],
        np.append(visit, others["visit"].to_numpy())[note],
        np.append(time, others["time"].to_numpy())[note],
        key,
        [f"note//{terms[place]}" for place in used],
    )


def _grouped(keys: list[str], vocabulary: Vocabulary) -> list[str]:
    """Applies the vocabulary's grouping to the keys that are codes."""
    codes = [key for key in keys if key.startswith(_CODE_PREFIXES)]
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
