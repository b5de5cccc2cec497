"""Moves parameters to another vocabulary: a grown one, or one without rare terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from flax import traverse_util

from mpvaa_jax.config import VIEWS
from mpvaa_jax.views.vocabulary import Vocabulary

Params = dict[str, Any]
"""A network's parameters: a tree of dicts with arrays as its leaves."""


def _feature_keys(vocabulary: Vocabulary) -> list[str]:
    return [f"{view}/{name}" for view in VIEWS for name in vocabulary.features[view]]


@dataclass(frozen=True)
class VocabularyAxes:
    """Which axis of which parameter has one entry for each code, or for each feature.

    A parameter is named by its path, such as `head/kernel`. A network need not have every one that is listed.
    """

    codes: Mapping[str, int]
    features: Mapping[str, int]

    def fit(self, params: Params, vocabulary: Vocabulary) -> bool:
        """Checks the parameters' sizes against a vocabulary.

        Args:
            params: A network's parameters.
            vocabulary: The vocabulary that they should go with.

        Returns:
            Whether each listed axis is as long as the vocabulary's codes or features.
        """
        by_path = traverse_util.flatten_dict(params, sep="/")
        for axes, size in ((self.codes, len(vocabulary.codes)), (self.features, sum(vocabulary.feature_counts))):
            if any(by_path[path].shape[axis] != size for path, axis in axes.items() if path in by_path):
                return False
        return True

    def carry_over(self, params: Params, old: Vocabulary, new: Vocabulary, fresh: Params | None = None) -> Params:
        """Puts parameters in another vocabulary's order.

        Args:
            params: Parameters that go with `old`.
            old: Their vocabulary.
            new: The vocabulary to move them to.
            fresh: Parameters that go with `new`, from which the entries that `old` lacks are taken. They are
                needed only if it lacks some.

        Returns:
            Parameters that go with `new`.
        """
        old_codes = pd.Index(old.codes).get_indexer(new.codes)
        old_features = pd.Index(_feature_keys(old)).get_indexer(_feature_keys(new))
        moved: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
        fresh_by_path = traverse_util.flatten_dict(fresh or {}, sep="/")
        for axes, old_places in ((self.codes, old_codes), (self.features, old_features)):
            is_new = old_places < 0
            for path in axes.keys() & moved.keys():
                moved[path] = np.take(np.asarray(moved[path]), old_places, axes[path])
                if is_new.any():
                    entries = np.moveaxis(moved[path], axes[path], 0)
                    fresh_entries = np.moveaxis(np.asarray(fresh_by_path[path]), axes[path], 0)
                    entries[is_new] = fresh_entries[is_new]
        return traverse_util.unflatten_dict(moved, sep="/")
