"""A fitted predictor: its predictions, and its copies for keeping and for sharing."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, UInt64

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.embedding import Model
from mpvaa_jax.embedding.coverage import Coverage
from mpvaa_jax.embedding.export import write_export
from mpvaa_jax.embedding.saving import check_new_folder, new_folder
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.files import PathLike
from mpvaa_jax.notebooks import facts_html
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.predictors.folder import PREDICTOR_FILE, FitSummary, PredictorFolder
from mpvaa_jax.tasks.predictors.head import LabelHead
from mpvaa_jax.tasks.predictors.inputs import HeadInputs
from mpvaa_jax.tasks.predictors.key_columns import read_with_keys

FROM_HISTORY = "predicted_from_history"
"""The column that is false where a row got the base rate."""
UNKNOWN_PATIENTS = np.uint64(0)
"""What an export has in place of the hashes of its patients."""

_CARD = """# MPVAA predictor

A calibrated head for the {kind} label "{label}", on the model in `model/`. `mpvaa_jax.restore_predictor(folder)`
opens it. `model/README.md` says what that model holds, and is to be read before you share this folder.

The head was fitted before the model's rare codes and extreme values were left out, so its predictions have changed,
and its test metrics are not included. Score it with `mpvaa eval` on patients that it was not fitted on. This folder
does not say who those are.
"""


def hash_fitted(patient_ids: Iterable[str]) -> UInt64[np.ndarray, " patients"]:
    """Hashes ids as a predictor stores them."""
    return hash_ids(patient_ids, "fitted")


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A model with a calibrated head for one label. Get one from `mpvaa.fit` or `mpvaa.restore_predictor`.

    Attributes:
        model: Its own model, which is fine-tuned if the predictor is.
        head: Its `kind` of label, and the `weights` and `bias` that turn a patient vector into calibrated scores.
        fitted: A hash of the id of each patient that it or its model learned from, or was chosen on, [patients].
        description: What predictor.json says, such as the `base_rate` and the metrics on `test` patients.
        path: The folder that it came from, if there is one.
    """

    model: Model
    head: LabelHead
    fitted: UInt64[np.ndarray, " patients"]
    description: FitSummary
    path: str | None = None

    @classmethod
    def restore(cls, path: PathLike) -> "Predictor":
        """Opens a predictor's folder."""
        folder = PredictorFolder(path)
        return cls(*folder.read(), str(folder.path))

    def __repr__(self) -> str:
        network = "fine-tuned" if self.description.finetuning else "frozen"
        return f"Predictor({self.head.kind.name}, {network}, {self.description.cases['train']:,} training cases)"

    def _repr_html_(self) -> str:
        fit = self.description
        facts = {"Network": "fine-tuned" if fit.kept_step else "frozen", "Folder": self.path}
        facts["Cases"] = ", ".join(f"{count:,} {part}" for part, count in fit.cases.items())
        for metric, score in fit.test.items():
            facts[self.head.kind.metric_in_words(metric)] = "{value:.3f} ({low:.3f} to {high:.3f})".format(**score)
        return facts_html(f"A {self.head.kind.name} predictor of {fit.label}, with its scores on test cases", facts)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled functions, so that a predictor can be copied."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def inputs(self) -> HeadInputs:
        """Computes what the head reads."""
        return HeadInputs(self.model, self.description.risk, self.description.within)

    def save(self, out: PathLike) -> "Predictor":
        """Writes the predictor, with its model, as a folder that `restore_predictor` opens.

        Args:
            out: A new or empty folder, which may be in a bucket.

        Returns:
            The predictor, with that folder as its `path`.

        Raises:
            InputError: The folder is not empty or cannot be written.
        """
        target = check_new_folder(out)
        with new_folder(target, last=PREDICTOR_FILE) as folder:
            PredictorFolder(folder).write(self.model, self.head, self.fitted, self.description)
        return dataclasses.replace(self, path=str(target))

    def was_fitted_on(self, patient_ids: Iterable[str]) -> Bool[np.ndarray, " patients"]:
        """Says whom the predictor or its model learned from, or was chosen on. It goes by the id alone.

        Args:
            patient_ids: The ids.

        Returns:
            The answers, [patients].
        """
        return np.isin(hash_fitted(patient_ids), self.fitted)

    def expected(
        self, cohort: Cohort, queries: pd.DataFrame, *, allow_unknown: bool
    ) -> tuple[Float[np.ndarray, "rows predictions"], Bool[np.ndarray, " rows"], Coverage]:
        """Predicts at some moments, and says which of them have a history, and how much of those the model knew."""
        rows = len(queries)
        expected = np.tile(np.array(self.description.base_rate), (rows, 1))
        has_history = np.zeros(rows, bool)
        coverage = Coverage(self.model.vocabulary)
        requests = self.model.requests(cohort, queries)
        if not requests.has_known_id:
            raise InputError(f"None of the {rows:,} rows is of a patient or a visit in the records. Check the ids.")
        for places, _, vectors in self.inputs.pieces(coverage.counting(requests.with_history())):
            is_read = vectors.any(axis=1)
            expected[places[is_read]] = self.head.kind.expected(self.head.scores(vectors[is_read]))
            has_history[places[is_read]] = True
        if not has_history.all():
            warn(
                f"{(~has_history).sum():,} of {rows:,} rows have no history, and get the base rate: the records lack "
                "the id, or the model can read nothing by that time."
            )
        coverage.check(allow_unknown=allow_unknown)
        return expected, has_history, coverage

    def predict(self, cohort: Cohort, at: TableLike = "patients", *, allow_unknown: bool = False) -> pd.DataFrame:
        """Predicts the label. It streams a store, and uses all local devices.

        Args:
            cohort: The records.
            at: Where the histories end: "patients", "visits", or a table of `patient_id` with `time` or `visit_id`,
                as a DataFrame or a file. A label file will do.
            allow_unknown: Whether to predict although the model does not know most of the histories' clinical events.

        Returns:
            One row for each row that is asked for, in that order. The key columns come first, under the names that
            the table gave them, and then those that start with `predicted_`. A row with no history gets the base
            rate, and false in `predicted_from_history`.

        Raises:
            InputError: `at` cannot be read, none of its ids is in the cohort, or the model does not know most of
                the events.
        """
        queries, keys = read_with_keys(cohort, at)
        expected, has_history, _ = self.expected(cohort, queries, allow_unknown=allow_unknown)
        predictions = pd.DataFrame(self.head.kind.columns(expected) | {FROM_HISTORY: has_history})
        return pd.concat([keys, predictions], axis=1)


def export_predictor(predictor: Predictor, out: PathLike, min_patients: int) -> Predictor:
    """Writes a predictor with its model exported, and without the hashes of its patients and records."""
    target = check_new_folder(out)
    description = dataclasses.replace(predictor.description, test={}, records="", identity="")
    with new_folder(target, last=PREDICTOR_FILE) as path:
        folder = PredictorFolder(path)
        write_export(predictor.model, path / folder.model_path.name, min_patients, synthetic=description.synthetic)
        folder.write_head(predictor.head, np.array([UNKNOWN_PATIENTS], np.uint64), description)
        (path / "README.md").write_text(_CARD.format(kind=predictor.head.kind.name, label=description.label))
        restored = Predictor.restore(path)
    model = dataclasses.replace(restored.model, path=str(PredictorFolder(target).model_path))
    return dataclasses.replace(restored, model=model, path=str(target))
