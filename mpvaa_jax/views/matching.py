"""Matches the codes and labs that a timeline network never saw with its own, by their names.

A match depends on the model and on the data set's names and units, and never on a patient's records.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mpvaa_jax.records.schema import CODE_PREFIXES, KINDS, LAB, Description
from mpvaa_jax.views.events import ancestors_of
from mpvaa_jax.views.name_vectors import nearest_names
from mpvaa_jax.views.vocabulary import Vocabulary

LEAST_LIKENESS = {"letters": 0.3, "encoder": 0.4}
"""A code whose name is less like any of the model's stays unknown."""
_LEAST_LAB_LIKENESS = 0.75
_MIDDLE_RUNGS = (5, 20)
"""These lie near the 5th and the 95th percentiles."""


class Match(NamedTuple):
    """A key of the model's, and the cosine between its name and another."""

    key: str
    likeness: float


def lab_names(records: Description) -> dict[str, str]:
    """Gives the name of each lab that has one, without its unit, by the key of its events."""
    named = {key.replace("lab/", LAB, 1): name for key, name in records.names.items() if key.startswith("lab/")}
    return {key: name.removesuffix(f" [{records.units.get(key)}]") for key, name in named.items()}


def nearest_codes(
    names: Mapping[str, str], vocabulary: Vocabulary, encoder: str, count: int = 1
) -> dict[str, list[Match]]:
    """Lists the model's codes of the same kind that are like each named code, the likeliest first."""
    least = LEAST_LIKENESS["encoder" if encoder else "letters"]
    found = {}
    for kind in KINDS:
        keys = [key for key in names if key.startswith(f"{kind}/")]
        known = vocabulary.named_codes[kind] if keys else {}
        if not known:
            continue
        known_keys = list(known)
        places, likeness = nearest_names([names[key] for key in keys], list(known.values()), encoder, count)
        for key, own_places, own_likeness in zip(keys, places, likeness.tolist(), strict=True):
            matches = [Match(known_keys[place], like) for place, like in zip(own_places, own_likeness, strict=True)]
            if matches[0].likeness >= least:
                found[key] = matches
    return found


def namesakes(names: Mapping[str, str], vocabulary: Vocabulary) -> dict[str, Match]:
    """Pairs a data set's new labs with the model's where each is the other's one nearest, and nearly the same, name.

    Only letters count, since an encoder finds the systolic and the diastolic pressure almost alike.
    """
    events = vocabulary.events
    known = events.names if events else None
    if not events or not known or names.keys() <= events.patients.keys():
        return {}
    keys = list(names)
    places, likeness = nearest_names(list(names.values()), list(known.values()), count=len(known))
    likeness = np.take_along_axis(likeness, np.argsort(places, axis=1), axis=1)
    is_best_of_row = likeness == likeness.max(axis=1, keepdims=True)
    is_best_of_column = likeness == likeness.max(axis=0)
    is_pair = is_best_of_row & is_best_of_column & (likeness >= _LEAST_LAB_LIKENESS)
    is_pair &= (is_best_of_row.sum(axis=1, keepdims=True) == 1) & (is_best_of_column.sum(axis=0) == 1)
    known_keys = list(known)
    pairs = {keys[row]: Match(known_keys[column], float(likeness[row, column])) for row, column in np.argwhere(is_pair)}
    return {key: match for key, match in pairs.items() if key not in events.patients and match.key not in names}


def share_a_unit(key: str, records: Description, own_key: str, vocabulary: Vocabulary) -> bool:
    """Says whether a data set's lab and a model's both have a unit, and the same one."""
    return key in records.units and records.units[key] == (vocabulary.units or {}).get(own_key)


def is_typical(median: float, quantiles: list[float]) -> bool:
    """Says whether the median of some numbers lies in the middle nine tenths of a model's training values."""
    lowest, highest = (quantiles[rung] for rung in _MIDDLE_RUNGS)
    return lowest <= median <= highest


def read_by_name(keys: Iterable[str], records: Description, vocabulary: Vocabulary, encoder: str) -> dict[str, Match]:
    """Says what a model reads the keys as that it lacks.

    A code needs a name, and no ICD category that the model knows. A lab needs a namesake in the same unit.
    """
    events = vocabulary.events
    if not events or events.names is None:
        return {}
    new = [key for key in keys if key not in vocabulary.code_set and key not in events.patients]
    codes = {
        key: records.names[key]
        for key in new
        if key.startswith(CODE_PREFIXES)
        and key in records.names
        and events.patients.keys().isdisjoint(ancestors_of(key)[:1])
    }
    found = {key: matches[0] for key, matches in nearest_codes(codes, vocabulary, encoder).items()}
    if any(key in records.units for key in new):
        labs = namesakes(lab_names(records), vocabulary)
        found |= {
            key: labs[key] for key in new if key in labs and share_a_unit(key, records, labs[key].key, vocabulary)
        }
    return found
