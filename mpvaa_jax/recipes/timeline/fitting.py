"""Fits the readout and the sketch to a sample of the training patients' histories."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from mpvaa_jax.model.pooling import EVEN_MIX
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.batches import QueryRows
from mpvaa_jax.recipes.timeline.moments import PACE
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.readout import fit_learned, learned_width, root_risks
from mpvaa_jax.recipes.timeline.rows import RowShape, TimelineBatch
from mpvaa_jax.recipes.timeline.sketch import Sketcher
from mpvaa_jax.recipes.timeline.table import EventTable

FITTED = ("base", "readout", "sketch")
"""The parameters that are fitted to a run's own patients, and never trained."""
_SKETCH_PATIENTS = 15_000
_LEARNED_PATIENTS = 1_000
_MOST_EVENTS = 3_000_000


def fitted_shapes(network: TimelineNetwork) -> Params:
    """Works out the shapes of the `FITTED` parameters."""

    def arrays(**shapes: tuple[int, ...]) -> Params:
        return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items() if all(shape)}

    model = network.config.model
    learned = learned_width(network.config)
    sketched = model.width - learned
    targets = len(network.targets)
    risks = (len(network.horizon_hours), len(network.targets.in_vector))
    shapes = {"base": arrays(past=(targets,), patients=(targets,), log_rates=(targets, len(network.bin_hours)))}
    shapes["readout"] = arrays(rotation=(model.width, model.width), risk_weights=(*risks, learned), risk_means=risks)
    shapes["readout"] |= arrays(state_weights=(model.hidden, learned), state_means=(model.hidden,))
    if sketched:
        columns = len(Sketcher(network.tokens).names)
        shapes["sketch"] = arrays(weights=(columns, sketched), means=(columns,))
        shapes["sketch"] |= arrays(pace_weights=(PACE, sketched), pace_means=(PACE,))
    return shapes


def state_and_roots(network: TimelineNetwork, batch: TimelineBatch) -> tuple[jax.Array, jax.Array]:
    """Gives what the readout is fitted to."""
    state = network.encode(batch, jnp.full(len(batch.index), EVEN_MIX)).fused.sum(axis=0)
    return state, root_risks(network, state, batch)


@dataclass(frozen=True, eq=False)
class ReadoutFitter:
    """Fits the parameters `sketch` and `readout`. It uses no labels, and its sample depends only on the seed.

    `compiled` is the network's `state_and_roots`, under jit.
    """

    network: TimelineNetwork
    table: EventTable
    patients: Int[np.ndarray, " patients"]
    shape: RowShape
    compiled: Callable[..., Any]

    def sketch(self) -> Params:
        """Fits the sketch of the summaries, which does not depend on the network's weights."""
        config = self.network.config
        width = config.model.width - learned_width(config)
        if not width:
            return {}
        sketcher = Sketcher(self.network.tokens)
        return {
            "sketch": sketcher.fit(self._sample(_SKETCH_PATIENTS), width, config.timeline.summaries_scale, config.seed)
        }

    def readout(self, params: Params) -> Params:
        """Fits the map of the state and the risks."""
        on_device = jax.tree.map(jnp.asarray, {name: params[name] for name in params.keys() - {"readout", "sketch"}})
        pieces = [
            [np.asarray(values)[batch.mask] for values in self.compiled({"params": on_device}, batch)]
            for batch in self._learned_sample
        ]
        state, roots = map(np.concatenate, zip(*pieces, strict=True))
        return {"readout": fit_learned(state, roots.swapaxes(0, 1), self.network)}

    @functools.cached_property
    def _learned_sample(self) -> list[TimelineBatch]:
        return list(self._sample(_LEARNED_PATIENTS))

    def _sample(self, most_patients: int) -> Iterator[TimelineBatch]:
        """Cuts some patients' records twice each: at the end, and at a random event."""
        rng = np.random.default_rng(self.network.config.seed)
        drawn = self.table.first_few(rng.permutation(self.patients)[:most_patients], _MOST_EVENTS)
        in_order, patient = np.unique(drawn, return_inverse=True)
        events = self.table.excerpt(in_order)
        last = events.first[patient + 1] - 1
        event = np.concatenate([last, rng.integers(events.first[patient], last + 1)])
        asked = (events.patient[event], events.stops(events.patient[event], events.hours[event]), events.hours[event])
        rows = QueryRows(events, self.table.patient_hash[in_order], self.shape)
        return (batch for _, batch in rows.pack(*asked))
