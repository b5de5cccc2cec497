"""A Cohort in a vocabulary's numbers: what each visit holds, and when it became known."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int, UInt32

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import VIEWS, View, ViewsConfig
from mpvaa_jax.errors import warn
from mpvaa_jax.readers.codes.keys import split_keys
from mpvaa_jax.records import Cohort, categories
from mpvaa_jax.views import demographics, labs, notes
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.gathering import gather_events
from mpvaa_jax.views.matching import Match, read_by_name
from mpvaa_jax.views.stream import Stream
from mpvaa_jax.views.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class EncodedCohort:
    """An encoded cohort, from which a history can be cut at any time. Make one with `encode`.

    Each table is built when it is first read, so a recipe pays only for those that it uses.

    Attributes:
        cohort: The records.
        vocabulary: What the numbers of codes and features stand for.
        config: The settings that it was encoded with.
        has_features: False leaves out the demographics, the labs and the notes.
        kept: What a recipe has built from it, and will need again.
    """

    cohort: Cohort
    vocabulary: Vocabulary
    config: ViewsConfig
    has_features: bool = True
    kept: dict[Any, Any] = field(default_factory=dict, init=False)

    def shards(self, title: str) -> Iterator[tuple[Int[np.ndarray, " _patients"], "EncodedCohort"]]:
        """Goes through the cohort in pieces that fit in memory. Any other use of a store loads all of it.

        Yields the numbers of each shard's patients, and the shard in the same vocabulary.
        """
        for patients, shard in self.cohort.shards(title):
            yield patients, self._of(shard)

    def shard(self, number: int) -> "EncodedCohort":
        """Loads one shard, in the same vocabulary."""
        return self._of(self.cohort.shard(number))

    def _of(self, shard: Cohort) -> "EncodedCohort":
        return self if shard is self.cohort else dataclasses.replace(self, cohort=shard)

    @functools.cached_property
    def stream(self) -> Stream:
        """Every event, inside a visit or not, in the order in which it became known."""
        return gather_events(self.cohort, self.vocabulary)

    @property
    def name_encoder(self) -> str:
        """The cohort's `data.name_encoder`."""
        return self.cohort.origin.get("options", {}).get("name_encoder", "")

    def read_by_name(self, keys: Iterable[str]) -> dict[str, Match]:
        """Says which of some keys the timeline network reads as one of its own, for the sake of its name."""
        return read_by_name(keys, self.cohort, self.vocabulary, self.name_encoder)

    @functools.cached_property
    def by_name(self) -> dict[str, Match]:
        """The same for the keys of `stream`."""
        return self.read_by_name(self.stream.keys)

    @functools.cached_property
    def keys_as_read(self) -> list[str]:
        """The keys of `stream`, with the model's own in place of those that it reads by name."""
        return [self.by_name[key].key if key in self.by_name else key for key in self.stream.keys]

    @functools.cached_property
    def _code(self) -> Int[np.ndarray, " rows"]:
        return _find_codes(self.cohort, self.vocabulary)

    @functools.cached_property
    def tokens(self) -> Facts:
        """Each visit's codes. A *token* is one row of this table: one code in one visit."""
        codes = self.cohort.codes
        return Facts.of(codes.visit.to_numpy(), self._code, codes.time.to_numpy(), len(self.cohort.visits))

    @functools.cached_property
    def unknown(self) -> Int[np.ndarray, " rows"]:
        """The rows of `cohort.codes` that the vocabulary lacks."""
        return np.flatnonzero(self._code == 0)

    @functools.cached_property
    def features(self) -> dict[View, Facts]:
        """For each view, each visit's features."""
        if not self.has_features:
            return dict.fromkeys(VIEWS, Facts.empty(len(self.cohort.visits)))
        terms, _ = self._terms_and_contexts
        items = self.vocabulary.own_items(self.cohort.units)
        return {
            "dem": demographics.encode(self.cohort, self.config),
            "lab": labs.encode(self.cohort, self._feature_names("lab"), self.vocabulary.lab_edges, items),
            "notes": terms,
        }

    @functools.cached_property
    def contexts(self) -> Facts:
        """For each token, the note terms near its mentions."""
        if not self.has_features:
            return Facts.empty(len(self.tokens.value))
        _, contexts = self._terms_and_contexts
        return contexts

    def _feature_names(self, view: View) -> pd.Index:
        return pd.Index(list(self.vocabulary.features[view]), dtype=object)

    @functools.cached_property
    def _terms_and_contexts(self) -> tuple[Facts, Facts]:
        links = self.cohort.links.assign(code=self.vocabulary.find(list(self.cohort.links.code)))
        return notes.encode(
            self.cohort,
            self.tokens,
            tuple(self.vocabulary.features["notes"]),
            self.vocabulary.dictionary,
            links[links.code > 0],
            self.vocabulary.note_reading,
            self.config.note_window,
        )

    @functools.cached_property
    def first_visit(self) -> Int[np.ndarray, " visits"]:
        """For each visit, its patient's first visit, as a row of `cohort.visits`, [visits]."""
        return np.searchsorted(self.cohort.visit_patient, self.cohort.visit_patient)

    @functools.cached_property
    def patient_hash(self) -> UInt32[np.ndarray, " patients"]:
        """A hash of each patient's id, [patients], which is the same in every cohort that has the patient."""
        return hash_ids(self.cohort.patient_ids).astype(np.uint32)

    def without_features(self) -> "EncodedCohort":
        """Empties the three views."""
        return dataclasses.replace(self, has_features=False)

    def warn_about_gaps(self, views: tuple[View, ...]) -> None:
        """Warns about codes that a trained model does not know, and about its views that are empty here."""
        codes = self.cohort.codes.code
        if len(self.unknown):
            unseen = codes.iloc[self.unknown].nunique()
            distinct = codes.nunique()
            warn(
                f"The model knows {distinct - unseen:,} of the cohort's {distinct:,} distinct codes. {unseen:,} unseen "
                f"codes, in {len(self.unknown):,} of {len(codes):,} (visit, code) pairs, are read as one unknown code."
            )
        for view in views:
            if self.vocabulary.features[view] and not len(self.features[view].value):
                message = f"The model trained with the {view} view, but this cohort has none of its features."
                if view == "notes" and self.vocabulary.annotated:
                    message += " It read concepts from data.lexicon or data.annotations."
                warn(message)


