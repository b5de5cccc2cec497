"""One function for each command, with the command's name. Those that need JAX import it when they run."""

import argparse
import dataclasses
import json
from pathlib import Path

import mpvaa_jax as mpvaa
from mpvaa_jax.cli import results, settings
from mpvaa_jax.config import load_config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import check_output_file
from mpvaa_jax.progress import reporter
from mpvaa_jax.records.sources import read_folder
from mpvaa_jax.records.synthetic import write_synthetic


def train(args: argparse.Namespace) -> None:
    """Trains a model, or resumes the run in `--out`.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: A setting, the records or the folder is refused.
        TrainingError: Training diverged, or checkpoints could not be read or saved.
        Interrupted: A signal asked the run to stop. Its last step is saved.
    """
    from mpvaa_jax.cli.demo import train_on_synthetic_records
    from mpvaa_jax.runs.folder import RunFolder, new_run_path
    from mpvaa_jax.training.start import check_run_folder
    from mpvaa_jax.training.trainer import train_run

    run = RunFolder(args.out or new_run_path())
    config = settings.for_training(args, run)
    check_run_folder(run)
    if args.data or (run.started and not run.source.get("built_in")):
        cohort = settings.read_records(args.data or settings.training_records(run), config)
        model = train_run(cohort, config, run)
    else:
        name = args.config or ("run's own" if run.started else "demo")
        reporter().say(f"No --data, so this is a synthetic cohort, with the {name} config.")
        cohort, model = train_on_synthetic_records(config, run)
    results.print_trained(model, str(run.path), args.out, synthetic=cohort.synthetic)


def eval(args: argparse.Namespace) -> None:
    """Scores a run's vectors beside the floors, writes the report, and prints a table for each task.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The run, the records, the labels, a setting or the output folder is refused.
    """
    from mpvaa_jax.evaluation.outputs import output_folder, output_names
    from mpvaa_jax.runs.folder import RunFolder

    run = RunFolder.open(args.run)
    folder = RunFolder(args.out).path if args.out else run.path / "eval"
    output_folder(folder).check(output_names({}))
    run.log()  # A damaged log is refused before the records are read.
    config, cohort = settings.config_and_cohort(args, "eval")
    options = dataclasses.asdict(config.eval)
    model = mpvaa.restore(args.run)
    metrics = mpvaa.evaluate(
        model, cohort, tasks=args.tasks, labels=args.labels, compare=args.compare, out=args.out, **options
    )
    results.print_evaluation(metrics, args.out or str(folder), synthetic=cohort.synthetic)


def embed(args: argparse.Namespace) -> None:
    """Writes a cohort's vectors to a file.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The run, the records, `--at`, `--view` or the output file is refused.
    """
    from mpvaa_jax.embedding.tables import check_table_path, is_vector_table, write_table

    check_table_path(args.out)
    check_output_file(args.out, [*settings.input_paths(args), args.at], is_vector_table)
    _, cohort = settings.config_and_cohort(args)
    vectors = mpvaa.restore(args.run).embed(cohort, args.at, view=args.view)
    write_table(vectors, args.out)
    print(f"Wrote {len(vectors):,} vectors of width {vectors.shape[1]} to {args.out}")


def inspect(args: argparse.Namespace) -> None:
    """Prints what would be read from a folder of records.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The records or a setting is refused.
    """
    from mpvaa_jax.analysis.inspection import describe

    config = settings.for_reading(args, load_config(args.config or "default"), "views")
    description = describe(read_folder(args.data, config.data), config.views)
    if args.json:
        print(json.dumps(description, indent=1))
    else:
        results.print_description(description)


def synth(args: argparse.Namespace) -> None:
    """Writes a synthetic cohort as MIMIC-III tables.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: A number is out of range, or a user's file would be overwritten.
    """
    write_synthetic(Path(args.folder), args.patients, args.seed)
    print(f"Wrote {args.patients:,} synthetic patients to {args.folder}, as MIMIC-III tables")


def similar(args: argparse.Namespace) -> None:
    """Prints a patient's nearest patients, or a code's nearest codes.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The run, the records or `--top` is refused, or there is no such patient or code.
    """
    if args.top < 1:
        raise InputError(f"--top must be at least 1, not {args.top}.")
    cohort = None
    if not args.code:
        _, cohort = settings.config_and_cohort(args)
    neighbours = mpvaa.similar(mpvaa.restore(args.run), cohort, args.patient, code=args.code, top=args.top)
    if args.json:
        print(neighbours.reset_index().to_json(orient="records", indent=1))
    else:
        results.print_frame(f"Nearest to {args.code or args.patient}", neighbours)


def explain(args: argparse.Namespace) -> None:
    """Prints which codes, visits and views drive a patient's vector, and writes a page if `--out` asks for one.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The run, the records, `--top` or the output file is refused, or there is no such patient.
    """
    if args.top < 0:
        raise InputError(f"--top must be 0 or more, not {args.top}.")
    if args.out:
        from mpvaa_jax.pages import is_own_page

        check_output_file(args.out, settings.input_paths(args), is_own_page)
    _, cohort = settings.config_and_cohort(args)
    explanation = mpvaa.explain(mpvaa.restore(args.run), cohort, args.patient, other=args.other)
    results.print_explanation(explanation, args.top)
    if args.out:
        explanation.to_html(args.out)
        print(f"\nPage: {args.out}")


def export(args: argparse.Namespace) -> None:
    """Writes a folder with a run's model, and nothing about patients.

    Args:
        args: The parsed arguments.

    Raises:
        InputError: The run or the output folder is refused.
    """
    exported = mpvaa.export(mpvaa.restore(args.run), args.out, min_patients=args.min_patients)
    print(f"Wrote {exported!r} to {args.out}. Read its README.md before you share it.")
