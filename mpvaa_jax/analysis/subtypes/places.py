"""Places patients by what their records hold, and not by how much they hold.

The leading components of patient vectors follow the number of visits and events, and k-means would divide by that.
A shuffled record has the same amount and other contents, so its vector shows which part to take out.
"""

import numpy as np
from jaxtyping import Float
from sklearn.decomposition import PCA

Points = Float[np.ndarray, "patients components"]

_COMPONENTS = 16
_AMOUNT_COMPONENTS = 3
_EQUAL_COMPONENTS = 4
"""So many get the same spread. The first is often how ill patients are, and k-means would slice along it.
At length 1 its two ends would even look like two clusters."""


def _leading(vectors: Float[np.ndarray, "patients width"], most: int) -> Points:
    with np.errstate(invalid="ignore"):  # Vectors that are all alike have no variance to share out.
        return PCA(min(most, *vectors.shape), random_state=0).fit_transform(vectors.astype(float))


def amount_of_record(shuffled: Float[np.ndarray, "patients width"]) -> Float[np.ndarray, "patients amounts"]:
    """Describes each patient by what shuffling leaves: chiefly how many visits and events they have."""
    return np.column_stack([np.ones(len(shuffled)), _leading(shuffled, _AMOUNT_COMPONENTS)])


def place(vectors: Float[np.ndarray, "patients width"], amount: Float[np.ndarray, "patients amounts"]) -> Points:
    """Finds the direction in which each patient differs from others with as much record."""
    weights, *_ = np.linalg.lstsq(amount, vectors)
    points = _leading(vectors - amount @ weights, _COMPONENTS)
    spreads = points.std(axis=0).clip(np.finfo(float).tiny)
    widest = spreads[spreads >= 1e-4 * spreads[0]][:_EQUAL_COMPONENTS][-1]
    return directions(points * np.minimum(1, widest / spreads))


def directions(points: Points) -> Points:
    """Scales points to length 1, so that a long record and a short one of the same kind lie together."""
    return points / np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), np.finfo(float).tiny)
