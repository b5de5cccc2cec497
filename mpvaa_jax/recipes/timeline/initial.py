"""The weights that a new run starts from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Int

from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.protocol import Donor
from mpvaa_jax.recipes.timeline.adapting import started_from_names
from mpvaa_jax.recipes.timeline.base_rates import fit_base
from mpvaa_jax.recipes.timeline.fitting import FITTED
from mpvaa_jax.recipes.timeline.graph import fit_graph
from mpvaa_jax.recipes.timeline.network import TimelineNetwork
from mpvaa_jax.recipes.timeline.rows import RowShape, blank_row
from mpvaa_jax.recipes.timeline.table import event_table
from mpvaa_jax.recipes.timeline.vocabulary import Tokens
from mpvaa_jax.views.encoded import EncodedCohort

_NOT_TAKEN_OVER = (*FITTED, "hazards/bin_biases")
"""These go with a run's own patients and its own bins of time."""


def _init(network: TimelineNetwork, transform: Callable[..., Any]) -> Params:
    """Calls the network's `init` as `transform(init, *arguments)`, on the smallest row."""
    shape = RowShape(moments=1, slots=1, entries=1)
    mix = np.zeros(shape.slots, np.float32)
    return transform(network.init, jax.random.key(network.config.seed), blank_row(shape), mix)["params"]


def network_shapes(network: TimelineNetwork) -> Params:
    """Works out the shapes of the network's own parameters."""
    return _init(network, jax.eval_shape)


def _random_params(network: TimelineNetwork) -> Params:
    return jax.device_get(_init(network, lambda init, *arguments: jax.jit(init)(*arguments)))


def _with_donor(params: Params, donor: Donor, axes: VocabularyAxes, tokens: Tokens, encoded: EncodedCohort) -> Params:
    """Takes over the weights that both networks have. A view or a decoder that the donor lacked starts fresh."""
    fresh: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    trained: dict[Any, Any] = traverse_util.flatten_dict(donor.params, sep="/")
    shared = {path: trained[path] for path in fresh if path in trained and not path.startswith(_NOT_TAKEN_OVER)}
    moved = axes.carry_over(traverse_util.unflatten_dict(shared, sep="/"), donor.vocabulary, tokens.vocabulary, params)
    moved = started_from_names(moved, encoded, tokens, Tokens(donor.vocabulary))
    return traverse_util.unflatten_dict(fresh | traverse_util.flatten_dict(moved, sep="/"), sep="/")


def initial_params(
    network: TimelineNetwork,
    axes: VocabularyAxes,
    encoded: EncodedCohort,
    patients: Int[np.ndarray, " patients"],
    donor: Donor | None,
    log: Callable[..., None],
) -> Params:
    """Makes random weights, and puts in the graph's vectors or a donor's weights.

    `log` is called as `log(phase_name, **values)` to add a line to metrics.jsonl. Returns the network's own parameters
    and its base rates, as NumPy arrays.
    """
    config = network.config
    table = event_table(encoded, network.tokens, network.clock)
    params: Params = _random_params(network) | {"base": fit_base(table, network.targets, patients, config.seed)}
    # Training reads few codes as the unknown one, or none, so it must not start as a random vector.
    params["inputs"] = np.array(params["inputs"])
    params["inputs"][0] = 0
    if donor is not None:
        return _with_donor(params, donor, axes, network.tokens, encoded)
    if config.graph.scope != "none":
        reporter().say("Training the cohort-wide graph autoencoder.")
        params["graph"], auroc = fit_graph(
            table, patients, width=config.model.hidden, steps=config.graph.steps, seed=config.seed
        )
        if auroc is not None:
            log("graph", edge_auroc=auroc)
    return params
