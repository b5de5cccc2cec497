"""Starts a run from another run's weights (`train.init_from`), with a vocabulary grown for the new cohort."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from flax import traverse_util

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.embedding.model import Model, Params
from mpvaa_jax.errors import InputError
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.views import Vocabulary

_MAY_DIFFER = (
    "model.dropout", "model.window", "views.min_count", "views.min_term_patients", "views.max_terms",
    "views.max_tokens",
)  # fmt: skip
_HEADS = ("head", "next_head", "rate_head")
CODE_AXES = {
    ("graph", "w0"): 0,
    ("graph", "table"): 0,
    ("code_vectors",): 0,
    ("counts", "codes"): 0,
    **{(head, "kernel"): 1 for head in _HEADS},
    **{(head, "bias"): 0 for head in _HEADS},
}
FEATURE_AXES = {("feature_vectors",): 0, ("counts", "features"): 0}


def open_donor(config: Config) -> RunFolder | None:
    if not config.train.init_from:
        return None
    donor = RunFolder.open(config.train.init_from)
    theirs = donor.config.flat()
    for key, value in config.flat().items():
        fixed = key.startswith(("model.", "views.", "graph.scope", "graph.output")) and key not in _MAY_DIFFER
        if fixed and value != theirs[key]:
            raise InputError(f"train.init_from: that run has {key}={theirs[key]!r}, and this one {value!r}.")
    return donor


def grow_vocabulary(old: Vocabulary, new: Vocabulary) -> Vocabulary:
    """The old codes and features keep their places and their bins, and the new ones follow."""
    if old.annotated != new.annotated and old.features["notes"] and new.features["notes"]:
        raise InputError(
            "train.init_from: only one of the two runs reads notes through a lexicon or annotations."
        )
    names = dict(zip(old.codes, old.names, strict=True))
    counts = dict(zip(old.codes, old.patients, strict=True))
    for code, name, patients in zip(new.codes, new.names, new.patients, strict=True):
        names[code], counts[code] = names.get(code) or name, max(counts.get(code, 0), patients)
    place = {code: number for number, code in enumerate(names)}
    dictionary = dict(old.dictionary)
    for phrase, codes in new.dictionary.items():
        dictionary[phrase] = sorted(
            {*dictionary.get(phrase, ()), *(place[new.codes[code]] for code in codes)}
        )
    return dataclasses.replace(
        old,
        codes=list(names),
        names=list(names.values()),
        patients=list(counts.values()),
        features={view: old.features[view] | new.features[view] | old.features[view] for view in VIEWS},
        lab_edges=new.lab_edges | old.lab_edges,
        dictionary=dictionary,
        annotated=old.annotated or new.annotated,
    )


def _feature_keys(vocabulary: Vocabulary) -> list[str]:
    return [f"{view}/{name}" for view in VIEWS for name in vocabulary.features[view]]


def carry_over(donor: Model, vocabulary: Vocabulary, fresh: Params | None = None) -> Params:
    """The donor's parameters in another vocabulary's order. What the donor lacks comes from `fresh`."""
    codes = pd.Index(donor.vocabulary.codes).get_indexer(vocabulary.codes)
    features = pd.Index(_feature_keys(donor.vocabulary)).get_indexer(_feature_keys(vocabulary))
    params: dict[Any, Any] = traverse_util.flatten_dict(donor.params)
    for axes, source in ((CODE_AXES, codes), (FEATURE_AXES, features)):
        for path, axis in axes.items():
            if path in params:
                params[path] = np.take(np.asarray(params[path]), source, axis)
                if fresh is not None:
                    new = np.asarray(traverse_util.flatten_dict(fresh)[path])
                    np.moveaxis(params[path], axis, 0)[source < 0] = np.moveaxis(new, axis, 0)[source < 0]
    return traverse_util.unflatten_dict(params)
