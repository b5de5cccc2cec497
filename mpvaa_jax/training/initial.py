"""The weights that a new run starts from."""

import jax
import numpy as np
from jaxtyping import Bool

from mpvaa_jax.embedding.model import Model, Params
from mpvaa_jax.embedding.reindex import carry_over
from mpvaa_jax.errors import warn
from mpvaa_jax.model import MPVAA
from mpvaa_jax.progress import reporter
from mpvaa_jax.training.cohort_graph import fit_cohort_graph
from mpvaa_jax.training.hardware import from_first_host
from mpvaa_jax.training.journal import Journal
from mpvaa_jax.views.packing import Layout, blank
from mpvaa_jax.views.sketch import fit_sketch
from mpvaa_jax.views.timeline import Timeline


def random_params(network: MPVAA, layout: Layout) -> Params:
    key, mix = jax.random.key(network.config.seed), np.zeros(layout.slots, np.float32)
    return jax.device_get(jax.jit(network.init)(key, blank(layout), mix)["params"])


def first_params(
    network: MPVAA,
    layout: Layout,
    timeline: Timeline,
    training: Bool[np.ndarray, " patients"],
    journal: Journal,
) -> Params:
    config, model, params = network.config, network.config.model, random_params(network, layout)
    if model.predicts_next_visit:
        patients = np.array(timeline.vocabulary.patients, np.float32) + 0.5
        params["forecast"]["head"]["bias"] = np.log(patients / patients.sum())
    if config.train.init_from:
        params = carry_over(Model.restore(config.train.init_from), timeline.vocabulary, params)
    elif config.graph.scope == "cohort":
        reporter().say("Training the cohort-wide graph autoencoders.")
        graph = fit_cohort_graph(
            timeline, training, model.views, width=model.hidden, steps=config.graph.steps, seed=config.seed
        )
        journal.log(0, "graph", **{f"edge_auroc_{view}": value for view, value in graph.auroc.items()})
        if min(graph.auroc.values(), default=1) < 0.6:
            warn(f"A cohort-wide graph autoencoder predicts held-out edges little better than chance: {graph.auroc}.")
        params["graph"] = {"table": graph.tables}
    # No learned weight reads the sketch, so a run that starts from another fits its own.
    if model.learned < model.width:
        params["sketch"] = fit_sketch(timeline, training, model.views, model.width - model.learned, config.seed)
    return from_first_host(params)
