"""What a MEDS code means, by its prefix and by the table that it came from.

MIMIC_IV_MEDS writes codes such as `DIAGNOSIS//ICD//9//4280`. meds_etl writes `ICD9CM/428.0`, with a column `table`.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from mpvaa_jax.errors import InputError
from mpvaa_jax.readers.doubts import NO_RULE
from mpvaa_jax.records.schema import KINDS


class Meaning(NamedTuple):
    """What the events with one MEDS code are."""

    role: str
    """A kind of code, or lab, note, event, weight_kg, height_cm, admission, discharge, birth, death, gender or drop."""
    code: str | None = None
    """The code, the lab item, a measure's unit, a visit's spelled type, a gender, or why the event is dropped."""
    system: str | None = None
    """The coding system, if it is known."""
    name: str | None = None
    """A drug's name as it was written, or why an event is neither a code nor a lab."""
    unit: str | None = None
    """The unit that a lab's code gives."""


class _Rule(NamedTuple):
    """Gives a role, and perhaps a system, to the codes that start with an upper-case prefix."""

    prefix: str
    role: str
    system: str = ""


_USER_ROLES = (*KINDS, "lab", "note", "admission", "discharge", "drop")
# In each list the first match wins. These two systems keep their kind in whatever table they are.
_ICD_RULES = (
    _Rule("DIAGNOSIS//ICD//9//", "diagnosis", "ICD9"),
    _Rule("DIAGNOSIS//ICD//10//", "diagnosis", "ICD10"),
    _Rule("PROCEDURE//ICD//9//", "procedure", "ICD9"),
    _Rule("PROCEDURE//ICD//10//", "procedure", "ICD10"),
    _Rule("ICD9CM/", "diagnosis", "ICD9"),
    _Rule("ICD10CM/", "diagnosis", "ICD10"),
    _Rule("ICD10/", "diagnosis", "ICD10"),
    _Rule("ICD9PROC/", "procedure", "ICD9"),
    _Rule("ICD10PCS/", "procedure", "ICD10"),
)
_RULES = (
    _Rule("CPT4/", "procedure", "CPT4"),
    _Rule("SNOMED/", "diagnosis", "SNOMED"),
    _Rule("NDC/", "medication", "NDC"),
    _Rule("RXNORM/", "medication", "RXNORM"),
    _Rule("RXNORM EXTENSION/", "medication", "RXNORM"),
    _Rule("LOINC/", "lab"),
    _Rule("LAB//SPECIMEN_COLLECTED//", "event"),
    _Rule("LAB//RESULT//", "lab"),
    _Rule("LAB//", "lab"),
    _Rule("PROCEDURE//START//", "event"),
    _Rule("PROCEDURE//END//", "event"),
    _Rule("DIAGNOSIS//", "diagnosis"),
    _Rule("PROCEDURE//", "procedure"),
    _Rule("NOTE", "note"),
    _Rule("HOSPITAL_ADMISSION", "admission"),
    _Rule("HOSPITAL_DISCHARGE", "discharge"),
    _Rule("MIMIC_IV_LABITEM/", "lab"),
    _Rule("MIMIC_IV_ADMISSION/", "admission"),
    _Rule("MIMIC_IV_DISCHARGE_LOCATION/", "discharge"),
)
_ROLE_OF_TABLE = {
    **dict.fromkeys(("visit", "visit_occurrence"), "admission"),
    **dict.fromkeys(("condition", "condition_occurrence"), "diagnosis"),
    **dict.fromkeys(("procedure", "procedure_occurrence"), "procedure"),
    **dict.fromkeys(("drug", "drug_exposure"), "medication"),
    **dict.fromkeys(("measurement", "icu/chartevents"), "lab"),
    **dict.fromkeys(("person", "observation", "device_exposure", "visit_detail", "specimen"), "event"),
    "note": "note",
}
# The first versions of MEDS had SNOMED's codes for a birth and a death. Its Dead and Patient died say the same.
_WHOLE_CODES = {
    **dict.fromkeys(("MEDS_BIRTH", "SNOMED/3950001", "SNOMED/184099003"), Meaning("birth")),
    **dict.fromkeys(("MEDS_DEATH", "SNOMED/419620001", "SNOMED/419099009", "SNOMED/397709008"), Meaning("death")),
    "SUBJECT_WEIGHT_AT_INFUSION//KG": Meaning("weight_kg", "kg"),
}
_GENDER = re.compile(r"(?:MIMIC_IV_)?(?:GENDER|SEX)/+(?P<letter>M|F)(?:ALE|EMALE)?")
_MEASURE = re.compile(r"(?:MIMIC_IV_OMR/)?(?P<measure>WEIGHT|HEIGHT) \((?P<unit>.+)\)")
_MEASURE_ROLES = {"WEIGHT": "weight_kg", "HEIGHT": "height_cm"}
_NOT_GIVEN = re.compile(r"^not\b|^hold\b|not done$", re.IGNORECASE)
SAYS_DEATH = r"(?:^|[^A-Z])(?:DEATH|DEAD|DIED|DECEASED|EXPIRED?|MORTALITY|DOD)(?:[^A-Z]|$)"
_LONGEST_SHOWN_PREFIX = 40


