"""Says which words are negated, uncertain or about a relative, by the rules of ConText (Harkema et al. 2009).

A *trigger* qualifies the words on one side of it, up to the end of its sentence or a word that closes its scope. A
longer phrase that only looks like a trigger, such as "no change", qualifies nothing. The phrases are English.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mpvaa_jax.arrays import spans
from mpvaa_jax.readers.notes.words import COMMA, STOP, Matcher, Words

QUALIFIERS = ("", "maybe:", "no:", "family:", "family maybe:", "family no:")
"""How the name of a qualified term starts."""

_RELATIVES = (
    "mother|father|mom|dad|parent|sister|brother|sibling|aunt|uncle|cousin|grandmother|grandfather|grandparent|"
    "son|daughter|husband|wife|family member"
)
_TURNS = (
    "but|however|although|though|yet|except|apart from|aside from|other than|besides|nevertheless|until|then|"
    "because|due to|secondary to|cause of|cause for|reason for|source of|which|who|and has|and had|and was|and is|"
    "positive for|complains|complained|presents|presented|developed|reports|reported|states|stated|admits|endorses|"
    "just|only|still"
)
_BACK_TO_THE_PATIENT = (
    "patient|pt|child|baby|infant|says|said|notes|noted|noticed|describes|described|denies|denied|calls|called|"
    "brought|took|gave|found|feels|felt|thinks|thought|believes|concerned|concerning|regarding|advised|told|today"
)


def _with_each_relative(*patterns: str) -> str:
    return "|".join(pattern.format(relative) for pattern in patterns for relative in _RELATIVES.split("|"))


class _Rules(NamedTuple):
    """The phrases of one qualifier, with a bar between each two."""

    onward: str
    """These reach to the end of the sentence, as over a list. One that ends its clause looks back instead."""
    to_comma: str
    back: str
    """These reach back to the comma before them."""
    lookalikes: str
    closing: str = _TURNS


_NEGATION = _Rules(
    onward="no|none|neither|nor|without|w/o|deny|denies|denied|denying|negative for|neg for|free of|absence of|"
    "ruled out for|never had|not have|not had|didn't have|doesn't have|not show|not reveal|failed to show|"
    "no history of|no complaints of",
    to_comma="not|never|didn't|doesn't|wasn't|isn't|hasn't|hadn't|weren't|aren't",
    back="negative|neg|absent|ruled out|excluded|not seen|not present|not found|not noted|not observed|not detected|"
    "not reported|not required|not needed|not done|not performed",
    lookalikes="no change|no significant change|no increase|no decrease|no improvement|no better|no relief|no doubt|"
    "not only|not necessarily|not certain|not sure|not clear|not known|not rule out|not exclude|not ruled out|"
    "not been ruled out|not be ruled out|cannot be ruled out|not excluded|not be excluded|cannot be excluded|"
    "to be ruled out|whether or not|with or without|with and without|without difficulty|gram negative|"
    "lot no|not reported whether|not reported if",
)
_UNCERTAINTY = _Rules(
    onward="rule out|r/o|not rule out|not exclude|cannot exclude|concern for|concerning for|suspicious for|"
    "suspicion of|suggestive of|question of|evaluate for|differential|whether|return for|watch for|monitor for",
    to_comma="possible|possibly|probable|probably|likely|suspect|suspected|presumed|questionable|may be|may have|"
    "may represent|might|could be|perhaps|if|in case of|risk of|risk for",
    back="unlikely|is possible|is suspected|was suspected|is likely|not ruled out|not been ruled out|not be ruled out|"
    "cannot be ruled out|to be ruled out|not excluded|not be excluded|cannot be excluded",
    lookalikes="as soon as possible|if needed|if necessary|as if",
)
_FAMILY = _Rules(
    onward=f"family history|family hx|fam hx|fhx|{_RELATIVES}",
    to_comma="",
    back="runs in the family|in the family|" + _with_each_relative("in {}", "in his {}", "in her {}"),
    lookalikes=_with_each_relative(
        *(
            f"{word} {whose}{{}}"
            for word in ("per", "by", "with", "to", "from")
            for whose in ("", "the ", "his ", "her ")
        )
    ),
    closing=f"{_TURNS}|{_BACK_TO_THE_PATIENT}",
)
_ONWARD, _TO_COMMA, _BACK, _LOOKALIKE, _CLOSING = range(len(_Rules._fields))


@functools.cache
def _matcher(rules: _Rules) -> tuple[Matcher, Int[np.ndarray, " phrases"]]:
    """Gives a matcher of all the phrases, and each one's role."""
    listed = [(phrase, role) for role, phrases in enumerate(rules) for phrase in phrases.split("|") if phrase]
    return Matcher([phrase for phrase, _ in listed]), np.array([role for _, role in listed])


def _in_scope(rules: _Rules, words: Words, is_quiet: Bool[np.ndarray, " words"]) -> Bool[np.ndarray, " words"]:
    matcher, roles = _matcher(rules)
    found = matcher.find(words)
    start, stop, phrase = (found[name].to_numpy()[~is_quiet[found.start]] for name in ("start", "stop", "phrase"))
    role = roles[phrase]
    mark = np.append(words.mark, STOP)
    role[(role == _ONWARD) & (mark[stop] >= COMMA) & (rules is not _FAMILY)] = _BACK

    # A scope ends at a word that closes it, and at the next trigger, which has a scope of its own.
    is_bound = np.zeros(len(mark), bool)
    is_bound[start[role != _LOOKALIKE]] = True
    sentence_bounds, clause_bounds = (np.flatnonzero(is_bound | (mark >= least)) for least in (STOP, COMMA))
    to_sentence, to_comma = (bounds[np.searchsorted(bounds, stop)] for bounds in (sentence_bounds, clause_bounds))
    from_comma = np.where(mark[start] >= COMMA, start, clause_bounds[np.searchsorted(clause_bounds, start) - 1])
    first = np.where(role == _BACK, from_comma, stop)
    last = np.select([role == _ONWARD, role == _TO_COMMA, role == _BACK], [to_sentence, to_comma, start], stop)
    in_scope = np.zeros(len(words.word), bool)
    in_scope[spans(first, last)[1]] = True
    return in_scope


def qualifiers(words: Words, in_concept: Bool[np.ndarray, " words"]) -> Int[np.ndarray, " words"]:
    """Gives each word's place in `QUALIFIERS`. A word inside a concept, such as "without" in a title, is no trigger.

    Examples:
        >>> words = Words.of(["No fever or rash, but cough. Father had asthma."])
        >>> [QUALIFIERS[place] for place in qualifiers(words, np.zeros(9, bool))]
        ['', 'no:', 'no:', 'no:', '', '', '', 'family:', 'family:']
    """
    negated, uncertain, of_family = (
        _in_scope(rules, words, in_concept) for rules in (_NEGATION, _UNCERTAINTY, _FAMILY)
    )
    return np.where(negated, 2, uncertain) + 3 * of_family
