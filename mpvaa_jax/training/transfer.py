"""Starts a run from another run's weights (`train.init_from`), with a vocabulary grown for the new cohort."""

import dataclasses

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.views.vocabulary import Groups, Vocabulary

_MAY_DIFFER = (
    "model.dropout", "model.window", "views.min_count", "views.min_term_patients", "views.max_terms",
    "views.max_tokens",
)  # fmt: skip


def open_donor(config: Config) -> RunFolder | None:
    if not config.train.init_from:
        return None
    donor = RunFolder.open(config.train.init_from)
    theirs = donor.config.flat()
    # A map of codes is stored with the model, so what counts is its content and not its path.
    may_differ = (*_MAY_DIFFER, "views.grouping") if donor.vocabulary.groups else _MAY_DIFFER
    for key, value in config.flat().items():
        fixed = key.startswith(("model.", "views.", "graph.scope", "graph.output")) and key not in may_differ
        if fixed and value != theirs[key]:
            raise InputError(f"train.init_from: that run has {key}={theirs[key]!r}, and this one {value!r}.")
    return donor


def inherited_groups(donor: RunFolder | None, config: Config) -> Groups:
    """The donor's map of codes, unless this run names one of its own."""
    return donor.vocabulary.groups if donor and config.views.grouping in ("", donor.config.views.grouping) else {}


def grow_vocabulary(old: Vocabulary, new: Vocabulary) -> Vocabulary:
    """The old codes and features keep their places and their bins, and the new ones follow."""
    if old.groups != new.groups:
        raise InputError("train.init_from: that run grouped codes by another map. Unset views.grouping to use its own.")
    if old.annotated != new.annotated and old.features["notes"] and new.features["notes"]:
        raise InputError("train.init_from: only one of the two runs reads notes through a lexicon or annotations.")
    names = dict(zip(old.codes, old.names, strict=True))
    counts = dict(zip(old.codes, old.patients, strict=True))
    for code, name, patients in zip(new.codes, new.names, new.patients, strict=True):
        names[code], counts[code] = names.get(code) or name, max(counts.get(code, 0), patients)
    place = {code: number for number, code in enumerate(names)}
    dictionary = dict(old.dictionary)
    for phrase, codes in new.dictionary.items():
        dictionary[phrase] = sorted({*dictionary.get(phrase, ()), *(place[new.codes[code]] for code in codes)})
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
