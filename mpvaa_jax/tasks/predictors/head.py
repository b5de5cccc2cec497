"""The linear map from a patient vector to calibrated scores."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mpvaa_jax.tasks.kinds.base import Examples, FileKind
from mpvaa_jax.tasks.probes.search import Probe


class LabelHead(NamedTuple):
    """A kind of label, and the weights that predict it.

    Attributes:
        kind: What the scores mean.
        weights: Each entry's weight in each score, [width, outputs].
        bias: The scores of the vector zero, [outputs].
    """

    kind: FileKind
    weights: Float[np.ndarray, "width outputs"]
    bias: Float[np.ndarray, " outputs"]

    @classmethod
    def of_probe(cls, kind: FileKind, probe: Probe, width: int) -> "LabelHead":
        """Reads the weights off a linear probe."""
        (bias,) = probe.predict(np.zeros((1, width)))
        return cls(kind, probe.predict(np.eye(width)) - bias, bias)

    def scores(self, vectors: Float[np.ndarray, "cases width"]) -> Float[np.ndarray, "cases outputs"]:
        """Applies the weights."""
        return vectors @ self.weights + self.bias

    def calibrated(self, validation: Examples) -> "LabelHead":
        """Calibrates the scores. The calibration is linear, and so becomes part of the weights."""
        kind, slope, offset = self.kind.calibrate(self.scores(validation.vectors), validation.truth)
        return LabelHead(kind, self.weights * slope, self.bias * slope + offset)
