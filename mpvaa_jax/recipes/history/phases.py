"""What is trained when: first the graph autoencoder (§2.1.2), and then the rest (eq. 21)."""

import functools
from typing import Any

import jax.numpy as jnp
import optax

from mpvaa_jax.model.mpvaa import MPVAA
from mpvaa_jax.model.pooling import EVEN_MIX, draw_mix
from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.history.losses import graph_loss, next_visit_loss, reconstruction_loss
from mpvaa_jax.recipes.optimizer import build_optimizer
from mpvaa_jax.recipes.protocol import Keys, Losses, Phase
from mpvaa_jax.views.batch import Batch


def _graph_losses(network: MPVAA, params: Params, batch: Batch, keys: Keys | None) -> Losses:
    logits: Any = network.apply({"params": params}, batch, method=MPVAA.graph_logits)
    return {"edges": graph_loss(logits, batch)}


def _model_losses(network: MPVAA, params: Params, batch: Batch, keys: Keys | None) -> Losses:
    model = network.config.model
    mix = jnp.full(batch.index.shape, EVEN_MIX) if keys is None else draw_mix(keys.mix, batch.patient)
    rngs = {"dropout": keys.dropout} if keys and model.dropout else {}
    predictions: Any = network.apply({"params": params}, batch, mix, rngs=rngs)
    losses = {}
    if predictions.next_visit is not None:
        losses["next_visit"] = model.next_visit_weight * next_visit_loss(predictions.next_visit, batch)
    # The variance loss is always zero. It is here for its gradient.
    losses["reconstruction"] = reconstruction_loss(predictions, batch).sum() + predictions.variance_loss
    return losses


def plan_phases(network: MPVAA, epoch_steps: int) -> list[Phase]:
    """Plans the two phases of a run.

    Returns the graph's phase and the model's. The first has no steps unless each history has a graph of its own and the
    run starts from random weights.
    """
    config = network.config
    pretrains = config.graph.scope == "patient" and not config.train.init_from
    graph_steps = config.graph.steps if pretrains else 0
    model_steps = config.train.epochs_for(epoch_steps) * epoch_steps
    frozen_later = {"sketch", "graph"} if config.graph.frozen else {"sketch"}
    graph_phase = Phase(
        name="graph",
        title="Graph autoencoder",
        steps=range(graph_steps),
        loss_names=("edges",),
        row_losses=functools.partial(_graph_losses, network),
        optimizer=optax.adam(config.graph.learning_rate),
        trains=lambda name: name == "graph",
    )
    model_phase = Phase(
        name="model",
        title="Training",
        steps=range(graph_steps, graph_steps + model_steps),
        loss_names=("reconstruction", "next_visit") if config.model.predicts_next_visit else ("reconstruction",),
        row_losses=functools.partial(_model_losses, network),
        optimizer=build_optimizer(config.train, model_steps),
        trains=lambda name: name not in frozen_later,
        average=config.train.average,
    )
    return [graph_phase, model_phase]
