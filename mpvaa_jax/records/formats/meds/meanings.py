"""What a MEDS code means, by its prefix. Both `DIAGNOSIS//ICD//9//4280` and `ICD9CM/428.0` are understood."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.units import INCH, POUND


class Meaning(NamedTuple):
    """What the events with one MEDS code are."""

    role: str
    """A kind of code, or lab, note, event, weight_kg, height_cm, admission, discharge, birth, death, gender or drop."""
    code: str | None = None
    """The code, the lab item, a measure's unit in kg or cm, a visit's type, a gender, or why the event is dropped."""
    system: str | None = None
    """The coding system, if it is known."""
    name: str | None = None
    """A drug's name as it was written, or why an event is neither a code nor a lab."""


class _Rule(NamedTuple):
    """Gives a role, and perhaps a system, to the codes that start with an upper-case prefix."""

    prefix: str
    role: str
    system: str = ""


_USER_ROLES = (*KINDS, "lab", "note", "admission", "discharge", "drop")
# The first match wins.
_RULES = (
    _Rule("DIAGNOSIS//ICD//9//", "diagnosis", "ICD9"),
    _Rule("DIAGNOSIS//ICD//10//", "diagnosis", "ICD10"),
    _Rule("PROCEDURE//ICD//9//", "procedure", "ICD9"),
    _Rule("PROCEDURE//ICD//10//", "procedure", "ICD10"),
    _Rule("ICD9CM/", "diagnosis", "ICD9"),
    _Rule("ICD10CM/", "diagnosis", "ICD10"),
    _Rule("ICD10/", "diagnosis", "ICD10"),
    _Rule("ICD9PROC/", "procedure", "ICD9"),
    _Rule("ICD10PCS/", "procedure", "ICD10"),
    _Rule("CPT4/", "procedure", "CPT4"),
    _Rule("SNOMED/", "diagnosis", "SNOMED"),
    _Rule("NDC/", "medication", "NDC"),
    _Rule("RXNORM/", "medication", "RXNORM"),
    _Rule("RXNORM EXTENSION/", "medication", "RXNORM"),
    _Rule("LOINC/", "lab"),
    _Rule("LAB//", "lab"),
    _Rule("PROCEDURE//START//", "event"),
    _Rule("PROCEDURE//END//", "event"),
    _Rule("DIAGNOSIS//", "diagnosis"),
    _Rule("PROCEDURE//", "procedure"),
    _Rule("NOTE", "note"),
    _Rule("HOSPITAL_ADMISSION", "admission"),
    _Rule("HOSPITAL_DISCHARGE", "discharge"),
)
_WHOLE_CODES = {
    "MEDS_BIRTH": Meaning("birth"),
    "MEDS_DEATH": Meaning("death"),
    "WEIGHT (LBS)": Meaning("weight_kg", str(POUND)),
    "HEIGHT (INCHES)": Meaning("height_cm", str(INCH)),
    "SUBJECT_WEIGHT_AT_INFUSION//KG": Meaning("weight_kg", "1"),
}
_NOT_GIVEN = re.compile(r"^not\b|^hold\b|not done$", re.IGNORECASE)
_SAYS_DEATH = re.compile(r"(?<![A-Z])(?:DEATH|DEAD|DIED|DECEASED|EXPIRED?|MORTALITY|DOD)(?![A-Z])")
_BILLED_PREFIXES = ("DRG", "HCPCS")
BILLED = "billed"
"""The system of the events without a rule that come from billing."""
_LONGEST_SHOWN_PREFIX = 40


@functools.lru_cache(maxsize=4)
def interpreter(user_rules: tuple[str, ...]) -> Callable[[str], Meaning]:
    """Makes the function that interprets codes. It remembers each code, since every chunk repeats them.

    Args:
        user_rules: `data.meds_prefixes`, each `PREFIX=role` or `PREFIX=role:SYSTEM`. They are tried first.

    Returns:
        A function from a MEDS code to its meaning.

    Raises:
        InputError: A rule has no prefix, or an unknown role.

    Examples:
        >>> interpret = interpreter(("RX//=medication:LOCAL",))
        >>> interpret("ICD9CM/428.0")
        Meaning(role='diagnosis', code='428.0', system='ICD9', name=None)
        >>> interpret("RX//aspirin")
        Meaning(role='medication', code='aspirin', system='LOCAL', name=None)
    """
    rules = (*map(_parse_rule, user_rules), *_RULES)

    @functools.cache
    def interpret(code: str) -> Meaning:
        return _interpret(code, rules)

    return interpret


def _parse_rule(written: str) -> _Rule:
    prefix, _, target = written.rpartition("=")
    role, _, system = target.partition(":")
    if not prefix or role not in _USER_ROLES:
        raise InputError(
            f"data.meds_prefixes takes PREFIX=role or PREFIX=role:SYSTEM, "
            f"with a role among {', '.join(_USER_ROLES)}; not {written!r}."
        )
    return _Rule(prefix.upper(), role, system)


def _interpret(code: str, rules: tuple[_Rule, ...]) -> Meaning:
    upper = code.upper()
    for rule in rules:
        if upper.startswith(rule.prefix):
            return _apply_rule(code, rule)
    gender = re.fullmatch(r"(?:GENDER|SEX)/+(?P<letter>M|F)(?:ALE|EMALE)?", upper)
    if gender:
        return Meaning("gender", gender["letter"])
    if upper.startswith("MEDICATION//"):
        return _medication(code)
    if upper in _WHOLE_CODES:
        return _WHOLE_CODES[upper]
    prefix, _, _ = code.partition("/")
    return _other_event(code, prefix[:_LONGEST_SHOWN_PREFIX])


def _other_event(code: str, prefix: str) -> Meaning:
    """Keeps an event under its own code, unless that may give away a death."""
    if _SAYS_DEATH.search(code.upper()):
        return Meaning("drop", "names a death")
    system = BILLED if prefix.upper() in _BILLED_PREFIXES else None
    return Meaning("event", code, system, f"no rule for prefix {prefix}")


def _apply_rule(code: str, rule: _Rule) -> Meaning:
    if rule.role == "drop":
        return Meaning("drop", f"prefix {rule.prefix.strip('/')} is not used")
    if rule.role == "event":
        return _other_event(code, rule.prefix.strip("/"))
    if rule.role == "admission":
        return Meaning("admission", "inpatient")
    rest = code[len(rule.prefix) :].strip("/") or code
    if rule.role == "lab":
        # LAB//50868//mEq/L is item 50868, as in MIMIC-IV itself. A named item keeps its unit.
        rest = re.sub(r"^(\d+)//.*", r"\1", rest)
    return Meaning(rule.role, rest, rule.system or None)


def _medication(code: str) -> Meaning:
    """Interprets an order, `MEDICATION//START//drug`, or a dose, `MEDICATION//drug//what happened`."""
    _, *fields = code.split("//")
    is_order = fields[0] in ("START", "STOP") and len(fields) > 1
    drug = fields[1].strip() if is_order else fields[0].strip()
    if drug in ("UNK", ""):
        return Meaning("drop", "unknown drug")
    if not is_order and len(fields) > 1 and _NOT_GIVEN.search(fields[-1].strip()):
        return Meaning("drop", "dose not given")
    return Meaning("medication", drug.lower(), "NAME", drug)
