"""CONCAT, AVG and SVD: simple fusions of the three views' cohort-wide code tables."""

import math

import numpy as np
from jaxtyping import Float

from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.baselines.trainer import unit_rows
from mpvaa_jax.baselines.visits import from_code_vectors
from mpvaa_jax.config import VIEWS
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph


def view_tables(study: Study, width: int) -> Float[np.ndarray, "codes views width"]:
    """Each vector has length 1, so that the views count equally."""
    seed, steps = study.config.seed, max(1, study.config.eval.baseline_steps // 4)

    def make() -> np.ndarray:
        return unit_rows(
            fit_cohort_graph(study.timeline, study.training, VIEWS, width=width, steps=steps, seed=seed).tables
        )

    return study.once(("tables", width, seed), make)


def concat(study: Study) -> Embedder:
    tables = view_tables(study, math.ceil(study.width / len(VIEWS)))
    return from_code_vectors(study, tables.reshape(len(tables), -1)[:, : study.width])


def avg(study: Study) -> Embedder:
    return from_code_vectors(study, view_tables(study, study.width).mean(axis=1))


def svd(study: Study) -> Embedder:
    """A code's row of U, where U S Vᵀ is the concatenated table."""
    tables = view_tables(study, study.width)
    return from_code_vectors(
        study, np.linalg.svd(tables.reshape(len(tables), -1), full_matrices=False)[0][:, : study.width]
    )
