"""The labelled cases that a predictor is fitted on, and their split."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.batching.cuts import Cuts, is_after_death, patients_of
from mpvaa_jax.config import Config, EvalConfig
from mpvaa_jax.embedding import Model
from mpvaa_jax.errors import InputError, warn
from mpvaa_jax.evaluation.kinds import kind_of
from mpvaa_jax.evaluation.kinds.base import Examples, FileKind
from mpvaa_jax.evaluation.run import split_as_trained
from mpvaa_jax.evaluation.tasks.stays import STAY_TASKS, stay_labels
from mpvaa_jax.evaluation.tasks.task import Unsupported
from mpvaa_jax.prediction.asking import requests
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.labels.table import LabelTable, read_labels
from mpvaa_jax.records.moments import patients_of_moments
from mpvaa_jax.records.tables.table import TableLike
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.views.timeline import Timeline

_FEWEST_TO_CALIBRATE = 10
_ONE_IN = 3
"""Where validation has fewer than that, it gets one in this many of the patients who are not for testing."""


def labels_from(source: TableLike, cohort: Cohort, config: EvalConfig, kind: str) -> LabelTable:
    """Reads a table of labels, or makes those of a built-in task."""
    if not (isinstance(source, str) and source in STAY_TASKS) or os.path.exists(source):
        return read_labels(source, cohort, kind)
    if kind not in ("auto", "binary"):
        raise InputError(f"{source} is a binary label, and not {kind}.")
    try:
        tables = [stay_labels(shard, source, config)[0] for _, shard in cohort.shards()]
    except Unsupported as reason:
        raise InputError(f"The records cannot support {source}: {reason}.") from None
    moments = pd.concat([table.moments for table in tables], ignore_index=True)
    return LabelTable("binary", moments, np.concatenate([table.truth for table in tables]))


@dataclass(frozen=True, eq=False)
class Cases:
    """The labelled rows that have a history, in memory.

    Attributes:
        kind: Their kind of label.
        timeline: Their patients' records, in the model's vocabulary.
        cuts: Where their histories end.
        vectors: Their vectors under the model as it was given, [cases, width].
        truth: Their labels, [cases, columns].
        part: Whether each is for "train", "validation" or "test", [cases].
        flow: How many rows were left after each rule.
    """

    kind: FileKind
    timeline: Timeline
    cuts: Cuts
    vectors: Float[np.ndarray, "cases width"]
    truth: Float[np.ndarray, "cases columns"]
    part: Shaped[np.ndarray, " cases"]
    flow: dict[str, int]

    @property
    def patient_ids(self) -> pd.Index:
        """Whose each case is."""
        cohort = self.timeline.cohort
        return cohort.patient_ids[patients_of(cohort, self.cuts)]

    def rows(self, part: str) -> Int[np.ndarray, " rows"]:
        """Finds the cases of one part of the split."""
        return np.flatnonzero(self.part == part)

    def examples(self, part: str) -> Examples:
        """Gives the cases of one part of the split."""
        return Examples(self.vectors[self.rows(part)], self.truth[self.rows(part)])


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


def gather_cases(model: Model, cohort: Cohort, table: LabelTable, config: Config) -> Cases:
    """Embeds the labelled rows, splits them as the model's run did, and warns of any that cannot be used.

    Of a store, the labelled patients are loaded.
    """
    flow = {"rows read": len(table.moments), "with a label": int(table.has_label.sum())}
    if not table.has_label.any():
        raise InputError(f"None of the {len(table.moments):,} rows of the labels has a label.")
    moments = table.moments[table.has_label]
    patient = patients_of_moments(moments, cohort)
    flow["of a known patient or visit"] = int((patient >= 0).sum())
    if cohort.shard_count > 1 and (patient >= 0).any():
        cohort = cohort.select(cohort.patient_ids[np.unique(patient[patient >= 0])])
    (request,) = requests(model, cohort.whole(), moments)
    timeline, cuts, _, rows = request
    pieces = [piece.vectors for piece in model.pieces_of([request])]
    vectors = np.concatenate([np.zeros((0, model.width), np.float32), *pieces])
    is_kept = vectors.any(axis=1)
    flow["with a history by then"] = int(is_kept.sum())
    is_kept &= ~is_after_death(timeline.cohort, cuts)
    flow["that are not after the patient's death"] = int(is_kept.sum())
    if is_kept.sum() < len(table.moments):
        counts = ", ".join(f"{count:,} {rule}" for rule, count in flow.items())
        warn(f"Only {is_kept.sum():,} of the labels can be used: there are {counts}.")

    cuts = cuts[is_kept]
    truth = table.truth[table.has_label][rows[is_kept]]
    patient = patients_of(timeline.cohort, cuts)
    run = RunFolder.open(model.path) if model.path else None
    part = split_as_trained(run, timeline.cohort, config)[patient].astype(str)
    kind = kind_of(table, truth[part != "test"], config.eval)
    part = _checked_split(kind, truth, part, timeline.cohort.patient_ids[patient])
    return Cases(
        kind_of(table, truth[part == "train"], config.eval), timeline, cuts, vectors[is_kept], truth, part, flow
    )
