"""The columns and the batches of format 2. The function that an export holds takes exactly these arrays."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from typing_extensions import override

from mpvaa_jax.recipes.timeline.batches import TimelineBatches
from mpvaa_jax.recipes.timeline.events import NO_NUMBER
from mpvaa_jax.recipes.timeline.rows import TimelineBatch
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.events import KNOTS, knot_names


class HorizonTokens(Tokens):
    """The tokens, with their columns."""

    @functools.cached_property
    def target(self) -> Int[np.ndarray, " tokens"]:
        """Each token's place among the targets, or -1, [tokens]."""
        return self.places_in(self.events.targets)

    @functools.cached_property
    def target_measure(self) -> Int[np.ndarray, " tokens"]:
        """Each token's place among the targets that are measures, or -1, [tokens]."""
        return self.places_in(self.events.target_measures)

    @functools.cached_property
    def measure_targets(self) -> Int[np.ndarray, " target_measures"]:
        """For each target that is a measure, its place among all targets, [target_measures]."""
        return np.flatnonzero([key in self.events.quantiles for key in self.events.targets])

    @functools.cached_property
    def column_names(self) -> list[str]:
        """A name for each column."""
        return [*self.events.targets, *knot_names(self.events.target_measures)]

    @property
    def targets(self) -> int:
        """How many targets there are."""
        return len(self.events.targets)

    @property
    def columns(self) -> int:
        """How many columns there are."""
        return len(self.column_names)

    @functools.cached_property
    def column_view(self) -> Int[np.ndarray, " columns"]:
        """Each column's place in `views`, [columns]."""
        keys = self.events.targets + KNOTS * self.events.target_measures
        return np.array([self.views.index(self.events.view_of(key)) for key in keys], np.int32)


class HorizonBatch(NamedTuple):
    """A `TimelineBatch` as format 2 had it. `futures` is empty, and `last` is each entry's last position, or -1."""

    index: Any  # type: ignore[assignment]
    patient: Any
    moment_patient: Any
    first: Any
    stop: Any
    hours: Any
    idle: Any
    is_real: Any
    futures: Any
    place: Any
    token: Any
    count: Any  # type: ignore[assignment]
    mean: Any
    last: Any

    @classmethod
    def of(cls, batch: TimelineBatch) -> "HorizonBatch":
        """Converts a row, or a stack of rows."""
        last = np.where(batch.mean >= 0, batch.so_far[..., 1], np.float32(NO_NUMBER))
        return cls.from_arrays(
            batch.arrays() | {"futures": np.zeros((*batch.first.shape, 0, 2), np.int32), "last": last}
        )

    @property
    def mask(self) -> Any:
        """Which slots hold a query, [slots]."""
        return self.index >= 0

    def arrays(self) -> dict[str, Any]:
        """Gives each field under its name."""
        return self._asdict()

    @classmethod
    def from_arrays(cls, flat: Mapping[str, Any]) -> "HorizonBatch":
        """Undoes `arrays`."""
        return cls(*(flat[name] for name in cls._fields))


@dataclass(frozen=True, eq=False)
class HorizonBatches(TimelineBatches):
    """Queries packed into such batches."""

    @override
    def __iter__(self) -> Iterator[Any]:
        return map(HorizonBatch.of, super().__iter__())
