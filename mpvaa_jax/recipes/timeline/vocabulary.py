"""Fits the timeline network's tokens and measures, and numbers them."""

import dataclasses
import functools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import binary, incidence
from mpvaa_jax.config import VIEWS, Config, View
from mpvaa_jax.errors import InputError, unknown, warn
from mpvaa_jax.records.schema import KINDS
from mpvaa_jax.views.encoded import EncodedCohort
from mpvaa_jax.views.events import RUNGS, EventVocabulary, ancestors_of, fit_quantiles, has_prefix, order_of_view
from mpvaa_jax.views.histogram import Histogram, rows_by_key
from mpvaa_jax.views.matching import lab_names
from mpvaa_jax.views.projections import vector_key, whole_of
from mpvaa_jax.views.stream import Stream
from mpvaa_jax.views.vocabulary import Vocabulary

_FEWEST_TARGETS = 64
"""In a small cohort the vector holds the risks of this many tokens, however rare they are."""
_MOST_TARGETS = 1024
_LABS_A_VECTOR = 16


def is_code(key: str) -> bool:
    """Says whether a key is a diagnosis, a procedure or a medication, and not an ancestor of one."""
    kind, _, _ = key.partition("/")
    return kind in KINDS and not key.endswith("*")


def _patient_counts(stream: Stream, training: Bool[np.ndarray, " patients"], *, ancestors: bool) -> dict[str, int]:
    """Counts the training patients who have each key or ancestor, if any does."""
    pairs = [(number, key) for number, key in enumerate(stream.keys)]
    if ancestors:
        pairs += [(number, ancestor) for number, key in enumerate(stream.keys) for ancestor in ancestors_of(key)]
    table = pd.DataFrame(pairs, columns=["key", "token"])
    token, tokens = pd.factorize(table.token, sort=True)
    key_tokens = incidence(table.key.to_numpy(int), token, (len(stream.keys), len(tokens)))
    is_training = training[stream.patient]
    patient_keys = incidence(stream.patient[is_training], stream.key[is_training], (stream.patients, len(stream.keys)))
    counts = pd.Series(binary(patient_keys @ key_tokens).sum(axis=0).astype(int), tokens)
    return counts[counts > 0].to_dict()


def _tally(
    encoded: EncodedCohort, training: Bool[np.ndarray, " patients"], *, ancestors: bool
) -> tuple[pd.Series, dict[str, Histogram], Counter[str]]:
    """Counts the training patients of each key or ancestor, and gives each key's numbers and how many have one."""
    counts = Counter[str]()
    numbers: dict[str, Histogram] = defaultdict(Histogram)
    measured = Counter[str]()
    for patients, shard in encoded.shards("Counting events"):
        stream = shard.stream
        counts.update(_patient_counts(stream, training[patients], ancestors=ancestors))
        has_number = training[patients][stream.patient] & ~np.isnan(stream.value)
        values = stream.value[has_number]
        whose = stream.patient[has_number]
        for key, rows in rows_by_key(stream.key[has_number]):
            numbers[stream.keys[key]].add(values[rows])
            measured[stream.keys[key]] += len(pd.unique(whose[rows]))
    return pd.Series(dict(sorted(counts.items())), dtype=int), numbers, measured


def _targets(counts: pd.Series, config: Config) -> list[str]:
    """Picks the commonest tokens. The components of a vector only come with it."""
    commonest_first = counts[counts.index.map(whole_of) == counts.index].sort_values(ascending=False, kind="stable")
    common = np.count_nonzero(commonest_first >= config.views.min_term_patients)
    wanted = min(max(common, _FEWEST_TARGETS), _MOST_TARGETS)
    return list(commonest_first.index[:wanted])


