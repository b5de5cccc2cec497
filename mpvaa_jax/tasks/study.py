"""A study is a cohort and its split. Tasks are made from one, and methods are fitted to one."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Int, Shaped

from mpvaa_jax.config import Config, ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.probes.search import Vectors
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort, encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

Embedder = Callable[[Cuts], Vectors]
"""A fitted method. It gives the vector of the history that ends at each cut."""

_Value = TypeVar("_Value")
_UNLIMITED_TOKENS = 2**30


@dataclass(frozen=True, eq=False)
class Study:
    """A cohort and its split. A method learns from the `training` patients alone.

    Attributes:
        cohort: The records of every patient, whatever their part.
        parts: Each patient's part of the split, such as "train", "validation" or "test", [patients].
        config: The settings of the run that the methods are compared with.
        shared: What several methods build on, such as GloVe's vectors. `once` fills it.
        needs_codes: Whether the run embeds only histories that hold a code, so that only those can be cases.
    """

    cohort: Cohort
    parts: Shaped[np.ndarray, " patients"]
    config: Config
    shared: dict[Any, Any] = field(default_factory=dict)
    needs_codes: bool = True

    @property
    def training(self) -> Bool[np.ndarray, " patients"]:
        """Which patients a method may learn from, [patients]."""
        return self.parts == "train"

    @property
    def width(self) -> int:
        """The width of the run's vectors, which every baseline matches."""
        return self.config.model.width

    @property
    def views(self) -> ViewsConfig:
        """The settings that `encoded` is encoded with."""
        return dataclasses.replace(self.config.views, grouping="", min_count=1, max_tokens=_UNLIMITED_TOKENS)

    @property
    def encoded(self) -> EncodedCohort:
        """The cohort with every training code and whole histories, whatever the run itself groups or cuts."""
        return self.once("timeline", self._encode_cohort)

    @functools.cached_property
    def first_event_of_visit(self) -> Int[np.ndarray, " visits"]:
        """Where each visit's earliest event is in `encoded.stream`, [visits]."""
        stream = self.encoded.stream
        in_visit = np.flatnonzero(stream.visit >= 0)
        first_event = np.full(len(self.cohort.visits), len(stream))
        np.minimum.at(first_event, stream.visit[in_visit], in_visit)
        return first_event

    def once(self, key: Any, make: Callable[[], _Value]) -> _Value:
        """Computes a value only once. All seeds have the same `shared`, so a key must hold the seed if that matters."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def _encode_cohort(self) -> EncodedCohort:
        vocabulary = fit_vocabulary(self.cohort, self.training, self.views, for_timeline=not self.needs_codes)
        return encode(self.cohort, vocabulary, self.views)


Method = Callable[[Study], Embedder]
"""Fits one way of making vectors to a study's training patients."""
