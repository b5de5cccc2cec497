"""The `notes` view (§2.1.3, §3.2): the terms of each note, and those near a mention of each code."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import spans
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.records.notes.words import STOP_WORDS, Matcher, Words, blocks
from mpvaa_jax.records.tables import text
from mpvaa_jax.views.facts import Facts

_CONCEPT = "concept:"


@dataclass(frozen=True)
class _Block:
    """Some notes, word by word."""

    note: Int[np.ndarray, " words"]
    term: pd.Categorical
    """The concept that covers each word, else the word itself; missing where it is no feature."""
    matches: pd.DataFrame
    """start, stop, concept: phrases of the dictionary, and the cohort's own spans."""


def _read(cohort: Cohort, phrases: list[str], annotated: bool) -> Iterator[_Block]:
    matcher = Matcher(phrases)
    names = _CONCEPT + pd.Series(phrases, dtype="string")
    patient = cohort.visit_patient[cohort.notes.visit.to_numpy()]
    for first, texts in blocks(cohort.notes.text, patient):
        words = Words.of(texts)
        matches = matcher.find(words)
        matches["concept"] = names.to_numpy(object)[matches.pop("phrase")]
        spellings = pd.Series(words.spellings, dtype="string")
        term = text.categorical(words.word, spellings.mask(spellings.str.fullmatch(rf"\d.*|{STOP_WORDS}") | annotated))
        covering = matches
        if annotated:
            own = cohort.spans.iloc[slice(*cohort.spans.note.searchsorted([first, first + len(texts)]))]
            base = words.firsts(len(texts))[own.note.to_numpy() - first]
            concept = _CONCEPT + own.concept.astype("string")
            covering = pd.DataFrame({"start": own.start + base, "stop": own.stop + base, "concept": concept})
            matches = pd.concat([matches, covering], ignore_index=True)
        match, position = spans(covering.start.to_numpy(), covering.stop.to_numpy())
        cover = np.full(len(term), -1)
        cover[position] = match
        yield _Block(
            words.text + first,
            text.choose(cover >= 0, text.categorical(cover, covering.concept), term),
            matches,
        )


def fit(
    cohort: Cohort, training: Bool[np.ndarray, " visits"], phrases: list[str], config: ViewsConfig
) -> dict[str, int]:
    """The commonest terms of training patients' notes, each with its number of patients."""
    visit, counts = cohort.notes.visit.to_numpy(), Counter[str]()
    for block in _read(cohort, phrases, annotated=len(cohort.spans) > 0):
        used, terms = training[visit[block.note]] & (block.term.codes >= 0), len(block.term.categories)
        pairs = pd.unique(cohort.visit_patient[visit[block.note[used]]] * terms + block.term.codes[used])
        patients = np.bincount(pairs % max(terms, 1), minlength=terms).tolist()
        counts.update(dict(zip(block.term.categories.tolist(), patients, strict=True)))
    common = sorted((-count, term) for term, count in counts.items() if count >= config.min_term_patients)
    return dict(sorted((term, -count) for count, term in common[: config.max_terms]))


def encode(
    cohort: Cohort,
    tokens: Facts,
    features: pd.Index,
    dictionary: dict[str, list[int]],
    links: pd.DataFrame,
    *,
    annotated: bool,
    window: int,
) -> tuple[Facts, Facts]:
    """Each visit's terms, and each token's context. `links` ties the cohort's concepts to vocabulary codes."""
    named = pd.DataFrame([(p, code) for p, codes in dictionary.items() for code in codes], columns=["concept", "code"])
    links = pd.concat([named, links]).astype({"concept": "string", "code": np.int64})
    links = links.assign(concept=(_CONCEPT + links.concept).astype(object))
    token_keys = (tokens.owner << 32) | tokens.value
    visit, time = cohort.notes.visit.to_numpy().astype(np.int64), cohort.notes.time.to_numpy()
    terms, contexts = [Facts.none(len(cohort.visits))], [Facts.none(len(token_keys))]
    for block in _read(cohort, list(dictionary), annotated):
        feature = text.per_row(block.term, features.get_indexer(block.term.categories), -1)
        terms.append(Facts.of(visit[block.note], feature, time[block.note], len(cohort.visits)))

        mentions = block.matches.astype({"concept": object}).merge(links, on="concept")
        start, stop = mentions.start.to_numpy(), mentions.stop.to_numpy()
        key = (visit[block.note[start]] << 32) | mentions.code.to_numpy()
        token = np.minimum(np.searchsorted(token_keys, key), len(token_keys) - 1)
        steps = np.arange(window)
        near = np.concatenate([start[:, None] - 1 - steps, stop[:, None] + steps], axis=1)
        place = np.clip(near, 0, len(feature) - 1)
        valid = (token_keys[token] == key)[:, None] & (near == place) & (block.note[place] == block.note[start, None])
        mention, place = np.nonzero(valid)[0], place[valid]
        contexts.append(Facts.of(token[mention], feature[place], time[block.note[place]], len(token_keys)))
    return Facts.merge(terms), Facts.merge(contexts)
