"""The files of a run folder. docs/runs.md describes the format."""

import dataclasses
import functools
import importlib.metadata
import io
import itertools
import json
import os
import time
from typing import Any, Literal, TypeVar

import pandas as pd
import pydantic
from etils import epath

from mpvaa_jax.config import Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.files import PathLike, in_bucket, write_atomically
from mpvaa_jax.recipes.choice import recipe_class
from mpvaa_jax.recipes.protocol import AnyProfile
from mpvaa_jax.records.splitfile import PARTS
from mpvaa_jax.runs.items import Item, Series
from mpvaa_jax.views.vocabulary import Vocabulary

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
T = TypeVar("T")


class _LogRecord(pydantic.BaseModel, extra="allow"):
    """A line of metrics.jsonl."""

    __pydantic_extra__: dict[str, float]
    step: pydantic.StrictInt
    phase: str


class _Source(pydantic.BaseModel):
    """What is relied on in patients/source.json."""

    path: str | None = None
    fingerprint: dict[Literal["visits", "codes", "labs", "notes", "spans"], str]


def _first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return (f"{place}: " if place else "") + problem["msg"].removeprefix("Value error, ")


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
        self.path = epath.Path(text if in_bucket(text) else os.path.abspath(os.path.expanduser(text)))
        self.checkpoints = Series(self.path / "checkpoints")
        self.best = Series(self.path / "best")
        self.embeddings = Series(self.path / "patients" / "embeddings")

    @classmethod
    def open(cls, path: PathLike) -> "RunFolder":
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
        return self.path.is_dir() and (self.path / "run.json").exists()

    @property
    def holds_results(self) -> bool:
        """Whether training has saved anything here. Until it has, starting the run anew loses nothing."""
        return any(series.steps() for series in (self.checkpoints, self.best, self.embeddings))

    def model_item(self) -> tuple[int, Item] | None:
        """The step and the item that stand for the run's model: the best, or else the latest checkpoint."""
        return self.best.latest() or self.checkpoints.latest()

    def damaged(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path / name} is damaged ({problem}). Put back a good copy.")

    def read_as(self, name: str, kind: type[T]) -> T:
        """A JSON file, which is checked to have the shape of `kind`."""
        try:
            return pydantic.TypeAdapter(kind).validate_python(self.read(name))
        except pydantic.ValidationError as error:
            raise self.damaged(name, _first_problem(error)) from None

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            raise InputError(f"The run folder {self.path} has no {name}.") from None
        except ValueError:
            raise InputError(f"{self.path / name} is damaged: it is not valid JSON.") from None

    def write(self, name: str, value: Any) -> None:
        write_atomically(self.path / name, json.dumps(value, indent=1, allow_nan=False) + "\n")

    def write_model(self, config: Config, vocabulary: Vocabulary, profile: AnyProfile) -> None:
        """run.json goes last: a folder that has it has the rest."""
        self.write("config.json", dataclasses.asdict(config))
        self.write("vocabulary.json", dataclasses.asdict(vocabulary))
        self.write("shapes.json", dataclasses.asdict(profile))
        self.write("run.json", {"format_version": FORMAT_VERSION, "versions": library_versions()})

    @property
    def config(self) -> Config:
        settings = self.read_as("config.json", dict[str, Any])
        try:
            return Config.from_stored(settings)
        except InputError as error:
            raise InputError(f"{self.path / 'config.json'}: {error}") from None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = self.read_as("vocabulary.json", Vocabulary)
        if problem := vocabulary.inconsistency():
            raise self.damaged("vocabulary.json", problem)
        return vocabulary

    @property
    def profile(self) -> AnyProfile:
        return self.read_as("shapes.json", recipe_class(self.config).profile_type)

    def check_model_files(self) -> None:
        """Reads the small files that describe the model, so that a damaged one is refused before any work."""
        for name in ("config", "vocabulary", "profile"):
            getattr(self, name)

    def check_params(self, params: dict[str, Any]) -> None:
        """Refuses a vocabulary.json that does not go with a checkpoint's parameters."""
        if not recipe_class(self.config).vocabulary_axes.fit(params, self.vocabulary):
            raise self.damaged("vocabulary.json", "it has other numbers of codes or features than the checkpoint")

    def write_patients(self, parts: pd.Series, source: dict[str, Any]) -> None:
        write_atomically(self.path / "patients" / "split.csv", parts.to_csv(lineterminator="\n"))
        self.write("patients/source.json", source)

    @property
    def parts(self) -> dict[str, str]:
        path = self.path / "patients" / "split.csv"
        if not path.exists():
            raise InputError(f"{self.path} has no patients/split.csv, so it cannot tell who the model trained on.")
        try:
            table = pd.read_csv(io.BytesIO(path.read_bytes()), dtype=str, keep_default_na=False)
        except ValueError:
            raise self.damaged("patients/split.csv", "it is not a table") from None
        if not {"patient_id", "part"} <= set(table) or not table.part.isin(PARTS).all():
            raise self.damaged("patients/split.csv", f"each row needs a patient_id, and a part among {PARTS}")
        return dict(zip(table.patient_id, table.part, strict=True))

    @property
    def source(self) -> dict[str, Any]:
        """Where the training data came from, and its fingerprint. Empty in a folder made for sharing."""
        if not (self.path / "patients" / "source.json").exists():
            return {}
        self.read_as("patients/source.json", _Source)
        return self.read("patients/source.json")

    def log(self) -> list[dict[str, Any]]:
        path, records = self.path / "metrics.jsonl", []
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
            try:
                _LogRecord.model_validate_json(line)
            except pydantic.ValidationError as error:
                raise InputError(
                    f"{path} is truncated or damaged at line {number} ({_first_problem(error)}). "
                    "Delete that line: the file is a log, and the model does not depend on it."
                ) from None
            records.append(json.loads(line))
        return records

    def write_log(self, records: list[dict[str, Any]]) -> None:
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in records))
