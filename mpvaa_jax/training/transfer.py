"""Starts a run from another run's weights (`train.init_from`), with a vocabulary grown for the new cohort."""

import dataclasses

from mpvaa_jax.config import VIEWS, Config
from mpvaa_jax.errors import InputError
from mpvaa_jax.runs.folder import RunFolder
from mpvaa_jax.views.vocabulary import Groups, Vocabulary

_FIXED = ("model.", "views.", "graph.scope", "graph.output", "timeline.values", "timeline.time", "timeline.ancestors")
_MAY_DIFFER = (
    "model.dropout", "model.window", "views.min_count", "views.min_term_patients", "views.max_terms",
    "views.max_tokens",
)  # fmt: skip


def open_donor(config: Config) -> RunFolder | None:
    """Opens the run that `train.init_from` names, if it names one."""
    if not config.train.init_from:
        return None
    donor = RunFolder.open(config.train.init_from)
    if donor.config.recipe != config.recipe:
        raise InputError(
            f"train.init_from: that run has recipe={donor.config.recipe!r}, and this one {config.recipe!r}. "
            "Name a config of its network: sketch or paper for history, and default for timeline."
        )
    donor_settings = donor.config.flat()
    # A map of codes is stored with the model, so what counts is its content and not its path.
    may_differ = [*_MAY_DIFFER, "views.grouping"] if donor.vocabulary.groups else [*_MAY_DIFFER]
    views = config.model.views
    if config.recipe == "timeline" and (not views or set(views) >= set(donor.config.model.views)):
        may_differ.append("model.views")
    for key, value in config.flat().items():
        fixed = key.startswith(_FIXED) and key not in may_differ
        if fixed and value != donor_settings[key]:
            raise InputError(f"train.init_from: that run has {key}={donor_settings[key]!r}, and this one {value!r}.")
    return donor


def inherited_groups(donor: RunFolder | None, config: Config) -> Groups:
    """Gives the donor's map of codes, or an empty one if there is no donor or the new run names its own."""
    if donor is None or config.views.grouping not in ("", donor.config.views.grouping):
        return {}
    return donor.vocabulary.groups


def _grown_features(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
    return old | {name: patients for name, patients in new.items() if name not in old}


def grow_vocabulary(old: Vocabulary, new: Vocabulary) -> Vocabulary:
    """Adds a new cohort's codes and features after a donor's, which keep their places and their bins."""
    if old.groups != new.groups:
        raise InputError("train.init_from: that run grouped codes by another map. Unset views.grouping to use its own.")
    if old.annotated != new.annotated and old.features["notes"] and new.features["notes"]:
        raise InputError("train.init_from: only one of the two runs reads notes through a lexicon or annotations.")
    names = dict(zip(old.codes, old.names, strict=True))
    counts = dict(zip(old.codes, old.patients, strict=True))
    for code, name, patients in zip(new.codes, new.names, new.patients, strict=True):
        names[code] = names.get(code) or name
        counts[code] = max(counts.get(code, 0), patients)
    grown_number = {code: number for number, code in enumerate(names)}
    dictionary = dict(old.dictionary)
    for phrase, new_numbers in new.dictionary.items():
        added = {grown_number[new.codes[number]] for number in new_numbers}
        dictionary[phrase] = sorted(added.union(dictionary.get(phrase, ())))
    # An item that the donor has in another unit, or in an unknown one, stays the donor's.
    units = {key: unit for key, unit in (new.units or {}).items() if key.removeprefix("lab//") not in old.lab_edges}
    return dataclasses.replace(
        old,
        units=None if old.units is None else units | old.units,
        codes=list(names),
        names=list(names.values()),
        patients=list(counts.values()),
        features={view: _grown_features(old.features[view], new.features[view]) for view in VIEWS},
        lab_edges=new.lab_edges | old.lab_edges,
        dictionary=dictionary,
        annotated=old.annotated or new.annotated,
        reads_patients=new.reads_patients,
        notes_in_context=new.notes_in_context,
        projections=new.projections | old.projections,
    )
