"""Patient vectors from health records, with the Mixed Pooling Multi-View Attention Autoencoder.

Names load on first use, so importing this package imports neither JAX nor pandas.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpvaa_jax.analysis.attribution import Explanation, explain
    from mpvaa_jax.analysis.neighbours import similar
    from mpvaa_jax.analysis.scores import next_diagnoses, reconstruction_score
    from mpvaa_jax.analysis.subtypes.finding import Subtypes, cluster
    from mpvaa_jax.api import evaluate, export, fit, prepare, read, restore, restore_predictor, train
    from mpvaa_jax.config import Config, load_config
    from mpvaa_jax.embedding.model import Model
    from mpvaa_jax.embedding.vector_files import load_embeddings
    from mpvaa_jax.errors import DataWarning, InputError, TrainingError
    from mpvaa_jax.estimator import PatientEmbedder
    from mpvaa_jax.records.cohort import Cohort
    from mpvaa_jax.tasks.predictors.predictor import Predictor

__all__ = [
    "Cohort", "Config", "DataWarning", "Explanation", "InputError", "Model", "PatientEmbedder", "Predictor",
    "Subtypes", "TrainingError", "cluster", "evaluate", "explain", "export", "fit", "load_config", "load_embeddings",
    "next_diagnoses", "prepare", "read", "reconstruction_score", "restore", "restore_predictor", "similar", "train",
]  # fmt: skip
_MODULES = {
    "analysis.attribution": ("Explanation", "explain"),
    "analysis.neighbours": ("similar",),
    "analysis.scores": ("next_diagnoses", "reconstruction_score"),
    "analysis.subtypes.finding": ("Subtypes", "cluster"),
    "api": ("evaluate", "export", "fit", "prepare", "read", "restore", "restore_predictor", "train"),
    "config": ("Config", "load_config"),
    "embedding.model": ("Model",),
    "embedding.vector_files": ("load_embeddings",),
    "errors": ("DataWarning", "InputError", "TrainingError"),
    "tasks.predictors.predictor": ("Predictor",),
    "records.cohort": ("Cohort",),
    "estimator": ("PatientEmbedder",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("mpvaa-jax")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
