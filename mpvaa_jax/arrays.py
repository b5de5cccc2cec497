"""NumPy helpers for ragged data, which is held as flat arrays with counts or offsets."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int, UInt64


def offsets(counts: Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs+1"]:
    """Where each run starts, followed by the total."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(
    starts: Int[np.ndarray, " runs"], stops: Int[np.ndarray, " runs"]
) -> tuple[Int[np.ndarray, " total"], Int[np.ndarray, " total"]]:
    """Every index in every `range(start, stop)`: the number of its range, and the index."""
    counts = stops - starts
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - offsets(counts)[:-1])[owner]


def round_up(value: float, multiple: int) -> int:
    return max(1, int(np.ceil(value / multiple))) * multiple


def hash_ids(ids: Iterable[str], salt: str = "") -> UInt64[np.ndarray, " ids"]:
    """A hash of each id that is the same on every machine and in every release."""
    digests = (hashlib.blake2b(f"{salt}:{one}".encode(), digest_size=8).digest() for one in ids)
    return np.frombuffer(b"".join(digests), "<u8")
