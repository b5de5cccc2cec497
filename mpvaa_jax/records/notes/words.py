"""Notes as arrays of word numbers, and a longest-match search for phrases in them."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import offsets

STOP_WORDS = (
    r".|an|the|and|or|of|in|on|at|to|for|by|with|from|as|is|was|are|were|be|been|has|had|have|"
    r"he|she|it|his|her|its|they|their|this|that|which|who|will|also"
)
"""A pattern of the words that say nothing alone."""
_REMOVED = r"\[\*\*[^\]]*\*\*\]"
POSSESSIVE = r"['’][sS]\b"
_WORD = re.compile(rf"{_REMOVED}|{POSSESSIVE}|([^\W_]+)")
_BREAK = "qqbreakqq"
_SEPARATOR = r"[^\pL\pN'’]+|['’]"
_BLOCK_BYTES = 4 << 20


def singular(words: pd.Series) -> pd.Series:
    """Drops a plural s from words of five letters or more, so that "aids" stays apart from "aid"."""
    return words.str.replace(r"^([a-z]{3,}[^siu\d])s$", r"\1", regex=True)


@dataclass(frozen=True)
class Words:
    """The words of several texts, end to end, lower case and singular."""

    word: Int[np.ndarray, " words"]
    """Places in `spellings`."""
    text: Int[np.ndarray, " words"]
    clause: Int[np.ndarray, " words"]
    """Changes between texts, and at punctuation that no phrase crosses."""
    spellings: pd.Index

    @classmethod
    def of(cls, texts: Iterable[str] | pd.Series) -> "Words":
        lower = pc.utf8_lower(pa.chunked_array([pa.array(texts, pa.large_string())]).combine_chunks())
        lower = pc.replace_substring_regex(lower, _REMOVED + r"|[.,]\s|[;:!?]|\n\s*\n", f" {_BREAK} ")
        lists = pc.split_pattern(pc.replace_substring_regex(lower, f"{POSSESSIVE}|{_SEPARATOR}", " "), " ")
        encoded = pc.dictionary_encode(lists.flatten())
        raw = pd.Series(encoded.dictionary, dtype="string")
        merged, spellings = pd.factorize(singular(raw).mask(raw.isin(["", _BREAK])))
        indices, text = encoded.indices.to_numpy(), pc.list_parent_indices(lists).to_numpy()
        clause = np.cumsum((raw == _BREAK).to_numpy(bool)[indices]) + text
        real = merged[indices] >= 0
        return cls(merged[indices][real], text[real], clause[real], pd.Index(spellings, dtype=object))

    def firsts(self, texts: int) -> Int[np.ndarray, " texts+1"]:
        return offsets(np.bincount(self.text, minlength=texts))


def word_starts(text: str) -> Int[np.ndarray, " words"]:
    """The character offset of each word that `Words` finds."""
    return np.array([match.start() for match in _WORD.finditer(text) if match[1]], np.int64)


def blocks(texts: pd.Series, owner: Int[np.ndarray, " texts"]) -> Iterator[tuple[int, pd.Series]]:
    """The texts in runs of a few megabytes, each with the place of its first. An owner's texts stay together."""
    block = texts.str.len().to_numpy(np.int64).cumsum() // _BLOCK_BYTES
    block = block[np.searchsorted(owner, owner)]
    for first, stop in itertools.pairwise([*np.flatnonzero(np.diff(block, prepend=-1)), len(texts)]):
        yield int(first), texts.iloc[first:stop]


class Matcher:
    """A trie over words, walked from every position of the text at once."""

    def __init__(self, phrases: Iterable[str] | pd.Series) -> None:
        phrases = pd.Series(phrases, dtype="string")
        words = Words.of(phrases)
        self._spellings = words.spellings
        firsts = words.firsts(len(phrases))
        lengths, node = np.diff(firsts), np.zeros(len(phrases), np.int64)
        self._levels: list[tuple[pd.Index, np.ndarray]] = []
        self.same_as = np.arange(len(phrases))
        """For each phrase, the first that has the same words."""
        for depth in range(lengths.max(initial=0)):
            alive = np.flatnonzero(lengths > depth)
            node[alive], edges = pd.factorize(node[alive] * len(self._spellings) + words.word[firsts[alive] + depth])
            ending = alive[lengths[alive] == depth + 1]
            phrase = np.full(len(edges), len(phrases))
            np.minimum.at(phrase, node[ending], ending)
            self.same_as[ending] = phrase[node[ending]]
            self._levels.append((pd.Index(edges), np.where(phrase < len(phrases), phrase, -1)))

    def find(self, words: Words) -> pd.DataFrame:
        """Columns start, stop and phrase: the leftmost longest matches, which do not overlap."""
        known = np.append(self._spellings.get_indexer(words.spellings)[words.word], -1)
        clause = np.append(words.clause, -1)
        length, found = np.zeros(len(known), np.int64), np.full(len(known), -1)
        start = np.flatnonzero(known >= 0)
        node = np.zeros(len(start), np.int64)
        for depth, (edges, phrase) in enumerate(self._levels):
            word = known[start + depth]
            node = edges.get_indexer(node * len(self._spellings) + word)
            alive = (node >= 0) & (word >= 0) & (clause[start + depth] == clause[start])
            start, node = start[alive], node[alive]
            complete = phrase[node] >= 0
            length[start[complete]], found[start[complete]] = depth + 1, phrase[node[complete]]
        start = np.flatnonzero(length)
        start = start[_leftmost(start, start + length[start])]
        return pd.DataFrame({"start": start, "stop": start + length[start], "phrase": found[start]})


def _leftmost(start: Int[np.ndarray, " matches"], stop: Int[np.ndarray, " matches"]) -> Bool[np.ndarray, " matches"]:
    """A greedy pass from the left, run on all clusters of overlapping matches side by side."""
    kept = start >= np.concatenate([[0], np.maximum.accumulate(stop)[:-1]])[: len(start)]
    following = np.searchsorted(start, stop)
    front = np.flatnonzero(kept)
    while len(front):
        front = following[front]
        front = front[front < len(start)]
        front = front[~kept[front]]
        kept[front] = True
    return kept
