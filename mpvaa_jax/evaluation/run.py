"""A whole evaluation: the tasks, the methods, and the files in `RUN/eval/`."""

import dataclasses
import functools
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath

from mpvaa_jax.baselines import BASELINES, USE_NEXT_VISIT
from mpvaa_jax.baselines.study import Embedder, Study
from mpvaa_jax.batching.cuts import at_patients, has_code
from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, unknown, warn
from mpvaa_jax.evaluation.comparison import Comparison, Entry
from mpvaa_jax.evaluation.floors import FLOORS, count_vectors
from mpvaa_jax.evaluation.methods import ABLATIONS, PAPER_ABLATIONS, digest, of_model, of_user, retrained
from mpvaa_jax.evaluation.outputs import METRICS_FILE, output_folder, output_names
from mpvaa_jax.evaluation.report import write_report
from mpvaa_jax.evaluation.scoring import Score
from mpvaa_jax.evaluation.summary import Scores, describe_cohort, summarise
from mpvaa_jax.evaluation.tasks import TASKS, Task, Unsupported, label_task
from mpvaa_jax.files import PathLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables import dates
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.splits import split_patients

_MAP_PATIENTS = 2000


def evaluate_model(
    model: Model,
    cohort: Cohort,
    config: Config,
    out: PathLike | None,
    task_names: Sequence[str] | None,
    labels: Any,
    compare: Sequence[str] | str,
    own: Mapping[str, Any],
) -> dict[str, Any]:
    if model.path is None:
        raise InputError("This model has no run folder, which evaluation needs for its split. Use mpvaa.train.")
    run = RunFolder.open(model.path)
    folder, log = _results_folder(model, run, config, out), run.log()
    output = output_folder(folder)
    output.check(output_names({}))
    compared = _compared(compare, own)
    if not run.source:
        warn(f"{run.path} does not say who the model trained on. If they are in this cohort, the results are too good.")
    # The stored split comes first, so whoever the model trained on is never a test case.
    parts = split_patients(cohort, dataclasses.replace(config.split, file=""), run.parts if run.source else {})
    study = Study(cohort, parts.to_numpy(), config)
    tasks, skipped = _tasks(study, task_names, _labels(labels))

    comparison, scores = (
        Comparison(study, tasks, folder / "scores"),
        Scores({task.name: {} for task in tasks}),
    )
    methods = _entries(model, study, folder, own)
    shown = [name for name, entries in methods.items() if name in compared or any(map(comparison.kept, entries))]
    output.check(output_names({task.name: shown for task in tasks}))
    for name, entries in methods.items():
        required = name == "mpvaa" or name in FLOORS or name in own
        try:
            found = [comparison.score(e) if required or name in compared else comparison.kept(e) for e in entries]
        except Exception as error:
            if required:
                raise
            skipped[name] = f"failed: {error}"
            warn(f"{name} failed, and the comparison goes on without it: {type(error).__name__}: {error}")
            continue
        for task in tasks:
            if seeds := [one[task.name] for one in found if task.name in one]:
                scores[task.name][name] = seeds

    results = summarise(comparison.scorers, scores) | {
        "skipped": skipped,
        "step": model.step,
        "width": model.width,
        "trained_on_next_visit": [*(["mpvaa"] if config.model.predicts_next_visit else []), *USE_NEXT_VISIT],
        "cohort": describe_cohort(study),
    }
    output.write(METRICS_FILE, json.dumps(results, indent=1, allow_nan=False) + "\n")
    for task in tasks:
        if task.name not in TASKS and cohort.dated:
            output.write(f"predictions/{task.name}.parquet", _predictions(cohort, task, scores[task.name]["mpvaa"][0]))
    write_report(output, results, scores, log, _map(model, study))
    return results


def _weights_digest(params: Any) -> str:
    return digest(*map(np.asarray, jax.tree.leaves(params)))


def _results_folder(model: Model, run: RunFolder, config: Config, out: PathLike | None) -> epath.Path:
    """`out`, else `RUN/eval`. A model with other parameters than the run's own gets a folder of its own."""
    stored = run.model_item()
    weights = _weights_digest(model.params)
    is_the_runs = stored is not None and weights == _weights_digest(stored[1].get("average", stored[1]["params"]))
    if not is_the_runs and config.eval.seeds > 1:
        raise InputError(
            "eval.seeds would average this model with runs trained from scratch, but its parameters are not the "
            "ones that its run stored. Evaluate it with one seed."
        )
    if out:
        return RunFolder(out).path
    if is_the_runs:
        return run.path / "eval"
    folder = run.path / "eval-changed" / weights
    warn(f"These parameters are not the ones that the run stored, so their results go to {folder}.")
    return folder


