"""`mpvaa train` without `--data`: a run on synthetic records, which it keeps in its own folder."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from etils import epath

from mpvaa_jax.cli.settings import SYNTHETIC_COPY, read_records
from mpvaa_jax.config import Config
from mpvaa_jax.embedding.model import Model
from mpvaa_jax.files import entries_of
from mpvaa_jax.readers.synthetic import write_synthetic
from mpvaa_jax.records import Cohort
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.training.trainer import train_run

_DEMO_PATIENTS = 300


def _copy_files(source: epath.Path, target: epath.Path) -> None:
    """Copies the files of one folder to another. Either may be in a bucket."""
    target.mkdir(parents=True, exist_ok=True)
    for file in entries_of(source):
        (target / file.name).write_bytes(file.read_bytes())


def synthetic_cohort(config: Config, patients: int = _DEMO_PATIENTS) -> Cohort:
    """Makes a cohort, by default the one that a run without records would train on."""
    with tempfile.TemporaryDirectory() as scratch:
        write_synthetic(Path(scratch), patients, seed=0)
        return read_records(scratch, config.replace({"data.cache": False}))


def train_on_synthetic_records(config: Config, run: RunFolder) -> tuple[Cohort, Model]:
    """Starts a run on new synthetic records, or resumes it on the copy that it kept."""
    kept_copy = run.path / SYNTHETIC_COPY
    with tempfile.TemporaryDirectory() as scratch:
        if kept_copy.exists() and run.started:
            _copy_files(kept_copy, epath.Path(scratch))
        else:
            write_synthetic(Path(scratch), _DEMO_PATIENTS, seed=0)
        cohort = read_records(scratch, config.replace({"data.cache": False}))
        cohort = dataclasses.replace(cohort, origin={"built_in": True})
        keep_records = functools.partial(_copy_files, epath.Path(scratch), kept_copy)
        return cohort, train_run(cohort, config, run, on_start=keep_records)
