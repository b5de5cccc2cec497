"""NumPy helpers for ragged data, which is held as flat arrays with counts or offsets."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import Complex, Float, Int, UInt64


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


def pair_keys(major: Int[np.ndarray, "*shape"], minor: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Joins two numbers into one key, so that pairs can be sorted, searched and told apart as single values.

    Args:
        major: Numbers from 0 to 2**31 - 1, which the keys sort by first.
        minor: Numbers from 0 to 2**32 - 1, of the same shape, which break ties.

    Returns:
        One 64-bit key for each pair.

    Examples:
        >>> keys = pair_keys(np.array([1, 0]), np.array([2, 7]))
        >>> split_pair_keys(np.sort(keys))
        (array([0, 1]), array([7, 2]))
    """
    return (major.astype(np.int64, copy=False) << 32) | minor


def split_pair_keys(keys: Int[np.ndarray, "*shape"]) -> tuple[Int[np.ndarray, "*shape"], Int[np.ndarray, "*shape"]]:
    """Undoes `pair_keys`.

    Args:
        keys: What `pair_keys` gave.

    Returns:
        The major numbers and the minor numbers, each of the keys' shape.
    """
    return keys >> 32, keys & 0xFFFFFFFF


def time_keys(owner: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> Complex[np.ndarray, " rows"]:
    """Joins a patient's or a visit's number and a time into one key, which sorts by the number and then the time.

    The key is a complex number, because NumPy orders those by their real part and then their imaginary part.

    Args:
        owner: Whose each time is, [rows].
        time: Finite times, [rows].

    Returns:
        The keys, [rows].

    Examples:
        >>> keys = time_keys(np.array([0, 0, 1]), np.array([5.0, 9.0, 2.0]))
        >>> np.searchsorted(keys, time_keys(np.array([1]), np.array([1.0])))
        array([2])
    """
    return owner + 1j * time


def split_time_keys(keys: Complex[np.ndarray, " rows"]) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Undoes `time_keys`.

    Args:
        keys: What `time_keys` gave, [rows].

    Returns:
        The owners and the times, each [rows].
    """
    return keys.real.astype(np.int64), keys.imag
