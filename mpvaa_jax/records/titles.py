"""Turns billing titles and drug names into the phrases that notes use."""

import re

_ASIDE = re.compile(r"\([^)]*\)|\[[^\]]*\]|\*[^*]*\*")
_FILLER = re.compile(
    r"\b(?:not (?:elsewhere classified|otherwise specified)|nos|nec|unspecified(?: type| site)?|"
    r"other(?: and| specified)?|(?:initial|subsequent) encounter|(?:personal )?history of)\b"
)
_QUALIFIER = re.compile(r",|;|:| - |\b(?:without|with|due to|not stated|except|in diseases|in conditions)\b")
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
    "blood urine heart lung liver kidney skin pulse".split()
)
_SHORTEST = 4


def phrases(name: str, kind: str) -> list[str]:
    """From the fullest to the shortest: "Congestive heart failure, unspecified" gives its first three words."""
    name = _ASIDE.sub(" ", name.lower())
    if kind == "medication":
        name = _DOSE.sub(" ", name)
    found = []
    for form in (name, _QUALIFIER.split(name)[0]):
        phrase = _DANGLING.sub("", " ".join(re.findall(r"[^\W_]+", _FILLER.sub(" ", form))))
        vague = all(word.removesuffix("s") in _VAGUE or word in _VAGUE or word.isdigit() for word in phrase.split())
        if len(phrase) >= _SHORTEST and not vague and phrase not in found:
            found.append(phrase)
    return found
