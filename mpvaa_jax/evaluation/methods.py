"""The run itself, its ablations and a user's own vectors, behind the baselines' protocol."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from mpvaa_jax.baselines.study import Embedder, Method, Study
from mpvaa_jax.batching.cuts import Cuts
from mpvaa_jax.batching.histories import warn_about_long
from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables import dates
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.trainer import train_run

PAPER_ABLATIONS = ("mmaa", "mmvaa", "vaa", "mpvaa-sin")
ABLATIONS = (*PAPER_ABLATIONS, "no-graph", "no-dem", "no-lab", "no-notes", "mean-pool")


def digest(*values: Any) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(np.ascontiguousarray(value).tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return total.hexdigest()[:16]


def ablated(config: Config, name: str) -> Config:
    views = config.model.views
    changes: dict[str, dict[str, Any]] = {
        "mpvaa": {},
        "mmaa": {"model.views": views[:1], "model.pooling": "slots"},
        "mmvaa": {"model.pooling": "concat"},
        "vaa": {"model.pooling": "last"},
        "mpvaa-sin": {"model.positions": True},
        "no-graph": {"graph.scope": "none", "model.code_vectors": True},
        "mean-pool": {"model.pooling": "mean"},
        **{f"no-{view}": {"model.views": [v for v in views if v != view]} for view in ("dem", "lab", "notes")},
    }
    return config.replace(changes[name])


def of_model(model: Model, cohort: Cohort) -> Embedder:
    timeline = model.timeline(cohort)

    def embed(cuts: Cuts) -> np.ndarray:
        warn_about_long(timeline, cuts)
        return model.vectors(model.batches_at(timeline, cuts))

    return embed


def retrained(name: str, folder: epath.Path) -> Method:
    """The run's own config and split with one change. Each is a run of its own, and resumes like one."""

    def method(study: Study) -> Embedder:
        config = ablated(study.config, name).replace(
            {"split.file": "", "runtime.distributed": False, "runtime.coordinator": ""}
        )
        cohort = dataclasses.replace(study.cohort, parts=dict(zip(study.cohort.patient_ids, study.parts, strict=True)))
        key = digest(
            config.views,
            config.graph,
            config.model,
            config.train,
            study.cohort.fingerprint,
            study.parts.astype(str),
        )
        run = RunFolder(folder / f"{name}-seed{config.seed}-{key[:8]}")
        return of_model(train_run(cohort, config, run, store_vectors=False), study.cohort)

    return method


def of_user(name: str, given: Any) -> Method:
    def method(study: Study) -> Embedder:
        cohort = study.cohort
        if hasattr(given, "fit") and hasattr(given, "embed"):
            given.fit(cohort.select(cohort.patient_ids[study.training]))

        def embed(cuts: Cuts) -> np.ndarray:
            visits = cohort.visits.iloc[cuts.visit].astype({"patient_id": str, "visit_id": str})
            at: Any = "visits"
            wanted = pd.MultiIndex.from_frame(visits[["patient_id", "visit_id"]])
            if (visits.end.to_numpy() != cuts.time).any():
                times = visits[["patient_id"]].assign(time=dates.timestamps(cuts.time) if cohort.dated else cuts.time)
                at, wanted = times.drop_duplicates(), pd.MultiIndex.from_frame(times)
            return _rows(
                name,
                given if isinstance(given, pd.DataFrame) else getattr(given, "embed", given)(cohort, at),
                wanted,
            )

        return embed

    return method


def _rows(name: str, table: Any, wanted: pd.MultiIndex) -> np.ndarray:
    levels = list(wanted.names)
    if isinstance(table, pd.DataFrame) and set(levels) <= set(table.index.names):
        table = table.reset_index()
    if not isinstance(table, pd.DataFrame) or not set(levels) <= set(table.columns):
        raise InputError(f"The vectors of {name!r} must be a DataFrame indexed by {' and '.join(levels)}.")
    table = table.astype({level: str for level in levels if level != "time"}).set_index(levels)
    if not table.index.is_unique:
        raise InputError(f"The vectors of {name!r} repeat a {levels[1]}.")
    row = table.index.get_indexer(wanted)
    if (row < 0).any():
        raise InputError(
            f"The vectors of {name!r} lack {(row < 0).sum():,} of the cases, such as {wanted[row < 0][0]}."
        )
    vectors = table.to_numpy(np.float32)[row]
    if not np.isfinite(vectors).all():
        raise InputError(f"The vectors of {name!r} are not all finite.")
    return vectors
