"""A whole evaluation: the patients, the tasks, the methods, and the files in `RUN/eval/`."""

import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.evaluation.baselines import USE_NEXT_VISIT
from mpvaa_jax.evaluation.cohort import describe_cohort, map_patients
from mpvaa_jax.evaluation.comparison import Comparison, Entry
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.methods import ABLATIONS, list_entries, of_run, select_methods
from mpvaa_jax.evaluation.report import METRICS_FILE, output_names, write_report
from mpvaa_jax.evaluation.risks import RISKS, check_risks
from mpvaa_jax.evaluation.summary import ScoresByTask, summarise
from mpvaa_jax.files import OutputFolder, PathLike, check_writable
from mpvaa_jax.readers.queries import QueryTable, patients_of_queries
from mpvaa_jax.readers.tables import dates
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder, model_params
from mpvaa_jax.stores.stored_cohort import StoredCohort
from mpvaa_jax.tasks.built_in import RESERVED_NAMES
from mpvaa_jax.tasks.cases import split_as_trained
from mpvaa_jax.tasks.choosing import as_list, name_label_tables, select_tasks
from mpvaa_jax.tasks.digests import weights_digest
from mpvaa_jax.tasks.predictors.key_columns import subject_ids
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Task, Unsupported
from mpvaa_jax.views.cuts import patients_of


def evaluate_model(
    model: Model,
    cohort: Cohort,
    config: Config,
    out: PathLike | None,
    task_names: Sequence[str] | None,
    labels: Any,
    compare: Sequence[str] | str,
    user_methods: Mapping[str, Any],
) -> dict[str, Any]:
    """Does `mpvaa.evaluate` for a model. A method that is not in `compare` is still shown if its scores are kept."""
    if model.path is None:
        raise InputError("This model has no run folder, which evaluation needs for its split. Use mpvaa.train.")
    run = RunFolder.open(model.path)
    folder = _results_folder(model, run, config, out)
    log = run.log()
    output = OutputFolder(folder)
    output.check(output_names({}))
    check_writable(folder / "scores")
    compared = select_methods(compare, user_methods, config)
    if not model.recipe.can_train and (config.eval.seeds > 1 or set(compared) & set(ABLATIONS)):
        raise InputError(
            "Other seeds and ablations would train today's network, and this run is of an earlier one. "
            "Evaluate it with one seed and no ablation, or train a new run."
        )
    cohort = in_memory(cohort, config, name_label_tables(labels).values())
    parts = split_as_trained(model, cohort, config).to_numpy()
    study = Study(cohort, parts, config, needs_codes=model.recipe.needs_codes)
    names = None if task_names is None else as_list(task_names)
    tasks, skipped_tasks = select_tasks(study, names and [name for name in names if name != RISKS], labels)

    comparison = Comparison(study, tasks, folder / "scores")
    entries = list_entries(model, config, folder / "runs", user_methods)
    # The methods decide which figures are drawn, so the outputs are checked again before the slow part.
    shown = [name for name in entries if name in compared or _has_kept_scores(comparison, entries[name])]
    output.check(output_names({task.name: shown for task in tasks}))
    required = ["mpvaa", *FLOORS, *user_methods]
    scores, failed_methods = _score_methods(comparison, entries, required, compared)

    risks = {}
    if (names is None and not study.needs_codes) or RISKS in (names or ()):
        try:
            risks = check_risks(model, study)
        except Unsupported as reason:
            skipped_tasks[RISKS] = str(reason)

    results = summarise(comparison.scorers, scores) | {
        "risks": risks,
        "skipped": skipped_tasks | failed_methods,
        "step": model.step,
        "width": model.width,
        "trained_on_next_visit": _trained_on_next_visit(model),
        "cohort": describe_cohort(study),
    }
    output.write(METRICS_FILE, json.dumps(results, indent=1, allow_nan=False) + "\n")
    _write_predictions(output, cohort, tasks, scores)
    patient_map = map_patients(study, of_run(model, study))
    return write_report(output, results, tasks, scores, log, patient_map)


def _is_stored_model(run: RunFolder, digest: str) -> bool:
    """Says whether the parameters with this digest are the ones that the run stored."""
    stored = run.model_item()
    if stored is None:
        return False
    _, item = stored
    return digest == weights_digest(model_params(item))


