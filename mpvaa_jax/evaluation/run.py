"""A whole evaluation: the tasks, the methods, and the files in `RUN/eval/`."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from etils import epath

from mpvaa_jax.baselines import USE_NEXT_VISIT
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.evaluation.cases import split_as_trained
from mpvaa_jax.evaluation.cohort import describe_cohort, map_patients
from mpvaa_jax.evaluation.comparison import Comparison, Entry
from mpvaa_jax.evaluation.digests import weights_digest
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.methods import list_entries, of_run
from mpvaa_jax.evaluation.outputs import METRICS_FILE, output_names
from mpvaa_jax.evaluation.predictions import write_predictions
from mpvaa_jax.evaluation.report import write_report
from mpvaa_jax.evaluation.sampling import in_memory
from mpvaa_jax.evaluation.selection import name_label_tables, select_methods, select_tasks
from mpvaa_jax.evaluation.summary import Scores, summarise
from mpvaa_jax.files import OutputFolder, PathLike, check_writable
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder, model_params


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
    """Scores a model beside the floors and any other methods, and writes metrics.json, the predictions and the report.

    `out` is the folder to write to. None stands for `RUN/eval`. `task_names` is the built-in tasks to score. None
    stands for all of them. `compare` is the baselines and ablations to train and score, or "all". Others are shown if
    their scores are kept. Returns what metrics.json holds.
    """
    if model.path is None:
        raise InputError("This model has no run folder, which evaluation needs for its split. Use mpvaa.train.")
    run = RunFolder.open(model.path)
    folder = _results_folder(model, run, config, out)
    log = run.log()
    output = OutputFolder(folder)
    output.check(output_names({}))
    check_writable(folder / "scores")
    compared = select_methods(compare, user_methods)
    cohort = in_memory(cohort, config, name_label_tables(labels).values())
    parts = split_as_trained(model, cohort, config).to_numpy()
    study = Study(cohort, parts, config, needs_codes=model.recipe.needs_codes)
    tasks, skipped_tasks = select_tasks(study, task_names, labels)

    comparison = Comparison(study, tasks, folder / "scores")
    entries = list_entries(model, config, folder / "runs", user_methods)
    # The methods decide which figures are drawn, so the outputs are checked again before the slow part.
    shown = [name for name in entries if name in compared or _has_kept_scores(comparison, entries[name])]
    output.check(output_names({task.name: shown for task in tasks}))
    required = ["mpvaa", *FLOORS, *user_methods]
    scores, failed_methods = _score_methods(comparison, entries, required, compared)

    results = summarise(comparison.scorers, scores) | {
        "skipped": skipped_tasks | failed_methods,
        "step": model.step,
        "width": model.width,
        "trained_on_next_visit": _trained_on_next_visit(model),
        "cohort": describe_cohort(study),
    }
    output.write(METRICS_FILE, json.dumps(results, indent=1, allow_nan=False) + "\n")
    write_predictions(output, cohort, tasks, scores)
    patient_map = map_patients(study, of_run(model, study))
    write_report(output, results, tasks, scores, log, patient_map)
    return results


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
) -> tuple[Scores, dict[str, str]]:
    """Scores the required and the compared methods, and reads the kept scores of the rest.

    Only a required method's failure stops the evaluation. The others' failures are returned, by method.
    """
    scores: Scores = {task: {} for task in comparison.scorers}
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
