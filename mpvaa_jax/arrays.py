"""NumPy helpers for ragged data, which is held as flat arrays with counts or offsets."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

import numpy as np
from jaxtyping import Complex, Float, Int, UInt64
from scipy import sparse

T = TypeVar("T")


def one_behind(items: Iterable[T]) -> Iterator[T]:
    """Yields each item only once the one after it has been made, so that a device always has work waiting."""
    for item, _ in itertools.pairwise(itertools.chain(items, [None])):
        yield cast(T, item)


def offsets(counts: Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs+1"]:
    """Gives the bounds of runs that lie end to end, so that run `i` is `flat[bounds[i]:bounds[i + 1]]`.

    Examples:
        >>> offsets(np.array([2, 0, 3]))
        array([0, 2, 2, 5])
    """
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(
    starts: Int[np.ndarray, " runs"], stops: Int[np.ndarray, " runs"]
) -> tuple[Int[np.ndarray, " total"], Int[np.ndarray, " total"]]:
    """Lists every index of every `range(start, stop)`, as the number of its range and the index itself.

    Examples:
        >>> spans(np.array([10, 4, 7]), np.array([12, 4, 10]))
        (array([0, 0, 2, 2, 2]), array([10, 11,  7,  8,  9]))
    """
    counts = stops - starts
    run = np.repeat(np.arange(len(counts)), counts)
    # A run's indices are its places in the result, moved by one distance for the whole run.
    shift = starts - offsets(counts)[:-1]
    return run, np.arange(len(run)) + shift[run]


def round_up(value: float, multiple: int) -> int:
    """Rounds a size up to a multiple, and never down to nothing.

    Examples:
        >>> round_up(130, 128), round_up(128, 128), round_up(0, 128)
        (256, 128, 128)
    """
    return max(1, math.ceil(value / multiple)) * multiple


def hash_ids(ids: Iterable[str], salt: str = "") -> UInt64[np.ndarray, " ids"]:
    """Hashes each id by itself, in a way that is the same on every machine and in every release.

    Examples:
        >>> hash_ids(["a", "b"])[1:] == hash_ids(["b"])
        array([ True])
        >>> hash_ids(["b"], salt="split") == hash_ids(["b"])
        array([False])
    """
    salted = (f"{salt}:{identifier}".encode() for identifier in ids)
    digests = (hashlib.blake2b(message, digest_size=8).digest() for message in salted)
    return np.frombuffer(b"".join(digests), "<u8")


def pair_keys(major: Int[np.ndarray, "*shape"], minor: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Joins two numbers into one key, so that pairs can be sorted, searched and told apart as single values.

    Examples:
        >>> keys = pair_keys(np.array([1, 0]), np.array([2, 7]))
        >>> split_pair_keys(np.sort(keys))
        (array([0, 1]), array([7, 2]))
    """
    return (major.astype(np.int64, copy=False) << 32) | minor


def split_pair_keys(keys: Int[np.ndarray, "*shape"]) -> tuple[Int[np.ndarray, "*shape"], Int[np.ndarray, "*shape"]]:
    """Undoes `pair_keys`."""
    return keys >> 32, keys & 0xFFFFFFFF


def time_keys(owner: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]) -> Complex[np.ndarray, " rows"]:
    """Joins a patient's or a visit's number and a time into one key, which sorts by the number and then the time.

    The key is a complex number, because NumPy orders those by their real part and then their imaginary part.

    Examples:
        >>> keys = time_keys(np.array([0, 0, 1]), np.array([5.0, 9.0, 2.0]))
        >>> np.searchsorted(keys, time_keys(np.array([1]), np.array([1.0])))
        array([2])
    """
    return owner + 1j * time


def incidence(
    rows: Int[np.ndarray, " entries"], columns: Int[np.ndarray, " entries"], shape: tuple[int, int]
) -> sparse.csr_array:
    """Builds a sparse matrix of zeros and ones. An entry that is listed twice is still 1.

    Examples:
        >>> incidence(np.array([0, 0, 1]), np.array([2, 2, 0]), (2, 3)).toarray().tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    ones = np.ones(len(rows), np.float32)
    return binary(sparse.csr_array((ones, (rows, columns)), shape=shape))


def binary(matrix: sparse.sparray) -> sparse.csr_array:
    """Sets every stored entry of a sparse matrix to 1.

    A matrix that is already in CSR form is changed in place.
    """
    matrix = matrix.tocsr()
    matrix.data[:] = 1
    return matrix
