"""Numbers the targets: the tokens, then death, then each measure's being above each rung, and then below each."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.events import DEATH, KNOTS, RUNGS, SIDES, knot_names, knot_positions

_RUNGS_IN_VECTOR = {">": (13, 17, 21), "<": (4, 8, 12)}
"""These lie near the 55th, 86th and 97th percentiles, and as far the other way."""
_HALF_TRUSTED_PATIENTS = 30


def trust(patients: Any) -> Any:
    """Says how much a target of so many patients takes of its own weights."""
    return patients / (patients + _HALF_TRUSTED_PATIENTS)


@dataclass(frozen=True, eq=False)
class Targets:
    """What each target is. `views/events.py` defines the words.

    The decoder has a *row* of weights for each token, for death, and for each knot of each side of each measure. A
    threshold takes its weights from the two knots that it lies between, so a measure's rungs learn together.
    """

    tokens: Tokens

    @property
    def death(self) -> int:
        """Death's number, which is also how many tokens there are."""
        return len(self.tokens.keys)

    def __len__(self) -> int:
        return self.death + 1 + len(SIDES) * len(self._measures) * RUNGS

    @functools.cached_property
    def _measures(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.tokens.events.quantiles)}

    def threshold(self, key: str, side: str, rung: int) -> int:
        """Gives the number of a measure's being on one side of a rung."""
        return self.death + 1 + (SIDES.index(side) * len(self._measures) + self._measures[key]) * RUNGS + rung

    def _by_target(self, plain: np.ndarray | float, of_thresholds: np.ndarray) -> np.ndarray:
        """Lays out something about the tokens and death, and about [sides, measures, rungs]."""
        thresholds = np.broadcast_to(of_thresholds, (len(SIDES), len(self._measures), RUNGS))
        return np.concatenate([np.broadcast_to(plain, self.death + 1), thresholds.ravel()])

    @functools.cached_property
    def token(self) -> Int[np.ndarray, " targets"]:
        """The token that each is about. Death has its own number, [targets]."""
        of_measures = np.argsort(self.tokens.measure, kind="stable")[self.death - len(self._measures) :]
        return self._by_target(np.arange(self.death + 1), of_measures[:, None]).astype(np.int32)

    @functools.cached_property
    def side(self) -> Int[np.ndarray, " targets"]:
        """1 for being above a rung, -1 for being below one, and otherwise 0, [targets]."""
        return self._by_target(0, np.array([1, -1])[:, None, None]).astype(np.int32)

    @functools.cached_property
    def rung(self) -> Int[np.ndarray, " targets"]:
        """Each threshold's rung, and otherwise 0, [targets]."""
        return self._by_target(0, np.arange(RUNGS))

    @functools.cached_property
    def value(self) -> Float[np.ndarray, " targets"]:
        """Each threshold's number, and otherwise 0, [targets]."""
        return self._by_target(0, np.reshape(list(self.tokens.events.quantiles.values()), (-1, RUNGS)))

    @functools.cached_property
    def position(self) -> Float[np.ndarray, " targets"]:
        """Where that lies along the knots, [targets]."""
        positions = [knot_positions(np.array(values), values) for values in self.tokens.events.quantiles.values()]
        return self._by_target(0, np.reshape(positions, (-1, RUNGS))).astype(np.float32)

    @functools.cached_property
    def rows(self) -> tuple[Int[np.ndarray, "targets 2"], Float[np.ndarray, "targets 2"]]:
        """Each one's two rows, and how much it takes of each. A rare one takes little, or it would soon overfit."""
        measures = len(self._measures)
        knot = np.floor(self.position).clip(0, KNOTS - 2).astype(int)
        first_knot = self.death + 1 + np.arange(len(SIDES))[:, None] * KNOTS * measures + np.arange(measures)
        lower = self._by_target(np.arange(self.death + 1), first_knot[:, :, None]) + knot * measures
        rows = np.stack([lower, lower + measures * (self.side != 0)], axis=1)
        trusted = np.append(trust(self.tokens.patients), 1)[self.token]
        upper_share = self.position - knot
        return rows.astype(np.int32), (trusted * np.stack([1 - upper_share, upper_share])).T.astype(np.float32)

    @functools.cached_property
    def row_names(self) -> list[str]:
        """A name for each row."""
        knots = knot_names(list(self._measures))
        return [*self.tokens.keys, DEATH, *(f"{side} {knot}" for side in SIDES for knot in knots)]

    @functools.cached_property
    def names(self) -> list[str]:
        """A name for each target."""
        rungs = (f"{side} rung {rung} of {key}" for side in SIDES for key in self._measures for rung in range(RUNGS))
        return [*self.tokens.keys, DEATH, *rungs]

    @functools.cached_property
    def in_vector(self) -> Int[np.ndarray, " common"]:
        """The targets whose risks go into the vector, [common]. Demographics would only repeat what is known."""
        events = self.tokens.events
        is_common = self.tokens.places_in([key for key in events.targets if not key.startswith("patient/")]) >= 0
        measures = [key for key in events.target_measures if not key.startswith("patient/")]
        rungs = [
            self.threshold(key, side, rung) for side in SIDES for key in measures for rung in _RUNGS_IN_VECTOR[side]
        ]
        return np.array([*np.flatnonzero(is_common), self.death, *rungs], np.int32)
