"""The cases that a predictor is fitted on, with their vectors and their split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import Config
from mpvaa_jax.embedding.requests import Request
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.recipes.batches import Batches
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.cases import Cases, require_cases, split_as_trained
from mpvaa_jax.tasks.kinds import kind_of
from mpvaa_jax.tasks.kinds.base import Examples, FileKind
from mpvaa_jax.tasks.label_table import LabelTable
from mpvaa_jax.tasks.predictors.inputs import HeadInputs
from mpvaa_jax.views.cuts import Cuts

_FEWEST_TO_CALIBRATE = 10
_ONE_IN = 3
"""Where validation has fewer than that, it gets one in this many of the patients who are not for testing."""


@dataclass(frozen=True, eq=False)
class EmbeddedCases:
    """Cases in memory, as a model sees them. Nothing is learned from one whose history is empty.

    Attributes:
        inputs: What the head reads.
        cases: The cases.
        histories: Those of their histories of which the model can read anything.
        vectors: Their inputs under the model as it was given, with zeros for an empty history, [cases, width].
        part: Whether each is for "train", "validation" or "test", [cases].
    """

    inputs: HeadInputs
    cases: Cases
    histories: Request
    vectors: Float[np.ndarray, "cases width"]
    part: Shaped[np.ndarray, " cases"]

    def rows(self, *parts: str) -> Int[np.ndarray, " rows"]:
        """Finds the cases of some parts of the split that have a history."""
        return np.flatnonzero(np.isin(self.part, parts) & self.vectors.any(axis=1))

    def examples(self, part: str) -> Examples:
        """Gives the vectors and the labels of `rows`."""
        rows = self.rows(part)
        return Examples(self.vectors[rows], self.cases.truth[rows])

    def cuts(self, part: str) -> Cuts:
        """Says where the histories of `rows` end."""
        return self.histories.cuts[np.searchsorted(self.histories.places, self.rows(part))]

    def batches(self, part: str) -> Batches:
        """Packs the histories of `rows`."""
        return self.inputs.model.batches_at(self.histories.encoded, self.cuts(part))


def _with_more_validation(kind: FileKind, truth: np.ndarray, part: np.ndarray, patient_ids: pd.Index) -> np.ndarray:
    """Splits the patients who are not for testing anew, with each stratum shared out evenly."""
    cases = pd.DataFrame({"patient": patient_ids, "stratum": kind.strata(truth)})[part != "test"]
    patients = cases.groupby("patient").stratum.max().to_frame()
    patients = patients.assign(hash=hash_ids(patients.index, "calibration")).sort_values("hash")
    # The first of a stratum goes to training, and the second to validation.
    validating = patients.index[patients.groupby("stratum").cumcount() % _ONE_IN == 1]
    return np.where(part == "test", part, np.where(patient_ids.isin(validating), "validation", "train"))


def _checked_split(kind: FileKind, truth: np.ndarray, part: np.ndarray, patient_ids: pd.Index) -> np.ndarray:
    """Sees to it that there are cases to fit on and cases to calibrate on. Test patients stay as they are."""
    shortage = kind.shortage(truth[part == "validation"], _FEWEST_TO_CALIBRATE, "validation")
    if shortage:
        part = _with_more_validation(kind, truth, part, patient_ids)
    for name in ("train", "validation"):
        problem = kind.shortage(truth[part == name], 1, name)
        if problem:
            raise InputError(f"The labels are too few to fit a predictor: there are {problem}.")
    if shortage:
        warn(
            f"The split has {shortage}. So a third of the patients who are not for testing calibrate the predictor, "
            f"with {(part == 'validation').sum():,} cases. Its probabilities may be rough."
        )
    return part


def embed_cases(inputs: HeadInputs, cohort: Cohort, table: LabelTable, name: str, config: Config) -> EmbeddedCases:
    """Embeds a table's cases, and splits them as the model's run did. Of a store, only their patients are loaded."""
    model = inputs.model
    cases = require_cases(table, cohort, name)
    if cohort.shard_count > 1:
        cohort = cohort.select(cases.patient_ids.unique())
    cohort = cohort.whole()
    requests = model.requests(cohort, cases.queries)
    if not len(requests):
        raise InputError(f"None of the {len(cases):,} cases has a code by then, which this model needs.")
    (histories,) = requests.with_history()
    vectors = np.zeros((len(cases), inputs.width), np.float32)
    for piece in inputs.pieces([histories]):
        vectors[piece.places] = piece.vectors
    is_read = vectors.any(axis=1)
    if not is_read.all():
        warn(
            f"{(~is_read).sum():,} of the {len(cases):,} cases have no history that the model can read. "
            "Nothing is fitted on them, and those of test patients are scored at the base rate."
        )

    part = split_as_trained(model, cohort, config).loc[cases.patient_ids].to_numpy(object, copy=True)
    kind = kind_of(table, cases.truth[is_read & (part != "test")], config.eval)
    part[is_read] = _checked_split(kind, cases.truth[is_read], part[is_read], cases.patient_ids[is_read])
    return EmbeddedCases(inputs, cases, histories, vectors, part)
