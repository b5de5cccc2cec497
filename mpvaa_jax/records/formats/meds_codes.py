"""What a MEDS code means, by its prefix. Both `DIAGNOSIS//ICD//9//4280` and `ICD9CM/428.0` are understood."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from mpvaa_jax.errors import InputError
from mpvaa_jax.records.codes.keys import KINDS
from mpvaa_jax.records.formats.mimic import INCH, POUND


class Meaning(NamedTuple):
    role: str
    code: str | None = None
    """The code, the lab item, a measure's unit in kg or cm, a visit's type, or why the event is dropped."""
    system: str | None = None
    name: str | None = None


_USER_ROLES = (*KINDS, "lab", "note", "admission", "discharge", "drop")
# The first match wins. A rule is a prefix, a role, and the code's system.
_PREFIXES = (
    ("DIAGNOSIS//ICD//9//", "diagnosis", "ICD9"), ("DIAGNOSIS//ICD//10//", "diagnosis", "ICD10"),
    ("PROCEDURE//ICD//9//", "procedure", "ICD9"), ("PROCEDURE//ICD//10//", "procedure", "ICD10"),
    ("ICD9CM/", "diagnosis", "ICD9"), ("ICD10CM/", "diagnosis", "ICD10"), ("ICD10/", "diagnosis", "ICD10"),
    ("ICD9PROC/", "procedure", "ICD9"), ("ICD10PCS/", "procedure", "ICD10"), ("CPT4/", "procedure", "CPT4"),
    ("SNOMED/", "diagnosis", "SNOMED"), ("NDC/", "medication", "NDC"), ("RXNORM/", "medication", "RXNORM"),
    ("RXNORM EXTENSION/", "medication", "RXNORM"), ("LOINC/", "lab", ""), ("LAB//", "lab", ""),
    ("PROCEDURE//START//", "drop", ""), ("PROCEDURE//END//", "drop", ""),
    ("DIAGNOSIS//", "diagnosis", ""), ("PROCEDURE//", "procedure", ""), ("NOTE", "note", ""),
    ("HOSPITAL_ADMISSION", "admission", ""), ("HOSPITAL_DISCHARGE", "discharge", ""),
)  # fmt: skip
_WHOLE = {
    "MEDS_BIRTH": Meaning("birth"),
    "MEDS_DEATH": Meaning("death"),
    "WEIGHT (LBS)": Meaning("weight_kg", str(POUND)),
    "HEIGHT (INCHES)": Meaning("height_cm", str(INCH)),
    "SUBJECT_WEIGHT_AT_INFUSION//KG": Meaning("weight_kg", "1"),
}
_NOT_GIVEN = re.compile(r"^not\b|^hold\b|not done$", re.IGNORECASE)


def _user_rule(rule: str) -> tuple[str, str, str]:
    prefix, _, target = rule.rpartition("=")
    role, _, system = target.partition(":")
    if not prefix or role not in _USER_ROLES:
        raise InputError(
            f"data.meds_prefixes takes PREFIX=role or PREFIX=role:SYSTEM, "
            f"with a role among {', '.join(_USER_ROLES)}; not {rule!r}."
        )
    return prefix.upper(), role, system


def _by_rule(code: str, prefix: str, role: str, system: str) -> Meaning:
    rest = code[len(prefix) :].strip("/") or code
    if role == "drop":
        return Meaning(role, f"prefix {prefix.strip('/')} is not used")
    if role == "admission":
        return Meaning(role, "inpatient")
    # LAB//50868//mEq/L is item 50868, as in MIMIC-IV itself. A named item keeps its unit.
    return Meaning(role, re.sub(r"^(\d+)//.*", r"\1", rest) if role == "lab" else rest, system or None)


def _medication(fields: list[str]) -> Meaning:
    order = fields[0] in ("START", "STOP") and len(fields) > 1
    name = fields[1 if order else 0].strip()
    if name in ("UNK", ""):
        return Meaning("drop", "unknown drug")
    if not order and len(fields) > 1 and _NOT_GIVEN.search(fields[-1].strip()):
        return Meaning("drop", "dose not given")
    return Meaning("medication", name.lower(), "NAME", name)


@functools.lru_cache(maxsize=4)
def interpreter(user_rules: tuple[str, ...]) -> Callable[[str], Meaning]:
    own = tuple(map(_user_rule, user_rules))

    @functools.cache
    def interpret(code: str) -> Meaning:
        upper = code.upper()
        for rule in (*own, *_PREFIXES):
            if upper.startswith(rule[0]):
                return _by_rule(code, *rule)
        if gender := re.fullmatch(r"(?:GENDER|SEX)/+(M|F)(?:ALE|EMALE)?", upper):
            return Meaning("gender", gender[1])
        if upper.startswith("MEDICATION//"):
            return _medication(code.split("//")[1:])
        return _WHOLE.get(upper, Meaning("drop", f"no rule for prefix {code.split('/')[0][:40]}"))

    return interpret
