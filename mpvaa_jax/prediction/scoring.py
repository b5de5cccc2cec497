"""Scores a predictor as it is, on records that it was not fitted on. Nothing is fitted here."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool

from mpvaa_jax import pages
from mpvaa_jax.batching.cuts import is_after_death
from mpvaa_jax.config import Config
from mpvaa_jax.embedding.asking import Request
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.evaluation import figures
from mpvaa_jax.evaluation.outputs import METRICS_FILE, REPORT_FILE
from mpvaa_jax.evaluation.selection import name_label_tables
from mpvaa_jax.files import OutputFolder, PathLike
from mpvaa_jax.prediction.asking import requests
from mpvaa_jax.prediction.cases import labels_from
from mpvaa_jax.prediction.coverage import Coverage
from mpvaa_jax.prediction.fitting import measure
from mpvaa_jax.prediction.predictor import UNKNOWN_PATIENTS, Predictor
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.labels.table import LabelTable
from mpvaa_jax.records.moments import patients_of_moments
from mpvaa_jax.runs.folder import RunFolder


def _rows_to_score(
    predictor: Predictor, cohort: Cohort, table: LabelTable, config: Config, flow: dict[str, int]
) -> Bool[np.ndarray, " rows"]:
    """Picks the labelled rows of known patients, and deals with those that the predictor was fitted on."""
    patient = patients_of_moments(table.moments, cohort)
    is_kept = table.has_label & (patient >= 0)
    flow |= {"rows read": len(patient), "with a label": int(table.has_label.sum())}
    flow["of a known patient or visit"] = int(is_kept.sum())
    if not is_kept.any():
        raise InputError(f"None of the {len(patient):,} rows has both a label and an id in the records.")
    if is_kept.sum() < len(patient):
        warn(
            f"{(~is_kept).sum():,} of {len(patient):,} rows are not scored: they lack a label, or the records their id."
        )

    if UNKNOWN_PATIENTS in predictor.fitted:
        warn("This predictor does not say who it was fitted on. If they are in this cohort, the results are too good.")
    is_fitted = is_kept & predictor.was_fitted_on(cohort.patient_ids)[patient]
    if not is_fitted.any():
        return is_kept
    found = f"{len(set(patient[is_fitted])):,} of the {len(set(patient[is_kept])):,} patients have the id of one that"
    if config.eval.fitted_patients == "refuse":
        raise InputError(
            f"{found} the predictor or its model was fitted on, so their scores would be too good. To leave them "
            "out, give --fitted-patients skip. If they are other people, or to score them anyway, give "
            '--fitted-patients score. In Python it is fitted_patients="skip" or "score".'
        )
    if config.eval.fitted_patients == "score":
        warn(f"{found} the predictor was fitted on. Unless they are other people, the results are too good.")
        return is_kept
    flow["of patients that it was not fitted on"] = int((is_kept & ~is_fitted).sum())
    if not (is_kept & ~is_fitted).any():
        raise InputError("The predictor was fitted on every one of these patients, so none is left to score.")
    return is_kept & ~is_fitted


def _score_labels(predictor: Predictor, cohort: Cohort, source: Any, config: Config) -> dict[str, Any]:
    """Gives one table's entry in each section of the results."""
    kind = predictor.head.kind
    table = labels_from(source, cohort, config.eval, kind.name).with_classes(kind.class_names)
    flow: dict[str, int] = {}
    is_kept = _rows_to_score(predictor, cohort, table, config, flow)
    moments = table.moments[is_kept]
    coverage = Coverage(predictor.model.vocabulary)
    is_living = np.ones(len(moments), bool)

    def histories() -> Iterator[Request]:
        for request in coverage.counting(requests(predictor.model, cohort, moments)):
            is_living[request.places] = ~is_after_death(request.timeline.cohort, request.cuts)
            yield request

    expected, has_history = predictor.expected(histories(), len(moments))
    coverage.check(allow_unknown=True)
    if not is_living.all():
        flow["that are not after the patient's death"] = int(is_living.sum())
        warn(f"{(~is_living).sum():,} labels come after their patient's death, and are not scored.")
    truth = table.truth[is_kept][is_living]
    expected = expected[is_living]
    shortage = kind.shortage(truth, 1, "usable")
    if shortage:
        raise InputError(f"The labels are too few to score the predictor: there are {shortage}.")
    patient_ids = cohort.patient_ids[patients_of_moments(moments, cohort)][is_living]
    base_rate = np.tile(predictor.description.base_rate, (len(truth), 1))
    return {
        "tasks": {
            "mpvaa": measure(kind, truth, expected, patient_ids, config),
            "frequency": measure(kind, truth, base_rate, patient_ids, config),
        },
        "cases": {
            "flow": flow,
            "test": len(truth),
            "without_history": int((~has_history).sum()),
            "of_fitted_patients": int(predictor.was_fitted_on(patient_ids).sum()),
        },
        "coverage": coverage.summary(),
        "calibration": kind.calibration_curves(truth, expected),
    }


def _write_report(output: OutputFolder, predictor: Predictor, results: dict[str, Any]) -> None:
    images = {}
    with pages.style():
        for name, curves in results["calibration"].items():
            figure, (axis,) = figures.panels(1, width=4.5 if len(curves) == 1 else 6)
            figures.draw_calibration(axis, curves)
            images[name] = pages.data_address(pages.picture(figure, "png"))
    output.write(REPORT_FILE, pages.render("predictor.html", predictor=predictor, results=results, images=images))


def evaluate_predictor(
    predictor: Predictor, cohort: Cohort, labels: Any, config: Config, out: PathLike | None
) -> dict[str, Any]:
    """Scores a predictor beside its base rate, and says how much of the records its model knew.

    `out` is the folder for metrics.json and the report. None stands for `PREDICTOR/eval`, if it has a folder. Returns
    what metrics.json holds: `tasks`, `cases`, `coverage` and `calibration`, each by the labels' name.
    """
    tables = name_label_tables(labels)
    if not tables:
        raise InputError("A predictor is scored on labels. Give --labels.")
    folder = out or (predictor.path and f"{predictor.path}/eval")
    output = OutputFolder(RunFolder(folder).path) if folder else None
    if output:
        output.check([METRICS_FILE, REPORT_FILE])
    results: dict[str, Any] = {"kind": predictor.head.kind.name, "synthetic": cohort.synthetic}
    for name, source in tables.items():
        for section, content in _score_labels(predictor, cohort, source, config).items():
            results.setdefault(section, {})[name] = content
    if output:
        output.write(METRICS_FILE, json.dumps(results, indent=1, allow_nan=False) + "\n")
        _write_report(output, predictor, results)
    return results
