"""Short hashes, which name the scores and the runs that an evaluation keeps for the next."""

import hashlib
from typing import Any

import jax
import numpy as np


def digest(*values: Any) -> str:
    """Hashes values in order.

    Examples:
        >>> digest("counts", np.arange(3)) == digest("counts", np.arange(4))
        False
    """
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(np.ascontiguousarray(value).tobytes())
        else:
            hasher.update(repr(value).encode())
    return hasher.hexdigest()[:16]


def weights_digest(params: Any) -> str:
    """Hashes a model's parameters."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(params)]
    return digest(*arrays)
