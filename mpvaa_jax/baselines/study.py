"""The protocol that every method follows: given a Study, it returns a function from cuts to vectors."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.config import Config
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.timeline import Timeline, encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

Vectors = Any
"""A float32 array or sparse matrix, with a row for each cut."""
Embedder = Callable[[Cuts], Vectors]


@dataclass(frozen=True, eq=False)
class Study:
    """A cohort and its split. A method learns from `training` patients alone."""

    cohort: Cohort
    parts: Shaped[np.ndarray, " patients"]
    config: Config
    shared: dict[Any, Any] = field(default_factory=dict)
    """What several methods build on, such as GloVe's vectors."""

    @property
    def training(self) -> Bool[np.ndarray, " patients"]:
        return self.parts == "train"

    @property
    def width(self) -> int:
        return self.config.model.width

    @property
    def timeline(self) -> Timeline:
        """Every code and whole histories, whatever the run itself groups or cuts."""
        views = dataclasses.replace(self.config.views, grouping="", min_count=1, max_tokens=2**30)
        return self.once(
            "timeline", lambda: encode(self.cohort, fit_vocabulary(self.cohort, self.training, views), views)
        )

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]


Method = Callable[[Study], Embedder]
