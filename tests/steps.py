"""One training step, set up by hand."""

import jax
import numpy as np
from helpers import TINY, frames_of

import mpvaa_jax as mpvaa
from mpvaa_jax.embedding.model import build_network
from mpvaa_jax.training.feed import Feeder, Sampler, Topology
from mpvaa_jax.training.phases import plan_phases
from mpvaa_jax.training.step import replicate
from mpvaa_jax.views.layouts import Profile
from mpvaa_jax.views.packing import blank
from mpvaa_jax.views.timeline import encode
from mpvaa_jax.views.vocabulary import fit_vocabulary


def setting_up(**runtime):
    """A step of five or so rows of unequal fill, with dropout off and the graph trained too."""
    changes = {"model": {"dropout": 0}, "train": {"batch_size": 100}, "graph": {"frozen": False}}
    config = mpvaa.load_config(TINY, runtime={"row_tokens": 128} | runtime, **changes)
    cohort, everyone = mpvaa.Cohort.from_frames(**frames_of(100, 0)), np.ones(100, bool)
    timeline = encode(cohort, fit_vocabulary(cohort, everyone, config.views), config.views)
    sampler = Sampler(timeline, everyone, config)
    profile = Profile.measure(timeline, sampler.cuts, everyone, graphs=True)
    feeder = Feeder(timeline, profile, config, Topology(jax.local_device_count()), sampler.size)
    network, rng = build_network(config, timeline.vocabulary, profile), np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0), blank(feeder.layout), np.zeros(feeder.layout.slots))
    params = jax.tree.map(lambda shape: rng.normal(0, 0.3, shape.shape).astype(np.float32), shapes["params"])
    phase = plan_phases(network, sampler.steps)[1]
    return phase, phase.start(params), feeder.work(sampler.step(0))


def gradients(**runtime):
    phase, state, work = setting_up(**runtime)
    assert work.totals[2] > 1
    state = replicate(state)
    tally = phase.stepper.gather(phase.stepper.empty(state.params), state, work, step=7)
    return np.concatenate([np.asarray(leaf).sum(axis=0).ravel() for leaf in jax.tree.leaves(tally.gradients)])