@functools.lru_cache(maxsize=4)
def interpreter(user_rules: tuple[str, ...]) -> Callable[[str, str], Meaning]:
    """Makes the function that interprets codes. It remembers each code, since every chunk repeats them.

    `user_rules` is `data.meds_prefixes`, each `PREFIX=role` or `PREFIX=role:SYSTEM`. They are tried first.

    Examples:
        >>> interpret = interpreter(("RX//=medication:LOCAL",))
        >>> interpret("ICD9CM/428.0", "")
        Meaning(role='diagnosis', code='428.0', system='ICD9', name=None, unit=None)
        >>> interpret("RX//aspirin", "")
        Meaning(role='medication', code='aspirin', system='LOCAL', name=None, unit=None)
        >>> interpret("SNOMED/80146002", "procedure")
        Meaning(role='procedure', code='80146002', system='SNOMED', name=None, unit=None)
    """
    rules = (*map(_parse_rule, user_rules), *_ICD_RULES)

    @functools.cache
    def interpret(code: str, table: str) -> Meaning:
        return _interpret(code, table.lower(), rules)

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


def _interpret(code: str, table: str, first_rules: tuple[_Rule, ...]) -> Meaning:
    if not code:
        return Meaning("drop", "no code")
    upper = code.upper()
    vocabulary, _, rest = code.partition("/")
    return (
        _by_prefix(code, first_rules)
        or _about_the_patient(upper)
        or _by_table(code, table)
        or _by_prefix(code, _RULES)
        or _by_vocabulary(code, vocabulary.upper(), rest)
        or _other_event(code, f"{NO_RULE} {vocabulary[:_LONGEST_SHOWN_PREFIX]}")
    )


def _by_prefix(code: str, rules: tuple[_Rule, ...]) -> Meaning | None:
    upper = code.upper()
    return next((_apply_rule(code, rule) for rule in rules if upper.startswith(rule.prefix)), None)


def _about_the_patient(upper: str) -> Meaning | None:
    gender = _GENDER.fullmatch(upper)
    if gender:
        return Meaning("gender", gender["letter"])
    measure = _MEASURE.fullmatch(upper)
    if measure:
        return Meaning(_MEASURE_ROLES[measure["measure"]], measure["unit"])
    return _WHOLE_CODES.get(upper) or _WHOLE_CODES.get(upper.partition("//")[0])


def _by_table(code: str, table: str) -> Meaning | None:
    """Interprets `vocabulary/code`. One vocabulary, such as SNOMED, serves tables of many kinds."""
    role = _ROLE_OF_TABLE.get(table)
    vocabulary, _, rest = code.partition("/")
    vocabulary = vocabulary.upper().removesuffix(" EXTENSION")
    if role is None or rest.startswith("/"):
        return None
    if role == "event":
        return _other_event(code, f"from the {table} table")
    if role in KINDS and rest:
        return Meaning(role, rest, vocabulary)
    return Meaning(role, rest if vocabulary in ("LOINC", "MIMIC_IV_ITEM") else code)


def _by_vocabulary(code: str, vocabulary: str, rest: str) -> Meaning | None:
    if vocabulary == "VISIT" and not rest.startswith("/"):
        return Meaning("admission", code)
    if vocabulary == "MEDICATION" and rest.startswith("/"):
        return _medication(code)
    if vocabulary == "MIMIC_IV_DRUG" and rest:
        return Meaning("medication", rest.lower(), "NAME", rest)
    return None


def _other_event(code: str, reason: str) -> Meaning:
    """Keeps an event under its own code, unless that may give away a death."""
    if re.search(SAYS_DEATH, code.upper()):
        return Meaning("drop", "names a death")
    return Meaning("event", code, name=reason)


def _apply_rule(code: str, rule: _Rule) -> Meaning:
    if rule.role == "drop":
        return Meaning("drop", f"prefix {rule.prefix.strip('/')} is not used")
    if rule.role == "event":
        return _other_event(code, f"{NO_RULE} {rule.prefix.strip('/')}")
    if rule.role == "admission":
        return Meaning("admission", "inpatient")
    rest = code[len(rule.prefix) :].strip("/") or code
    # LAB//50868//mEq/L is item 50868, as in MIMIC-IV itself. A named item keeps its unit in its name.
    item, _, details = rest.partition("//")
    if rule.role == "lab" and item.isdecimal():
        return Meaning("lab", item, unit=details.partition("//")[0] or None)
    return Meaning(rule.role, rest, rule.system or None)


def _medication(code: str) -> Meaning:
    """Interprets an order, `MEDICATION//START//drug`, or a dose, `MEDICATION//drug//what happened`.

    Either may end in an NDC, which is used if the drug has no name.
    """
    _, *fields = (field.strip() for field in code.split("//"))
    is_order = fields[0] in ("START", "STOP") and len(fields) > 1
    drug, *details = fields[1:] if is_order else fields
    has_ndc = bool(details) and details[-1].isdecimal()
    if drug in ("UNK", "") and not has_ndc:
        return Meaning("drop", "unknown drug")
    if not is_order and any(_NOT_GIVEN.search(detail) for detail in details):
        return Meaning("drop", "dose not given")
    if drug in ("UNK", ""):
        return Meaning("medication", details[-1], "NDC")
    return Meaning("medication", drug.lower(), "NAME", drug)
