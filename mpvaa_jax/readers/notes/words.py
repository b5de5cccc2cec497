"""Notes as arrays of word numbers, and a longest-match search for phrases in them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from mpvaa_jax.arrays import offsets

STOP_WORDS = (
    r".|an|the|and|or|of|in|on|at|to|for|by|with|from|as|is|was|are|were|be|been|has|had|have|"
    r"he|she|it|his|her|its|they|their|this|that|which|who|will|also"
)
"""A pattern of the words that say nothing alone, among them every word of one character."""
POSSESSIVE = r"['’][sS]\b"
"""A pattern of the ending 's, which is no word."""
_REDACTION = r"\[\*\*[^\]]*\*\*\]"
"""What MIMIC-III puts in place of a name or a date, such as [**2101-3-4**]."""
_CLAUSE_END = _REDACTION + r"|[.,]\s|[;:!?]|\n\s*\n"
_CLAUSE_MARKER = "qqbreakqq"
"""A made-up word that stands for the end of a clause while a text is split into words."""
POINT, THOUSANDS, COMMA, STOP = range(1, 5)
"""What may stand before a word: a decimal mark or a separator between digits, a comma, or the end of a sentence."""
_MARKS = {"qqpointqq": POINT, "qqthousandsqq": THOUSANDS, "qqcommaqq": COMMA, "qqstopqq": STOP}
_MARKINGS = {
    r"(\d),(\d{3})\b": r"\1 qqthousandsqq \2",
    r"(\d)[.,](\d)": r"\1 qqpointqq \2",
    r"(qqpointqq \d)[.,](\d)": r"\1 qqpointqq \2",  # The pattern above has used up the 2 of 1.2.2020.
    # A line that starts with a capital or a bullet is a new sentence, unless a colon or a comma leads to it.
    r"([^:,\s][ \t\r]*\n)([ \t]*[-*•\p{Lu}])": r"\1 qqstopqq \2",
    r"(\.\s|[;!?]|\n\s*\n)": r"\1 qqstopqq ",
    r"(,\s)": r"\1 qqcommaqq ",
}
_SEPARATOR = r"[^\pL\pN'’]+|['’]"
_WORD = re.compile(rf"{_REDACTION}|{POSSESSIVE}|(?P<word>[^\W_]+)")
"""A word, or one of the two things that must be passed over because they hold letters too."""
_BLOCK_CHARACTERS = 4 << 20


def singular(words: pd.Series) -> pd.Series:
    """Drops a plural s, but not from ss, is or us, nor under five letters, so that "aids" stays apart from "aid"."""
    return words.str.replace(r"^([a-z]{3,}[^siu\d])s$", r"\1", regex=True)