def _compared(compare: Sequence[str] | str, own: Mapping[str, Any]) -> list[str]:
    names = [compare] if isinstance(compare, str) else list(compare)
    for name in names:
        if name not in ("all", *BASELINES, *ABLATIONS):
            raise unknown("method", name, ["all", *BASELINES, *ABLATIONS])
    for name in own:
        if name in ("mpvaa", *FLOORS, *BASELINES, *ABLATIONS):
            raise InputError(f"{name!r} is the name of a built-in method. Give yours another.")
    return [*names, *BASELINES, *PAPER_ABLATIONS] if "all" in names else names


def _labels(labels: Any) -> dict[str, Any]:
    if labels is None or isinstance(labels, Mapping):
        pairs = list((labels or {}).items())
    else:
        sources = labels if isinstance(labels, list | tuple) else [labels]
        pairs = [
            ("labels" if isinstance(s, pd.DataFrame) else Path(str(s).removesuffix(".gz")).stem, s) for s in sources
        ]
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1 or "/" in name:
            raise InputError(f"Labels are named after their file, and {name!r} is repeated or is no file name.")
    # A file called readmission.csv must not replace the built-in task.
    return {f"{name}_labels" if name in TASKS else name: source for name, source in pairs}


def _tasks(study: Study, names: Sequence[str] | None, labels: dict[str, Any]) -> tuple[list[Task], dict[str, str]]:
    makers: dict[str, Callable[[Study], Task]] = TASKS | {
        name: functools.partial(label_task, name=name, source=source) for name, source in labels.items()
    }
    tasks, skipped = [], {}
    for name in dict.fromkeys([*(TASKS if names is None else [names] if isinstance(names, str) else names), *labels]):
        if name not in makers:
            raise unknown("task", name, makers)
        try:
            tasks.append(makers[name](study))
        except Unsupported as reason:
            skipped[name] = str(reason)
    return tasks, skipped


def _embedder(model: Model, study: Study) -> Embedder:
    return study.once("mpvaa", lambda: of_model(model, study.cohort))


def _entries(model: Model, study: Study, folder: epath.Path, own: Mapping[str, Any]) -> dict[str, list[Entry]]:
    config = study.config
    seeds = range(config.seed, config.seed + config.eval.seeds)
    recipe = (config.graph, config.model, config.train)
    budget = (config.model.width, config.eval.baseline_steps, config.eval.hierarchy)
    weights = _weights_digest(model.params)

    def counts(study: Study) -> Any:
        return functools.partial(count_vectors, study)

    return {
        "mpvaa": [
            Entry("mpvaa", lambda study: _embedder(model, study), seeds[0], weights),
            *(Entry("mpvaa", retrained("mpvaa", folder / "runs"), seed, recipe) for seed in seeds[1:]),
        ],
        **{name: [Entry(name, counts if name.startswith("counts") else None)] for name in FLOORS},
        **{name: [Entry(name, of_user(name, given), identity=None)] for name, given in own.items()},
        **{name: [Entry(name, method, seed, budget) for seed in seeds] for name, method in BASELINES.items()},
        **{name: [Entry(name, retrained(name, folder / "runs"), seed, recipe) for seed in seeds] for name in ABLATIONS},
    }


def _predictions(cohort: Cohort, task: Task, score: Score) -> bytes:
    """The test cases, in the schema of meds-evaluation."""
    test = task.rows("test")
    ids = cohort.visits.patient_id.iloc[task.cuts.visit[test]]
    table = {
        "subject_id": ids.to_numpy(np.int64 if ids.str.fullmatch(r"-?[1-9]\d{0,17}|0").all() else object),
        "prediction_time": dates.timestamps(task.cuts.time[test]),
        "boolean_value": task.labels[test],
        "predicted_boolean_value": np.array(score["called"], bool),
        "predicted_boolean_probability": np.array(score["probability"], np.float32),
    }
    buffer = io.BytesIO()
    pd.DataFrame(table).to_parquet(buffer, index=False)
    return buffer.getvalue()


def _map(model: Model, study: Study) -> pd.DataFrame:
    """Some patients' vectors on their first two principal components, with what to colour them by."""
    cohort = study.cohort
    cuts = at_patients(cohort)
    cuts = cuts[np.random.default_rng(0).permutation(np.flatnonzero(has_code(cohort, cuts)))[:_MAP_PATIENTS]]
    vectors = _embedder(model, study)(cuts)
    left, strength, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    x, y = np.pad(left * strength, ((0, 0), (0, 2)))[:, :2].T
    visits = pd.Series(cohort.coded).groupby(cohort.visit_patient).cumsum().to_numpy()[cuts.visit]
    return pd.DataFrame({"x": x, "y": y, "age": cohort.visits.age.to_numpy()[cuts.visit], "visits": visits})
