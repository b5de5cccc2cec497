"""One function for each command, with the command's name. Those that need JAX import it when they run."""

import argparse
import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

import mpvaa_jax as mpvaa
from mpvaa_jax.cli import results, settings
from mpvaa_jax.config import RuntimeConfig, load_config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import OutputFolder, check_output_file
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.synthetic import write_synthetic
from mpvaa_jax.stores.opening import read_folder


@contextlib.contextmanager
def _on_every_host(runtime: RuntimeConfig) -> Iterator[None]:
    """Joins the hosts before they read, which may take one of them far longer than another."""
    from mpvaa_jax.training import hardware

    hardware.connect(runtime)
    hardware.wait_for_every_host()
    with hardware.failing_together("A host could not read the records"):
        yield


def train(args: argparse.Namespace) -> None:
    """Trains a model, or resumes the run in `--out`."""
    from mpvaa_jax.cli.demo import train_on_synthetic_records
    from mpvaa_jax.runs.folder import RunFolder, new_run_path
    from mpvaa_jax.training.start import check_run_folder
    from mpvaa_jax.training.trainer import train_run

    run = RunFolder(args.out or new_run_path())
    config = settings.for_training(args, run)
    check_run_folder(run)
    settings.keep_to_this_host(config.runtime)
    if args.data or (run.started and not run.source.get("built_in")):
        with _on_every_host(config.runtime):
            cohort = settings.read_records(args.data or settings.training_records(run), config)
        model = train_run(cohort, config, run)
    else:
        name = args.config or ("run's own" if run.started else "demo")
        reporter().say(f"No --data, so this is a synthetic cohort, with the {name} config.")
        cohort, model = train_on_synthetic_records(config, run)
    results.print_trained(model, str(run.path), args.out, synthetic=cohort.synthetic)


def eval(args: argparse.Namespace) -> None:
    """Scores a run's vectors beside the floors, or a predictor as it is. It writes a report, and prints tables."""
    from mpvaa_jax.evaluation.report import output_names
    from mpvaa_jax.runs.folder import RunFolder

    is_predictor = settings.is_predictor(args)
    run = RunFolder(args.run) if is_predictor else RunFolder.open(args.run)
    folder = RunFolder(args.out).path if args.out else run.path / "eval"
    OutputFolder(folder).check(output_names({}))
    run.log()  # A damaged log is refused before the records are read.
    config, cohort = settings.config_and_cohort(args, "eval")
    options = dataclasses.asdict(config.eval)
    model = mpvaa.restore_predictor(args.run) if is_predictor else mpvaa.restore(args.run)
    metrics = mpvaa.evaluate(
        model, cohort, tasks=args.tasks, labels=args.labels, compare=args.compare, out=args.out, **options
    )
    show = results.print_predictor_scores if is_predictor else results.print_evaluation
    show(metrics, args.out or str(folder), synthetic=cohort.synthetic)


def fit(args: argparse.Namespace) -> None:
    """Fits and saves a predictor, or goes on with the one in `--out`."""
    config, cohort = settings.config_and_cohort(args, "eval", "fit")
    options = dataclasses.asdict(config.eval) | dataclasses.asdict(config.fit)
    options |= {"risk": args.risk, "within": args.within}
    predictor = mpvaa.fit(mpvaa.restore(args.run), cohort, args.labels, args.out, finetune=args.finetune, **options)
    results.print_fitted(predictor, args.out)


def predict(args: argparse.Namespace) -> None:
    """Writes a predictor's predictions to a file."""
    from mpvaa_jax.tasks.predictors.prediction_files import (
        check_predictions_path,
        is_prediction_table,
        write_predictions,
    )
    from mpvaa_jax.tasks.predictors.predictor import FROM_HISTORY

    check_predictions_path(args.out)
    check_output_file(args.out, [*settings.input_paths(args), args.at], is_prediction_table)
    predictor = mpvaa.restore_predictor(args.run)
    _, cohort = settings.config_and_cohort(args)
    predictions = predictor.predict(cohort, args.at, allow_unknown=args.allow_unknown)
    write_predictions(predictions, args.out)
    print(f"Wrote {len(predictions):,} predictions to {args.out}")
    print(f"{(~predictions[FROM_HISTORY]).sum():,} of them had no history, and are the base rate.")


