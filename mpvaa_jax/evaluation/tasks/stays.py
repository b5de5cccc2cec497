"""Asks at a chosen hour of a stay how it will end: in death, or only after many days."""

import os

import numpy as np
import pandas as pd

from mpvaa_jax.baselines.study import Study
from mpvaa_jax.config import EvalConfig
from mpvaa_jax.errors import InputError
from mpvaa_jax.evaluation.tasks.label_file import table_task
from mpvaa_jax.evaluation.tasks.spells import stays_by_spell
from mpvaa_jax.evaluation.tasks.task import Task, Unsupported
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.labels.table import LabelTable, read_labels
from mpvaa_jax.records.tables.dates import DAY, HOUR
from mpvaa_jax.records.tables.table import TableLike

STAY_TASKS = {
    "in_hospital_death": "At hour {hour:g} of a spell in hospital: does the patient die before discharge?",
    "long_stay": "At hour {hour:g} of a spell in hospital: does it last over {days:g} days in all?",
}
"""The question of each."""


def stay_labels(cohort: Cohort, name: str, config: EvalConfig) -> tuple[LabelTable, dict[str, int]]:
    """Labels each spell in hospital that has ended, and that the patient was still in at `eval.hour`.

    Returns the labels, and how many spells were left after each rule.
    """
    if not cohort.dated:
        raise Unsupported("it needs dates, and the visits' `start` only gives their order")
    if name == "long_stay" and config.hour * HOUR >= config.long_stay_days * DAY:
        raise Unsupported("by eval.hour every stay is already longer than eval.long_stay_days")
    how_to_join = {
        "patient": "first",
        "patient_id": "first",
        "start": "min",
        "end": "max",
        "died": "any",
        "open": "any",
    }
    spells = stays_by_spell(cohort).groupby("spell").agg(how_to_join)
    spells = spells.assign(time=spells.start + config.hour * HOUR, death=cohort.death[spells.patient.to_numpy(int)])
    flow = {"spells in hospital": len(spells)}
    spells = spells[~spells.open]
    flow["that have ended"] = len(spells)
    spells = spells[np.minimum(spells.end, spells.death) > spells.time]
    flow[f"with the patient alive and in hospital at hour {config.hour:g}"] = len(spells)

    if name == "long_stay":
        truth = spells.end - spells.start > config.long_stay_days * DAY
    else:
        truth = spells.died | (spells.death <= spells.end)
    moments = pd.DataFrame({"patient_id": spells.patient_id, "time": spells.time}).reset_index(drop=True)
    return LabelTable("binary", moments, truth.to_numpy(float)[:, None]), flow


def stay_task(study: Study, name: str) -> Task:
    """Makes a task of `stay_labels`.

    Returns the task. Its `history` floor is the number of visits so far.
    """
    config = study.config.eval
    question = STAY_TASKS[name].format(hour=config.hour, days=config.long_stay_days)
    return table_task(study, name, question, *stay_labels(study.cohort, name, config))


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