def _fits(quantiles: list[float] | None, donors: list[float]) -> bool:
    """Says whether a donor's quantiles span a measure's median here. If not, it is on another scale."""
    return not quantiles or donors[0] <= quantiles[RUNGS // 2] <= donors[-1]


def _prefixes(config: Config, keys: pd.Index) -> dict[str, View]:
    rules = {prefix.lower(): view for prefix, _, view in (rule.rpartition("=") for rule in config.views.prefixes)}
    for prefix in rules:
        if not any(has_prefix(key, prefix) for key in keys):
            warn(f"views.prefixes: no training patient has an event that starts with {prefix!r}. Check its spelling.")
    return dict(sorted(rules.items(), key=lambda rule: -len(rule[0])))


def _check_views(wanted: tuple[View, ...], recorded: set[View], read: set[View]) -> None:
    """Refuses a view that the records lack, and warns of one of their own that gets no encoder."""
    for view in set(wanted) - {*VIEWS, *recorded}:
        raise unknown("view in model.views:", view, sorted({*VIEWS, *recorded}))
    for view in sorted(recorded - {*VIEWS, *read, *wanted}):
        why = "model.views does not list it" if wanted else "no event has views.min_term_patients patients"
        warn(f"The {view} view is off: {why}.")


def with_events(config: Config, encoded: EncodedCohort, training: Bool[np.ndarray, " patients"]) -> Vocabulary:
    """Completes a vocabulary for the timeline network.

    `encoded` is the cohort, encoded in a vocabulary that has the codes of visits and the terms of notes. If it has
    events too, they are a donor's: they keep their places, and their quantiles where those fit.
    """
    vocabulary = encoded.vocabulary
    counts, numbers, measured = _tally(encoded, training, ancestors=config.timeline.ancestors)
    are_codes = np.array([is_code(key) for key in counts.index], bool)
    code_counts = counts[are_codes & (counts >= config.views.min_count)]
    new_codes = code_counts[~code_counts.index.isin(vocabulary.codes)]
    # What describes a visit or a patient is one of a few fixed keys, and is kept even in a tiny cohort.
    is_fixed = np.array([key.startswith(("visit/", "patient/")) for key in counts.index], bool)
    donor = vocabulary.events or EventVocabulary({}, {}, [], [])
    donor = dataclasses.replace(donor, prefixes=_prefixes(config, counts.index))
    view = pd.Series(counts.index.map(donor.view_of), counts.index)
    is_read = view.isin(config.model.views or view)
    event_counts = counts[~are_codes & is_read & (is_fixed | (counts >= config.views.min_term_patients))]

    candidates = pd.concat([code_counts[is_read[code_counts.index]], event_counts])
    in_use = {*donor.views, *view[candidates.index]}
    _check_views(config.model.views, {*view, *in_use}, in_use)
    if candidates.empty:
        raise InputError(
            f"The training patients have no event in the views {', '.join(config.model.views or view.unique())} that "
            "views.min_term_patients of them share. Lower it, or add to model.views."
        )
    measures = [key for key in event_counts.index if key in numbers and config.timeline.values]
    quantiles = {key: fit_quantiles(numbers[key]) for key in measures}
    events = EventVocabulary(
        patients=donor.patients | {key: int(count) for key, count in event_counts.items()},
        quantiles=quantiles | {key: old for key, old in donor.quantiles.items() if _fits(quantiles.get(key), old)},
        targets=sorted(_targets(candidates, config), key=donor.view_order),
        views=sorted(in_use, key=order_of_view),
        measured={key: measured[key] for key in measures} | donor.measured,
        names={key: name for key, name in lab_names(encoded.cohort).items() if key in event_counts}
        | (donor.names or {}),
        prefixes=donor.prefixes,
    )
    items = vocabulary.own_items(encoded.cohort.units)
    units = {items[key]: unit for key, unit in encoded.cohort.units.items() if items[key] in events.patients}
    return dataclasses.replace(
        vocabulary,
        codes=[*vocabulary.codes, *new_codes.index],
        names=[*vocabulary.names, *(encoded.cohort.names.get(key, "") for key in new_codes.index)],
        patients=[*vocabulary.patients, *new_codes.tolist()],
        events=events,
        projections={view: own for view, own in vocabulary.projections.items() if vector_key(view) in events.patients},
        units=None if vocabulary.units is None else units | vocabulary.units,
    )


@dataclass(frozen=True, eq=False)
class Tokens:
    """A vocabulary as the tables that the network looks things up in. `views/events.py` defines the words.

    Attributes:
        vocabulary: The vocabulary, which must have `events`.
        wanted_views: `model.views`.
    """

    vocabulary: Vocabulary
    wanted_views: tuple[View, ...] = VIEWS

    @property
    def events(self) -> EventVocabulary:
        """The vocabulary's events."""
        if self.vocabulary.events is None:
            raise InputError("vocabulary.json lists no events, which the timeline network needs. Put back a good copy.")
        return self.vocabulary.events

    @functools.cached_property
    def keys(self) -> list[str]:
        """Each token's key. Token 0 is the unknown code."""
        return [*self.vocabulary.codes, *self.events.patients]

    @functools.cached_property
    def read_as(self) -> dict[str, list[int]]:
        """What `key_tokens` has found so far, since every shard of a store asks about much the same keys."""
        return {}

    @functools.cached_property
    def number(self) -> dict[str, int]:
        """The number of each token that one of `views` reads, by key."""
        return {key: number for number, key in enumerate(self.keys) if self.events.view_of(key) in self.views}

    @functools.cached_property
    def patients(self) -> Int[np.ndarray, " tokens"]:
        """How many training patients have each token, [tokens]."""
        return np.array([*self.vocabulary.patients, *self.events.patients.values()])

    @property
    def views(self) -> list[View]:
        """The views that have an encoder."""
        return self.events.views

    @functools.cached_property
    def view(self) -> Int[np.ndarray, " tokens"]:
        """Each token's place in `views`, or 0 if it is never read, [tokens]."""
        places = {view: place for place, view in enumerate(self.views)}
        return np.array([places.get(self.events.view_of(key), 0) for key in self.keys], np.int32)

    @functools.cached_property
    def weight(self) -> Float[np.ndarray, " tokens"]:
        """What each token counts for, [tokens]. The components of a vector together count for a few labs at most."""
        wholes = list(map(whole_of, self.keys))
        sizes = Counter(wholes)
        shares = [
            1 if key == whole else _LABS_A_VECTOR / sizes[whole] for key, whole in zip(self.keys, wholes, strict=True)
        ]
        return np.minimum(1.0, shares)

    def places_in(self, keys: list[str]) -> Int[np.ndarray, " tokens"]:
        """Gives each token's place in a list of keys, or -1."""
        return pd.Index(keys, dtype=object).get_indexer(self.keys).astype(np.int32)

    @functools.cached_property
    def measure(self) -> Int[np.ndarray, " tokens"]:
        """Each token's place among the measures, or -1, [tokens]."""
        return self.places_in(list(self.events.quantiles))

    @functools.cached_property
    def input_names(self) -> list[str]:
        """A name for each input."""
        return self.events.input_names(self.vocabulary.codes)
