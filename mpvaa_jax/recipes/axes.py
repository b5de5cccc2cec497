"""Moves parameters to another vocabulary: a grown one, or one without rare terms."""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from flax import traverse_util

from mpvaa_jax.config import VIEWS
from mpvaa_jax.views.vocabulary import Vocabulary

Params = dict[str, Any]
"""A network's parameters: a tree of dicts with arrays as its leaves."""


def _entry_names(vocabulary: Vocabulary, kind: str) -> list[str]:
    """Names the entries along one kind of axis."""
    if kind == "codes":
        return vocabulary.codes
    if kind == "features":
        return [f"{view}/{name}" for view in VIEWS for name in vocabulary.features[view]]
    if vocabulary.events is None:
        return []
    if kind == "views":
        return list(vocabulary.events.views)
    return vocabulary.events.input_names(vocabulary.codes) if kind == "inputs" else vocabulary.events.column_names


@dataclass(frozen=True)
class VocabularyAxes:
    """Which axis of which parameter has one entry for each code, feature, input, column or view of the vocabulary.

    A parameter is named by its path, such as `head/kernel`, in which `*` stands for any text. A network need not have
    every one that is listed. `EventVocabulary` says what inputs and columns are.
    """

    codes: Mapping[str, int]
    features: Mapping[str, int]
    inputs: Mapping[str, int] = field(default_factory=dict)
    columns: Mapping[str, int] = field(default_factory=dict)
    views: Mapping[str, int] = field(default_factory=dict)

    def _axes_among(self, paths: Iterable[str]) -> Iterator[tuple[str, str, int]]:
        """Yields the kind, the path and the axis of each of these parameters that follows the vocabulary."""
        for kind, axes in vars(self).items():
            for pattern, axis in axes.items():
                for path in fnmatch.filter(paths, pattern):
                    yield kind, path, axis

    def fit(self, params: Params, vocabulary: Vocabulary) -> bool:
        """Checks the parameters' sizes against a vocabulary."""
        by_path: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
        axes = self._axes_among(by_path)
        return all(by_path[path].shape[axis] == len(_entry_names(vocabulary, kind)) for kind, path, axis in axes)

    def carry_over(self, params: Params, old: Vocabulary, new: Vocabulary, fresh: Params | None = None) -> Params:
        """Puts parameters in another vocabulary's order.

        `fresh` is parameters that go with `new`, from which the entries that `old` lacks are taken. They are needed
        only if it lacks some.
        """
        moved: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
        fresh_by_path = traverse_util.flatten_dict(fresh or {}, sep="/")
        for kind, path, axis in self._axes_among(list(moved)):
            old_places = pd.Index(_entry_names(old, kind)).get_indexer(_entry_names(new, kind))
            is_new = old_places < 0
            moved[path] = np.take(np.asarray(moved[path]), old_places, axis)
            if is_new.any():
                entries = np.moveaxis(moved[path], axis, 0)
                fresh_entries = np.moveaxis(np.asarray(fresh_by_path[path]), axis, 0)
                entries[is_new] = fresh_entries[is_new]
        return traverse_util.unflatten_dict(moved, sep="/")
