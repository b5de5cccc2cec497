"""read, train, restore, evaluate: the steps in order. Each imports what it needs, so `read` needs no JAX."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpvaa_jax.config import Config, load_config
from mpvaa_jax.errors import InputError
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.sources import read_folder
from mpvaa_jax.records.tables.table import TableLike

if TYPE_CHECKING:
    from mpvaa_jax.embedding import Model

PathLike = str | os.PathLike[str]


def read(path: PathLike, **options: Any) -> Cohort:
    """Reads a folder of plain tables, MIMIC-III, MIMIC-IV, MEDS or OMOP. Keywords are the `data.*` options."""
    return read_folder(path, Config().replace({"data": options}).data)


def train(
    cohort: Cohort, config: PathLike | Config = "default", out: PathLike | None = None, **changes: Any
) -> "Model":
    """Trains, or resumes the run in `out`, and returns the model that was best on validation patients.

    Keywords change the config: `train(cohort, "default", seed=1, model={"width": 128})`.
    Without `out`, the run goes to a new folder under `runs/`.
    """
    from mpvaa_jax.runs.folder import RunFolder, new_run_path
    from mpvaa_jax.training.trainer import train_run

    if not isinstance(cohort, Cohort):
        raise InputError(f"Expected a Cohort, not {type(cohort).__name__}. Use mpvaa.read or Cohort.from_frames.")
    resolved = load_config(config, **changes).replace({"data": cohort.origin.get("options", {})})
    return train_run(cohort, resolved, RunFolder(new_run_path() if out is None else out))


def restore(path: PathLike) -> "Model":
    """The model of a run folder, or of an exported one."""
    from mpvaa_jax.embedding import Model

    return Model.restore(path)


def evaluate(
    model: "Model",
    cohort: Cohort,
    *,
    tasks: Sequence[str] | None = None,
    labels: TableLike | Sequence[TableLike] | Mapping[str, TableLike] | None = None,
    compare: Sequence[str] | str = (),
    methods: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores the model beside the floors, writes `RUN/eval/` (or `out`), and returns what metrics.json holds.

    `compare` names baselines and ablations, or is "all". `methods` adds your own, each a DataFrame like
    `model.embed(cohort, at="visits")`, a function `(cohort, at)` that gives one, or an object with
    `embed(cohort, at)` and optionally `fit(training_cohort)`. Keywords are the `eval.*` options.
    """
    from mpvaa_jax.evaluation.run import evaluate_model

    config = model.config.replace({"eval": options})
    return evaluate_model(model, cohort, config, out, tasks, labels, compare, methods or {})
