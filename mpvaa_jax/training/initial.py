"""The weights that a new run starts from."""

from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Bool

from mpvaa_jax.config import VIEWS
from mpvaa_jax.embedding.model import Model, Params
from mpvaa_jax.embedding.reindex import carry_over
from mpvaa_jax.errors import warn
from mpvaa_jax.model import MPVAA
from mpvaa_jax.progress import reporter
from mpvaa_jax.training.cohort_graph import fit_cohort_graph
from mpvaa_jax.training.hardware import from_first_host
from mpvaa_jax.training.journal import Journal
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.packing import Layout, blank
from mpvaa_jax.views.sketch import fit_sketch
from mpvaa_jax.views.timeline import Timeline


def random_params(network: MPVAA, layout: Layout) -> Params:
    key, mix = jax.random.key(network.config.seed), np.zeros(layout.slots, np.float32)
    return jax.device_get(jax.jit(network.init)(key, blank(layout), mix)["params"])


def _without_unread_rows(params: Params, timeline: Timeline, cuts: Cuts) -> Params:
    """Zeroes the input vectors of whatever no training history holds.

    Training never moves those, so they would add a random vector to each patient who does have it.
    """
    vocabulary, patient = timeline.vocabulary, timeline.cohort.visit_patient
    latest_cut = np.full(len(timeline.cohort.patient_ids), -1)
    np.maximum.at(latest_cut, patient[cuts.visit], cuts.visit)
    visit_is_read = (np.arange(len(patient)) <= latest_cut[patient]) & timeline.cohort.coded

    def unread(facts: Facts, count: int) -> Bool[np.ndarray, " count"]:
        return np.bincount(facts.value[visit_is_read[facts.owner]], minlength=count) == 0

    codes = unread(timeline.tokens, len(vocabulary.codes))
    features = np.concatenate([unread(timeline.features[view], len(vocabulary.features[view])) for view in VIEWS])
    unknown_code = np.flatnonzero(codes[:1])
    rows = {
        "code_vectors": codes,
        "counts/codes": codes,
        "feature_vectors": features,
        "counts/features": features,
        "recency": slice(np.bincount(patient[visit_is_read]).max(), None),
        "graph/w0": unknown_code,
        "graph/table": unknown_code,
    }
    flat: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    for path in rows.keys() & flat.keys():
        flat[path] = np.array(flat[path])
        flat[path][rows[path]] = 0
    return traverse_util.unflatten_dict(flat, sep="/")


def first_params(
    network: MPVAA,
    layout: Layout,
    timeline: Timeline,
    training: Bool[np.ndarray, " patients"],
    cuts: Cuts,
    journal: Journal,
) -> Params:
    config, model, params = network.config, network.config.model, random_params(network, layout)
    if model.predicts_next_visit:
        patients = np.array(timeline.vocabulary.patients, np.float32) + 0.5
        params["forecast"]["head"]["bias"] = np.log(patients / patients.sum())
    if config.graph.scope == "cohort" and not config.train.init_from:
        reporter().say("Training the cohort-wide graph autoencoders.")
        graph = fit_cohort_graph(
            timeline, training, model.views, width=model.hidden, steps=config.graph.steps, seed=config.seed
        )
        journal.log(0, "graph", **{f"edge_auroc_{view}": value for view, value in graph.auroc.items()})
        if min(graph.auroc.values(), default=1) < 0.6:
            warn(f"A cohort-wide graph autoencoder predicts held-out edges little better than chance: {graph.auroc}.")
        params["graph"] = {"table": graph.tables}
    params = _without_unread_rows(params, timeline, cuts)
    if config.train.init_from:
        params = carry_over(Model.restore(config.train.init_from), timeline.vocabulary, params)
    # No learned weight reads the sketch, so a run that starts from another fits its own.
    if model.learned < model.width:
        params["sketch"] = fit_sketch(timeline, training, model.views, model.width - model.learned, config.seed)
    return from_first_host(params)
