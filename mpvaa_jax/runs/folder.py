"""The files of a run folder. docs/runs.md describes the format."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import time
from typing import Any, TypeVar

import pandas as pd

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, place_of, write_atomically
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyProfile
from mpvaa_jax.runs import contents
from mpvaa_jax.runs.items import Item, Series
from mpvaa_jax.views.vocabulary import Vocabulary

FORMAT_VERSION = 3
_LIBRARIES = ("mpvaa-jax", "jax", "flax", "optax", "jraph", "orbax-checkpoint", "numpy", "pandas", "scikit-learn")
_LOG_FILE = "metrics.jsonl"
_SOURCE_FILE = "patients/source.json"
_SPLIT_FILE = "patients/split.csv"
T = TypeVar("T")


def new_run_path() -> str:
    """Names a run after the time. The folder is not made."""
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    path = stem
    number = 1
    while os.path.exists(path):
        number += 1
        path = f"{stem}-{number}"
    return path


def library_versions() -> dict[str, str]:
    """Gives the version of this package and of each library that its results depend on, by name."""
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def model_params(item: Item) -> dict[str, Any]:
    """Gives a stored item's moving average of the weights if it has one, and otherwise the weights."""
    return item["average" if "average" in item else "params"]


class RunFolder:
    """Reads and writes one run's files. Reading one that is missing or damaged raises an `InputError` that names it.

    `path` is the folder, local or in a bucket. It need not exist yet; `open` is for one that must hold a run.

    Attributes:
        path: The folder, as an absolute path.
        checkpoints: The latest training states.
        best: The parameters with the lowest validation loss.
        embeddings: The patients' vectors.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = place_of(path)
        self.checkpoints = Series(self.path / "checkpoints")
        self.best = Series(self.path / "best")
        self.embeddings = Series(self.path / "patients" / "embeddings")

    @classmethod
    def open(cls, path: PathLike) -> "RunFolder":
        """Opens a run that has been started."""
        run = cls(path)
        if not run.started:
            problem = "is not a run folder: it has no run.json" if run.path.exists() else "does not exist"
            raise InputError(f"{path} {problem}.")
        version = run.read_as("run.json", dict[str, Any]).get("format_version")
        if not isinstance(version, int):
            raise InputError(f"{path} is not a run folder: its run.json gives no format version.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release of mpvaa-jax reads up to {FORMAT_VERSION}. "
                "Upgrade mpvaa-jax to open it."
            )
        return run

    @property
    def started(self) -> bool:
        """Whether the folder has a run.json, and so the other files that describe the model."""
        return self.path.is_dir() and (self.path / "run.json").exists()

    @property
    def holds_results(self) -> bool:
        """Whether training has saved anything here. Until it has, starting the run anew loses nothing."""
        return any(series.steps() for series in (self.checkpoints, self.best, self.embeddings))

    def model_item(self) -> tuple[int, Item] | None:
        """Reads the step and content of the best item, or else the latest checkpoint, or None if neither is whole."""
        return self.best.latest() or self.checkpoints.latest()

    def damaged(self, name: str, problem: str) -> InputError:
        """Words the error for a file whose content is wrong."""
        return contents.damaged_file(self.path / name, problem)

    def read_as(self, name: str, kind: type[T]) -> T:
        """Reads a JSON file, and checks its shape."""
        return contents.validate(self.path / name, self.read(name), kind)

    def read(self, name: str) -> Any:
        """Reads a JSON file."""
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            raise InputError(f"The run folder {self.path} has no {name}.") from None
        except ValueError:
            raise InputError(f"{self.path / name} is damaged: it is not valid JSON.") from None

    def write(self, name: str, value: Any) -> None:
        """Writes a JSON file, atomically."""
        write_atomically(self.path / name, json.dumps(value, indent=1, allow_nan=False) + "\n")

    def write_model(self, config: Config, vocabulary: Vocabulary, profile: AnyProfile) -> None:
        """Writes the files that describe the model. run.json goes last, so a folder that has it has the rest."""
        self.write("config.json", dataclasses.asdict(config))
        self.write("vocabulary.json", dataclasses.asdict(vocabulary))
        self.write("shapes.json", dataclasses.asdict(profile))
        self.write("run.json", {"format_version": FORMAT_VERSION, "versions": library_versions()})

    @property
    def config(self) -> Config:
        """The settings. They are read each time, since a resumed run may change them."""
        settings = self.read_as("config.json", dict[str, Any])
        try:
            return Config.from_stored(settings)
        except InputError as error:
            raise InputError(f"{self.path / 'config.json'}: {error}") from None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """The codes and features."""
        vocabulary = self.read_as("vocabulary.json", Vocabulary)
        problem = vocabulary.inconsistency()
        if problem:
            raise self.damaged("vocabulary.json", problem)
        return vocabulary

    @property
    def profile(self) -> AnyProfile:
        """The sizes that fix the shape of batches."""
        return self.read_as("shapes.json", recipe_class(self.config).profile_type)

    def check_model_files(self) -> None:
        """Reads the small files that describe the model, so that a damaged one is refused before any work."""
        for name in ("config", "vocabulary", "profile"):
            getattr(self, name)

    def check_params(self, params: dict[str, Any]) -> None:
        """Checks that vocabulary.json goes with a checkpoint."""
        axes = recipe_class(self.config, self.profile).vocabulary_axes
        if not axes.fit(params, self.vocabulary):
            raise self.damaged("vocabulary.json", "it has other numbers of codes or features than the checkpoint")

    def write_patients(self, parts: pd.Series, source: dict[str, Any]) -> None:
        """Writes the files about the patients, which a folder made for sharing lacks."""
        write_atomically(self.path / _SPLIT_FILE, parts.to_csv(lineterminator="\n"))
        self.write(_SOURCE_FILE, source)

    @property
    def parts(self) -> dict[str, str]:
        """The part of the split that each patient is in, by patient id."""
        path = self.path / _SPLIT_FILE
        if not path.exists():
            raise InputError(f"{self.path} has no {_SPLIT_FILE}, so it cannot tell who the model trained on.")
        return contents.read_parts(path)

    @property
    def source(self) -> dict[str, Any]:
        """Where the training data came from, and its fingerprint. It is empty in a folder made for sharing."""
        path = self.path / _SOURCE_FILE
        if not path.exists():
            return {}
        source = self.read(_SOURCE_FILE)
        contents.check_source(path, source)
        return source

    def log(self) -> list[dict[str, Any]]:
        """Reads one record for each line of metrics.jsonl, or none if the file is missing."""
        path = self.path / _LOG_FILE
        return contents.read_log(path) if path.exists() else []

    def write_log(self, records: list[dict[str, Any]]) -> None:
        """Replaces the training log, atomically."""
        lines = [json.dumps(record) + "\n" for record in records]
        write_atomically(self.path / _LOG_FILE, "".join(lines))
