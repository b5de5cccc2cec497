"""Turns billing titles and drug names into the phrases that notes use."""

import re

from mpvaa_jax.readers.notes.words import POSSESSIVE

_ASIDE = re.compile(r"\([^)]*\)|\[[^\]]*\]|\*[^*]*\*")
"""Anything in brackets or between asterisks."""
_FILLER = re.compile(
    r"\b(?:not (?:elsewhere classified|otherwise specified)|nos|nec|unspecified(?: type| site)?|"
    r"other(?: and| specified)?|(?:initial|subsequent) encounter|(?:personal )?history of)\b"
)
"""The wording of a classification, which notes leave out."""
_QUALIFIER = re.compile(r",|;|:| - |\b(?:without|with|due to|not stated|except|in diseases|in conditions)\b")
"""Where a title's main phrase ends."""
_MODIFIER = re.compile(r"\b(?:essential|benign|acquired|primary|acute|chronic)\b")
_DOSE = re.compile(
    r"\b\d+(?:\.\d+)? ?(?:%|(?:mg|mcg|ml|g|meq|unt|units?|hr|actuat)\b)(?:/\w+)?|"
    r"\b(?:oral|tablet|capsule|injection|injectable|solution|suspension|extended release|hcl|flush|liquid)\b"
)
"""A drug's strength or form."""
_DANGLING = re.compile(r"^(?:(?:and|or|of|in|the|to|for)\b ?)+|(?: (?:and|or|of|in|the|to|for|as))+$")
"""Joining words that are left at either end once the rest is gone."""
_WORD = re.compile(r"[^\W_]+")
# Alone, these say nothing about which code is meant.
_VAGUE = frozenset(
    "acute chronic benign malignant disease disorder condition complication symptom sign injury procedure "  # noqa: SIM905
    "operation examination therapy test screening finding status problem effect history left right "
    "bag vial syringe water time length hold comment specimen normal type open closed primary secondary "
    "late early mild moderate severe multiple single head neck back chest hand foot knee elbow shoulder "
    "blood urine heart lung liver kidney skin pulse forearm site syndrome personal family contact activity "
    "accident counseling prescription exercise enzyme vitamin endocrine fusion incision excision perfusion".split()
)
_FEWEST_CHARACTERS = 4


def is_vague(phrase: str) -> bool:
    """Says whether a phrase is too general to stand for a code."""
    return all(_is_vague_word(word) for word in phrase.split())


def _is_vague_word(word: str) -> bool:
    return word in _VAGUE or word.removesuffix("s") in _VAGUE or word.isdigit()


def phrases(name: str, kind: str) -> list[str]:
    """Lists the phrases by which a note may mention a code.

    `kind` is the code's kind. A medication's name loses its strength and form. Returns up to three phrases in lower
    case, from the fullest to the shortest. A vague title has none.

    Examples:
        >>> phrases("Benign essential hypertension", "diagnosis")
        ['benign essential hypertension', 'hypertension']
        >>> phrases("Lisinopril 10 MG Oral Tablet", "medication")
        ['lisinopril']
    """
    title = re.sub(POSSESSIVE, "", name.lower())
    title = _ASIDE.sub(" ", title)
    if kind == "medication":
        title = _DOSE.sub(" ", title)
    main_phrase, *_qualifiers = _QUALIFIER.split(title)
    unmodified = _MODIFIER.sub(" ", main_phrase)
    kept = []
    for form in (title, main_phrase, unmodified):
        phrase = _tidy(form)
        if len(phrase) >= _FEWEST_CHARACTERS and not is_vague(phrase) and phrase not in kept:
            kept.append(phrase)
    return kept


def _tidy(form: str) -> str:
    """Takes out filler, punctuation and dangling words."""
    words = _WORD.findall(_FILLER.sub(" ", form))
    return _DANGLING.sub("", " ".join(words))
