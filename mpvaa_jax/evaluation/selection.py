"""Turns the names and the label files that a user asked for into methods and tasks."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mpvaa_jax.baselines import BASELINES
from mpvaa_jax.baselines.study import Study
from mpvaa_jax.errors import InputError, unknown
from mpvaa_jax.evaluation.floors import FLOORS
from mpvaa_jax.evaluation.methods import ABLATIONS, PAPER_ABLATIONS
from mpvaa_jax.evaluation.tasks import TASKS
from mpvaa_jax.evaluation.tasks.label_file import label_task
from mpvaa_jax.evaluation.tasks.stays import STAY_TASKS
from mpvaa_jax.evaluation.tasks.task import Task, Unsupported
from mpvaa_jax.records.tables.table import TableLike


def _as_list(names: Iterable[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def select_methods(compare: Sequence[str] | str, user_names: Iterable[str]) -> list[str]:
    """Checks the names of the methods to compare with, and expands "all"."""
    names = _as_list(compare)
    known = ["all", *BASELINES, *ABLATIONS]
    for name in names:
        if name not in known:
            raise unknown("method", name, known)
    for name in user_names:
        if name in ("mpvaa", *FLOORS, *BASELINES, *ABLATIONS):
            raise InputError(f"{name!r} is the name of a built-in method. Give yours another.")
    if "all" in names:
        return [*names, *BASELINES, *PAPER_ABLATIONS]
    return names


def default_name(source: TableLike) -> str:
    """Names a table of labels after its file."""
    if isinstance(source, pd.DataFrame):
        return "labels"
    return Path(str(source).removesuffix(".gz")).stem


def name_label_tables(labels: Any) -> dict[str, TableLike]:
    """Gives each of the user's tables of labels the name that its task will have.

    Returns the tables by name.
    """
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
        task_name = f"{name}_labels" if name in TASKS and name not in STAY_TASKS else name
        tables[task_name] = source
    return tables


def select_tasks(study: Study, names: Sequence[str] | str | None, labels: Any) -> tuple[list[Task], dict[str, str]]:
    """Makes the tasks that were asked for, as far as the cohort supports them.

    `names` is the built-in tasks to make. None stands for all of them. Returns the tasks, and the reason for each one
    that is skipped, by its name.
    """
    label_tables = name_label_tables(labels)
    for name in label_tables.keys() & set(_as_list(names or [])) & set(STAY_TASKS):
        raise InputError(f"{name} names both a built-in task and your labels. Rename the file, or drop the task.")
    makers = dict(TASKS)
    for name, source in label_tables.items():
        makers[name] = functools.partial(label_task, name=name, source=source)
    built_in = _as_list(TASKS if names is None else names)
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
