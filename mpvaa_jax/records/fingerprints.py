"""Digests of a cohort's tables. They rest on sums of the rows' hashes, and so ignore order and add up over shards."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import UInt64

from mpvaa_jax.records.by_visit import starts_with
from mpvaa_jax.records.schema import CODE_PREFIXES, LAB
from mpvaa_jax.records.vectors import vectors_by_view

_ROWS_AT_ONCE = 1 << 20
_NOTES_AT_ONCE = 1 << 14
_OF_THE_SPLIT = ["hospital", "part"]


def row_hashes(table: pd.DataFrame) -> UInt64[np.ndarray, " rows"]:
    """Hashes each row by its values, a slice at a time."""
    step = _NOTES_AT_ONCE if "text" in table and table.text.dtype != "category" else _ROWS_AT_ONCE
    slices = (table.iloc[first : first + step] for first in range(0, len(table), step))
    return np.concatenate([np.zeros(0, np.uint64), *(pd.util.hash_pandas_object(rows, index=False) for rows in slices)])


def vector_hashes(table: pd.DataFrame) -> UInt64[np.ndarray, " rows"]:
    """Hashes each row of `Cohort.vectors`."""
    checksums = np.zeros(len(table), np.uint32)
    for _, rows, vectors in vectors_by_view(table):
        checksums[rows] = list(map(zlib.crc32, vectors))
    return row_hashes(table.assign(vector=checksums))


def table_sums(tables: Mapping[str, pd.DataFrame]) -> dict[str, int]:
    """Adds up the hashes of each kind of record. Exact copies of a code count once, as they do for a network."""
    events = row_hashes(tables["events"])
    is_code = starts_with(tables["events"].code, CODE_PREFIXES)
    is_lab = starts_with(tables["events"].code, LAB)
    hashes = {
        "patients": np.append(row_hashes(tables["patients"].drop(columns=_OF_THE_SPLIT)), row_hashes(tables["gaps"])),
        "visits": row_hashes(tables["visits"].join(tables["stays"].add_suffix(" then"))),
        "codes": pd.unique(events[is_code]),
        "labs": events[is_lab],
        "other events": events[~is_code & ~is_lab],
        "notes": np.append(row_hashes(tables["documents"].drop(columns="note_id")), row_hashes(tables["spans"])),
    }
    if len(tables["vectors"]):
        hashes["vectors"] = vector_hashes(tables["vectors"])
    return {name: int(values.sum()) for name, values in hashes.items()}


def digests(sums_by_shard: Iterable[Mapping[str, int]]) -> dict[str, str]:
    """Makes a cohort's fingerprint from what `table_sums` gave for each of its shards."""
    totals = Counter[str]()
    for sums in sums_by_shard:
        totals.update(sums)
    return {name: hashlib.sha256(str(total % 2**64).encode()).hexdigest()[:16] for name, total in totals.items()}
