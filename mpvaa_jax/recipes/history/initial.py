"""The weights that a new run starts from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Bool, Float

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.errors import warn
from mpvaa_jax.model.mpvaa import MPVAA
from mpvaa_jax.progress import reporter
from mpvaa_jax.recipes.axes import Params, VocabularyAxes
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph
from mpvaa_jax.recipes.history.packing import Layout, blank
from mpvaa_jax.recipes.history.sampler import Sampler
from mpvaa_jax.recipes.history.sketch import fit_sketch
from mpvaa_jax.recipes.protocol import Donor
from mpvaa_jax.views.cuts import Cuts
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.facts import Facts

_POOR_EDGE_AUROC = 0.6


def random_params(network: MPVAA, layout: Layout) -> Params:
    """Draws a network's parameters from its config's seed."""
    key = jax.random.key(network.config.seed)
    mix = np.zeros(layout.slots, np.float32)
    return jax.device_get(jax.jit(network.init)(key, blank(layout), mix)["params"])


def _without_unread_rows(params: Params, encoded: EncodedCohort, cuts: Cuts) -> Params:
    """Zeroes the input vectors of whatever no training history holds.

    Training never moves those, so they would add a random vector to each patient who does have it.
    """
    vocabulary = encoded.vocabulary
    patient = encoded.cohort.visit_patient
    latest_cut = np.full(len(encoded.cohort.patient_ids), -1)
    np.maximum.at(latest_cut, patient[cuts.visit], cuts.visit)
    visit_is_read = (np.arange(len(patient)) <= latest_cut[patient]) & encoded.cohort.coded

    def unread(facts: Facts, count: int) -> Bool[np.ndarray, " count"]:
        return np.bincount(facts.value[visit_is_read[facts.owner]], minlength=count) == 0

    codes = unread(encoded.tokens, len(vocabulary.codes))
    features = np.concatenate([unread(encoded.features[view], len(vocabulary.features[view])) for view in VIEWS])
    most_visits = np.bincount(patient[visit_is_read]).max()
    unknown_code = np.flatnonzero(codes[:1])
    rows = {
        "code_vectors": codes,
        "counts/codes": codes,
        "feature_vectors": features,
        "counts/features": features,
        "recency": slice(most_visits, None),
        "graph/w0": unknown_code,
        "graph/table": unknown_code,
    }
    by_path: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    for path in rows.keys() & by_path.keys():
        by_path[path] = np.array(by_path[path])
        by_path[path][rows[path]] = 0
    return traverse_util.unflatten_dict(by_path, sep="/")


def _cohort_tables(
    config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"], log: Callable[..., None]
) -> Float[np.ndarray, "codes views hidden"]:
    reporter().say("Training the cohort-wide graph autoencoders.")
    graph = fit_cohort_graph(
        encoded, training, config.model.views, width=config.model.hidden, steps=config.graph.steps, seed=config.seed
    )
    log("graph", **{f"edge_auroc_{view}": value for view, value in graph.auroc.items()})
    if min(graph.auroc.values(), default=1) < _POOR_EDGE_AUROC:
        warn(f"A cohort-wide graph autoencoder predicts held-out edges little better than chance: {graph.auroc}.")
    return graph.tables


def initial_params(
    network: MPVAA,
    layout: Layout,
    axes: VocabularyAxes,
    encoded: EncodedCohort,
    training: Bool[np.ndarray, " patients"],
    donor: Donor | None,
    log: Callable[..., None],
) -> Params:
    """Makes random weights, and puts in those that are fitted before training or taken from a donor.

    `log` is called as `log(phase_name, **values)` to add a line to metrics.jsonl.
    """
    config = network.config
    model = config.model
    params = random_params(network, layout)
    if model.predicts_next_visit:
        patients = np.array(encoded.vocabulary.patients, np.float32) + 0.5
        params["forecast"]["head"]["bias"] = np.log(patients / patients.sum())
    if config.graph.scope == "cohort" and donor is None:
        params["graph"] = {"table": _cohort_tables(config, encoded, training, log)}
    params = _without_unread_rows(params, encoded, Sampler(encoded, training, config).cuts)
    if donor is not None:
        params = axes.carry_over(donor.params, donor.vocabulary, encoded.vocabulary, fresh=params)
    # No learned weight reads the sketch, so a run that starts from another fits its own.
    if model.learned < model.width:
        params["sketch"] = fit_sketch(encoded, training, model.views, model.width - model.learned, config.seed)
    return params
