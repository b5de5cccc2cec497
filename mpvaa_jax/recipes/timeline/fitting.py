"""Fits the readout to what the network makes of a sample of the training patients' histories."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from mpvaa_jax.arrays import time_keys
from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.batches import QueryRows
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.outputs import slot_outputs
from mpvaa_jax.recipes.timeline.readout import fit_learned, fit_sketch
from mpvaa_jax.recipes.timeline.rows import RowShape, TimelineBatch
from mpvaa_jax.recipes.timeline.table import EventTable
from mpvaa_jax.recipes.timeline.tallies import Tallies, summarise

_SKETCH_PATIENTS = 15_000
_LEARNED_PATIENTS = 1_000
_MOST_EVENTS = 3_000_000


class ReadoutFitter:
    """Fits the parameters `sketch` and `readout`. It uses no labels, and its sample depends only on the seed."""

    def __init__(
        self, network: TimelineNetwork, table: EventTable, patients: Int[np.ndarray, " patients"], shape: RowShape
    ) -> None:
        self._network = network
        self._table = table
        self._patients = patients
        self._shape = shape

    def sketch(self) -> Params:
        """Fits the sketch of the summaries, which does not depend on the network's weights."""
        tokens = self._network.tokens

        @jax.jit
        def summaries(batch: TimelineBatch) -> jax.Array:
            return jnp.hstack(summarise(batch, Tallies.of(batch, tokens), tokens))[-len(batch.index) :]

        pieces = (np.asarray(summaries(batch))[batch.mask] for batch in self._sample(_SKETCH_PATIENTS))
        return {"sketch": fit_sketch(pieces, tokens.targets, self._network.config)}

    def readout(self, params: Params) -> Params:
        """Fits the map of the state and the forecast."""
        on_device = jax.tree.map(jnp.asarray, {name: params[name] for name in params.keys() - {"readout", "sketch"}})

        def filled_slots(batch: TimelineBatch) -> Any:
            return jax.tree.map(
                lambda values: np.asarray(values)[batch.mask], self._state_and_forecasts(on_device, batch)
            )

        pieces = [filled_slots(batch) for batch in self._learned_sample]
        state, forecasts = jax.tree.map(lambda *values: np.concatenate(values), *pieces)
        return {"readout": fit_learned(state, forecasts, self._network.tokens, self._network.config)}

    @functools.cached_property
    def _state_and_forecasts(self) -> Callable[..., Any]:
        def compute(params: Params, batch: TimelineBatch) -> Any:
            outputs = slot_outputs(self._network, params, batch, jnp.full(len(batch.index), EVEN_MIX))
            return outputs.fused.sum(axis=0), outputs.roots

        return jax.jit(compute)

    @functools.cached_property
    def _learned_sample(self) -> list[TimelineBatch]:
        return list(self._sample(_LEARNED_PATIENTS))

    def _sample(self, most_patients: int) -> Iterator[TimelineBatch]:
        """Cuts some patients' records twice each: at the end, and at a random event."""
        rng = np.random.default_rng(self._network.config.seed)
        drawn = self._table.first_few(rng.permutation(self._patients)[:most_patients], _MOST_EVENTS)
        in_order, patient = np.unique(drawn, return_inverse=True)
        events = self._table.excerpt(in_order)
        last = events.first[patient + 1] - 1
        event = np.concatenate([last, rng.integers(events.first[patient], last + 1)])

        event_keys = time_keys(events.patient, events.hours)
        stop = np.searchsorted(event_keys, event_keys[event], side="right")
        rows = QueryRows(events, self._table.patient_hash[in_order], self._shape)
        return (batch for _, batch in rows.pack(events.patient[event], stop, events.hours[event]))
