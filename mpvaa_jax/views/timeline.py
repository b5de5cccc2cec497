"""A Cohort in a vocabulary's numbers: what each visit holds, and when it became known."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Int, UInt32

from mpvaa_jax.arrays import hash_ids
from mpvaa_jax.config import VIEWS, View, ViewsConfig
from mpvaa_jax.errors import warn
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.codes.keys import split_keys
from mpvaa_jax.records.tables import text
from mpvaa_jax.views import demographics, labs, notes
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Timeline:
    cohort: Cohort
    vocabulary: Vocabulary
    config: ViewsConfig
    tokens: Facts
    """Each visit's codes."""
    features: dict[View, Facts]
    contexts: Facts
    """For each token, the note terms near its mentions."""
    unknown: Int[np.ndarray, " rows"]
    """The rows of `cohort.codes` that the vocabulary lacks."""

    @functools.cached_property
    def first_visit(self) -> Int[np.ndarray, " visits"]:
        """For each visit, its patient's first."""
        return np.searchsorted(self.cohort.visit_patient, self.cohort.visit_patient)

    @functools.cached_property
    def patient_hash(self) -> UInt32[np.ndarray, " patients"]:
        return hash_ids(self.cohort.patient_ids).astype(np.uint32)

    def without_features(self) -> "Timeline":
        """The same codes, with no demographics, labs or notes."""
        features = dict.fromkeys(VIEWS, Facts.none(len(self.cohort.visits)))
        return dataclasses.replace(self, features=features, contexts=Facts.none(len(self.tokens.value)))

    def warn_about_gaps(self, views: tuple[View, ...]) -> None:
        """Says what a trained model cannot use here."""
        codes = self.cohort.codes.code
        if len(self.unknown):
            unseen, distinct = codes.iloc[self.unknown].nunique(), codes.nunique()
            warn(
                f"The model knows {distinct - unseen:,} of the cohort's {distinct:,} distinct codes. {unseen:,} unseen "
                f"codes, in {len(self.unknown):,} of {len(codes):,} (visit, code) pairs, are read as one unknown code."
            )
        for view in views:
            if self.vocabulary.features[view] and not len(self.features[view].value):
                hint = " It read concepts from data.lexicon or data.annotations." * (
                    view == "notes" and self.vocabulary.annotated
                )
                warn(f"The model trained with the {view} view, but this cohort has none of its features.{hint}")


def encode(cohort: Cohort, vocabulary: Vocabulary, config: ViewsConfig) -> Timeline:
    codes = cohort.codes
    code = text.per_row(codes.code.array, vocabulary.find(codes.code.cat.categories), 0)
    if len(cohort.sources) and not code.all():
        code = np.where(code > 0, code, _by_source(cohort, vocabulary))
    tokens = Facts.of(codes.visit.to_numpy(), code, codes.time.to_numpy(), len(cohort.visits))
    known = {view: pd.Index(list(vocabulary.features[view]), dtype=object) for view in VIEWS}
    links = cohort.links.assign(code=vocabulary.find(list(cohort.links.code)))
    terms, contexts = notes.encode(
        cohort,
        tokens,
        known["notes"],
        vocabulary.dictionary,
        links[links.code > 0],
        annotated=vocabulary.annotated,
        window=config.note_window,
    )
    features: dict[View, Facts] = {
        "dem": demographics.encode(cohort, config),
        "lab": labs.encode(cohort, known["lab"], vocabulary.lab_edges),
        "notes": terms,
    }
    return Timeline(cohort, vocabulary, config, tokens, features, contexts, np.flatnonzero(code == 0))


def _by_source(cohort: Cohort, vocabulary: Vocabulary) -> Int[np.ndarray, " rows"]:
    """Codes found by their source value, which has no system: only where one system alone knows it."""
    sources = cohort.sources
    keys = text.combine(
        [sources.code.array, sources.source.array],
        lambda code, source: code.str.replace(r"/.*", "/{}/", regex=True) + source.str.replace(".", ""),
    )
    systems = {"ICD9", "ICD10", "NDC", *split_keys(vocabulary.codes[1:]).system} - {"OMOP", "GROUP"}
    found = np.array([vocabulary.find([key.replace("{}", s, 1) for key in keys.categories]) for s in systems])
    single = np.where((found > 0).sum(axis=0) == 1, found.max(axis=0), 0)
    best = sources.assign(found=text.per_row(keys, single, 0)).groupby(["visit", "code"], observed=True).found.max()
    return best.reindex(pd.MultiIndex.from_frame(cohort.codes[["visit", "code"]]), fill_value=0).to_numpy()
