"""read, train, restore, evaluate, fit and export. Each imports what it needs, so `read` needs no JAX."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from mpvaa_jax.config import Config, EvalConfig, load_config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records.cohort import Cohort, check_is_cohort
from mpvaa_jax.stores.opening import read_folder

if TYPE_CHECKING:
    from mpvaa_jax.embedding import Model
    from mpvaa_jax.tasks.predictors.predictor import Predictor

Shared = TypeVar("Shared", "Model", "Predictor")


def read(path: PathLike, **options: Any) -> Cohort:
    """Reads a folder of plain tables, MIMIC, MEDS, OMOP, eICU or FHIR, or opens a store that `prepare` wrote.

    Args:
        path: The folder. Its format is detected.
        **options: The `data.*` settings, such as `date_order="dmy"`.

    Returns:
        The records. `cohort.dropped` counts the rows that were left out, by reason.

    Raises:
        InputError: The folder holds no data set, or a value in it cannot be read. The message says where.

    Examples:
        >>> cohort = mpvaa.read("data/records")
        >>> cohort.format, len(cohort)
        ('plain', 300)
    """
    return read_folder(path, Config().replace({"data": options}).data)


def prepare(path: PathLike, out: PathLike, *, shard_rows: int = 2_000_000, **options: Any) -> Cohort:
    """Writes records that may not fit in memory as a store, which `read` and `--data` then take in place of them.

    The same call goes on after an interruption, and returns at once if the store is finished.

    Args:
        path: The folder of records. Its format is detected.
        out: A new or empty folder for the store.
        shard_rows: About how many rows of the tables a shard gets. Memory grows with it.
        **options: The `data.*` settings, such as `date_order="dmy"`.

    Returns:
        The cohort, whose records stay on disk until they are needed.

    Raises:
        InputError: The records cannot be read, or `out` holds something else or is in use.
        OSError: The disk is full.

    Examples:
        >>> store = mpvaa.prepare("data/records", "stores/records")
        >>> store.fingerprint == mpvaa.read("data/records").fingerprint
        True
    """
    from mpvaa_jax.stores.preparing import prepare_store

    return read(prepare_store(path, out, Config().replace({"data": options}).data, shard_rows))


def train(
    cohort: Cohort, config: PathLike | Config = "default", out: PathLike | None = None, **changes: Any
) -> "Model":
    """Trains a model without labels, or resumes the run in `out`. A finished run returns at once.

    Args:
        cohort: The records.
        config: "default", "paper", "demo", "tpu", the path of a TOML file, or a Config.
        out: The run folder. By default it is a new one under `runs/`.
        **changes: Settings to change, by section: `seed=1, model={"width": 128}`.

    Returns:
        The model that was best on validation patients.

    Raises:
        InputError: A setting is wrong, or `out` holds something other than a run of these settings and records.
        TrainingError: Training diverged, or checkpoints could not be read or saved.

    Examples:
        >>> cohort = mpvaa.read("data/records")
        >>> mpvaa.train(cohort, "small.toml", out="runs/first")
        Model(width 16, ...)
    """
    from mpvaa_jax.runs.folder import RunFolder, new_run_path
    from mpvaa_jax.training.trainer import train_run

    check_is_cohort(cohort)
    resolved = load_config(config, **changes).replace({"data": cohort.origin.get("options", {})})
    return train_run(cohort, resolved, RunFolder(new_run_path() if out is None else out))


def restore(path: PathLike) -> "Model":
    """Opens the model of a run folder or of an export. It needs nothing but that folder.

    Args:
        path: The folder.

    Returns:
        The model that was best on validation patients.

    Raises:
        InputError: The folder is no run folder, is from a newer release, or holds no model that is whole.
        OSError: The storage failed.
    """
    from mpvaa_jax.embedding import Model

    return Model.restore(path)


def evaluate(
    model: "Model | Predictor",
    cohort: Cohort,
    *,
    tasks: Sequence[str] | None = None,
    labels: TableLike | Sequence[TableLike] | Mapping[str, TableLike] | None = None,
    compare: Sequence[str] | str = (),
    methods: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores a model's vectors beside the floors, on test patients, and writes metrics.json and a report.

    Args:
        model: A model that has a run folder, whose split says who the test patients are. Or a predictor, which is
            scored as it is on every patient of `labels`, and takes no `tasks`, `compare` or `methods`.
        cohort: The records.
        tasks: The names of built-in tasks, and "risks" for a check of the model's own risks. By default, all that the
            records support are scored.
        labels: Your own labels, each a task: a file or a DataFrame, a list of them, or a mapping by name.
        compare: The names of baselines and ablations to train and score too, or "all".
        methods: Your own methods, by name. Each is a DataFrame like `model.embed(cohort, at="visits")`, a function
            `(cohort, at)` that gives one, or an object with `embed(cohort, at)` and optionally `fit(training_cohort)`.
        out: The folder for the results. By default it is `RUN/eval`, or one under `RUN/eval-changed` if the model's
            parameters are not the run's own.
        **options: The `eval.*` settings, such as `seeds=3`.

    Returns:
        What metrics.json holds. `results["tasks"][task][method][metric]` has `value`, `low` and `high`. In a notebook
        it shows the report, and `results.figures` has the report's plots as matplotlib figures.

    Raises:
        InputError: A name or a label file is wrong, or the results would overwrite a file of yours.

    Examples:
        >>> model = mpvaa.restore("runs/first")
        >>> results = mpvaa.evaluate(model, mpvaa.read("data/records"), tasks=["heart_failure"])
        >>> sorted(results["tasks"]["heart_failure"]["mpvaa"]["auroc"])
        ['high', 'low', 'value']
    """
    from mpvaa_jax.evaluation.predictor_report import evaluate_predictor
    from mpvaa_jax.evaluation.run import evaluate_model
    from mpvaa_jax.tasks.predictors.predictor import Predictor

    if isinstance(model, Predictor):
        if tasks or compare or methods:
            raise InputError("A predictor is scored as it is, on labels. For tasks and comparisons, evaluate its run.")
        return evaluate_predictor(model, cohort, labels, model.model.config.replace({"eval": options}), out)
    config = model.config.replace({"eval": options})
    return evaluate_model(model, cohort, config, out, tasks, labels, compare, methods or {})


