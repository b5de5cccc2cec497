"""The run's predictions for a user's own labels, in the schema of meds-evaluation."""

import io

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mpvaa_jax.batching.cuts import patients_of
from mpvaa_jax.evaluation.summary import Scores
from mpvaa_jax.evaluation.tasks import TASKS
from mpvaa_jax.evaluation.tasks.stays import STAY_TASKS
from mpvaa_jax.evaluation.tasks.task import Task
from mpvaa_jax.files import OutputFolder
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.tables import dates

_PLAIN_INTEGER = r"-?[1-9]\d{0,17}|0"
"""An id that fits in 64 bits, and reads the same once it is a number."""


def subject_ids(patient_ids: pd.Series) -> Shaped[np.ndarray, " cases"]:
    """Gives the ids as integers, as MEDS has them, unless that would change one."""
    if patient_ids.str.fullmatch(_PLAIN_INTEGER).all():
        return patient_ids.to_numpy(np.int64)
    return patient_ids.to_numpy(object)


def write_predictions(output: OutputFolder, cohort: Cohort, tasks: list[Task], scores: Scores) -> None:
    """Writes `predictions/<task>.parquet`, with a row for each test case, for a user's labels and the tasks of a stay.

    Records without dates get no such file, and nor does a kind of label without prediction columns.
    """
    if not cohort.dated:
        return
    for task in tasks:
        if task.name in TASKS and task.name not in STAY_TASKS:
            continue
        first_seed = scores[task.name]["mpvaa"][0]
        columns = task.kind.prediction_table(task.truth_of("test"), np.array(first_seed["expected"]))
        if not columns:
            continue
        cuts = task.cuts[task.rows("test")]
        keys = {
            "subject_id": subject_ids(cohort.patient_ids.to_series().iloc[patients_of(cohort, cuts)]),
            "prediction_time": dates.timestamps(cuts.time),
        }
        buffer = io.BytesIO()
        pd.DataFrame(keys | columns).to_parquet(buffer, index=False)
        output.write(f"predictions/{task.name}.parquet", buffer.getvalue())
