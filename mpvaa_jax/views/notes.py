"""The `notes` view (§2.1.3, §3.2): the terms of each note, and those near a mention of each code.

A *term* is a plain word, or the concept that a stretch of words names. A *mention* is a concept that names one
of the codes of the note's visit. The terms on each side of a code's mentions are its *context*, which gives the
raw features of eq. 2.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import pair_keys, spans, split_pair_keys
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.readers.notes.words import STOP_WORDS, Matcher, Words, blocks
from mpvaa_jax.records import Cohort, categories
from mpvaa_jax.views.facts import Facts

_CONCEPT = "concept:"
"""Starts the name of a term that is a concept, which keeps it apart from a word that is spelled the same."""
_NO_TERM = rf"\d.*|{STOP_WORDS}"
"""A pattern of the words that are no terms: those that start with a digit, and stop words."""


class _Notes(NamedTuple):
    """Some notes, in the order of their patients."""

    text: pd.Series
    patient: Int[np.ndarray, " notes"]
    spans: pd.DataFrame


@dataclass(frozen=True)
class _Block:
    """Some notes, word by word."""

    note: Int[np.ndarray, " words"]
    """Each word's note."""
    term: pd.Categorical
    """The concept that covers each word, else the word itself; missing where it is no feature."""
    matches: pd.DataFrame
    """start, stop (places among the words), concept: phrases of the dictionary, and the cohort's own spans."""


def _plain_terms(words: Words) -> pd.Categorical:
    """Reads each word as a term, or as missing if it says nothing alone."""
    spellings = pd.Series(words.spellings, dtype="string")
    return categories.categorical(words.word, spellings.mask(spellings.str.fullmatch(_NO_TERM)))


def _annotations(note_spans: pd.DataFrame, words: Words, first_note: int, note_count: int) -> pd.DataFrame:
    """Gives the cohort's own spans in a block of notes, with the columns of `_Block.matches`."""
    first_span, stop_span = note_spans.note.searchsorted([first_note, first_note + note_count])
    block_spans = note_spans.iloc[first_span:stop_span]
    # A span counts words from the start of its note, and a match from the start of the block.
    first_word = words.text_starts(note_count)[block_spans.note.to_numpy() - first_note]
    columns = {
        "start": block_spans.start + first_word,
        "stop": block_spans.stop + first_word,
        "concept": _CONCEPT + block_spans.concept.astype("string"),
    }
    return pd.DataFrame(columns)


def _with_concepts(terms: pd.Categorical, matches: pd.DataFrame) -> pd.Categorical:
    """Replaces the term of each word that a match covers with the match's concept."""
    match, word = spans(matches.start.to_numpy(), matches.stop.to_numpy())
    covering_match = np.full(len(terms), -1)
    covering_match[word] = match
    concepts = categories.categorical(covering_match, matches.concept)
    return categories.choose(covering_match >= 0, concepts, terms)


def _notes(cohort: Cohort, *, every_note: bool) -> _Notes:
    """Takes the rows of `cohort.documents`, or only those of `cohort.notes`."""
    documents = cohort.documents
    spans = cohort.spans.assign(note=cohort.span_documents)
    if not every_note:
        documents = documents[documents.hindsight_visit_id.notna()]
        spans = spans.assign(note=documents.index.get_indexer(spans.note)).query("note >= 0")
    return _Notes(documents.text, documents.patient_id.array.codes, spans)


@functools.lru_cache(maxsize=2)
def _matcher(phrases: tuple[str, ...]) -> tuple[Matcher, np.ndarray]:
    """Gives a matcher and each phrase's term. They are kept, as making them takes longer than reading a patient."""
    return Matcher(list(phrases)), np.array([_CONCEPT + phrase for phrase in phrases], object)


def _read_blocks(notes: _Notes, phrases: list[str], annotated: bool) -> Iterator[_Block]:
    """Reads the notes a few megabytes at a time. All the notes of a patient are in one block."""
    matcher, phrase_concepts = _matcher(tuple(phrases))
    for first_note, texts in blocks(notes.text, notes.patient):
        words = Words.of(texts)
        matches = matcher.find(words)
        matches["concept"] = phrase_concepts[matches.pop("phrase")]
        if annotated:
            # Only the cohort's own concepts are terms. The dictionary's phrases still count as mentions.
            annotations = _annotations(notes.spans, words, first_note, len(texts))
            no_terms = categories.categorical(np.full(len(words.word), -1), [])
            terms = _with_concepts(no_terms, annotations)
            matches = pd.concat([matches, annotations], ignore_index=True)
        else:
            terms = _with_concepts(_plain_terms(words), matches)
        yield _Block(words.text + first_note, terms, matches)


def _count_patients(notes: _Notes, block: _Block, training: Bool[np.ndarray, " notes"]) -> dict[str, int]:
    """Counts the training patients who have each term of a block."""
    term_names = block.term.categories.tolist()
    is_counted = training[block.note] & (block.term.codes >= 0)
    patient = notes.patient[block.note[is_counted]].astype(np.int64)
    # Each pair of a patient and a term gets one number, whose remainder is the term.
    base = max(len(term_names), 1)
    pairs = pd.unique(patient * base + block.term.codes[is_counted])
    patient_counts = np.bincount(pairs % base, minlength=len(term_names))
    return dict(zip(term_names, patient_counts.tolist(), strict=True))


