"""Fits a predictor: the probe, any fine-tuning, the calibration, and the score on test patients."""

import contextlib
import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float

from mpvaa_jax.config import Config
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike
from mpvaa_jax.locks import locked
from mpvaa_jax.migrations.fingerprints import numbered_fingerprints
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.splits import PARTS
from mpvaa_jax.tasks.cases import Cases, trained_on
from mpvaa_jax.tasks.choosing import default_name, labels_from
from mpvaa_jax.tasks.digests import digest, weights_digest
from mpvaa_jax.tasks.kinds import kind_of
from mpvaa_jax.tasks.kinds.base import FileKind
from mpvaa_jax.tasks.label_table import LabelTable
from mpvaa_jax.tasks.metrics import Interval, bootstrap_weights, interval
from mpvaa_jax.tasks.predictors.embedded_cases import EmbeddedCases, embed_cases
from mpvaa_jax.tasks.predictors.finetuning import Tuned, fine_tune
from mpvaa_jax.tasks.predictors.folder import FitSummary, PredictorFolder
from mpvaa_jax.tasks.predictors.head import LabelHead
from mpvaa_jax.tasks.predictors.inputs import HeadInputs
from mpvaa_jax.tasks.predictors.predictor import Predictor, hash_fitted
from mpvaa_jax.tasks.task import FEWEST_TEST_CASES


def measure(
    kind: FileKind, cases: Cases, expected: Float[np.ndarray, "cases predictions"], config: Config
) -> dict[str, Interval]:
    """Gives each metric of some predictions, with its interval from resampling the patients."""
    patient, _ = pd.factorize(cases.patient_ids)
    weights = bootstrap_weights(patient, config.eval.bootstraps, config.split.seed)
    return {name: interval(replicates) for name, replicates in kind.metrics(cases.truth, expected, weights).items()}


def _probed(model: Model, table: LabelTable, embedded: EmbeddedCases, config: Config) -> tuple[Tuned, str]:
    """Fits and calibrates a head on the frozen model, and says which probe validation chose."""
    train = embedded.examples("train")
    validation = embedded.examples("validation")
    reporter().say(
        f"Fitting a {table.kind} label on {len(train.truth):,} cases, with {len(validation.truth):,} to calibrate."
    )
    kind = kind_of(table, train.truth, config.eval)
    probe = kind.fit(train, validation, boosted=False)
    head = LabelHead.of_probe(kind, probe, embedded.inputs.width).calibrated(validation)
    return Tuned(model, head, step=0, checks=[]), probe.choice


def _identity(inputs: HeadInputs, records: object, table: LabelTable, config: Config, *, finetune: bool) -> str:
    """Hashes all that a fit depends on. `records` is their fingerprint."""
    rows = pd.util.hash_pandas_object(table.queries, index=False).to_numpy()
    labels = (table.kind, table.classes, config.eval.horizons, *filter(None, [table.unit]))
    tuning = (config.fit, config.seed) if finetune else None
    risk = (inputs.risk, inputs.within) if inputs.risk else ()
    return digest(weights_digest(inputs.model.params), records, rows, table.truth, labels, tuning, *risk)


def _test_metrics(tuned: Tuned, base_rate: list[float], embedded: EmbeddedCases, config: Config) -> dict[str, Interval]:
    """Scores the test cases as `mpvaa eval` would score the predictor, unless they are too few."""
    kind = tuned.head.kind
    is_test = embedded.part == "test"
    test = embedded.cases.keep("of test patients", is_test)
    if kind.shortage(test.truth, FEWEST_TEST_CASES, "test"):
        return {}
    rows = embedded.rows("test")
    vectors = embedded.vectors[rows]
    if tuned.step and len(rows):
        vectors = embedded.inputs.of(embedded.batches("test"), tuned.model.params)
    expected = np.tile(base_rate, (len(is_test), 1))
    expected[rows] = kind.expected(tuned.head.scores(vectors))
    return measure(kind, test, expected[is_test], config)


def fit_predictor(
    inputs: HeadInputs, cohort: Cohort, labels: TableLike, config: Config, out: PathLike | None, *, finetune: bool
) -> Predictor:
    """Fits a predictor, or goes on with the one in `out`."""
    model = inputs.model
    if not isinstance(model, Model):
        raise InputError(f"Expected a Model, not {type(model).__name__}. Use mpvaa.restore.")
    folder = None if out is None else PredictorFolder(out)
    table = labels_from(labels, cohort, config.eval, config.eval.label_kind)
    identity = _identity(inputs, cohort.fingerprint, table, config, finetune=finetune)
    if folder and folder.is_started and folder.identity != identity:
        identity = _identity(inputs, numbered_fingerprints(cohort), table, config, finetune=finetune)
    if folder:
        folder.check_free_for(identity)
        if folder.is_finished:
            reporter().say(f"{folder.path} is finished.")
            return Predictor.restore(folder.path)

    embedded = embed_cases(inputs, cohort, table, default_name(labels), config)
    cases = embedded.cases
    learned_from = embedded.rows("train", "validation")
    counts = {part: len(embedded.rows(part)) for part in ("train", "validation")}
    tuned, choice = _probed(model, table, embedded, config)
    with contextlib.ExitStack() as held:
        if folder:
            folder.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(folder.path))
            folder.check_free_for(identity)  # Another fit may have come and gone meanwhile.
            folder.start(identity)
        if finetune:
            tuned = fine_tune(tuned, embedded, config, folder.checkpoints if folder else None)
        base_rate = tuned.head.kind.average(cases.truth[learned_from]).tolist()
        description = FitSummary(
            label=default_name(labels),
            base_rate=base_rate,
            probe=choice,
            flow=cases.flow | {"with a history by then": len(embedded.rows(*PARTS))},
            cases=counts | {"test": int((embedded.part == "test").sum())},
            test=_test_metrics(tuned, base_rate, embedded, config),
            finetuning=tuned.checks,
            kept_step=tuned.step,
            synthetic=cohort.synthetic,
            records=digest(cohort.origin.get("path")),
            identity=identity,
            risk=inputs.risk,
            within=inputs.within,
        )
        own_config = config.replace({"data": cohort.origin.get("options", {})})
        own_model = dataclasses.replace(tuned.model, config=own_config)
        fitted = np.unique(hash_fitted([*trained_on(model), *cases.patient_ids[learned_from]]))
        predictor = Predictor(own_model, tuned.head, fitted, description)
        if folder:
            folder.write(own_model, predictor.head, predictor.fitted, description)
    return dataclasses.replace(predictor, path=str(folder.path)) if folder else predictor
