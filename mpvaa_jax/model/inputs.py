"""The type of the arrays that the layers take."""

from typing import TypeAlias

import jax
import numpy as np

AnyArray: TypeAlias = jax.Array | np.ndarray
"""A layer takes JAX arrays and NumPy arrays alike. What it gives back is always a JAX array."""
