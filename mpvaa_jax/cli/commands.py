"""One function a command."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import mpvaa_jax as mpvaa
from mpvaa_jax.cli import settings
from mpvaa_jax.cli.console import print_table, printable
from mpvaa_jax.config import Config, load_config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import check_output_file
from mpvaa_jax.progress import reporter
from mpvaa_jax.records.sources import read_folder
from mpvaa_jax.records.synthetic import write_synthetic

_DEMO_PATIENTS = 300


def train(args: argparse.Namespace) -> None:
    from mpvaa_jax.runs.folder import RunFolder, new_run_path
    from mpvaa_jax.training.start import check_own
    from mpvaa_jax.training.trainer import train_run

    run = RunFolder(args.out or new_run_path())
    if run.started and not args.config:
        # How the hosts find each other belongs to one launch, and not to the run.
        launch = ("distributed", "coordinator", "hosts", "host_index")
        base = RunFolder.open(run.path).config.replace(
            {"runtime": {key: getattr(Config().runtime, key) for key in launch}}
        )
    else:
        base = load_config(args.config or ("default" if args.data else "demo"))
    config = base.replace(settings.changes(args))
    if not args.out and (config.runtime.distributed or config.runtime.coordinator):
        raise InputError("With several hosts, give the same --out on each.")

    check_own(run)
    if args.data or (run.started and not run.source.get("built_in")):
        cohort = settings.read(args.data or settings.own_data(run), config)
        model = train_run(cohort, config, run)
    else:
        reporter().say(f"No --data, so this is a synthetic cohort, with the {args.config or 'demo'} config.")
        with tempfile.TemporaryDirectory() as scratch:
            if (run.path / settings.SYNTHETIC_COPY).exists() and run.started:
                for file in (run.path / settings.SYNTHETIC_COPY).iterdir():
                    Path(scratch, file.name).write_bytes(file.read_bytes())
            else:
                write_synthetic(Path(scratch), _DEMO_PATIENTS, seed=0)
            cohort = settings.read(scratch, config.replace({"data.cache": False}))

            def keep_records() -> None:
                (run.path / settings.SYNTHETIC_COPY).mkdir(parents=True, exist_ok=True)
                for file in Path(scratch).iterdir():
                    (run.path / settings.SYNTHETIC_COPY / file.name).write_bytes(file.read_bytes())

            model = train_run(dataclasses.replace(cohort, origin={"built_in": True}), config, run, keep_records)
    print(f"Trained{' on synthetic records' * cohort.synthetic}: {run.path} holds {model!r} and the patients' vectors.")
    print(f"Next: mpvaa eval {args.out or run.path}")


def eval(args: argparse.Namespace) -> None:
    from mpvaa_jax.evaluation.outputs import output_folder, output_names
    from mpvaa_jax.runs.folder import RunFolder

    run = RunFolder.open(args.run)
    folder = RunFolder(args.out).path if args.out else run.path / "eval"
    output_folder(folder).check(output_names({}))
    run.log()  # A damaged log is refused before the records are read.
    config, cohort = settings.run_and_data(args, "eval")
    options = dataclasses.asdict(config.eval)
    results = mpvaa.evaluate(
        mpvaa.restore(args.run),
        cohort,
        tasks=args.tasks,
        labels=args.labels,
        compare=args.compare,
        out=args.out,
        **options,
    )
    if cohort.synthetic:
        print("These results are on synthetic records, and say nothing about real patients.")
    for task, methods in results["tasks"].items():
        found = results["verdicts"][task]
        names = [name for name in methods["mpvaa"] if name in ("auroc", "auprc", "auroc@32") or name.startswith("ndcg")]
        title = (
            f"{task} ({results['cases'][task]['test']:,} test cases): mpvaa is {found['verdict']} the best floor, "
            f"{found['floor']} ({found['metric']} {found['value']:+.3f}, {found['low']:+.3f} to {found['high']:+.3f})"
        )
        cells = [
            [method, *("{value:.3f} ({low:.3f}-{high:.3f})".format(**own[n]) for n in names)]
            for method, own in methods.items()
        ]
        print_table(title, ["method", *names], cells)
    print_table("Skipped", ["name", "reason"], results["skipped"].items())
    print(f"\nResults: {args.out or folder}/metrics.json\nReport:  {args.out or folder}/report.html")


def embed(args: argparse.Namespace) -> None:
    from mpvaa_jax.embedding.tables import check_table_path, is_vector_table, write_table

    check_table_path(args.out)
    check_output_file(args.out, [*settings.inputs(args), args.at], is_vector_table)
    cohort = settings.run_and_data(args)[1]
    table = mpvaa.restore(args.run).embed(cohort, args.at, view=args.view)
    write_table(table, args.out)
    print(f"Wrote {len(table):,} vectors of width {table.shape[1]} to {args.out}")


def inspect(args: argparse.Namespace) -> None:
    from mpvaa_jax.analysis.inspection import describe

    config = settings.for_reading(args, load_config(args.config or "default"), "views")
    found = describe(read_folder(args.data, config.data), config.views)
    if args.json:
        print(json.dumps(found, indent=1))
        return
    print(
        f"{found['format']}{' (synthetic)' * found['synthetic']}: {found['patients']:,} patients, "
        f"{found['returning_patients']:,} of them with 2 or more visits, and {found['visits']:,} visits with a code"
    )
    print_table(
        "Codes",
        ["kind", "(visit, code) pairs", "distinct"],
        [(k, n, found["distinct_codes"][k]) for k, n in found["codes"].items()],
    )
    print_table(
        "Lengths",
        ["", "median", "90%", "99%", "most"],
        [(k.replace("_", " "), *v.values()) for k, v in found["lengths"].items()],
    )
    print_table(
        "Coverage",
        ["share of", "value"],
        [(k.replace("_", " "), f"{v:.1%}") for k, v in found["coverage"].items()],
    )
    print_table("Commonest codes", ["code", "visits", "name"], [row.values() for row in found["commonest"]])
    print_table(
        "Kept, but worth knowing",
        ["what", "count"],
        [(k.replace("_", " "), v) for k, v in found["notable"].items() if v],
    )
    print_table("Rows read", ["table", "rows"], found["rows"].items())
    print_table("Rows left out", ["reason", "rows"], found["dropped"].items())


def synth(args: argparse.Namespace) -> None:
    write_synthetic(Path(args.folder), args.patients, args.seed)
    print(f"Wrote {args.patients:,} synthetic patients to {args.folder}, as MIMIC-III tables")


def _print_frame(title: str, frame: Any) -> None:
    rows = frame.reset_index().astype(object).to_numpy()
    cells = [
        [", ".join(c[:5]) + f" and {len(c) - 5} more" * (len(c) > 5) if isinstance(c, list) else c for c in row]
        for row in rows
    ]
    print_table(title, list(frame.reset_index().columns), cells)


def similar(args: argparse.Namespace) -> None:
    if args.top < 1:
        raise InputError(f"--top must be at least 1, not {args.top}.")
    cohort = None if args.code else settings.run_and_data(args)[1]
    found = mpvaa.similar(mpvaa.restore(args.run), cohort, args.patient, code=args.code, top=args.top)
    if args.json:
        print(found.reset_index().to_json(orient="records", indent=1))
    else:
        _print_frame(f"Nearest to {args.code or args.patient}", found)


def explain(args: argparse.Namespace) -> None:
    if args.top < 0:
        raise InputError(f"--top must be 0 or more, not {args.top}.")
    if args.out:
        from mpvaa_jax.pages import is_own_page

        check_output_file(args.out, settings.inputs(args), is_own_page)
    cohort = settings.run_and_data(args)[1]
    found = mpvaa.explain(mpvaa.restore(args.run), cohort, args.patient, other=args.other)
    print(
        printable(
            f"{found.subject}: {found.score:.3f}, which is {found.baseline:.3f} plus the contributions in any one table"
        )
    )
    _print_frame("Views", found.views.to_frame())
    _print_frame("Visits", found.visits.to_frame())
    _print_frame(
        f"The top {min(args.top, len(found.codes))} of {len(found.codes)} codes",
        found.codes.head(args.top).set_index("visit_id"),
    )
    if args.out:
        found.to_html(args.out)
        print(f"\nPage: {args.out}")


def export(args: argparse.Namespace) -> None:
    shared = mpvaa.export(mpvaa.restore(args.run), args.out, min_patients=args.min_patients)
    print(f"Wrote {shared!r} to {args.out}. Read its README.md before you share it.")
