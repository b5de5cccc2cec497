"""Turns the names and the tables of labels that a user gives into tasks, or into the labels of a predictor."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.readers.tables.table import TableLike
from mpvaa_jax.records import Cohort
from mpvaa_jax.tasks.built_in import RESERVED_NAMES, TASKS
from mpvaa_jax.tasks.built_in.stays import STAY_TASKS, stay_labels
from mpvaa_jax.tasks.label_table import LabelTable, read_labels
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Task, Unsupported, label_task


def as_list(names: Iterable[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def default_name(source: TableLike) -> str:
    """Names a table of labels after its file."""
    if isinstance(source, pd.DataFrame):
        return "labels"
    return Path(str(source).removesuffix(".gz")).stem


def name_label_tables(labels: Any) -> dict[str, TableLike]:
    """Gives each of the user's tables of labels the name that its task will have."""
    if labels is None:
        return {}
    if isinstance(labels, Mapping):
        names = list(labels)
        sources = list(labels.values())
    else:
        sources = list(labels) if isinstance(labels, list | tuple) else [labels]
        names = [default_name(source) for source in sources]

    tables = {}
    for name, source in zip(names, sources, strict=True):
        if names.count(name) > 1 or "/" in name:
            raise InputError(f"Labels are named after their file, and {name!r} is repeated or is no file name.")
        # A file called readmission.csv leaves the built-in task its name. One called long_stay.csv keeps its own.
        task_name = f"{name}_labels" if name in RESERVED_NAMES else name
        tables[task_name] = source
    return tables


def select_tasks(study: Study, names: Sequence[str] | str | None, labels: Any) -> tuple[list[Task], dict[str, str]]:
    """Makes the named built-in tasks, or all, and those of the labels. It also says why any had to be skipped."""
    label_tables = name_label_tables(labels)
    for name in label_tables.keys() & set(as_list(names or [])) & set(STAY_TASKS):
        raise InputError(f"{name} names both a built-in task and your labels. Rename the file, or drop the task.")
    makers = dict(TASKS)
    for name, source in label_tables.items():
        makers[name] = functools.partial(label_task, name=name, source=source)
    built_in = as_list(TASKS if names is None else names)
    wanted_once_each = dict.fromkeys([*built_in, *label_tables])

    tasks = []
    skipped = {}
    for name in wanted_once_each:
        if name not in makers:
            raise unknown("task", name, makers)
        try:
            task = makers[name](study)
            task.check_enough()
            tasks.append(task)
        except Unsupported as reason:
            skipped[name] = str(reason)
    return tasks, skipped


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
    queries = pd.concat([table.queries for table in tables], ignore_index=True)
    return LabelTable("binary", queries, np.concatenate([table.truth for table in tables]))
