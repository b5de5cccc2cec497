"""The weights that a new run starts from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Int
from scipy.special import logit

from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.protocol import Donor
from mpvaa_jax.recipes.timeline.decoder import PAST, SPEEDUP
from mpvaa_jax.recipes.timeline.graph import fit_graph
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.rows import RowShape, blank_row
from mpvaa_jax.recipes.timeline.table import EventTable

_PAST_SHARE = 0.7
_FUTURE_SHARE = 0.4
"""Rough guesses at the chance that one of a patient's events is in the past of a moment, or in one of its futures."""
_FITTED = ("readout", "sketch")
"""A run that starts from another fits these anew."""


def _init(network: TimelineNetwork, transform: Callable[..., Any]) -> Params:
    """Calls the network's `init` as `transform(init, *arguments)`, on the smallest row."""
    shape = RowShape(moments=1, slots=1, entries=1)
    mix = np.zeros(shape.moments + shape.slots, np.float32)
    return transform(network.init, jax.random.key(network.config.seed), blank_row(shape), mix)["params"]


def network_shapes(network: TimelineNetwork) -> Params:
    """Works out the shapes of the network's own parameters."""
    return _init(network, jax.eval_shape)


def _random_params(network: TimelineNetwork) -> Params:
    return jax.device_get(_init(network, lambda init, *arguments: jax.jit(init)(*arguments)))


def _with_base_rates(params: Params, network: TimelineNetwork, patients: int) -> Params:
    """Starts each target's bias near its frequency, which Adam would take many steps to reach."""
    tokens = network.tokens
    share = np.zeros(tokens.targets)
    is_target = tokens.target >= 0
    share[tokens.target[is_target]] = (tokens.patients[is_target] / patients).clip(1e-6, 1)
    for name in network.heads:
        bias = np.zeros(tokens.columns, np.float32)
        bias[: tokens.targets] = logit(share * (_PAST_SHARE if name == PAST else _FUTURE_SHARE)) / SPEEDUP
        params["decoder"][name]["bias"] = bias
    return params


def _with_donor(params: Params, donor: Donor, axes: VocabularyAxes, network: TimelineNetwork) -> Params:
    """Takes over the weights that both networks have. A view or a future that the donor lacked starts fresh."""
    fresh: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    trained = {name: weights for name, weights in donor.params.items() if name not in _FITTED}
    shared = {path: weights for path, weights in traverse_util.flatten_dict(trained, sep="/").items() if path in fresh}
    moved = axes.carry_over(
        traverse_util.unflatten_dict(shared, sep="/"), donor.vocabulary, network.tokens.vocabulary, params
    )
    return traverse_util.unflatten_dict(fresh | traverse_util.flatten_dict(moved, sep="/"), sep="/")


def initial_params(
    network: TimelineNetwork,
    axes: VocabularyAxes,
    table: EventTable,
    patients: Int[np.ndarray, " patients"],
    donor: Donor | None,
    log: Callable[..., None],
) -> Params:
    """Makes random weights, and puts in the graph's vectors or a donor's weights.

    `log` is called as `log(phase_name, **values)` to add a line to metrics.jsonl. Returns the network's own parameters,
    as NumPy arrays. The readout is not among them.
    """
    config = network.config
    params = _with_base_rates(_random_params(network), network, len(patients))
    # Training reads few codes as the unknown one, or none, so it must not start as a random vector.
    params["inputs"] = np.array(params["inputs"])
    params["inputs"][0] = 0
    if donor is not None:
        return _with_donor(params, donor, axes, network)
    if config.graph.scope != "none":
        reporter().say("Training the cohort-wide graph autoencoder.")
        params["graph"], auroc = fit_graph(
            table, patients, width=config.model.hidden, steps=config.graph.steps, seed=config.seed
        )
        if auroc is not None:
            log("graph", edge_auroc=auroc)
    return params
