"""One training step, set up by hand."""

import jax
import numpy as np
from helpers import TINY, frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.batching.layouts import Profile
from mpvaa_jax.batching.packing import blank
from mpvaa_jax.recipes.history.recipe import HistoryRecipe
from mpvaa_jax.recipes.history.sampler import Sampler
from mpvaa_jax.recipes.protocol import Topology
from mpvaa_jax.training.state import first_state, replicate
from mpvaa_jax.training.step import Stepper
from mpvaa_jax.views.timeline import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary


def setting_up(**runtime):
    """A step of five or so rows of unequal fill, with dropout off and the graph trained too."""
    changes = {"model": {"dropout": 0}, "train": {"batch_size": 100}, "graph": {"frozen": False}}
    config = mpvaa.load_config(TINY, runtime={"row_tokens": 128} | runtime, **changes)
    cohort, everyone = mpvaa.Cohort.from_frames(**frames_of(100, 0)), np.ones(100, bool)
    timeline = encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views)
    profile = Profile.measure(timeline, Sampler(timeline, everyone, config).cuts, everyone, graphs=True)
    recipe, rng = HistoryRecipe(config, timeline.vocabulary, profile), np.random.default_rng(0)
    feed = recipe.feed(timeline, np.full(100, "train"), Topology(jax.local_device_count()))
    shapes = jax.eval_shape(recipe.network.init, jax.random.key(0), blank(feed.layout), np.zeros(feed.layout.slots))
    params = jax.tree.map(lambda shape: rng.normal(0, 0.3, shape.shape).astype(np.float32), shapes["params"])
    phase = recipe.phases(feed.epoch_steps)[1]
    return Stepper(phase, config.seed), replicate(first_state(phase, params)), feed.work(feed.sampler.step(0))


def gradients(**runtime):
    stepper, state, work = setting_up(**runtime)
    assert work.totals["edges"] > 1
    sums = stepper.accumulate(stepper.empty_accumulator(state), state, work, step=7)
    return np.concatenate([np.asarray(leaf).sum(axis=0).ravel() for leaf in jax.tree.leaves(sums.gradients)])
