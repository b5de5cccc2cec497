"""The kinds of label, one class for each. Evaluation and predictors both use them."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.tasks.kinds.base import FileKind
from mpvaa_jax.tasks.kinds.binary import Binary
from mpvaa_jax.tasks.kinds.classes import Multiclass, Multilabel
from mpvaa_jax.tasks.kinds.regression import Regression
from mpvaa_jax.tasks.kinds.survival import Survival
from mpvaa_jax.tasks.label_table import LabelTable

__all__: list[str] = []

FILE_KINDS: dict[str, type[FileKind]] = {
    kind.name: kind for kind in (Binary, Multiclass, Multilabel, Regression, Survival)
}
"""The kinds that a label file may hold, by name."""


def kind_of(table: LabelTable, training: Float[np.ndarray, "cases columns"], config: EvalConfig) -> FileKind:
    """Makes the kind of a table's labels, given those of its training cases."""
    kind = FILE_KINDS[table.kind].of(table.classes, training, config)
    return dataclasses.replace(kind, unit=table.unit) if isinstance(kind, Survival) else kind