def cluster(args: argparse.Namespace) -> None:
    """Finds subtypes, writes their tables and their page, and prints what sets each apart."""
    _, cohort = settings.config_and_cohort(args)
    model = mpvaa.restore(args.run)
    subtypes = mpvaa.cluster(model, cohort, k=args.k, labels=args.labels, at=args.at, out=args.out, seed=args.seed)
    results.print_subtypes(subtypes, args.out)


def embed(args: argparse.Namespace) -> None:
    """Writes a cohort's vectors to a file."""
    from mpvaa_jax.embedding.vector_files import check_table_path, is_vector_table, write_vectors
    from mpvaa_jax.training.vectors import embedded_together

    check_table_path(args.out)
    check_output_file(args.out, [*settings.input_paths(args), args.at], is_vector_table)
    with _on_every_host(settings.launch(args)):
        _, cohort = settings.config_and_cohort(args)
        model = mpvaa.restore(args.run)
    with embedded_together(model, cohort, epath.Path(args.out).parent, args.at, args.view) as written:
        if written is not None:
            write_vectors(written.ids, written.blocks(), args.out, written.folder)
            print(f"Wrote {len(written.ids):,} vectors of width {written.width} to {args.out}")


def risk(args: argparse.Namespace) -> None:
    """Writes a cohort's risks to a file."""
    from mpvaa_jax.tasks.predictors.prediction_files import check_predictions_path, is_risk_table, write_risks

    check_predictions_path(args.out)
    check_output_file(args.out, [*settings.input_paths(args), args.at], is_risk_table)
    model = mpvaa.restore(args.run)
    model.questions(args.event, args.within)  # What cannot be known is refused before the records are read.
    _, cohort = settings.config_and_cohort(args)
    risks = model.risk(cohort, args.event, args.within, args.at, allow_unknown=args.allow_unknown)
    write_risks(risks, args.out)
    print(f"Wrote {len(risks):,} rows of risks to {args.out}")
    print(model.recipe.describe()["Risks"])


def inspect(args: argparse.Namespace) -> None:
    """Prints what would be read from a folder of records, and what a model would make of it."""
    from mpvaa_jax.analysis.inspection import describe

    config = settings.for_reading(args, load_config(args.config or "default"), "views")
    model = settings.model_folder(args.model) if args.model else None
    cohort = read_folder(args.data, config.data)
    description = describe(cohort, config.views)
    if model:
        from mpvaa_jax.analysis.site import describe_site

        description["model"] = describe_site(cohort, model.vocabulary, model.config.views)
    if args.json:
        print(json.dumps(description, indent=1))
    else:
        results.print_description(description)
        if model:
            results.print_site(description["model"])


def prepare(args: argparse.Namespace) -> None:
    """Writes a folder of records as a store, or goes on with an unfinished one."""
    from mpvaa_jax.stores.preparing import prepare_store

    config = settings.for_reading(args, load_config(args.config or "default"))
    store = prepare_store(args.data, args.out, config.data, args.shard_rows)
    cohort = settings.read_records(str(store), config)
    print(f"{args.out} holds {len(cohort):,} patients. Give it to --data in place of {args.data}")


def plan(args: argparse.Namespace) -> None:
    """Prints what a run would cost."""
    import jax

    from mpvaa_jax.cli.demo import synthetic_cohort
    from mpvaa_jax.planning.plan import check_devices, plan_run

    # Starting an accelerator's runtime could contact other hosts, and would take the device from a run.
    jax.config.update("jax_platforms", "cpu")
    check_devices(args.devices, args.host_count, args.topology)
    config = settings.for_new_run(args)
    cohort = settings.read_records(args.data, config) if args.data else synthetic_cohort(config)
    figures = plan_run(cohort, config, args.devices, args.host_count, args.topology)
    if args.json:
        print(json.dumps(figures, indent=1))
    else:
        results.print_plan(figures)


