"""Scores a predictor as it is, on records that it was not fitted on. Nothing is fitted here."""

import functools
import json
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax import pages
from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.evaluation.curve_figures import of_predictions
from mpvaa_jax.evaluation.people import describe_people, people_at
from mpvaa_jax.evaluation.report import METRICS_FILE, REPORT_FILE, Results
from mpvaa_jax.files import OutputFolder, PathLike
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.tasks.cases import Cases, require_cases
from mpvaa_jax.tasks.choosing import labels_from, name_label_tables
from mpvaa_jax.tasks.metrics import bootstrap_weights
from mpvaa_jax.tasks.predictors.fitting import measure
from mpvaa_jax.tasks.predictors.predictor import UNKNOWN_PATIENTS, Predictor
from mpvaa_jax.views.cuts import hindsight_cuts


def _apart_from_fitted(predictor: Predictor, cases: Cases, config: Config) -> Cases:
    """Refuses, skips or scores the patients that a predictor was fitted on, as `eval.fitted_patients` says."""
    if UNKNOWN_PATIENTS in predictor.fitted:
        warn("This predictor does not say who it was fitted on. If they are in this cohort, the results are too good.")
    is_fitted = predictor.was_fitted_on(cases.patient_ids)
    if not is_fitted.any():
        return cases
    patients = cases.patient_ids
    found = f"{patients[is_fitted].nunique():,} of the {patients.nunique():,} patients have the id of one that"
    if config.eval.fitted_patients == "refuse":
        raise InputError(
            f"{found} the predictor or its model was fitted on, so their scores would be too good. To leave them "
            "out, give --fitted-patients skip. If they are other people, or to score them anyway, give "
            '--fitted-patients score. In Python it is fitted_patients="skip" or "score".'
        )
    if config.eval.fitted_patients == "score":
        warn(f"{found} the predictor was fitted on. Unless they are other people, the results are too good.")
        return cases
    if is_fitted.all():
        raise InputError("The predictor was fitted on every one of these patients, so none is left to score.")
    return cases.keep("of patients that it was not fitted on", ~is_fitted)


def _people(cohort: Cohort, cases: Cases) -> pd.DataFrame:
    return pd.concat(
        people_at(shard, hindsight_cuts(shard, cases.queries[cases.patient_ids.isin(shard.patient_ids)]))
        for _, shard in cohort.shards("Describing cases")
    )


def _score_labels(predictor: Predictor, cohort: Cohort, name: str, source: TableLike, config: Config) -> dict[str, Any]:
    """Gives one table's entry in each section of the results."""
    kind = predictor.head.kind
    table = labels_from(source, cohort, config.eval, kind.name).with_classes(kind.class_names)
    unit = getattr(kind, "unit", "")
    if unit and table.unit not in (unit, ""):
        raise InputError(f"The durations of {name} are in {table.unit}, and the predictor's are in {unit}.")
    cases = _apart_from_fitted(predictor, require_cases(table, cohort, name), config)
    shortage = kind.shortage(cases.truth, 1, "usable")
    if shortage:
        raise InputError(f"The labels are too few to score the predictor: there are {shortage}.")
    expected, has_history, coverage = predictor.expected(cohort, cases.queries, allow_unknown=True)
    base_rate = np.tile(predictor.description.base_rate, (len(cases), 1))
    draws = bootstrap_weights(pd.factorize(cases.patient_ids)[0], config.eval.bootstraps, config.split.seed)
    return {
        "tasks": {
            "mpvaa": measure(kind, cases, expected, config),
            "frequency": measure(kind, cases, base_rate, config),
        },
        "cases": {
            "flow": cases.flow,
            "test": len(cases),
            "people": describe_people(_people(cohort, cases)),
            "outcomes": {"test": kind.outcome_in_words(cases.truth)},
            "without_history": int((~has_history).sum()),
            "of_fitted_patients": int(predictor.was_fitted_on(cases.patient_ids).sum()),
        },
        "coverage": coverage.summary(),
        "curves": kind.curves(cases.truth, expected, draws)["predictions"],
    }


def evaluate_predictor(
    predictor: Predictor, cohort: Cohort, labels: Any, config: Config, out: PathLike | None
) -> dict[str, Any]:
    """Does `mpvaa.evaluate` for a predictor: scores it beside its base rate, and says how much its model knew."""
    tables = name_label_tables(labels)
    if not tables:
        raise InputError("A predictor is scored on labels. Give --labels.")
    folder = out or (predictor.path and f"{predictor.path}/eval")
    output = OutputFolder(RunFolder(folder).path) if folder else None
    if output:
        output.check([METRICS_FILE, REPORT_FILE])
    results: dict[str, Any] = {"kind": predictor.head.kind.name, "synthetic": cohort.synthetic}
    for name, source in tables.items():
        for section, content in _score_labels(predictor, cohort, name, source, config).items():
            results.setdefault(section, {})[name] = content
    with pages.style():
        unit = getattr(predictor.head.kind, "unit", "")
        plots = {name: of_predictions(curves, unit) for name, curves in results["curves"].items()}
    render = functools.partial(
        pages.render, "predictor.html", pages.pictures_of(plots), predictor=predictor, results=results
    )
    if output:
        output.write(METRICS_FILE, json.dumps(results, indent=1, allow_nan=False) + "\n")
        output.write(REPORT_FILE, render())
    return Results(results, plots, render)