@dataclass(frozen=True)
class Words:
    """The words of several texts, end to end, lower case and singular.

    Attributes:
        word: Each word's place in `spellings`, [words].
        text: The number of the text that each word is in, [words].
        clause: A number that changes between texts, and at punctuation that no phrase crosses, [words].
        mark: The strongest of `POINT`, `THOUSANDS`, `COMMA` and `STOP` that stands before each word, or 0, [words].
        spellings: The distinct words.

    Examples:
        >>> words = Words.of(["Chest pains; no fever", "Pain"])
        >>> words.spellings[words.word].tolist()
        ['chest', 'pain', 'no', 'fever', 'pain']
        >>> words.text, words.clause
        (array([0, 0, 0, 0, 1]), array([0, 0, 1, 1, 2]))
    """

    word: Int[np.ndarray, " words"]
    text: Int[np.ndarray, " words"]
    clause: Int[np.ndarray, " words"]
    mark: Int[np.ndarray, " words"]
    spellings: pd.Index

    @classmethod
    def of(cls, texts: Iterable[str] | pd.Series) -> "Words":
        """Splits texts into words, which are runs of letters and digits."""
        pieces_by_text = _split_into_pieces(texts)
        encoded = pc.dictionary_encode(pieces_by_text.flatten())
        distinct_pieces = pd.Series(encoded.dictionary, dtype="string")
        piece = encoded.indices.to_numpy()
        text = pc.list_parent_indices(pieces_by_text).to_numpy()

        ends_clause = (distinct_pieces == _CLAUSE_MARKER).to_numpy(bool)
        clause = np.cumsum(ends_clause[piece]) + text

        is_no_word = distinct_pieces.isin(["", _CLAUSE_MARKER, *_MARKS])
        word_of_piece, spellings = pd.factorize(singular(distinct_pieces).mask(is_no_word))
        is_word = word_of_piece[piece] >= 0

        mark = np.where(np.diff(text[is_word], prepend=-1, append=-1) != 0, STOP, 0).astype(np.int8)
        piece_mark = distinct_pieces.map(_MARKS).to_numpy(np.int8, na_value=0)[piece]
        np.maximum.at(mark, np.cumsum(is_word)[piece_mark > 0], piece_mark[piece_mark > 0])
        return cls(
            word=word_of_piece[piece[is_word]],
            text=text[is_word],
            clause=clause[is_word],
            mark=mark[:-1],
            spellings=pd.Index(spellings, dtype=object),
        )

    def numbers(self) -> Float[np.ndarray, " words"]:
        """Gives the number that starts at each word, or NaN. Four digits in a row may be a year or an id, and are none.

        Examples:
            >>> Words.of(["104.5F, 12,000 in 2019"]).numbers().tolist()
            [104.5, nan, 12000.0, nan, nan, nan]
        """
        digits = pd.Series(self.spellings, dtype="string").str.replace(r"^(\d{1,3})(?:\D.*)?$|.*", r"\1", regex=True)
        own = pd.to_numeric(digits, errors="coerce").to_numpy(float, na_value=np.nan)[self.word]
        places = digits.str.len().to_numpy(float)[self.word]
        continues = (self.mark == POINT) | (self.mark == THOUSANDS)
        number = np.where(continues, np.nan, own)
        second = np.flatnonzero(continues)
        number[second - 1] += np.nan_to_num(own[second]) / 10 ** places[second]
        number[second - 1] *= np.where(self.mark[second] == THOUSANDS, 1000, 1)
        number[second[continues[second - 1]] - 2] = np.nan  # Three parts may be a date.
        return number

    def text_starts(self, texts: int) -> Int[np.ndarray, " {texts}+1"]:
        """Finds where each text starts."""
        return offsets(np.bincount(self.text, minlength=texts))


def _split_into_pieces(texts: Iterable[str] | pd.Series) -> pa.Array:
    """Gives a list for each text, of words in lower case, markers and empty strings."""
    # Arrow may give a long column in several chunks.
    strings = pa.chunked_array([pa.array(texts, pa.large_string())]).combine_chunks()
    for pattern, marked in _MARKINGS.items():
        strings = pc.replace_substring_regex(strings, pattern, marked)
    strings = pc.utf8_lower(strings)
    strings = pc.replace_substring_regex(strings, _CLAUSE_END, f" {_CLAUSE_MARKER} ")
    strings = pc.replace_substring_regex(strings, f"{POSSESSIVE}|{_SEPARATOR}", " ")
    return pc.split_pattern(strings, " ")


def word_starts(text: str) -> Int[np.ndarray, " words"]:
    """Finds where the words of one text start, so that character offsets can be turned into word numbers."""
    starts = [match.start() for match in _WORD.finditer(text) if match["word"]]
    return np.array(starts, np.int64)


def blocks(texts: pd.Series, owner: Int[np.ndarray, " texts"]) -> Iterator[tuple[int, pd.Series]]:
    """Divides texts into runs of a few megabytes, so that the words of only one run are held at a time.

    `owner` is the patient or visit of each, in rising order, [texts]. An owner's texts stay in one run. Yields the
    place of a run's first text, and its texts.
    """
    block = texts.str.len().to_numpy(np.int64).cumsum() // _BLOCK_CHARACTERS
    owners_first_text = np.searchsorted(owner, owner)
    block = block[owners_first_text]
    block_starts = np.flatnonzero(np.diff(block, prepend=-1))
    for start, stop in itertools.pairwise([*block_starts, len(texts)]):
        yield int(start), texts.iloc[start:stop]


class _Level(NamedTuple):
    """The nodes of a trie at one depth. Each stands for the first few words of some phrase."""

    edges: pd.Index
    """For each node, the key of the edge that leads to it."""
    phrase: Int[np.ndarray, " nodes"]
    """For each node, the first phrase that ends there, or -1."""


