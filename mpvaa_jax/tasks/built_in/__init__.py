"""The questions that vectors are scored on. To add one, write a function from a Study to a Task and list it here."""

import functools
from collections.abc import Callable

from mpvaa_jax.tasks.built_in import diagnoses, heart_failure, stays
from mpvaa_jax.tasks.study import Study
from mpvaa_jax.tasks.task import Task

__all__: list[str] = []

TASKS: dict[str, Callable[[Study], Task]] = {
    "heart_failure": heart_failure.heart_failure,
    "heart_failure_incident": heart_failure.heart_failure_incident,
    "heart_failure_paper": heart_failure.heart_failure_paper,
    "next_diagnoses": diagnoses.next_diagnoses,
    "new_diagnoses": diagnoses.new_diagnoses,
    "readmission": stays.readmission,
    **{name: functools.partial(stays.stay_task, name=name) for name in stays.STAY_TASKS},
}
"""The built-in tasks. Each function raises `Unsupported` for a cohort that cannot support its task."""
RESERVED_NAMES = TASKS.keys() - stays.STAY_TASKS.keys()
"""The built-in tasks whose names a user's labels cannot take. They alone get no file of predictions."""
