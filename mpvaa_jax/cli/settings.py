"""Which config and which records a command works with."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpvaa_jax.config import Config, RuntimeConfig, load_config, parse_settings
from mpvaa_jax.errors import InputError
from mpvaa_jax.planning.chips import CHIPS_A_HOST_OF_A_SLICE
from mpvaa_jax.progress import reporter
from mpvaa_jax.readers.tables.folder import some_of
from mpvaa_jax.records import Cohort
from mpvaa_jax.stores.opening import read_folder

if TYPE_CHECKING:  # It imports JAX, which `inspect` does without.
    from mpvaa_jax.runs.folder import RunFolder

SYNTHETIC_COPY = "patients/synthetic"
"""Where in its folder a run without `--data` keeps its records."""
_KEYS_OF_FLAGS = {
    "format": "data.format",
    "distributed": "runtime.distributed",
    "coordinator": "runtime.coordinator",
    "hosts": "runtime.hosts",
    "host_index": "runtime.host_index",
    "outcome": "eval.outcome_codes",
    "seeds": "eval.seeds",
    "label_kind": "eval.label_kind",
    "fitted_patients": "eval.fitted_patients",
}
"""The flags that are short for a setting."""
_LAUNCH_KEYS = ("runtime.distributed", "runtime.coordinator", "runtime.hosts", "runtime.host_index")
"""How the hosts find each other belongs to one launch, and not to the run."""
_DEVICE_FOLDER = Path("/dev")
_ONE_HOST_OF_A_SLICE = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    "TPU_VISIBLE_CHIPS": "0,1,2,3",
}


def _requested_changes(args: argparse.Namespace) -> dict[str, Any]:
    """Gathers what `--set` and the flags that stand for settings ask for, by dotted key."""
    changes = parse_settings(getattr(args, "set", []))
    for flag, key in _KEYS_OF_FLAGS.items():
        value = getattr(args, flag, None)
        if value is not None and value is not False:
            changes[key] = value
    return changes


def launch(args: argparse.Namespace) -> RuntimeConfig:
    """Reads how the hosts of a command that does not train find each other."""
    return (
        Config().replace({key: value for key, value in _requested_changes(args).items() if key in _LAUNCH_KEYS}).runtime
    )


def keep_to_this_host(runtime: RuntimeConfig) -> None:
    """Lets one host of a TPU slice work alone, on its own four chips. Its TPU would otherwise wait for all the others.

    Only the cloud's metadata server says whether a host is in a slice. But every such host has four chips, and the same
    variables suit a lone VM of four. It must be called before JAX starts a backend. It yields to a request for several
    hosts, and to the user's own values of these variables.
    """
    chips = [*_DEVICE_FOLDER.glob("accel[0-9]*")] or [*_DEVICE_FOLDER.glob("vfio/[0-9]*")]
    is_alone = not (runtime.distributed or runtime.coordinator)
    if len(chips) == CHIPS_A_HOST_OF_A_SLICE and is_alone and not _ONE_HOST_OF_A_SLICE.keys() & os.environ.keys():
        reporter().say("Without --distributed, this command keeps to this host's own chips.")
        os.environ.update(_ONE_HOST_OF_A_SLICE)


def for_new_run(args: argparse.Namespace) -> Config:
    """Applies the flags to `--config`, which by default is `default` with `--data`, and `demo` without."""
    name = args.config or ("default" if args.data else "demo")
    return load_config(name).replace(_requested_changes(args))


def for_training(args: argparse.Namespace, run: "RunFolder") -> Config:
    """Works out the config of `mpvaa train`. Without `--config`, a started run goes on from its own settings."""
    from mpvaa_jax.runs.folder import RunFolder

    changes = _requested_changes(args)
    if run.started and not args.config:
        defaults = Config().flat()
        stored = RunFolder.open(run.path).config
        config = stored.replace({key: defaults[key] for key in _LAUNCH_KEYS}).replace(changes)
    else:
        config = for_new_run(args)
    check_shared_out(args, config.runtime)
    return config


def check_shared_out(args: argparse.Namespace, runtime: RuntimeConfig) -> None:
    """Refuses several hosts that have no folder in common."""
    if not args.out and (runtime.distributed or runtime.coordinator):
        raise InputError("With several hosts, give the same --out on each.")


def for_reading(args: argparse.Namespace, base: Config, *sections: str) -> Config:
    """Works out the config of a command that does not train."""
    prefixes = tuple(f"{section}." for section in ("data", *sections))
    changes = _requested_changes(args)
    if "distributed" in args:
        changes = {key: value for key, value in changes.items() if key not in _LAUNCH_KEYS}
    base.replace(changes)  # A misspelt key is refused as such, before it can be called fixed.
    for key in changes:
        if not key.startswith(prefixes):
            allowed = " and ".join(f"{prefix}*" for prefix in prefixes)
            raise InputError(f"{key} is fixed by training. `mpvaa {args.command}` takes {allowed} settings.")
    from_file = load_config(args.config).flat() if args.config else {}
    allowed_from_file = {key: value for key, value in from_file.items() if key.startswith(prefixes)}
    return base.replace(allowed_from_file | changes)


def training_records(run: "RunFolder") -> str:
    """Finds the records that a run trained on."""
    source = run.source
    if source.get("built_in") and (run.path / SYNTHETIC_COPY).exists():
        return str(run.path / SYNTHETIC_COPY)
    path = source.get("path")
    if not path:
        raise InputError(f"{run.path} does not say where its records are. Give --data.")
    if not Path(path).exists():
        raise InputError(f"The run trained on {path}, which is no longer there. Give --data.")
    return path


def read_records(path: str, config: Config) -> Cohort:
    """Reads a folder of records, and reports what was read and what was left out."""
    cohort = read_folder(path, config.data)
    reporter().say(f"Read {cohort!r}.")
    for reason, count in cohort.dropped.items():
        reporter().say(f"  left out {count:,} rows of {reason}")
    for reason, count in cohort.timeline_only.items():
        verb = "kept" if config.recipe == "timeline" else "left out"
        reporter().say(f"  {verb} {count:,} rows of {reason}")
    if cohort.unread:
        reporter().say(f"  did not read {some_of(cohort.unread)}")
    return cohort


def _for_other_records(stored: Config) -> Config:
    """Resets the `data.*` settings, since how one data set spells its dates says nothing about another."""
    defaults = {key: value for key, value in Config().flat().items() if key.startswith("data.")}
    del defaults["data.lexicon"]  # It defines the model's features.
    return stored.replace(defaults)


def is_predictor(args: argparse.Namespace) -> bool:
    """Says whether a command was given a predictor in place of a run."""
    from mpvaa_jax.tasks.predictors.folder import PredictorFolder

    return PredictorFolder(args.run).is_started


def model_folder(path: str) -> "RunFolder":
    """Opens a run, an export, or a predictor's model."""
    from mpvaa_jax.runs.folder import RunFolder
    from mpvaa_jax.tasks.predictors.folder import PredictorFolder

    predictor = PredictorFolder(path)
    return RunFolder.open(predictor.model_path if predictor.is_started else path)


