"""The `notes` view (§2.1.3, §3.2): the terms of each note, and those near a mention of each code.

`note_terms.py` says what a term is. A *mention* is a concept that names one of the codes of the note's visit. The
terms on each side of a code's mentions are its *context*, which gives the raw features of eq. 2.
"""

import functools
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import pair_keys, split_pair_keys
from mpvaa_jax.config import ViewsConfig
from mpvaa_jax.records import Cohort
from mpvaa_jax.views.facts import Facts
from mpvaa_jax.views.note_terms import CONCEPT, PAIR, Block, NoteReading, is_measure, notes_of, places_in, read_blocks

_PAIRED_TERMS = 2_000
"""Only the commonest terms form pairs, which bounds how many are counted."""
_MOST_MEASURES = 128


def _count_patients(
    cohort: Cohort, training: Bool[np.ndarray, " patients"], reading: NoteReading, paired: list[str]
) -> Counter[str]:
    """Counts the training patients who have each term, or with `paired` each pair of those terms."""
    counts = Counter[str]()
    for patients, shard in cohort.shards("Counting the pairs of notes" if paired else "Counting the terms of notes"):
        notes = notes_of(shard, every_note=reading.in_context)
        for block in read_blocks(notes, reading):
            for terms in [block.pairs(paired)] if paired else block.singles():
                patient = notes.patient[block.note[terms.word]]
                pairs = pd.unique(pair_keys(terms.name.codes, patient)[training[patients][patient]])
                counted = np.bincount(split_pair_keys(pairs)[0], minlength=len(terms.name.categories))
                counts.update(dict(zip(terms.name.categories.tolist(), counted.tolist(), strict=True)))
    return counts


def fit(
    cohort: Cohort, training: Bool[np.ndarray, " patients"], reading: NoteReading, config: ViewsConfig
) -> dict[str, int]:
    """Gives the terms that the most training patients have in their notes, sorted by name, with those counts."""
    counts = _count_patients(cohort, training, reading, [])

    def commonest(terms: Iterable[str], most: int) -> list[str]:
        common = [term for term in terms if counts[term] >= config.min_term_patients]
        return sorted(common, key=lambda term: (-counts[term], term))[:most]

    measures = {term for term in counts if is_measure(term)}
    paired = commonest(counts.keys() - measures, _PAIRED_TERMS)
    if reading.in_context and paired:
        counts += _count_patients(cohort, training, reading, paired)
    chosen = commonest([*(counts.keys() - measures), *commonest(measures, _MOST_MEASURES)], config.max_terms)
    return {term: counts[term] for term in sorted(chosen)}


@functools.lru_cache(maxsize=2)
def _lookup(features: tuple[str, ...]) -> tuple[pd.Index, list[str]]:
    """Indexes the features, and lists the terms of their pairs."""
    paired = {term for feature in features if PAIR in feature for term in feature.split(PAIR)}
    return pd.Index(features, dtype=object), sorted(paired)


def _features_in(block: Block, features: tuple[str, ...]) -> pd.DataFrame:
    """Lists each note's distinct features, as note, feature and value."""
    index, paired = _lookup(features)
    found = [*block.singles(), *([block.pairs(paired)] if paired else [])]
    feature = np.concatenate([places_in(index, terms.name) for terms in found])
    note = block.note[np.concatenate([terms.word for terms in found])]
    value = np.concatenate([terms.value for terms in found])
    return pd.DataFrame({"note": note, "feature": feature, "value": value})[feature >= 0].drop_duplicates()


def terms_by_note(cohort: Cohort, features: tuple[str, ...], reading: NoteReading) -> pd.DataFrame:
    """Finds the distinct terms of every note, inside a visit or not. There must be a note.

    Returns `note`, a row of `cohort.documents`, `feature`, a place in `features`, and the `value` of a measure.
    """
    return pd.concat(_features_in(block, features) for block in read_blocks(notes_of(cohort, every_note=True), reading))


def _concept_codes(dictionary: dict[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
    """Lists every concept, spelled as a term, with each code that it names."""
    phrase_codes: list[tuple[str, int]] = []
    for phrase, codes in dictionary.items():
        phrase_codes.extend((phrase, code) for code in codes)
    phrase_links = pd.DataFrame(phrase_codes, columns=["concept", "code"])
    links = pd.concat([phrase_links, links]).astype({"concept": "string", "code": np.int64})
    return links.assign(concept=(CONCEPT + links.concept).astype(object))


def _find_mentions(
    block: Block,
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
    features: tuple[str, ...],
    dictionary: dict[str, list[int]],
    links: pd.DataFrame,
    reading: NoteReading,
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
    for block in read_blocks(notes_of(cohort, every_note=False), reading):
        note, feature = _features_in(block, features)[["note", "feature"]].to_numpy().T
        terms.append(Facts.of(note_visit[note], feature, note_time[note], visit_count))

        word_feature = places_in(_lookup(features)[0], block.term)
        token, start, stop = _find_mentions(block, concept_codes, note_visit, token_keys)
        mention, word = _words_near(block.note, start, stop, window)
        contexts.append(Facts.of(token[mention], word_feature[word], note_time[block.note[word]], token_count))
    return Facts.merge(terms), Facts.merge(contexts)