def _results_folder(model: Model, run: RunFolder, config: Config, out: PathLike | None) -> epath.Path:
    """Picks `out`, else `RUN/eval`. A model with other parameters than the run's own gets a folder of its own."""
    digest = weights_digest(model.params)
    is_stored_model = _is_stored_model(run, digest)
    if (not is_stored_model or run.source.get("saved")) and config.eval.seeds > 1:
        raise InputError(
            "eval.seeds would average this model with runs trained from scratch, but its parameters are not the "
            "ones that its training gave. Evaluate it with one seed."
        )
    if out:
        return RunFolder(out).path
    if is_stored_model:
        return run.path / "eval"
    folder = run.path / "eval-changed" / digest
    warn(f"These parameters are not the ones that the run stored, so their results go to {folder}.")
    return folder


def _has_kept_scores(comparison: Comparison, entries: list[Entry]) -> bool:
    return any(comparison.kept(entry) for entry in entries)


def _score_methods(
    comparison: Comparison, entries: dict[str, list[Entry]], required: Collection[str], compared: Collection[str]
) -> tuple[ScoresByTask, dict[str, str]]:
    """Scores the required and the compared methods, and reads the kept scores of the rest.

    Only a required method's failure stops the evaluation. The others' failures are returned, by method.
    """
    scores: ScoresByTask = {task: {} for task in comparison.scorers}
    failures = {}
    for name, method_entries in entries.items():
        get_scores = comparison.score if name in required or name in compared else comparison.kept
        try:
            by_seed = [get_scores(entry) for entry in method_entries]
        except Exception as error:
            if name in required:
                raise
            failures[name] = f"failed: {error}"
            warn(f"{name} failed, and the comparison goes on without it: {type(error).__name__}: {error}")
            continue
        for by_task in by_seed:
            for task, score in by_task.items():
                scores[task].setdefault(name, []).append(score)
    return scores, failures


def _trained_on_next_visit(model: Model) -> list[str]:
    """Names the methods whose training sees the next visit's codes."""
    if model.recipe.forecasts_next_visit:
        return ["mpvaa", *USE_NEXT_VISIT]
    return list(USE_NEXT_VISIT)


def in_memory(cohort: Cohort, config: Config, label_tables: Iterable[TableLike]) -> Cohort:
    """Loads a store, or a random sample of one that is too large, in which labelled patients come first."""
    if not isinstance(cohort, StoredCohort):
        return cohort
    rows = cohort.row_counts
    if rows.sum() <= config.eval.store_rows:
        return cohort.whole()
    is_labelled = np.zeros(len(cohort), bool)
    for table in label_tables:
        patient = patients_of_queries(QueryTable(table, cohort, "labels").read(), cohort)
        is_labelled[patient[patient >= 0]] = True
    order = np.lexsort((hash_ids(cohort.patient_ids, f"sample {config.split.seed}"), ~is_labelled))
    drawn = order[: max(1, int(np.searchsorted(np.cumsum(rows[order]), config.eval.store_rows, side="right")))]
    labelled = (
        f", and {is_labelled[drawn].sum():,} of the {is_labelled.sum():,} with labels" if is_labelled.any() else ""
    )
    warn(
        f"The evaluation takes a random {len(drawn):,} of the store's {len(cohort):,} patients{labelled}. "
        f"For more, raise eval.store_rows ({config.eval.store_rows:,}); they have {rows.sum():,} rows in all."
    )
    return cohort.select(cohort.patient_ids[drawn])


def _write_predictions(output: OutputFolder, cohort: Cohort, tasks: list[Task], scores: ScoresByTask) -> None:
    """Writes the run's predictions of the test cases in the schema of meds-evaluation, which needs dates."""
    if not cohort.dated:
        return
    for task in tasks:
        if task.name in RESERVED_NAMES:
            continue
        first_seed = scores[task.name]["mpvaa"][0]
        columns = task.kind.prediction_table(task.truth_of("test"), np.array(first_seed["expected"]))
        if not columns:
            continue
        cuts = task.cuts[task.rows("test")]
        keys = {
            "subject_id": subject_ids(cohort.patient_ids.to_series().iloc[patients_of(cohort, cuts)]),
            "prediction_time": dates.timestamps(cuts.time),
        }
        buffer = io.BytesIO()
        pd.DataFrame(keys | columns).to_parquet(buffer, index=False)
        output.write(f"predictions/{task.name}.parquet", buffer.getvalue())