def _run_config_and_records(args: argparse.Namespace, *sections: str) -> tuple["RunFolder", Config, str]:
    """Opens the run of a command or its predictor's model, and works out the config and the folder of records."""
    from mpvaa_jax.runs.folder import RunFolder
    from mpvaa_jax.tasks.digests import digest
    from mpvaa_jax.tasks.predictors.folder import PredictorFolder

    if args.command == "predict" or (args.command in ("eval", "explain") and is_predictor(args)):
        folder = PredictorFolder(args.run)
        own_records = folder.description().records
        run = RunFolder.open(folder.model_path)
    elif is_predictor(args):
        raise InputError(f"{args.run} is a predictor, and `mpvaa {args.command}` takes a run. Its model is in model/.")
    else:
        run = RunFolder.open(args.run)
        own_records = digest(run.source.get("path"))
    base = run.config
    if args.data and digest(str(Path(args.data).expanduser().resolve())) != own_records:
        base = _for_other_records(base)
    config = for_reading(args, base, *sections)
    records = args.data or training_records(run)
    return run, config, records


def input_paths(args: argparse.Namespace) -> list[str]:
    """Lists what the output of a command on a run must not replace."""
    run, config, records = _run_config_and_records(args)
    optional = [args.config, *config.data.files, config.split.file, run.source.get("path")]
    optional += config.views.grouping.split(os.pathsep)
    return [str(run.path), args.run, records, *filter(None, optional)]


def config_and_cohort(args: argparse.Namespace, *sections: str) -> tuple[Config, Cohort]:
    """Reads the records for a command on a run: those in `--data`, or else those that the run trained on."""
    run, config, records = _run_config_and_records(args, *sections)
    run.check_model_files()
    return config, read_records(records, config)
