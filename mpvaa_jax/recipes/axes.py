"""Moves parameters to another vocabulary: a grown one, or one without rare terms."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from flax import traverse_util

from mpvaa_jax.config import VIEWS
from mpvaa_jax.views.vocabulary import Vocabulary

Params = dict[str, Any]
"""A network's parameters: a tree of dicts with arrays as its leaves."""


Names = Callable[[Vocabulary], list[str]]
"""Names the entries along an axis."""


def code_names(vocabulary: Vocabulary) -> list[str]:
    """Names the entries of an axis of codes."""
    return vocabulary.codes


def feature_names(vocabulary: Vocabulary) -> list[str]:
    """Names the entries of an axis of all views' features."""
    return [f"{view}/{name}" for view in VIEWS for name in vocabulary.features[view]]


@dataclass(frozen=True)
class VocabularyAxes:
    """Which axis of which parameter follows the vocabulary, by the function that names its entries.

    A parameter is named by its path, such as `head/kernel`, in which `*` stands for any text. A network need not have
    every one that is listed.
    """

    axes: Mapping[Names, Mapping[str, int]]

    def _axes_among(self, paths: Iterable[str]) -> Iterator[tuple[Names, str, int]]:
        """Yields the names, the path and the axis of each of these parameters that follows the vocabulary."""
        for names, axes in self.axes.items():
            for pattern, axis in axes.items():
                for path in fnmatch.filter(paths, pattern):
                    yield names, path, axis

    def fit(self, params: Params, vocabulary: Vocabulary) -> bool:
        """Checks the parameters' sizes against a vocabulary."""
        by_path: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
        axes = self._axes_among(by_path)
        return all(by_path[path].shape[axis] == len(names(vocabulary)) for names, path, axis in axes)

    def carry_over(self, params: Params, old: Vocabulary, new: Vocabulary, fresh: Params | None = None) -> Params:
        """Puts parameters in another vocabulary's order.

        `fresh` is parameters that go with `new`, from which the entries that `old` lacks are taken. They are needed
        only if it lacks some.
        """
        moved: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
        fresh_by_path = traverse_util.flatten_dict(fresh or {}, sep="/")
        for names, path, axis in self._axes_among(list(moved)):
            old_places = pd.Index(names(old)).get_indexer(names(new))
            is_new = old_places < 0
            moved[path] = np.take(np.asarray(moved[path]), old_places, axis)
            if is_new.any():
                entries = np.moveaxis(moved[path], axis, 0)
                fresh_entries = np.moveaxis(np.asarray(fresh_by_path[path]), axis, 0)
                entries[is_new] = fresh_entries[is_new]
        return traverse_util.unflatten_dict(moved, sep="/")
