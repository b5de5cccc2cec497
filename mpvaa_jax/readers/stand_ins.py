"""Finds the numbers, such as -1 and 9999, that only stand for a missing result."""

from collections import Counter

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.tables.reading import Reading
from mpvaa_jax.records import categories

_USUAL = (-1, -9, -99, -999, -9999, 999, 9999, 99999, 999999, 9999999)
_ALWAYS_FROM = 999999
"""So many nines are no result in any range."""
_TIMES_THE_RANGE = 100
_FEWEST_STAND_INS = 2
_FEWEST_OTHERS = 3
_SIGN = "numbers\t"
"""Starts the names in `Findings.signs` that count an item's numbers."""


def _listed(reading: Reading) -> dict[str, list[float]]:
    """Parses `data.missing_values`. The item "" stands for every item."""
    listed: dict[str, list[float]] = {}
    for entry in reading.options.missing_values:
        item, _, number = entry.lower().rpartition("=")
        try:
            listed.setdefault(item.strip(), []).extend([float(number)] if number else [])
        except ValueError:
            raise InputError(f"data.missing_values takes items such as -999 or ph=-1, not {entry!r}.") from None
    return listed


def find_stand_ins(
    item: pd.Categorical,
    value: Float[np.ndarray, " rows"],
    low: Float[np.ndarray, " rows"],
    high: Float[np.ndarray, " rows"],
    reading: Reading,
) -> Bool[np.ndarray, " rows"]:
    """Finds the stand-ins that `data.missing_values` lists, and the usual ones that their row's range rules out.

    `reading` counts the other rows, for `check_stand_ins`.
    """
    listed = _listed(reading)
    item = categories.relabel(item, lambda names: names.str.lower())
    is_open = ~item.isin(list(listed)) & ~item.isna()
    is_usual = (value < 0) | (value >= min(number for number in _USUAL if number > 0))
    is_usual[is_usual] = np.isin(value[is_usual], _USUAL)
    is_ruled_out = ((value < 0) & (low > 0)) | ((value > _TIMES_THE_RANGE * high) & (high > 0))
    is_stand_in = is_open & is_usual & (is_ruled_out | (value >= _ALWAYS_FROM))
    for name, numbers in listed.items():
        is_stand_in |= np.isin(value, numbers) & (item.isin([name]) | (not name))
    # A range that allows such a number shows that it is real. Results that are coded as -1 and 1 show nothing.
    is_suspect = is_usual & ~((value < 0) & (low <= 0)) & ~((value > 0) & (high > 0))
    is_counted = is_open & ~is_stand_in & ~np.isnan(value) & (value != 1)
    _count(item[is_counted], value[is_counted], is_suspect[is_counted], reading.findings.signs)
    return is_stand_in


def _count(
    item: pd.Categorical, value: Float[np.ndarray, " rows"], is_suspect: Bool[np.ndarray, " rows"], signs: Counter[str]
) -> None:
    """Counts each item's suspects, and its other numbers by their digits. Zero and below have 0 digits."""
    kinds = [*map(str, _USUAL), *(f"{digits} digits" for digits in range(9))]
    kind = np.full(len(value), len(_USUAL), np.int8)
    for bound in (0, *(10.0**power for power in range(1, 8))):
        kind += value > bound
    kind[is_suspect] = pd.Index(_USUAL).get_indexer(value[is_suspect])
    counts = np.bincount(item.codes.astype(int) * len(kinds) + kind)
    items = item.categories.tolist()
    for place in np.flatnonzero(counts).tolist():
        signs[f"{_SIGN}{items[place // len(kinds)]}\t{kinds[place % len(kinds)]}"] += int(counts[place])


def check_stand_ins(signs: Counter[str]) -> None:
    """Refuses a data set in which a usual stand-in recurs far from all the other numbers of its item."""
    by_item: dict[str, Counter[str]] = {}
    for name, count in sorted(signs.items()):
        if name.startswith(_SIGN):
            item, _, kind = name.removeprefix(_SIGN).rpartition("\t")
            by_item.setdefault(item, Counter())[kind] = count
    suspects = []
    for item, counts in by_item.items():
        digits = {int(kind.split()[0]): count for kind, count in counts.items() if kind.endswith("digits")}
        for number in _USUAL:
            if counts[str(number)] >= _FEWEST_STAND_INS and sum(digits.values()) >= _FEWEST_OTHERS:
                is_far = 0 not in digits if number < 0 else max(digits) < len(str(number))
                suspects += [(item, number)] * is_far
    if suspects:
        item, number = suspects[0]
        raise InputError(
            f"The item {item!r} has the value {number} in {by_item[item][str(number)]:,} rows, far from its other "
            f"values. If such values stand for missing ones, set data.missing_values="
            f"{','.join(f'{name}={value}' for name, value in suspects[:10])}. If they are real, set "
            f"data.missing_values={item}= with no number."
        )
