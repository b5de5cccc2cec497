"""Fits a predictor: the probe, any fine-tuning, the calibration, and the score on test patients."""

import contextlib
import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.evaluation.digests import digest, weights_digest
from mpvaa_jax.evaluation.kinds.base import FileKind
from mpvaa_jax.evaluation.metrics import Interval, bootstrap_weights, interval
from mpvaa_jax.evaluation.selection import default_name
from mpvaa_jax.evaluation.tasks.task import FEWEST_TEST_CASES
from mpvaa_jax.files import PathLike
from mpvaa_jax.prediction.cases import Cases, gather_cases, labels_from
from mpvaa_jax.prediction.finetuning import Tuned, fine_tune
from mpvaa_jax.prediction.folder import Description, PredictorFolder
from mpvaa_jax.prediction.head import Head
from mpvaa_jax.prediction.predictor import Predictor, hash_fitted
from mpvaa_jax.progress import reporter
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.labels.table import LabelTable
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.runs.lock import locked
from mpvaa_jax.splits import PARTS


def measure(
    kind: FileKind,
    truth: Float[np.ndarray, "cases columns"],
    expected: Float[np.ndarray, "cases predictions"],
    patient_ids: pd.Index,
    config: Config,
) -> dict[str, Interval]:
    """Scores predictions, with intervals from resampling the patients.

    Returns each metric's interval.
    """
    patient, _ = pd.factorize(patient_ids)
    weights = bootstrap_weights(patient, config.eval.bootstraps, config.split.seed)
    return {name: interval(replicates) for name, replicates in kind.metrics(truth, expected, weights).items()}


def _identity(model: Model, cohort: Cohort, table: LabelTable, config: Config, *, finetune: bool) -> str:
    """Hashes all that a fit depends on."""
    rows = pd.util.hash_pandas_object(table.moments, index=False).to_numpy()
    records = (cohort.fingerprint, cohort.event_fingerprint)
    labels = (table.kind, table.classes, config.eval.horizons)
    tuning = (config.fit, config.seed) if finetune else None
    return digest(weights_digest(model.params), records, rows, table.truth, labels, tuning)


def _fitted_ids(model: Model, cases: Cases) -> list[str]:
    """Lists the patients that the head or the network has learned from, or was chosen on."""
    run = RunFolder(model.path) if model.path else None
    parts = run.parts if run and run.source else {}
    of_network = [patient for patient, part in parts.items() if part != "test"]
    return [*of_network, *cases.patient_ids[cases.part != "test"]]


def _test_metrics(tuned: Tuned, cases: Cases, config: Config) -> dict[str, Interval]:
    rows = cases.rows("test")
    kind = tuned.head.kind
    if kind.shortage(cases.truth[rows], FEWEST_TEST_CASES, "test"):
        return {}
    vectors = cases.vectors[rows]
    if tuned.step:
        vectors = tuned.model.vectors(tuned.model.batches_at(cases.timeline, cases.cuts[rows]))
    expected = kind.expected(tuned.head.scores(vectors))
    return measure(kind, cases.truth[rows], expected, cases.patient_ids[rows], config)


def fit_predictor(
    model: Model, cohort: Cohort, labels: TableLike, config: Config, out: PathLike | None, *, finetune: bool
) -> Predictor:
    """Fits a predictor, or goes on with the one in `out`."""
    if not isinstance(model, Model):
        raise InputError(f"Expected a Model, not {type(model).__name__}. Use mpvaa.restore.")
    folder = None if out is None else PredictorFolder(out)
    table = labels_from(labels, cohort, config.eval, config.eval.label_kind)
    identity = _identity(model, cohort, table, config, finetune=finetune)
    if folder:
        folder.check_free_for(identity)
        if folder.is_finished:
            reporter().say(f"{folder.path} is finished.")
            return Predictor.restore(folder.path)

    cases = gather_cases(model, cohort, table, config)
    counts = {part: len(cases.rows(part)) for part in PARTS}
    reporter().say(
        f"Fitting a {table.kind} label on {counts['train']:,} cases, with {counts['validation']:,} to calibrate."
    )
    validation = cases.examples("validation")
    probe = cases.kind.fit(cases.examples("train"), validation, boosted=False)
    tuned = Tuned(model, Head.of_probe(cases.kind, probe, model.width).calibrated(validation), step=0, checks=[])
    with contextlib.ExitStack() as held:
        if folder:
            folder.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(folder.path))
            folder.check_free_for(identity)  # Another fit may have come and gone meanwhile.
            folder.start(identity)
        if finetune:
            tuned = fine_tune(tuned, cases, config, folder.checkpoints if folder else None)
        description = Description(
            label=default_name(labels),
            base_rate=tuned.head.kind.average(cases.truth[cases.part != "test"]).tolist(),
            probe=probe.choice,
            flow=cases.flow,
            cases=counts,
            test=_test_metrics(tuned, cases, config),
            finetuning=tuned.checks,
            kept_step=tuned.step,
            synthetic=cohort.synthetic,
            records=digest(cohort.origin.get("path")),
            identity=identity,
        )
        own_config = config.replace({"data": cohort.origin.get("options", {})})
        own_model = dataclasses.replace(tuned.model, config=own_config)
        predictor = Predictor(own_model, tuned.head, np.unique(hash_fitted(_fitted_ids(model, cases))), description)
        if folder:
            folder.write(own_model, predictor.head, predictor.fitted, description)
    return dataclasses.replace(predictor, path=str(folder.path)) if folder else predictor