def encode(cohort: Cohort, vocabulary: Vocabulary, config: ViewsConfig) -> EncodedCohort:
    """Turns a cohort into a vocabulary's numbers. Other codes become code 0, and other features are left out."""
    return EncodedCohort(cohort, vocabulary, config)


def _find_codes(cohort: Cohort, vocabulary: Vocabulary) -> Int[np.ndarray, " rows"]:
    """Gives the number of each row of `cohort.codes`: by its key, else by its source value, else 0."""
    keys = cohort.codes.code
    code = categories.per_row(keys.array, vocabulary.find(keys.cat.categories), 0)
    if len(cohort.sources) and not code.all():
        code = np.where(code > 0, code, _find_codes_by_source(cohort, vocabulary))
    return code


def _source_template(key: pd.Series, source: pd.Series) -> pd.Series:
    """Writes a source value as `kind/{}/value`, which becomes a key once a system is filled in."""
    return key.str.replace(r"/.*", "/{}/", regex=True) + source.str.replace(".", "")


def _find_codes_by_source(cohort: Cohort, vocabulary: Vocabulary) -> Int[np.ndarray, " rows"]:
    """Finds codes by their source value, which has no system: only where one system alone knows it."""
    sources = cohort.sources
    templates = categories.combine([sources.code.array, sources.source.array], _source_template)
    vocabulary_systems = split_keys(vocabulary.codes[1:]).system
    systems = {"ICD9", "ICD10", "NDC", *vocabulary_systems} - {"OMOP", "GROUP"}

    lookups = []
    for system in systems:
        keys = [template.replace("{}", system, 1) for template in templates.categories]
        lookups.append(vocabulary.find(keys))
    code_by_system = np.array(lookups)
    is_unambiguous = np.count_nonzero(code_by_system, axis=0) == 1
    template_code = np.where(is_unambiguous, code_by_system.max(axis=0), 0)

    # A row of `cohort.codes` may have several source values, or none. Any that is known beats code 0.
    sources = sources.assign(number=categories.per_row(templates, template_code, 0))
    code_by_row = sources.groupby(["visit", "code"], observed=True).number.max()
    rows = pd.MultiIndex.from_frame(cohort.codes[["visit", "code"]])
    return code_by_row.reindex(rows, fill_value=0).to_numpy()
