"""Turns billing titles and drug names into the phrases that notes use."""

import re

from mpvaa_jax.records.notes.words import POSSESSIVE

_ASIDE = re.compile(r"\([^)]*\)|\[[^\]]*\]|\*[^*]*\*")
_FILLER = re.compile(
    r"\b(?:not (?:elsewhere classified|otherwise specified)|nos|nec|unspecified(?: type| site)?|"
    r"other(?: and| specified)?|(?:initial|subsequent) encounter|(?:personal )?history of)\b"
)
_QUALIFIER = re.compile(r",|;|:| - |\b(?:without|with|due to|not stated|except|in diseases|in conditions)\b")
_MODIFIER = re.compile(r"\b(?:essential|benign|acquired|primary|acute|chronic)\b")
_DOSE = re.compile(
    r"\b\d+(?:\.\d+)? ?(?:%|(?:mg|mcg|ml|g|meq|unt|units?|hr|actuat)\b)(?:/\w+)?|"
    r"\b(?:oral|tablet|capsule|injection|injectable|solution|suspension|extended release|hcl|flush|liquid)\b"
)
_DANGLING = re.compile(r"^(?:(?:and|or|of|in|the|to|for)\b ?)+|(?: (?:and|or|of|in|the|to|for|as))+$")
# Alone, these say nothing about which code is meant.
_VAGUE = frozenset(
    "acute chronic benign malignant disease disorder condition complication symptom sign injury procedure "  # noqa: SIM905
    "operation examination therapy test screening finding status problem effect history left right "
    "bag vial syringe water time length hold comment specimen normal type open closed primary secondary "
    "late early mild moderate severe multiple single head neck back chest hand foot knee elbow shoulder "
    "blood urine heart lung liver kidney skin pulse forearm site syndrome personal family contact activity "
    "accident counseling prescription exercise enzyme vitamin endocrine fusion incision excision perfusion".split()
)
_SHORTEST = 4


def is_vague(phrase: str) -> bool:
    return all(word in _VAGUE or word.removesuffix("s") in _VAGUE or word.isdigit() for word in phrase.split())


def phrases(name: str, kind: str) -> list[str]:
    """From the fullest to the shortest: "Benign essential hypertension" is also looked for as its last word."""
    name = _ASIDE.sub(" ", re.sub(POSSESSIVE, "", name.lower()))
    if kind == "medication":
        name = _DOSE.sub(" ", name)
    head, found = _QUALIFIER.split(name)[0], []
    for form in (name, head, _MODIFIER.sub(" ", head)):
        phrase = _DANGLING.sub("", " ".join(re.findall(r"[^\W_]+", _FILLER.sub(" ", form))))
        if len(phrase) >= _SHORTEST and not is_vague(phrase) and phrase not in found:
            found.append(phrase)
    return found
