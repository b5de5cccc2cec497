"""One training step of either network, set up by hand."""

import jax
import numpy as np
from helpers import TINY, TINY_SKETCH, frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.history.packing import blank
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.training.state import first_state, replicate
from mpvaa_jax.training.step import Stepper
from mpvaa_jax.views.encoded import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary

NETWORKS = ("timeline", "history")


def untrained_recipe(config, cohort):
    """Gives the recipe and the encoded cohort, with every patient for training."""
    everyone = np.ones(len(cohort), bool)
    kind = recipe_class(config)
    encoded = encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views)
    encoded = encode(cohort, kind.complete_vocabulary(config, encoded, everyone), config.views)
    config = config.replace({"model.views": config.model.views or encoded.vocabulary.events.views})
    return kind(config, encoded.vocabulary, kind.measure(config, encoded, everyone)), encoded


def random_weights(network, batch, mix):
    """Draws every weight, those that start at zero too, and compiles nothing."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), batch, mix)
    return jax.tree.map(
        lambda shape: jax.device_put(rng.normal(0, 0.3, shape.shape).astype(np.float32)), shapes["params"]
    )


def random_params(recipe):
    """Draws all of a timeline recipe's parameters, the fitted ones too."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: jax.device_put(rng.normal(0, 0.3, shape.shape).astype(np.float32)), recipe.param_shapes()
    )


def setting_up(network, **runtime):
    """A step of five or so rows of unequal fill, with dropout off. The history network trains its graph too."""
    changes = {"model": {"dropout": 0}, "train": {"batch_size": 100}, "runtime": {"row_tokens": 128} | runtime}
    if network == "history":
        config = mpvaa.load_config(TINY_SKETCH, graph={"frozen": False}, **changes)
    else:
        config = mpvaa.load_config(TINY, **changes)
    recipe, encoded = untrained_recipe(config, mpvaa.Cohort.from_frames(**frames_of(100, 0)))
    feed = recipe.feed(encoded, np.full(100, "train"), Topology(jax.local_device_count()))
    if network == "history":
        params = random_weights(recipe.network, blank(feed.layout), np.zeros(feed.layout.slots))
        work = feed.work(feed.sampler.step(0))
    else:
        params = random_params(recipe)
        params["hazards"] = jax.tree.map(lambda weights: weights / 10, params["hazards"])
        params["base"]["log_rates"] -= 8
        work = feed.training_work(0, 0)
    assert min(work.totals.values()) > 1
    phase = recipe.phases(feed.epoch_steps)[-1]
    return Stepper(phase, config.seed), replicate(first_state(phase, params)), work


def gradients(network, **runtime):
    stepper, state, work = setting_up(network, **runtime)
    sums = stepper.accumulate(stepper.empty_accumulator(state), state, work, step=7)
    return np.concatenate([np.asarray(leaf).sum(axis=0).ravel() for leaf in jax.tree.leaves(sums.gradients)])
