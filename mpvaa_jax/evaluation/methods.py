"""Every method that an evaluation can score: the run itself, its ablations (§3.6), the floors and the baselines."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.evaluation.baselines import BASELINES
from mpvaa_jax.evaluation.comparison import Entry
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.floors.counts import counts
from mpvaa_jax.evaluation.floors.forecast import forecast
from mpvaa_jax.evaluation.floors.summaries import summaries, summaries_for_boosting
from mpvaa_jax.evaluation.user_methods import of_user
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.tasks.choosing import as_list
from mpvaa_jax.tasks.digests import digest, weights_digest
from mpvaa_jax.tasks.study import Embedder, Method, Study
from mpvaa_jax.training.trainer import train_run
from mpvaa_jax.views.cuts import Cuts, has_code

_TIMELINE_ABLATIONS: dict[str, dict[str, Any]] = {
    "no-values": {"timeline.values": False},
    "no-time": {"timeline.time": False},
    "no-forecast": {"timeline.forecast_weight": 0.0},
    "no-summaries": {"timeline.summaries_scale": 0.0},
    # A step this small changes no weight, and the readout is still fitted.
    "untrained": {"train.epochs": 1, "train.learning_rate": 1e-30},
}
PAPER_ABLATIONS = ("mmaa", "mmvaa", "vaa", "mpvaa-sin")
ABLATIONS = (*PAPER_ABLATIONS, "no-graph", "no-dem", "no-lab", "no-notes", "mean-pool", *_TIMELINE_ABLATIONS)


def ablations_of(config: Config) -> list[str]:
    """Lists a run's ablations, with one for each view of its own."""
    return list(dict.fromkeys([*ABLATIONS, *(f"no-{view}" for view in config.model.views)]))


def ablated(config: Config, name: str) -> Config:
    """Makes the one change to a config that an ablation stands for.

    Examples:
        >>> ablated(mpvaa.load_config("paper"), "no-lab").model.views
        ('dem', 'notes')
    """
    views = config.model.views
    changes: dict[str, dict[str, Any]] = {
        "mpvaa": {},
        "mmaa": {"model.views": views[:1], "model.pooling": "slots"},
        "mmvaa": {"model.pooling": "concat"},
        "vaa": {"model.pooling": "last"},
        "mpvaa-sin": {"model.positions": True},
        "no-graph": {"graph.scope": "none"} | ({"model.code_vectors": True} if config.recipe == "history" else {}),
        "mean-pool": {"model.pooling": "mean"},
    }
    changes |= _TIMELINE_ABLATIONS
    if name in changes:
        return config.replace(changes[name])
    others = [view for view in views if f"no-{view}" != name]
    if not others:
        raise InputError("it would leave the network without a view")
    return config.replace({"model.views": others})


def _of_model(model: Model, cohort: Cohort) -> Embedder:
    """Encodes the cohort for a model, and gives a function from cuts to the model's vectors."""
    encoded = model.encode_cohort(cohort)

    def embed(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
        model.recipe.warn_about_long(encoded, cuts)
        return model.vectors(model.batches_at(encoded, cuts))

    return embed


def of_run(model: Model, study: Study) -> Embedder:
    """Offers the model that is being evaluated as a method. A study encodes its cohort for it only once."""
    return study.once("mpvaa", lambda: _of_model(model, study.cohort))


def _run_settings(config: Config) -> tuple[Any, ...]:
    """Lists the sections that decide what a run learns, besides `views`."""
    shared = (config.graph, config.model, config.train)
    return (*shared, config.timeline) if config.recipe == "timeline" else shared


def retrained(name: str, folder: epath.Path) -> Method:
    """Makes a method that trains the run's config again with one change, as a run of its own that can resume."""

    def method(study: Study) -> Embedder:
        config = ablated(study.config, name)
        config = config.replace({"split.file": "", "runtime.distributed": False, "runtime.coordinator": ""})
        cohort = dataclasses.replace(study.cohort, patients=study.cohort.patients.assign(part=study.parts))
        key = digest(config.views, *_run_settings(config), study.cohort.fingerprint, study.parts.astype(str))
        run = RunFolder(folder / f"{name}-seed{config.seed}-{key[:8]}")
        model = train_run(cohort, config, run, store_vectors=False)
        return _of_model(model, study.cohort)

    return method


def _with_zeros(baseline: Method) -> Method:
    """Extends a baseline, which reads codes, to the histories that have none. Those get a vector of zeros."""

    def method(study: Study) -> Embedder:
        if not len(study.cohort.codes):
            raise InputError("it needs codes, and the records have none")
        embed_coded = baseline(study)

        def embed(cuts: Cuts) -> Float[np.ndarray, "cuts width"]:
            is_coded = has_code(study.cohort, cuts)
            if not is_coded.any():
                raise InputError("it needs codes, and no case has one by its cut")
            coded_vectors = embed_coded(cuts[is_coded])
            vectors = np.zeros((len(cuts), coded_vectors.shape[1]), np.float32)
            vectors[is_coded] = coded_vectors
            return vectors

        return embed

    return method


def list_entries(
    model: Model, config: Config, runs_folder: epath.Path, user_methods: Mapping[str, Any]
) -> dict[str, list[Entry]]:
    """Lists each method's entry for each seed, in the order of the report. `model` is "mpvaa" at the first seed."""
    seeds = range(config.seed, config.seed + config.eval.seeds)
    run_settings = _run_settings(config)
    baseline_settings = (config.model.width, config.eval.baseline_steps, config.eval.hierarchy)

    def retrained_entry(name: str, seed: int) -> Entry:
        return Entry(name, retrained(name, runs_folder), seed, run_settings)

    the_run = Entry("mpvaa", functools.partial(of_run, model), seeds[0], weights_digest(model.params))
    other_seeds = [retrained_entry("mpvaa", seed) for seed in seeds[1:]]
    entries = {
        "mpvaa": [the_run, *other_seeds],
        "frequency": [Entry("frequency", None)],
        "history": [Entry("history", None)],
        "counts": [Entry("counts", counts)],
        "counts-gbm": [Entry("counts-gbm", counts, boosted=True)],
        "summaries": [Entry("summaries", summaries)],
        "summaries-gbm": [Entry("summaries-gbm", summaries_for_boosting, boosted=True)],
        "forecast": [Entry("forecast", forecast)],
    }
    for name, given in user_methods.items():
        entries[name] = [Entry(name, of_user(name, given), identity=None)]
    for name, method in BASELINES.items():
        entries[name] = [Entry(name, _with_zeros(method), seed, baseline_settings) for seed in seeds]
    for name in ablations_of(config):
        entries[name] = [retrained_entry(name, seed) for seed in seeds]
    return entries


def select_methods(compare: Sequence[str] | str, user_names: Iterable[str], config: Config) -> list[str]:
    """Checks the names of the methods to compare with, and expands "all"."""
    names = as_list(compare)
    known = ["all", *BASELINES, *ablations_of(config)]
    for name in names:
        if name not in known:
            raise unknown("method", name, known)
    for name in user_names:
        if name in ("mpvaa", *FLOORS, *BASELINES, *ablations_of(config)):
            raise InputError(f"{name!r} is the name of a built-in method. Give yours another.")
    if "all" in names:
        return [*names, *BASELINES, *PAPER_ABLATIONS]
    return names
