"""The files of a run folder. docs/runs.md describes the format."""

import dataclasses
import functools
import importlib.metadata
import io
import itertools
import json
import os
import time
from typing import Any

import pandas as pd
from etils import epath

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.runs.items import Series
from mpvaa_jax.views import Vocabulary
from mpvaa_jax.views.layouts import Profile

FORMAT_VERSION = 1
_LIBRARIES = (
    "mpvaa-jax",
    "jax",
    "flax",
    "optax",
    "jraph",
    "orbax-checkpoint",
    "numpy",
    "pandas",
    "scikit-learn",
)
PathLike = str | os.PathLike[str]


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if "://" in str(path):  # A bucket's objects appear whole.
        path.write_bytes(data)
        return
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def new_run_path() -> str:
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    return next(path for n in itertools.count(1) if not os.path.exists(path := stem + (f"-{n}" if n > 1 else "")))


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        text = str(path)
        self.path = epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))
        self.checkpoints = Series(self.path / "checkpoints")
        self.best = Series(self.path / "best")
        self.embeddings = Series(self.path / "patients" / "embeddings")

    @classmethod
    def open(cls, path: PathLike) -> "RunFolder":
        run = cls(path)
        if not run.started:
            problem = "is not a run folder: it has no run.json" if run.path.exists() else "does not exist"
            raise InputError(f"{path} {problem}.")
        version = run.read("run.json").get("format_version")
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release of mpvaa-jax reads up to {FORMAT_VERSION}. "
                "Upgrade mpvaa-jax to open it."
            )
        return run

    @property
    def started(self) -> bool:
        return self.path.is_dir() and (self.path / "run.json").exists()

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            raise InputError(f"The run folder {self.path} has no {name}.") from None
        except ValueError:
            raise InputError(f"{self.path / name} is damaged: it is not valid JSON.") from None

    def write(self, name: str, value: Any) -> None:
        write_atomically(self.path / name, json.dumps(value, indent=1, allow_nan=False) + "\n")

    def write_model(self, config: Config, vocabulary: Vocabulary, profile: Profile) -> None:
        """run.json goes last: a folder that has it has the rest."""
        self.write("config.json", dataclasses.asdict(config))
        self.write("vocabulary.json", dataclasses.asdict(vocabulary))
        self.write("shapes.json", dataclasses.asdict(profile))
        self.write("run.json", {"format_version": FORMAT_VERSION, "versions": library_versions()})

    @property
    def config(self) -> Config:
        return Config().replace(self.read("config.json"))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(**self.read("vocabulary.json"))

    @property
    def profile(self) -> Profile:
        return Profile(**self.read("shapes.json"))

    def write_patients(self, parts: pd.Series, source: dict[str, Any]) -> None:
        write_atomically(self.path / "patients" / "split.csv", parts.to_csv(lineterminator="\n"))
        self.write("patients/source.json", source)

    @property
    def parts(self) -> dict[str, str]:
        path = self.path / "patients" / "split.csv"
        if not path.exists():
            raise InputError(f"{self.path} has no patients/split.csv, so it cannot tell who the model trained on.")
        table = pd.read_csv(io.BytesIO(path.read_bytes()), dtype=str, keep_default_na=False)
        return dict(zip(table.patient_id, table.part, strict=True))

    @property
    def source(self) -> dict[str, Any]:
        """Where the training data came from, and its fingerprint. Empty in a folder made for sharing."""
        return self.read("patients/source.json") if (self.path / "patients" / "source.json").exists() else {}

    def log(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def write_log(self, records: list[dict[str, Any]]) -> None:
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in records))