def fit(
    cohort: Cohort,
    training: Bool[np.ndarray, " patients"],
    phrases: list[str],
    config: ViewsConfig,
    *,
    annotated: bool = False,
    every_note: bool = False,
) -> dict[str, int]:
    """Chooses the view's features: the terms that the most training patients have in their notes.

    Returns the terms, sorted by name, each with its number of training patients.
    """
    patient_counts = Counter[str]()
    for patients, shard in cohort.shards("Counting the terms of notes"):
        notes = _notes(shard, every_note=every_note)
        for block in _read_blocks(notes, phrases, annotated):
            patient_counts.update(_count_patients(notes, block, training[patients][notes.patient]))
    common = [term for term, patients in patient_counts.items() if patients >= config.min_term_patients]
    common.sort(key=lambda term: (-patient_counts[term], term))
    return {term: patient_counts[term] for term in sorted(common[: config.max_terms])}


def terms_by_note(
    cohort: Cohort, features: list[str], phrases: list[str], *, annotated: bool
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Finds the distinct terms of every note, inside a visit or not.

    Returns pairs of a row of `cohort.documents` and a place in `features`.
    """
    notes = _notes(cohort, every_note=True)
    places = {term: place for place, term in enumerate(features)}
    pairs = [np.zeros(0, np.int64)]
    for block in _read_blocks(notes, phrases, annotated):
        term_feature = np.array([places.get(term, -1) for term in block.term.categories.tolist()], np.int64)
        feature = categories.per_row(block.term, term_feature, -1)
        is_feature = feature >= 0
        pairs.append(pd.unique(pair_keys(block.note[is_feature], feature[is_feature])))
    return split_pair_keys(np.concatenate(pairs))


def _concept_codes(dictionary: dict[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
    """Lists every concept, spelled as a term, with each code that it names."""
    phrase_codes: list[tuple[str, int]] = []
    for phrase, codes in dictionary.items():
        phrase_codes.extend((phrase, code) for code in codes)
    phrase_links = pd.DataFrame(phrase_codes, columns=["concept", "code"])
    links = pd.concat([phrase_links, links]).astype({"concept": "string", "code": np.int64})
    return links.assign(concept=(_CONCEPT + links.concept).astype(object))


def _find_mentions(
    block: _Block,
    concept_codes: pd.DataFrame,
    note_visit: Int[np.ndarray, " notes"],
    token_keys: Int[np.ndarray, " tokens"],
) -> tuple[Int[np.ndarray, " mentions"], Int[np.ndarray, " mentions"], Int[np.ndarray, " mentions"]]:
    """Finds the matches that name a code of their note's visit: each one's token, start and stop."""
    candidates = block.matches.astype({"concept": object}).merge(concept_codes, on="concept")
    start = candidates.start.to_numpy()
    stop = candidates.stop.to_numpy()
    keys = pair_keys(note_visit[block.note[start]], candidates.code.to_numpy())
    token = np.searchsorted(token_keys, keys)
    visit_has_code = np.append(token_keys, -1)[token] == keys
    return token[visit_has_code], start[visit_has_code], stop[visit_has_code]


def _words_near(
    word_note: Int[np.ndarray, " words"],
    start: Int[np.ndarray, " mentions"],
    stop: Int[np.ndarray, " mentions"],
    window: int,
) -> tuple[Int[np.ndarray, " near"], Int[np.ndarray, " near"]]:
    """Pairs each mention with the `window` words on each side of it, as far as its note goes.

    Examples:
        Word 3 is a mention, and its note ends with word 4.

        >>> _words_near(np.array([0, 0, 0, 0, 0, 1]), start=np.array([3]), stop=np.array([4]), window=2)
        (array([0, 0, 0]), array([2, 1, 4]))
    """
    steps = np.arange(window)
    before = start[:, None] - 1 - steps
    after = stop[:, None] + steps
    wanted = np.concatenate([before, after], axis=1)
    word = np.clip(wanted, 0, len(word_note) - 1)
    in_note = (word == wanted) & (word_note[word] == word_note[start, None])
    mention, _ = np.nonzero(in_note)
    return mention, word[in_note]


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
    """Finds each visit's terms, and each token's context.

    Returns the terms of each visit, and the context of each row of `tokens`. Both hold places in `features`, which are
    known from the time of the first note that has them.
    """
    concept_codes = _concept_codes(dictionary, links)
    token_keys = pair_keys(tokens.owner, tokens.value)
    note_visit = cohort.notes.visit.to_numpy().astype(np.int64)
    note_time = cohort.notes.time.to_numpy()
    visit_count = len(cohort.visits)
    token_count = len(token_keys)

    terms = [Facts.empty(visit_count)]
    contexts = [Facts.empty(token_count)]
    for block in _read_blocks(_notes(cohort, every_note=False), list(dictionary), annotated):
        word_feature = categories.per_row(block.term, features.get_indexer(block.term.categories), -1)
        terms.append(Facts.of(note_visit[block.note], word_feature, note_time[block.note], visit_count))

        token, start, stop = _find_mentions(block, concept_codes, note_visit, token_keys)
        mention, word = _words_near(block.note, start, stop, window)
        contexts.append(Facts.of(token[mention], word_feature[word], note_time[block.note[word]], token_count))
    return Facts.merge(terms), Facts.merge(contexts)
