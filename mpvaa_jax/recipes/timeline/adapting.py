"""Adapts a trained network, the donor, to other records: new tokens start from names, and old weights move slowly."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Float
from scipy import sparse
from scipy.special import softmax

from mpvaa_jax.recipes.axes import Params
from mpvaa_jax.recipes.timeline.targets import Targets, trust
from mpvaa_jax.recipes.timeline.vocabulary import Tokens, is_code
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.events import RUNGS, SIDES, ancestors_of, knot_names
from mpvaa_jax.views.matching import is_typical, lab_names, namesakes, nearest_codes, share_a_unit
from mpvaa_jax.views.vocabulary import UNKNOWN, Vocabulary

Blends = dict[str, dict[str, float]]
"""For each new row of a table, by name, how much it takes of each old row."""
_NEIGHBOURS = 8
_TEMPERATURE = 0.07
"""A name whose cosine is this much lower counts for 1/e as much."""
_CALIBRATING = ("gates", "shared_gates", "bin_biases")
_ENTRIES_FOR_HALF_RATE = 2_000_000


def with_caution(optimizer: optax.GradientTransformation, entries: float) -> optax.GradientTransformation:
    """Slows all weights but the decoder's gates and biases, the more so the fewer entries an epoch has."""
    share = entries / (entries + _ENTRIES_FOR_HALF_RATE)

    def slowed(path: Any, update: jax.Array) -> jax.Array:
        return update if path[-1].key in _CALIBRATING else share * update

    return optax.chain(optimizer, optax.stateless(lambda updates, _: jax.tree.map_with_path(slowed, updates)))


def _code_blends(new_codes: list[str], encoded: EncodedCohort, donor: Vocabulary) -> Blends:
    names = dict(zip(encoded.vocabulary.codes, encoded.vocabulary.names, strict=True))
    named = {key: names[key] for key in new_codes if names[key]}
    blends = {}
    for key, matches in nearest_codes(named, donor, encoded.name_encoder, _NEIGHBOURS).items():
        shares = softmax([match.likeness / _TEMPERATURE for match in matches])
        blends[key] = {match.key: share for match, share in zip(matches, shares, strict=True)}
    return blends


def _lab_pairs(encoded: EncodedCohort, tokens: Tokens, donor: Tokens) -> dict[str, str]:
    """Gives each new lab its namesake, if their units or their numbers agree."""
    pairs = {}
    for key, (old, _) in namesakes(lab_names(encoded.cohort), donor.vocabulary).items():
        if key in tokens.events.quantiles and old in donor.events.quantiles:
            numbers_agree = is_typical(tokens.events.quantiles[key][RUNGS // 2], donor.events.quantiles[old])
            if numbers_agree or share_a_unit(key, encoded.cohort, old, donor.vocabulary):
                pairs[key] = old
    return pairs


def _knot_blends(pairs: dict[str, str], prefix: str = "") -> Blends:
    rows = zip(knot_names(list(pairs)), knot_names(list(pairs.values())), strict=True)
    return {prefix + new: {prefix + old: 1.0} for new, old in rows}


def _as_inputs(blends: Blends, new_codes: list[str], known: Collection[str]) -> Blends:
    """A code is read together with its ancestors, so its own row takes those of its blend's, less its own."""
    inputs: Blends = {}
    for key in new_codes:
        if key not in blends:
            inputs[key] = {UNKNOWN: 1.0}
            continue
        inputs[key] = {ancestor: -1.0 for ancestor in ancestors_of(key) if ancestor in known}
        for old, share in blends[key].items():
            for row in (old, *(ancestor for ancestor in ancestors_of(old) if ancestor in known)):
                inputs[key][row] = inputs[key].get(row, 0) + share
    return inputs


def _as_targets(blends: Blends, known: Collection[str], tokens: Tokens, donor: Tokens) -> Blends:
    """A new ancestor is the mean of its codes. The shares allow for how far each row is trusted."""
    patients = dict(zip(tokens.keys, tokens.patients.tolist(), strict=True))
    old_trust = dict(zip(donor.keys, trust(donor.patients), strict=True))
    members = {key: [key] for key in blends}
    for key in blends:
        for ancestor in ancestors_of(key):
            if ancestor in patients and ancestor not in known:
                members.setdefault(ancestor, []).append(key)
    targets: Blends = {}
    for key, codes in members.items():
        scale = sum(patients[code] for code in codes) * trust(patients[key])
        targets[key] = {}
        for code in codes:
            for old, share in blends[code].items():
                targets[key][old] = targets[key].get(old, 0) + patients[code] * share * old_trust[old] / scale
    return targets


def _blended(
    table: Float[np.ndarray, "rows width"], names: list[str], blends: Blends
) -> Float[np.ndarray, "rows width"]:
    number = {name: row for row, name in enumerate(names)}
    shares = sparse.identity(len(names), np.float32, "lil")
    for name in blends.keys() & number.keys():
        shares[number[name], number[name]] = 0
        for old in blends[name].keys() & number.keys():
            shares[number[name], number[old]] = blends[name][old]
    return shares.tocsr() @ np.asarray(table)


def started_from_names(taken_over: Params, encoded: EncodedCohort, tokens: Tokens, donor: Tokens) -> Params:
    """Fills in the new tokens' rows in a donor's weights, which are already in the order of `tokens`."""
    known = set(donor.keys)
    new_codes = [key for key in tokens.vocabulary.codes if key not in known and is_code(key)]
    codes = _code_blends(new_codes, encoded, donor.vocabulary)
    pairs = _lab_pairs(encoded, tokens, donor)
    labs = {key: {old: 1.0} for key, old in pairs.items()}
    silent: Blends = {name: {} for name in set(tokens.input_names) - set(donor.input_names)}
    inputs = silent | _as_inputs(codes, new_codes, known) | labs | _knot_blends(pairs)
    targets = _as_targets(codes | labs, known, tokens, donor)
    for side in SIDES:
        targets |= _knot_blends(pairs, f"{side} ")

    tables = {
        "inputs": (tokens.input_names, inputs),
        "graph": (tokens.vocabulary.codes, inputs),
        "summaries": (tokens.keys, inputs),
    }
    tables |= {f"hazards/{name}": (Targets(tokens).row_names, targets) for name in ("vectors", "gates", "overlaps")}
    by_path: dict[Any, Any] = traverse_util.flatten_dict(taken_over, sep="/")
    for path in tables.keys() & by_path.keys():
        by_path[path] = _blended(by_path[path], *tables[path])
    return traverse_util.unflatten_dict(by_path, sep="/")
