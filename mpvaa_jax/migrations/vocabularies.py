"""The vocabularies of runs of formats 1 and 2, which spelled some keys otherwise and recorded no units."""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from mpvaa_jax.readers.codes.keys import code_keys, split_keys
from mpvaa_jax.readers.item_units import unit_name
from mpvaa_jax.readers.results import item_names
from mpvaa_jax.records.schema import IN_WORDS, LAB


def respelled_codes(codes: Sequence[str], patients: Sequence[int]) -> dict[str, str]:
    """Gives the stored key of each code that is spelled otherwise today. Of several, it is the commonest."""
    rarest_first = [code for _, code in sorted(zip(patients, codes, strict=True))]
    parts = split_keys(rarest_first)
    spellings = dict(zip(code_keys(parts.kind, parts.system, parts.code), rarest_first, strict=True))
    listed = set(codes)
    return {key: stored for key, stored in spellings.items() if key not in listed}


def respelled_items(items: Collection[str]) -> dict[str, str]:
    """Gives the stored key of each lab item that is spelled otherwise today."""
    stored = pd.Series(list(items), dtype="string")
    return {LAB + item: LAB + own for item, own in zip(item_names(stored), stored, strict=True) if item not in items}


def items_by_unit(items: Collection[str]) -> dict[tuple[str, str], str]:
    """Gives the key of each item in each unit, where `data.split_units` put that unit in its name."""
    keys = pd.Series([LAB + item for item in items], dtype="string")
    named = keys.str.extract(r"(?P<item>.*) \[(?P<unit>.*)\]$").dropna()
    return dict(zip(zip(named["item"], named.unit.map(unit_name), strict=True), keys[named.index], strict=True))


def measured_patients(event_patients: Mapping[str, int], lab_features: Mapping[str, int]) -> dict[str, int]:
    """Counts the patients who have a number for each measure, which was recorded only for the labs in visits."""
    of_labs = {LAB + name.rpartition("=")[0]: count for name, count in lab_features.items() if IN_WORDS not in name}
    return {**event_patients, **of_labs}
