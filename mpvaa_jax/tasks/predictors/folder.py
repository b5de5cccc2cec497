"""The files of a predictor's folder. docs/predictors.md describes the format."""

import dataclasses
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from jaxtyping import UInt64

from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.files import PathLike, check_writable, entries_of, write_atomically
from mpvaa_jax.locks import is_claim
from mpvaa_jax.runs import contents
from mpvaa_jax.runs.folder import RunFolder, library_versions
from mpvaa_jax.runs.items import Series

if TYPE_CHECKING:  # Every command asks whether its folder is a predictor, and most need no scikit-learn.
    from mpvaa_jax.tasks.predictors.head import LabelHead

FORMAT_VERSION = 2
PREDICTOR_FILE = "predictor.json"
_STARTED_FILE = "fitting.json"


@dataclass(frozen=True)
class FitSummary:
    """What predictor.json says, besides the kind of label.

    Attributes:
        label: The name of the label, which is that of its file.
        base_rate: The prediction for a case with no history, in the order of `FileKind.prediction_names`.
        probe: The penalty and the scaling that validation chose, in words.
        flow: How many labelled rows were left after each rule.
        cases: How many cases each part of the split had.
        test: Each metric's `value`, `low` and `high` on the test cases. It is empty if they were too few.
        finetuning: The `step`, `validation_loss` and primary metric of each check. It is empty for a frozen model.
        kept_step: The step of fine-tuning whose weights were kept.
        synthetic: Whether the records were synthetic.
        records: A hash of the records' path, by which the command line knows to read them with the same settings.
        identity: A hash of all that the fit depended on.
        risk: The event whose risk it started from, or "". The head's last row of weights is then for that.
        within: The duration of that risk.
    """

    label: str
    base_rate: list[float]
    probe: str
    flow: dict[str, int]
    cases: dict[str, int]
    test: dict[str, dict[str, float]]
    finetuning: list[dict[str, float]]
    kept_step: int
    synthetic: bool
    records: str
    identity: str
    risk: str = ""
    within: str = ""


@dataclass(frozen=True)
class _Stored:
    kind: str
    label_settings: dict[str, Any]
    description: FitSummary


class PredictorFolder:
    """Reads and writes one predictor's folder, which may be in a bucket, and need not exist yet.

    Attributes:
        path: The folder, as an absolute path.
        model_path: The folder of its model, which `restore` opens.
        checkpoints: The latest states of fine-tuning, until it ends.
    """

    def __init__(self, path: PathLike) -> None:
        self._files = RunFolder(path)
        self.path: epath.Path = self._files.path
        self.model_path: epath.Path = self.path / "model"
        self.checkpoints = Series(self.path / "checkpoints")
        self._head = Series(self.path / "head")

    @property
    def is_finished(self) -> bool:
        """Whether it has a predictor.json, and so the other files."""
        return self.path.is_dir() and (self.path / PREDICTOR_FILE).exists()

    @property
    def is_started(self) -> bool:
        """Whether a predictor is in it, or is being fitted."""
        return self.is_finished or (self.path.is_dir() and (self.path / _STARTED_FILE).exists())

    @property
    def identity(self) -> str:
        """The hash of the fit that has been started here."""
        if self.is_finished:
            return self.description().identity
        return self._files.read_as(_STARTED_FILE, dict[str, str]).get("identity", "")

    def check_free_for(self, identity: str) -> None:
        """Checks that a fit would destroy nothing here."""
        if not self.is_started:
            if self.path.exists() and (not self.path.is_dir() or not all(map(is_claim, entries_of(self.path)))):
                raise InputError(f"{self.path} is not empty, and holds no predictor. Choose a new --out.")
            check_writable(self.path)
            return
        if identity != self.identity:
            raise InputError(
                f"{self.path} holds a predictor of another model, other records, other labels or other settings. "
                "Choose a new --out."
            )

    def start(self, identity: str) -> None:
        """Marks the folder as that of one fit."""
        self._files.write(_STARTED_FILE, {"identity": identity})

    def write(
        self, model: Model, head: "LabelHead", fitted: UInt64[np.ndarray, " patients"], description: FitSummary
    ) -> None:
        """Writes a predictor, with predictor.json last, and then deletes what its fit had left."""
        model.write_into(RunFolder(self.model_path))
        self.write_head(head, fitted, description)

    def write_head(self, head: "LabelHead", fitted: UInt64[np.ndarray, " patients"], description: FitSummary) -> None:
        """Does the rest of `write`, in a folder that has its model."""
        self._head.replace(0, {"weights": head.weights, "bias": head.bias, "fitted": fitted})
        stored = _Stored(head.kind.name, dataclasses.asdict(head.kind), description)
        content = {"format_version": FORMAT_VERSION, "versions": library_versions()} | dataclasses.asdict(stored)
        write_atomically(self.path / PREDICTOR_FILE, json.dumps(content, indent=1, allow_nan=False) + "\n")
        self.checkpoints.clear()
        (self.path / _STARTED_FILE).unlink(missing_ok=True)

    def _read_description(self) -> _Stored:
        if not self.is_finished:
            problem = f"is not a predictor: it has no {PREDICTOR_FILE}" if self.path.exists() else "does not exist"
            if self.is_started:
                problem = "is not finished. Run the same `mpvaa fit` again"
            raise InputError(f"{self.path} {problem}.")
        version = self._files.read_as(PREDICTOR_FILE, dict[str, Any]).get("format_version")
        if not isinstance(version, int):
            raise self._files.damaged(PREDICTOR_FILE, "it gives no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release of mpvaa-jax reads predictors up to "
                f"{FORMAT_VERSION}. Upgrade mpvaa-jax to open it."
            )
        return self._files.read_as(PREDICTOR_FILE, _Stored)

    def description(self) -> FitSummary:
        """Reads predictor.json alone."""
        return self._read_description().description

    def read(self) -> tuple[Model, "LabelHead", UInt64[np.ndarray, " patients"], FitSummary]:
        """Gives back what `write` was given."""
        from mpvaa_jax.tasks.kinds import FILE_KINDS
        from mpvaa_jax.tasks.predictors.head import LabelHead

        stored = self._read_description()
        if stored.kind not in FILE_KINDS:
            raise unknown(f"kind of label in {self.path / PREDICTOR_FILE}:", stored.kind, FILE_KINDS)
        kind = contents.validate(self.path / PREDICTOR_FILE, stored.label_settings, FILE_KINDS[stored.kind])
        model = Model.restore(self.model_path)
        latest = self._head.latest()
        if latest is None:
            raise self._files.damaged("head", "it holds no weights that are whole")
        _, item = latest
        has_shapes = item["weights"].shape == (model.width + bool(stored.description.risk), len(kind.class_names) or 1)
        if not has_shapes or len(stored.description.base_rate) != len(kind.prediction_names):
            raise self._files.damaged(PREDICTOR_FILE, "it does not go with the head and the model")
        return model, LabelHead(kind, item["weights"], item["bias"]), item["fitted"], stored.description
