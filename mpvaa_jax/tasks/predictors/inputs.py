"""What a predictor's head reads: the patient vector, and perhaps the log odds of a related risk."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mpvaa_jax.embedding import Batches, Model
from mpvaa_jax.embedding.pieces import Piece
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import InputError
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.protocol import AnyBatch
from mpvaa_jax.recipes.questions import Questions

_RISK_SCALE = 3.0
"""The log odds then outweigh the whole vector, so a strongly penalised probe follows them. Stored heads assume it."""
_LEAST_RISK = 1e-6


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """Computes a head's inputs, which are all zero for an empty history.

    Attributes:
        model: The model.
        risk: The event whose risk the head starts from, or "".
        within: The duration of that risk, or "".
    """

    model: Model
    risk: str = ""
    within: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.risk, str) and isinstance(self.within, str)) or bool(self.risk) != bool(self.within):
            raise InputError("Give one event as `risk` and one duration as `within`, or neither.")

    @property
    def width(self) -> int:
        """How many inputs there are."""
        return self.model.width + bool(self.risk)

    @functools.cached_property
    def questions(self) -> Questions | None:
        """The risk, as the model takes it."""
        return self.model.questions(self.risk, self.within) if self.risk else None

    def apply(self, params: Params, batch: AnyBatch, key: PRNGKeyArray | None = None) -> Float[Array, "slots inputs"]:
        """Computes one batch's inputs. It is pure."""
        vectors = self.model.apply(params, batch, key)
        if self.questions is None:
            return vectors
        risks = self.model.apply_risk(params, batch, self.questions, key)[:, 0].clip(_LEAST_RISK, 1 - _LEAST_RISK)
        log_odds = jnp.where(vectors.any(axis=1, keepdims=True), jax.scipy.special.logit(risks), 0)
        return jnp.hstack([vectors, _RISK_SCALE * log_odds])

    @functools.cached_property
    def _compiled(self) -> Callable[..., Array]:
        return jax.jit(self.apply) if self.risk else self.model.compiled_apply

    def of(self, batches: Batches, params: Params | None = None) -> Float[np.ndarray, "histories inputs"]:
        """Computes some batches' inputs, with the model's own parameters or with others."""
        return self.model.collect(batches, lambda batch: self._compiled(params or self.model.params, batch, None))

    def pieces(self, requests: Iterable[Request]) -> Iterator[Piece]:
        """Computes the inputs of some histories, a shard at a time."""
        if not self.risk:
            return self.model.pieces_of(requests)
        return (
            Piece(places, ids, self.of(self.model.batches_at(encoded, cuts, ids)))
            for encoded, cuts, ids, places in requests
            if len(cuts)
        )
