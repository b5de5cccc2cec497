"""CONCAT, AVG and SVD (§3.4): simple fusions of the three views' cohort-wide code tables."""

import math

import numpy as np
from jaxtyping import Float

from mpvaa_jax.config import VIEWS
from mpvaa_jax.evaluation.baselines.training import unit_rows
from mpvaa_jax.evaluation.baselines.visits import from_code_vectors
from mpvaa_jax.recipes.cohort_graph import fit_cohort_graph
from mpvaa_jax.tasks.study import Embedder, Study

_BASELINE_STEPS_PER_GRAPH_STEP = 4


def view_tables(study: Study, width: int) -> Float[np.ndarray, "codes views width"]:
    """Gives each code a vector of length 1 in each view, from graphs over all training patients."""
    seed = study.config.seed
    steps = max(1, study.config.eval.baseline_steps // _BASELINE_STEPS_PER_GRAPH_STEP)

    def fit_tables() -> Float[np.ndarray, "codes views width"]:
        graph = fit_cohort_graph(study.encoded, study.training, VIEWS, width=width, steps=steps, seed=seed)
        return unit_rows(graph.tables)

    return study.once(("tables", width, seed), fit_tables)


def concatenate_views(tables: Float[np.ndarray, "codes views width"]) -> Float[np.ndarray, "codes views*width"]:
    """Puts each code's vectors side by side."""
    return tables.reshape(len(tables), -1)


def concat(study: Study) -> Embedder:
    """Fits CONCAT, in which a code is its views' vectors side by side. Each view gets an equal share of the width."""
    view_width = math.ceil(study.width / len(VIEWS))
    concatenated = concatenate_views(view_tables(study, view_width))
    return from_code_vectors(study, concatenated[:, : study.width])


def avg(study: Study) -> Embedder:
    """Fits AVG, in which a code is the mean of its views' vectors."""
    tables = view_tables(study, study.width)
    return from_code_vectors(study, tables.mean(axis=1))


def svd(study: Study) -> Embedder:
    """Fits SVD, in which a code is the start of its row of U, where U S Vᵀ is the concatenated table."""
    concatenated = concatenate_views(view_tables(study, study.width))
    left_vectors = np.linalg.svd(concatenated, full_matrices=False).U
    return from_code_vectors(study, left_vectors[:, : study.width])
