"""Reads notes as terms.

A *term* is a plain word, or the concept that a stretch of words names. The timeline network reads them *in context*:

- A term that is negated, uncertain or about a relative is another term, such as `no:fever`.
- Two terms that follow each other in a clause are also a *pair*, such as `chest + pain`.
- A number goes with the term before it and the one after it, as the value of `temp #` and of `# day`.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mpvaa_jax.arrays import spans
from mpvaa_jax.readers.notes.context import QUALIFIERS, qualifiers
from mpvaa_jax.readers.notes.words import COMMA, POINT, STOP_WORDS, THOUSANDS, Matcher, Words, blocks
from mpvaa_jax.records import Cohort, categories

CONCEPT = "concept:"
"""Starts the name of a term that is a concept, which keeps it apart from a word that is spelled the same."""
PAIR = " + "
_NUMBER = "#"
_WORDS_TO_A_NUMBER = 3
_LETTER = "[b-z]"
"""A letter alone is no term, but says what a number is, as in "T 38.5" or "101 F"."""
_NO_TERM = rf"\d.*|{STOP_WORDS}"
"""A pattern of the words that are no terms: those that start with a digit, and stop words."""


class NoteReading(NamedTuple):
    """How a vocabulary reads notes. `Vocabulary` describes the fields."""

    phrases: tuple[str, ...]
    annotated: bool
    in_context: bool


class Terms(NamedTuple):
    """Some terms of a block, each with the word at which it starts, and a number or NaN."""

    word: Int[np.ndarray, " terms"]
    name: pd.Categorical
    value: Float[np.ndarray, " terms"]


def is_measure(term: str) -> bool:
    """Says whether a term comes with a number."""
    return term.startswith(f"{_NUMBER} ") or term.endswith(f" {_NUMBER}")


def places_in(names: pd.Index, terms: pd.Categorical) -> Int[np.ndarray, " terms"]:
    """Looks some terms up, and gives -1 for the others."""
    return categories.per_row(terms, names.get_indexer(terms.categories.astype(object)), -1)


class Notes(NamedTuple):
    """Some notes, in the order of their patients."""

    text: pd.Series
    patient: Int[np.ndarray, " notes"]
    spans: pd.DataFrame


@dataclass(frozen=True)
class Block:
    """Some notes, word by word."""

    words: Words
    reading: NoteReading
    note: Int[np.ndarray, " words"]
    """Each word's note."""
    term: pd.Categorical
    """The concept that covers each word, else the word itself; missing where it is no feature."""
    matches: pd.DataFrame
    """start, stop (places among the words), concept: phrases of the dictionary, and the cohort's own spans."""

    @functools.cached_property
    def _starts(self) -> Int[np.ndarray, " terms"]:
        """The first word of each term. A concept of several words is one term."""
        code = self.term.codes
        is_new = (np.diff(code, prepend=-1) != 0) | (np.diff(self.words.clause, prepend=-1) != 0)
        return np.flatnonzero(is_new & (code >= 0))

    def singles(self) -> list[Terms]:
        """Gives all terms but the pairs."""
        starts = self._starts
        plain = Terms(starts, self.term[starts], np.full(len(starts), np.nan))
        return [plain, *self._measures()] if self.reading.in_context else [plain]

    def pairs(self, paired: list[str]) -> Terms:
        """Gives the pairs whose terms are both among `paired`."""
        starts = self._starts
        is_paired = places_in(pd.Index(paired, dtype=object), self.term[starts]) >= 0
        clause = self.words.clause + np.cumsum(self.words.mark >= COMMA)
        is_pair = is_paired[:-1] & is_paired[1:] & (np.diff(clause[starts]) == 0)
        first = starts[:-1][is_pair]
        second = starts[1:][is_pair]
        name = categories.combine([self.term[first], self.term[second]], lambda one, other: one + PAIR + other)
        return Terms(first, name, np.full(len(first), np.nan))

    def _measures(self) -> Iterator[Terms]:
        """Yields the numbers that follow a term closely, and then those that a term follows at once."""
        words = self.words
        term = self.term
        if not self.reading.annotated:
            spellings = pd.Series(words.spellings, dtype="string")
            letters = categories.categorical(words.word, spellings.where(spellings.str.fullmatch(_LETTER)))
            term = categories.choose(term.codes >= 0, term, letters)
        number = words.numbers()
        place = np.flatnonzero(~np.isnan(number))
        # Anything with a name, another number, or a comma comes between a number and the terms before it.
        is_anchor = (term.codes >= 0) | ~np.isnan(number)
        anchors = np.append(np.flatnonzero(is_anchor), len(number) - 1)
        own = np.searchsorted(anchors[:-1], place)
        clause = np.cumsum(words.mark >= COMMA)
        next_word = place + 1 + np.isin(np.append(words.mark, 0)[place + 1], (POINT, THOUSANDS))
        before = anchors[own - 1]
        after = anchors[own + 1]
        for other, is_near, name in (
            (before, (before < place) & (place - before <= _WORDS_TO_A_NUMBER), lambda names: names + f" {_NUMBER}"),
            (after, after == next_word, lambda names: f"{_NUMBER} " + names),
        ):
            kept = is_near & (term.codes[other] >= 0) & (clause[other] == clause[place])
            yield Terms(place[kept], categories.relabel(term[other[kept]], name), number[place[kept]])