class Matcher:
    """Finds phrases in texts, with a trie over words that is walked from every position at once.

    The phrases are split into words as texts are, so letter case and plurals do not count.

    Attributes:
        same_as: For each phrase, the first that has the same words, [phrases].

    Examples:
        >>> matcher = Matcher(["heart", "heart failure"])
        >>> matcher.find(Words.of(["Heart failure. Enlarged heart; failure to thrive"]))
           start  stop  phrase
        0      0     2       1
        1      3     4       0
    """

    def __init__(self, phrases: Iterable[str] | pd.Series) -> None:
        phrases = pd.Series(phrases, dtype="string")
        phrase_count = len(phrases)
        words = Words.of(phrases)
        first_words = words.text_starts(phrase_count)
        lengths = np.diff(first_words)
        self.same_as = np.arange(phrase_count)
        self._spellings = words.spellings
        self._levels: list[_Level] = []

        # All phrases start at the root. Each round takes those that are long enough one word deeper.
        node = np.zeros(phrase_count, np.int64)
        for depth in range(lengths.max(initial=0)):
            continuing = np.flatnonzero(lengths > depth)
            next_word = words.word[first_words[continuing] + depth]
            next_node, edges = pd.factorize(self._edge_keys(node[continuing], next_word))
            node[continuing] = next_node

            ending = continuing[lengths[continuing] == depth + 1]
            first_phrase = np.full(len(edges), phrase_count)
            np.minimum.at(first_phrase, node[ending], ending)
            first_phrase[first_phrase == phrase_count] = -1
            self.same_as[ending] = first_phrase[node[ending]]
            self._levels.append(_Level(pd.Index(edges), first_phrase))

    def find(self, words: Words) -> pd.DataFrame:
        """Finds the leftmost longest matches. They do not overlap, and none crosses the end of a clause.

        Returns a row for each match, in order. `start` and `stop` are places among all the words, and `phrase` is the
        number of the phrase.
        """
        length, phrase = self._longest_matches(words)
        start = np.flatnonzero(length)
        start = start[_leftmost(start, start + length[start])]
        return pd.DataFrame({"start": start, "stop": start + length[start], "phrase": phrase[start]})

    def _edge_keys(self, node: Int[np.ndarray, " walks"], word: Int[np.ndarray, " walks"]) -> Int[np.ndarray, " walks"]:
        """Gives one number for each pair of a node and a word that follows it."""
        return node * len(self._spellings) + word

    def _longest_matches(self, words: Words) -> tuple[Int[np.ndarray, " places"], Int[np.ndarray, " places"]]:
        """Gives the length and the number of the longest phrase that starts at each word, or 0 and -1."""
        # A word that is in no phrase is -1. One more of those at the end stops every walk before it runs off.
        trie_word = np.append(self._spellings.get_indexer(words.spellings)[words.word], -1)
        clause = np.append(words.clause, -1)
        length = np.zeros(len(trie_word), np.int64)
        phrase = np.full(len(trie_word), -1)

        start = np.flatnonzero(trie_word >= 0)
        node = np.zeros(len(start), np.int64)
        for depth, level in enumerate(self._levels):
            next_word = trie_word[start + depth]
            node = level.edges.get_indexer(self._edge_keys(node, next_word))
            in_same_clause = clause[start + depth] == clause[start]
            continues = (node >= 0) & (next_word >= 0) & in_same_clause
            start = start[continues]
            node = node[continues]

            ends_phrase = level.phrase[node] >= 0
            length[start[ends_phrase]] = depth + 1
            phrase[start[ends_phrase]] = level.phrase[node[ends_phrase]]
        return length, phrase


def _leftmost(start: Int[np.ndarray, " matches"], stop: Int[np.ndarray, " matches"]) -> Bool[np.ndarray, " matches"]:
    """Says which matches a greedy pass from the left keeps. All clusters of overlapping ones are done side by side."""
    # A match that no earlier one reaches opens a cluster, and is always kept.
    kept = np.ones(len(start), bool)
    kept[1:] = start[1:] >= np.maximum.accumulate(stop)[:-1]
    next_clear_match = np.searchsorted(start, stop)
    latest_kept = np.flatnonzero(kept)
    while len(latest_kept):
        candidates = next_clear_match[latest_kept]
        candidates = candidates[candidates < len(start)]
        # A candidate that is kept already opens the next cluster, so the one before it is finished.
        latest_kept = candidates[~kept[candidates]]
        kept[latest_kept] = True
    return kept