def fit(
    model: "Model",
    cohort: Cohort,
    labels: TableLike,
    out: PathLike | None = None,
    *,
    finetune: bool = False,
    risk: str = "",
    within: str = "",
    **options: Any,
) -> "Predictor":
    """Fits a predictor on training patients, calibrates it on validation patients, and scores it on test patients.

    The split is the run's. The same call goes on after an interruption, and returns at once if `out` is finished.

    Args:
        model: A trained model, of which the predictor keeps a copy.
        cohort: The records.
        labels: A file or a DataFrame of labels of any kind, or "in_hospital_death" or "long_stay".
        out: A new or empty folder for the predictor. Without one, nothing is saved.
        finetune: Whether to train the network together with the head, on all of this host's devices.
        risk: An event that is related to the label, as for `Model.risk`. The predictor starts from the model's own risk
            of it, so that a few labels only have to refine that.
        within: The duration of that risk, such as "1y".
        **options: The `fit.*` settings, such as `epochs=3`, and the `eval.*` ones, such as `label_kind="regression"`.

    Returns:
        The predictor.

    Raises:
        InputError: The labels cannot be read or are too few, a setting is wrong, or `out` holds something else.
        TrainingError: Fine-tuning diverged, or a checkpoint could not be read or saved.

    Examples:
        >>> cohort = mpvaa.read("data/records")
        >>> labels = cohort.visits.assign(label=cohort.visits.age > 65)[["visit_id", "label"]]
        >>> predictor = mpvaa.fit(mpvaa.restore("runs/first"), cohort, labels, out="predictors/old")
        >>> predictor
        Predictor(binary, frozen, ... training cases)
        >>> list(predictor.predict(cohort).columns)
        ['patient_id', 'predicted_boolean_value', 'predicted_boolean_probability', 'predicted_from_history']
    """
    from mpvaa_jax.tasks.predictors.fitting import fit_predictor
    from mpvaa_jax.tasks.predictors.inputs import HeadInputs

    check_is_cohort(cohort)
    changes = {f"eval.{key}" if hasattr(EvalConfig, key) else f"fit.{key}": value for key, value in options.items()}
    return fit_predictor(
        HeadInputs(model, risk, within), cohort, labels, model.config.replace(changes), out, finetune=finetune
    )


def restore_predictor(path: PathLike) -> "Predictor":
    """Opens a predictor that `fit` saved. It needs nothing but that folder.

    Args:
        path: The folder.

    Returns:
        The predictor.

    Raises:
        InputError: The folder holds no finished predictor, is from a newer release, or is damaged.
        OSError: The storage failed.
    """
    from mpvaa_jax.tasks.predictors.predictor import Predictor

    return Predictor.restore(path)


def export(model: Shared, out: PathLike, *, min_patients: int = 10) -> Shared:
    """Writes a folder for sharing, with no patient's id, vector or rare code, and with a card that says what it holds.

    Args:
        model: A model or a predictor.
        out: A new or empty folder, which may be in a bucket.
        min_patients: Codes, terms and other events of fewer training patients than this are left out, with their
            weights, and quantiles that so few patients decide are estimated. That changes the vectors, most of all
            those of the patients who have them. With 1, the model is written as it is.

    Returns:
        The model or the predictor in the new folder.

    Raises:
        InputError: The folder is not empty or cannot be written, or `min_patients` leaves nothing to read.

    Examples:
        >>> shared = mpvaa.export(mpvaa.restore("runs/first"), "shared-model")
        >>> min(shared.vocabulary.patients[1:]) >= 10
        True
    """
    from mpvaa_jax.embedding.export import export_model
    from mpvaa_jax.tasks.predictors.predictor import Predictor, export_predictor

    if isinstance(model, Predictor):
        return export_predictor(model, out, min_patients)
    return export_model(model, out, min_patients)