def _plain_terms(words: Words) -> pd.Categorical:
    """Reads each word as a term, or as missing if it says nothing alone."""
    spellings = pd.Series(words.spellings, dtype="string")
    return categories.categorical(words.word, spellings.mask(spellings.str.fullmatch(_NO_TERM)))


def _annotations(note_spans: pd.DataFrame, words: Words, first_note: int, note_count: int) -> pd.DataFrame:
    """Gives the cohort's own spans in a block of notes, with the columns of `Block.matches`."""
    first_span, stop_span = note_spans.note.searchsorted([first_note, first_note + note_count])
    block_spans = note_spans.iloc[first_span:stop_span]
    # A span counts words from the start of its note, and a match from the start of the block.
    first_word = words.text_starts(note_count)[block_spans.note.to_numpy() - first_note]
    columns = {
        "start": block_spans.start + first_word,
        "stop": block_spans.stop + first_word,
        "concept": CONCEPT + block_spans.concept.astype("string"),
    }
    return pd.DataFrame(columns)


def _with_concepts(terms: pd.Categorical, matches: pd.DataFrame) -> pd.Categorical:
    """Replaces the term of each word that a match covers with the match's concept."""
    match, word = spans(matches.start.to_numpy(), matches.stop.to_numpy())
    covering_match = np.full(len(terms), -1)
    covering_match[word] = match
    concepts = categories.categorical(covering_match, matches.concept)
    return categories.choose(covering_match >= 0, concepts, terms)


def notes_of(cohort: Cohort, *, every_note: bool) -> Notes:
    """Takes the rows of `cohort.documents`, or only those of `cohort.notes`."""
    documents = cohort.documents
    spans = cohort.spans.assign(note=cohort.span_documents)
    if not every_note:
        documents = documents[documents.hindsight_visit_id.notna()]
        spans = spans.assign(note=documents.index.get_indexer(spans.note)).query("note >= 0")
    return Notes(documents.text, documents.patient_id.array.codes, spans)


@functools.lru_cache(maxsize=2)
def _matcher(phrases: tuple[str, ...]) -> tuple[Matcher, np.ndarray]:
    """Gives a matcher and each phrase's term. They are kept, as making them takes longer than reading a patient."""
    return Matcher(list(phrases)), np.array([CONCEPT + phrase for phrase in phrases], object)


def _in_context(terms: pd.Categorical, words: Words, matches: pd.DataFrame) -> pd.Categorical:
    """Qualifies each word's term. All words of a concept take the qualifier of its first."""
    match, word = spans(matches.start.to_numpy(), matches.stop.to_numpy())
    in_concept = np.zeros(len(terms), bool)
    in_concept[word] = (matches.stop - matches.start).to_numpy()[match] > 1
    qualifier = qualifiers(words, in_concept)
    qualifier[word] = qualifier[matches.start.to_numpy()[match]]
    return categories.combine([categories.categorical(qualifier, QUALIFIERS), terms], operator.add)


def read_blocks(notes: Notes, reading: NoteReading) -> Iterator[Block]:
    """Reads the notes a few megabytes at a time. All the notes of a patient are in one block."""
    matcher, phrase_concepts = _matcher(reading.phrases)
    for first_note, texts in blocks(notes.text, notes.patient):
        words = Words.of(texts)
        matches = matcher.find(words)
        matches["concept"] = phrase_concepts[matches.pop("phrase")]
        if reading.annotated:
            # Only the cohort's own concepts are terms. The dictionary's phrases still count as mentions.
            annotations = _annotations(notes.spans, words, first_note, len(texts))
            no_terms = categories.categorical(np.full(len(words.word), -1), [])
            terms = _with_concepts(no_terms, annotations)
            matches = pd.concat([matches, annotations], ignore_index=True)
        else:
            terms = _with_concepts(_plain_terms(words), matches)
        if reading.in_context:
            terms = _in_context(terms, words, matches)
        yield Block(words, reading, words.text + first_note, terms, matches)
