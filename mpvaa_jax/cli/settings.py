"""Which config and which records a command works with."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpvaa_jax.config import Config, load_config, parse_settings
from mpvaa_jax.errors import InputError
from mpvaa_jax.progress import reporter
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.sources import read_folder

if TYPE_CHECKING:
    from mpvaa_jax.runs.folder import RunFolder

SYNTHETIC_COPY = "patients/synthetic"
_FLAGS = {
    "format": "data.format",
    "distributed": "runtime.distributed",
    "coordinator": "runtime.coordinator",
    "hosts": "runtime.hosts",
    "host_index": "runtime.host_index",
    "outcome": "eval.outcome_codes",
    "seeds": "eval.seeds",
}


def changes(args: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(args, flag, None) for flag, key in _FLAGS.items()}
    return parse_settings(args.set) | {
        key: value for key, value in given.items() if value is not None and value is not False
    }


def for_reading(args: argparse.Namespace, stored: Config, *sections: str) -> Config:
    """`stored` under --config and --set, which may change only how data is read and the other `sections`."""
    allowed, asked = tuple(f"{section}." for section in ("data", *sections)), changes(args)
    stored.replace(asked)
    for key in asked:
        if not key.startswith(allowed):
            raise InputError(
                f"{key} is fixed by training. `mpvaa {args.command}` takes "
                f"{' and '.join(f'{a}*' for a in allowed)} settings."
            )
    from_file = load_config(args.config).flat() if args.config else {}
    return stored.replace({key: value for key, value in from_file.items() if key.startswith(allowed)} | asked)


def own_data(run: "RunFolder") -> str:
    """The folder that a run trained on."""
    if run.source.get("built_in") and (run.path / SYNTHETIC_COPY).exists():
        return str(run.path / SYNTHETIC_COPY)
    path = run.source.get("path")
    if not path:
        raise InputError(f"{run.path} does not say where its records are. Give --data.")
    if not Path(path).exists():
        raise InputError(f"The run trained on {path}, which is no longer there. Give --data.")
    return path


def read(path: str, config: Config) -> Cohort:
    cohort = read_folder(path, config.data)
    reporter().say(f"Read {cohort!r}.")
    for reason, count in cohort.dropped.items():
        reporter().say(f"  left out {count:,} rows of {reason}")
    return cohort


def _run_config_and_data(args: argparse.Namespace, *sections: str) -> tuple["RunFolder", Config, str]:
    from mpvaa_jax.runs.folder import RunFolder

    run = RunFolder.open(args.run)
    stored = run.config
    if args.data and str(Path(args.data).expanduser().resolve()) != run.source.get("path"):
        # How one data set spells its dates says nothing about another. The lexicon defines the model's features.
        stored = stored.replace(
            {k: v for k, v in Config().flat().items() if k.startswith("data.") and k != "data.lexicon"}
        )
    return run, for_reading(args, stored, *sections), args.data or own_data(run)


def inputs(args: argparse.Namespace) -> list[str]:
    """The files and folders that a command on a run reads, or that the run was made from."""
    run, config, data = _run_config_and_data(args)
    named = [args.config, config.data.lexicon, config.data.annotations, config.split.file, run.source.get("path")]
    named += config.views.grouping.split(os.pathsep)
    return [str(run.path), data, *filter(None, named)]


def run_and_data(args: argparse.Namespace, *sections: str) -> tuple[Config, Cohort]:
    run, config, data = _run_config_and_data(args, *sections)
    run.check_model_files()
    return config, read(data, config)
