"""What is trained when: first the graph autoencoder, then the rest."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mpvaa_jax.config import TrainConfig
from mpvaa_jax.embedding.model import Params
from mpvaa_jax.model import MPVAA
from mpvaa_jax.model.losses import graph_loss, next_visit_loss, reconstruction_loss
from mpvaa_jax.model.mpvaa import WIDE
from mpvaa_jax.model.pooling import draw_mix
from mpvaa_jax.training.step import Keys, State, Stepper
from mpvaa_jax.views import Batch


@dataclass(frozen=True)
class Phase:
    name: str
    steps: range
    """Counted from the start of the run."""
    stepper: Stepper
    graph: bool
    """Whether the graph's weights are trained."""
    averaged: bool = False

    def start(self, params: Params) -> State:
        trains = {"graph": self.graph, "sketch": False}
        trained = {k: v for k, v in params.items() if trains.get(k, self.name == "model")}
        frozen = {k: v for k, v in params.items() if k not in trained}
        return State(trained, frozen, jax.jit(self.stepper.optimizer.init)(trained), trained if self.averaged else None)


def _optimizer(config: TrainConfig, steps: int) -> optax.GradientTransformation:
    rate, warmup = config.learning_rate, min(config.warmup_steps, steps // 5)
    schedule = optax.constant_schedule(rate)
    if config.schedule == "cosine":
        schedule = optax.cosine_decay_schedule(rate, steps - warmup, alpha=0.02)
    if warmup:
        schedule = optax.join_schedules([optax.linear_schedule(rate / warmup, rate, warmup), schedule], [warmup])
    adam = optax.adamw(schedule, weight_decay=config.weight_decay, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
    return optax.chain(optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(), adam)


def plan_phases(network: MPVAA, epoch_steps: int, *, pretrain: bool = True) -> list[Phase]:
    config = network.config

    def of_graph(params: Params, batch: Batch, keys: Keys | None) -> Float[Array, " 3"]:
        z: Any = network.apply({"params": params}, batch, method=MPVAA.graph_logits)
        return jnp.array([0, 0, graph_loss(z, batch)])

    def of_model(params: Params, batch: Batch, keys: Keys | None) -> Float[Array, " 3"]:
        mix = jnp.full(batch.index.shape, 0.5) if keys is None else draw_mix(keys[0], batch.patient)
        rngs = {"dropout": keys[1]} if keys and config.model.dropout else {}
        predictions: Any = network.apply({"params": params}, batch, mix, rngs=rngs)
        ahead = 0 if predictions.next_visit is None else next_visit_loss(predictions.next_visit, batch)
        own = reconstruction_loss(predictions, batch).sum() + predictions.spread_loss
        return jnp.array([own, config.model.next_visit_weight * ahead, 0])

    first = config.graph.steps if config.graph.scope == "patient" and pretrain else 0
    steps, average = config.train.epochs_for(epoch_steps) * epoch_steps, config.train.average
    graph = Stepper(of_graph, optax.adam(config.graph.learning_rate), config.seed, 0.0)
    model = Stepper(of_model, _optimizer(config.train, steps), config.seed, average, wide=config.model.hidden >= WIDE)
    return [
        Phase("graph", range(first), graph, graph=True),
        Phase("model", range(first, first + steps), model, graph=not config.graph.frozen, averaged=average > 0),
    ]
