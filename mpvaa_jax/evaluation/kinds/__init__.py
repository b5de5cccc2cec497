"""The kinds of label that a file may hold, one class in each file. Evaluation and predictors both use them."""

import numpy as np
from jaxtyping import Float

from mpvaa_jax.config import EvalConfig
from mpvaa_jax.evaluation.kinds.base import Kind
from mpvaa_jax.evaluation.kinds.binary import Binary
from mpvaa_jax.evaluation.kinds.multiclass import Multiclass
from mpvaa_jax.evaluation.kinds.multilabel import Multilabel
from mpvaa_jax.evaluation.kinds.regression import Regression
from mpvaa_jax.evaluation.kinds.survival import Survival
from mpvaa_jax.records.labels.table import LabelTable

__all__: list[str] = []

KINDS: dict[str, type[Kind]] = {kind.name: kind for kind in (Binary, Multiclass, Multilabel, Regression, Survival)}


def kind_of(table: LabelTable, training: Float[np.ndarray, "cases columns"], config: EvalConfig) -> Kind:
    """Describes the labels of a table."""
    return KINDS[table.kind].of(table.classes, training, config)
