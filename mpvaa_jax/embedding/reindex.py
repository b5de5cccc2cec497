"""Moves a model's parameters to another vocabulary: a grown one, or one without rare terms."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from flax import traverse_util

from mpvaa_jax.config import VIEWS
from mpvaa_jax.views import Vocabulary

if TYPE_CHECKING:
    from mpvaa_jax.embedding.model import Model, Params

_CODE_AXES = {
    "graph/w0": 0, "graph/table": 0, "code_vectors": 0, "counts/codes": 0, "sketch/codes": 0, "head/kernel": 1,
    "head/bias": 0, "forecast/head/kernel": 1, "forecast/head/bias": 0, "forecast/code_gate": 0,
    "forecast_spread/mean": 0,
}  # fmt: skip
_FEATURE_AXES = {"feature_vectors": 0, "counts/features": 0, "sketch/features": 0}


def _feature_keys(vocabulary: Vocabulary) -> list[str]:
    return [f"{view}/{name}" for view in VIEWS for name in vocabulary.features[view]]


def fits_vocabulary(params: dict[str, Any], vocabulary: Vocabulary) -> bool:
    """Whether the parameters have a row for each of the vocabulary's codes and features."""
    flat = traverse_util.flatten_dict(params, sep="/")
    sizes = ((_CODE_AXES, len(vocabulary.codes)), (_FEATURE_AXES, sum(vocabulary.feature_counts)))
    return all(flat[path].shape[axis] == size for axes, size in sizes for path, axis in axes.items() if path in flat)


def carry_over(donor: "Model", vocabulary: Vocabulary, fresh: "Params | None" = None) -> "Params":
    """The donor's parameters in another vocabulary's order. What the donor lacks comes from `fresh`."""
    codes = pd.Index(donor.vocabulary.codes).get_indexer(vocabulary.codes)
    features = pd.Index(_feature_keys(donor.vocabulary)).get_indexer(_feature_keys(vocabulary))
    params: dict[Any, Any] = traverse_util.flatten_dict(donor.params, sep="/")
    for axes, source in ((_CODE_AXES, codes), (_FEATURE_AXES, features)):
        for path, axis in axes.items():
            if path in params:
                params[path] = np.take(np.asarray(params[path]), source, axis)
                if fresh is not None:
                    new = np.asarray(traverse_util.flatten_dict(fresh, sep="/")[path])
                    np.moveaxis(params[path], axis, 0)[source < 0] = np.moveaxis(new, axis, 0)[source < 0]
    return traverse_util.unflatten_dict(params, sep="/")