def selftest(args: argparse.Namespace) -> None:
    """Tries this machine's devices on generated records."""
    import jax

    from mpvaa_jax.cli.demo import synthetic_cohort
    from mpvaa_jax.embedding.saving import check_new_folder
    from mpvaa_jax.planning.selftest import PATIENTS_A_BATCH, self_test, stage
    from mpvaa_jax.runs.folder import RunFolder
    from mpvaa_jax.training import hardware

    launch = settings.launch(args)
    settings.check_shared_out(args, launch)
    settings.keep_to_this_host(launch)
    if "cpu" not in (platforms := jax.config.values["jax_platforms"] or "cpu"):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The results are compared with the CPU's.
    with stage("starting the devices"):
        topology = hardware.connect(launch)
    args.config = args.config or ("default" if jax.default_backend() == "cpu" else "tpu")
    config = settings.for_new_run(args)
    with tempfile.TemporaryDirectory() as scratch:
        with hardware.failing_together("Another host could not use --out"):
            run = RunFolder(check_new_folder(args.out or f"{scratch}/run"))
        found = self_test(synthetic_cohort(config, PATIENTS_A_BATCH * config.train.batch_size), config, run, topology)
    if args.json:
        print(json.dumps(found, indent=1))
    else:
        results.print_self_test(found)


def synth(args: argparse.Namespace) -> None:
    """Writes a synthetic cohort as MIMIC-III tables."""
    write_synthetic(Path(args.folder), args.patients, args.seed, args.subtypes)
    print(f"Wrote {args.patients:,} synthetic patients to {args.folder}, as MIMIC-III tables")


def similar(args: argparse.Namespace) -> None:
    """Prints a patient's nearest patients, or a code's nearest codes."""
    if args.top < 1:
        raise InputError(f"--top must be at least 1, not {args.top}.")
    cohort = None
    if not args.code:
        _, cohort = settings.config_and_cohort(args)
    neighbours = mpvaa.similar(mpvaa.restore(args.run), cohort, args.patient, code=args.code, top=args.top, at=args.at)
    if args.json:
        print(neighbours.reset_index().to_json(orient="records", indent=1))
    else:
        results.print_frame(f"Nearest to {args.code or args.patient}", neighbours)


def explain(args: argparse.Namespace) -> None:
    """Prints which events, visits and views drive a prediction or a vector, and writes a page if `--out` asks."""
    if args.top < 0:
        raise InputError(f"--top must be 0 or more, not {args.top}.")
    if args.out:
        from mpvaa_jax.pages import is_own_page

        check_output_file(args.out, [*settings.input_paths(args), args.at], is_own_page)
    _, cohort = settings.config_and_cohort(args)
    predictor = mpvaa.restore_predictor(args.run) if settings.is_predictor(args) else None
    model = predictor.model if predictor else mpvaa.restore(args.run)
    explanation = mpvaa.explain(
        model,
        cohort,
        args.patient,
        other=args.other,
        probe=predictor,
        at=args.at,
        output=args.output,
        risk=args.risk,
        within=args.within,
    )
    results.print_explanation(explanation, args.top)
    if args.out:
        explanation.to_html(args.out)
        print(f"\nPage: {args.out}")


def export(args: argparse.Namespace) -> None:
    """Writes a folder for sharing, from a run or a predictor."""
    restore: Any = mpvaa.restore_predictor if settings.is_predictor(args) else mpvaa.restore
    exported = mpvaa.export(restore(args.run), args.out, min_patients=args.min_patients)
    print(f"Wrote {exported!r} to {args.out}. Read its README.md before you share it.")
